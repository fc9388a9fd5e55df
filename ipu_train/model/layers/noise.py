"""Layers that perturb activations, their gradients or both, in training only."""

from __future__ import annotations

import itertools
import random
from typing import Callable

import tensorflow as tf

from ipu_train import arguments
from ipu_train.compat import backend, is_ipu_strategy, keras, keras_api
from ipu_train.errors import UserError, suggestion
from ipu_train.model.randomness import current_key
from ipu_train.model.spec import NoiseOptions, Shape, Tensor
from ipu_train.optimizers.loss_scale import follow_keras_loss_scales, scale_in_force

_SEEDS = 2**31 - 1
# Where noise goes unless a recipe names layers for it to follow.
BEFORE_HEAD = "features"


class Noise(keras.layers.Layer):
    """Draws noise `n` for both directions: normal with standard deviation `scale`, or uniform.

    The draw is a function of `seed` and a key. In a run, the key is the micro-batch's number.
    Elsewhere it is made from the replica and a count of the calls, which is the layer's one weight.
    """

    def __init__(
        self,
        scale: float,
        uniform: bool,
        forwards: bool,
        backwards: bool,
        seed: int | None,
        **kwargs: object,
    ) -> None:
        super().__init__(**kwargs)
        self.scale = arguments.number("scale", scale)
        self.uniform = bool(uniform)
        self.forwards = bool(forwards)
        self.backwards = bool(backwards)
        # `keras.utils.set_random_seed` seeds this generator too.
        self.seed = random.randrange(_SEEDS) if seed is None else int(seed)
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        self.calls = keras_api.add_counter(self, "calls")
        self.built = True

    def call(self, inputs: tf.Tensor, training: bool | tf.Tensor | None = None) -> tf.Tensor:
        inputs = tf.cast(inputs, self.compute_dtype)
        training = keras_api.resolve_training(training)
        if not tf.is_tensor(training) and not training:
            return inputs
        if current_key() is not None:
            return self.perturb(inputs, current_key())
        # Keras divides each replica's loss by their number.
        share = 1 / tf.distribute.get_strategy().num_replicas_in_sync
        outputs = self.perturb(inputs, self._next_key(), share)
        if tf.is_tensor(training):
            return tf.cond(tf.cast(training, tf.bool), lambda: outputs, lambda: inputs)
        return outputs

    def perturb(self, inputs: tf.Tensor, key: tf.Tensor, loss_share: float = 1.0) -> tf.Tensor:
        """Applies the noise of `key`, an integer that no other micro-batch has.

        `loss_share` is the factor, besides the loss scale, on the micro-batch's loss.
        """
        if not backend.is_recomputing():
            scale_in_force.forget()
        dtype = tf.float64 if inputs.dtype == tf.float64 else tf.float32
        seed, shape = tf.stack([tf.constant(self.seed % _SEEDS, key.dtype), key]), tf.shape(inputs)
        if self.uniform:
            noise = tf.random.stateless_uniform(shape, seed, -self.scale, self.scale, dtype)
        else:
            noise = tf.random.stateless_normal(shape, seed, 0, self.scale, dtype)

        def applied(values: tf.Tensor, unit: float | tf.Tensor) -> tf.Tensor:
            mixed = self._mix(tf.cast(values, dtype), noise, tf.cast(unit, dtype))
            return tf.cast(mixed, values.dtype)

        def backward(upstream: tf.Tensor) -> tf.Tensor:
            if not self.backwards:
                return upstream
            return applied(tf.convert_to_tensor(upstream), scale_in_force.read() * loss_share)

        def forward(values: tf.Tensor) -> tuple[tf.Tensor, Callable[..., tf.Tensor]]:
            return applied(values, 1.0) if self.forwards else tf.identity(values), backward

        return tf.custom_gradient(forward)(inputs)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, object]:
        names = ("scale", "uniform", "forwards", "backwards", "seed")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}

    def _mix(self, values: tf.Tensor, noise: tf.Tensor, unit: tf.Tensor) -> tf.Tensor:
        """Combines values with noise. `unit` is what 1 has been scaled to in `values`."""
        raise NotImplementedError

    def _next_key(self) -> tf.Tensor:
        strategy = tf.distribute.get_strategy()
        if is_ipu_strategy(strategy):  # A pipeline stage may write no variable.
            return tf.random.uniform((), 0, _SEEDS, tf.int32)
        calls = keras_api.tf_variable(self.calls)
        if not backend.is_recomputing():
            calls.assign_add(1)
        context = tf.distribute.get_replica_context()
        replica = tf.cast(context.replica_id_in_sync_group if context else 0, tf.int64)
        return tf.convert_to_tensor(calls) * strategy.num_replicas_in_sync + replica


