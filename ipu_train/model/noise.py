"""Layers that perturb activations, their gradients or both, in training only."""

from __future__ import annotations

import random
from typing import Any, Callable

import tensorflow as tf

from ipu_train import arguments
from ipu_train.compat import generation, in_recomputation, is_ipu_strategy, keras
from ipu_train.optimizers.loss_scale import scale_in_force

_SEEDS = 2**31 - 1


class Noise(keras.layers.Layer):
    """Draws `n`, normal with deviation `scale` or `uniform` within it, once for both directions.

    The draw is a function of `seed` and a key. `call` makes the key from the replica and a count
    of its calls, which is the layer's one weight. `perturb` takes the key, and writes nothing.
    """

    def __init__(
        self,
        scale: float,
        uniform: bool,
        forwards: bool,
        backwards: bool,
        seed: int | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.scale = arguments.number("scale", scale)
        self.uniform = bool(uniform)
        self.forwards = bool(forwards)
        self.backwards = bool(backwards)
        # `keras.utils.set_random_seed` seeds this generator too.
        self.seed = random.randrange(_SEEDS) if seed is None else int(seed)
        self.supports_masking = True

    def build(self, input_shape: Any) -> None:
        self.calls = generation.add_counter(self, "calls")
        self.built = True

    def call(self, inputs: tf.Tensor, training: Any = None) -> tf.Tensor:
        inputs = tf.cast(inputs, self.compute_dtype)
        training = generation.resolve_training(training)
        if not tf.is_tensor(training) and not training:
            return inputs
        # Keras divides each replica's loss by their number.
        share = 1 / tf.distribute.get_strategy().num_replicas_in_sync
        outputs = self.perturb(inputs, self._next_key(), share)
        if tf.is_tensor(training):
            return tf.cond(tf.cast(training, tf.bool), lambda: outputs, lambda: inputs)
        return outputs

    def perturb(self, inputs: tf.Tensor, key: tf.Tensor, loss_share: float = 1.0) -> tf.Tensor:
        """`key` is an integer that no other micro-batch has. `loss_share` is the factor, besides
        the loss scale, on the micro-batch's loss when its gradients are taken."""
        if not in_recomputation():
            scale_in_force.forget()
        dtype = tf.float64 if inputs.dtype == tf.float64 else tf.float32
        seed, shape = tf.stack([tf.constant(self.seed % _SEEDS, key.dtype), key]), tf.shape(inputs)
        if self.uniform:
            noise = tf.random.stateless_uniform(shape, seed, -self.scale, self.scale, dtype)
        else:
            noise = tf.random.stateless_normal(shape, seed, 0, self.scale, dtype)

        def applied(values: tf.Tensor, unit: Any) -> tf.Tensor:
            mixed = self._mix(tf.cast(values, dtype), noise, tf.cast(unit, dtype))
            return tf.cast(mixed, values.dtype)

        def backward(upstream: tf.Tensor) -> tf.Tensor:
            if not self.backwards:
                return upstream
            return applied(tf.convert_to_tensor(upstream), scale_in_force.read() * loss_share)

        def forward(values: tf.Tensor) -> tuple[tf.Tensor, Callable[..., tf.Tensor]]:
            return applied(values, 1.0) if self.forwards else tf.identity(values), backward

        return tf.custom_gradient(forward)(inputs)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        names = ("scale", "uniform", "forwards", "backwards", "seed")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}

    def _mix(self, values: tf.Tensor, noise: tf.Tensor, unit: tf.Tensor) -> tf.Tensor:
        """`unit` is what 1 has been scaled to in `values`."""
        raise NotImplementedError

    def _next_key(self) -> tf.Tensor:
        strategy = tf.distribute.get_strategy()
        if is_ipu_strategy(strategy):  # A pipeline stage may write no variable.
            return tf.random.uniform((), 0, _SEEDS, tf.int32)
        calls = generation.tf_variable(self.calls)
        if not in_recomputation():
            calls.assign_add(1)
        context = tf.distribute.get_replica_context()
        replica = tf.cast(context.replica_id_in_sync_group if context else 0, tf.int64)
        return tf.convert_to_tensor(calls) * strategy.num_replicas_in_sync + replica


@keras.utils.register_keras_serializable("ipu_train")
class NoiseInjector(Noise):
    """Adds `n`, or `|n|` if `absolute`. Noise on a gradient follows our optimizers' loss scale."""

    def __init__(
        self,
        scale: float = 1.0,
        uniform: bool = False,
        absolute: bool = False,
        forwards: bool = True,
        backwards: bool = False,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(scale, uniform, forwards, backwards, seed, **kwargs)
        self.absolute = bool(absolute)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "absolute": self.absolute}

    def _mix(self, values: tf.Tensor, noise: tf.Tensor, unit: tf.Tensor) -> tf.Tensor:
        return values + unit * (tf.abs(noise) if self.absolute else noise)


@keras.utils.register_keras_serializable("ipu_train")
class NoiseMultiplier(Noise):
    """Multiplies by `exp(n)`."""

    def __init__(
        self,
        scale: float = 1.0,
        uniform: bool = False,
        forwards: bool = True,
        backwards: bool = True,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(scale, uniform, forwards, backwards, seed, **kwargs)

    def _mix(self, values: tf.Tensor, noise: tf.Tensor, unit: tf.Tensor) -> tf.Tensor:
        return values * tf.exp(noise)