@keras.utils.register_keras_serializable("ipu_train")
class NoiseInjector(Noise):
    """In training, adds random noise `n` to each value. At inference it changes nothing.

    Noise on a gradient follows the loss scale, whether that is our wrappers' or Keras's own.

    Args:
        scale: The standard deviation of `n`, or its bound if `uniform`.
        uniform: Whether `n` is uniform between `-scale` and `scale`, instead of normal.
        absolute: Whether to add `|n|` instead of `n`.
        forwards: Whether the activations get the noise.
        backwards: Whether their gradients get the same noise.
        seed: Fixes the noise. By default it is drawn from Python's `random`.
        **kwargs: Those of any Keras layer, such as `name`.

    Example:
        noisy = ipu_train.NoiseInjector(scale=0.1)(tf.ones((2, 8)), training=True)
    """

    def __init__(
        self,
        scale: float = 1.0,
        uniform: bool = False,
        absolute: bool = False,
        forwards: bool = True,
        backwards: bool = False,
        seed: int | None = None,
        **kwargs: object,
    ) -> None:
        super().__init__(scale, uniform, forwards, backwards, seed, **kwargs)
        self.absolute = bool(absolute)
        if self.backwards:
            follow_keras_loss_scales()

    def get_config(self) -> dict[str, object]:
        return {**super().get_config(), "absolute": self.absolute}

    def _mix(self, values: tf.Tensor, noise: tf.Tensor, unit: tf.Tensor) -> tf.Tensor:
        return values + unit * (tf.abs(noise) if self.absolute else noise)


@keras.utils.register_keras_serializable("ipu_train")
class NoiseMultiplier(Noise):
    """In training, multiplies each value by `exp(n)` for random `n`. Inference is unchanged.

    Args:
        scale: The standard deviation of `n`, or its bound if `uniform`.
        uniform: Whether `n` is uniform between `-scale` and `scale`, instead of normal.
        forwards: Whether the activations get the noise.
        backwards: Whether their gradients get the same noise.
        seed: Fixes the noise. By default it is drawn from Python's `random`.
        **kwargs: Those of any Keras layer, such as `name`.

    Example:
        noisy = ipu_train.NoiseMultiplier(scale=0.2)(tf.ones((2, 8)), training=True)
    """

    def __init__(
        self,
        scale: float = 1.0,
        uniform: bool = False,
        forwards: bool = True,
        backwards: bool = True,
        seed: int | None = None,
        **kwargs: object,
    ) -> None:
        super().__init__(scale, uniform, forwards, backwards, seed, **kwargs)

    def _mix(self, values: tf.Tensor, noise: tf.Tensor, unit: tf.Tensor) -> tf.Tensor:
        return values * tf.exp(noise)


class NoisePlacer:
    """Adds a recipe's noise layers as a model is put together.

    Each of `injector` and `multiplier` holds that layer's arguments, and under `after` the layers
    that it follows.
    """

    def __init__(
        self,
        injector: NoiseOptions | None = None,
        multiplier: NoiseOptions | None = None,
        seed: int | None = None,
        policy: str = "float32",
    ) -> None:
        chosen: dict[type, NoiseOptions | None] = {
            NoiseInjector: injector,
            NoiseMultiplier: multiplier,
        }
        self._noise = {kind: given for kind, given in chosen.items() if given is not None}
        # Apart from the weights' seeds, so that adding noise leaves the initial weights alone.
        self._seeds = None if seed is None else itertools.count(seed * 1000 + 999, -1)
        self._policy = keras.mixed_precision.Policy(policy)
        self._passed: list[str] = []

    def after(self, x: Tensor, place: str) -> Tensor:
        """Adds any noise that is to follow `x`, the output of the layer `place`."""
        repeats = self._passed.count(place) if self._noise else 0
        self._passed.append(place)
        for kind, settings in self._noise.items():
            if place in (settings.get("after") or [BEFORE_HEAD]):
                arguments = {key: value for key, value in settings.items() if key != "after"}
                seed = None if self._seeds is None else next(self._seeds)
                name = f"{place}_{kind.__name__}" + (f"_{repeats}" if repeats else "")
                x = kind(**arguments, seed=seed, name=name, dtype=self._policy)(x)
        return x

    def check_all_placed(self) -> None:
        for settings in self._noise.values():
            for place in settings.get("after") or [BEFORE_HEAD]:
                if place == BEFORE_HEAD and place not in self._passed:
                    raise UserError(
                        "The model's head is inside a subclassed layer, where no noise can be "
                        "added. Put ipu_train.NoiseInjector or NoiseMultiplier in its code."
                    )
                if place not in self._passed:
                    hint = suggestion(place, self._passed)
                    raise UserError(f"There is no layer {place} for noise to follow.{hint}")
