"""Keras 2.6's side of the seam, for optimizers."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

import tensorflow as tf

from ipu_train.compat.common import TWO_LOSS_SCALES, keras

_BOOKKEEPING = {
    *("_hyper", "_hypers_created", "_slots", "_slot_names", "_weights", "_iterations"),
    *("_deferred_slot_restorations", "_distribution_strategy", "_update_uid"),
    *(
        "_clipnorm_fn",
        "_global_clipnorm_fn",
        "_clipvalue_fn",
        "_is_wrapped_by_loss_scale_optimizer",
    ),
}


def live_config(optimizer: keras.optimizers.Optimizer) -> dict[str, Any]:
    """The config, but with a schedule as the object itself, which may have no config."""
    schedule = optimizer._hyper.get("learning_rate")
    if not callable(schedule):
        return optimizer.get_config()
    optimizer._hyper["learning_rate"] = 0.0
    try:
        return {**optimizer.get_config(), "learning_rate": schedule}
    finally:
        optimizer._hyper["learning_rate"] = schedule


def from_live_config(kind: Any, config: dict[str, Any]) -> keras.optimizers.Optimizer:
    return kind.from_config(config)


def settings_outside_config(optimizer: keras.optimizers.Optimizer) -> dict[str, Any]:
    """Its attributes, less those in which Keras keeps track of its variables."""
    own = {k: v for k, v in vars(optimizer).items() if k not in _BOOKKEEPING and "_self_" not in k}
    for name in optimizer._hyper.keys() - live_config(optimizer).keys():
        value = optimizer._hyper[name]
        own[name] = value.numpy().tolist() if isinstance(value, tf.Variable) else value
    return own


def base_variables(optimizer: keras.optimizers.Optimizer) -> list[Any]:
    """Its state, less what our wrappers add."""
    optimizer.iterations  # noqa: B018 (it is made on first use)
    return optimizer.base_state() if hasattr(optimizer, "_base") else list(optimizer.weights)


def trained_keys(optimizer: keras.optimizers.Optimizer) -> list[str]:
    """Those of the variables that it has slots for, in order."""
    return list(optimizer._slots)


def averages(optimizer: keras.optimizers.Optimizer) -> list[tuple[Any, Any]]:
    """This generation keeps no moving averages of the weights."""
    return []


def is_several(optimizer: Any) -> bool:
    """Whether it hands each variable to one of several optimizers."""
    return False


class WrapperHooks(keras.optimizers.Optimizer):
    """Routes Keras 2.6's optimizer calls, and the SDK's, to `self.weight_update`, a `WeightUpdate`.

    The SDK refuses an optimizer that overrides `minimize`.
    """

    weight_update: Any

    @property
    def _is_wrapped_by_loss_scale_optimizer(self) -> bool:
        raise ValueError(TWO_LOSS_SCALES.format(other="Keras's LossScaleOptimizer"))

    def add_state(self, name: str, shape: Sequence[int], dtype: str, value: float) -> tf.Variable:
        with tf.init_scope(), self._distribution_strategy_scope():
            initializer = keras.initializers.Constant(value)
            return self.add_weight(name, shape, tf.as_dtype(dtype), initializer, trainable=False)

    @property
    def weights(self) -> list[tf.Variable]:
        return [*super().weights, *self.weight_update.state]

    def base_state(self) -> list[tf.Variable]:
        """What the base optimizer's update writes, besides the weights."""
        return list(super().weights)

    def variables(self) -> list[tf.Variable]:
        return self.weights

    def set_weights(self, weights: Sequence[Any]) -> None:
        super().set_weights(self.weight_update.completed(weights, len(self.weights)))

    def get_scaled_loss(self, loss: tf.Tensor) -> tf.Tensor:
        """With the next method, what a step written for `LossScaleOptimizer` calls."""
        return self.weight_update.scale_loss(loss)

    def get_unscaled_gradients(self, grads: Sequence[Any]) -> list[Any]:
        self.weight_update.scaled_losses.note_unscaling()
        scale = self.loss_scale
        return [
            g if g is None else tf.convert_to_tensor(g) / tf.cast(scale, g.dtype) for g in grads
        ]

    def build(self, variables: Sequence[Any]) -> None:
        with tf.init_scope():
            self._create_all_weights(variables)

    def _create_all_weights(self, var_list: Sequence[Any]) -> None:
        self.weight_update.create_scalars()
        super()._create_all_weights(self.weight_update.trained(var_list))
        self.weight_update.build(var_list)

    def _transform_loss(self, loss: tf.Tensor) -> tf.Tensor:
        watch, loss = self.weight_update.watch, super()._transform_loss(loss)
        # This generation's models have no `compute_loss` to do so in.
        if watch and watch.is_fitting and type(watch.model).train_step is keras.Model.train_step:
            loss = watch.with_penalties_shared(loss)
        return self.weight_update.scale_loss(loss)

    def get_gradients(self, loss: tf.Tensor, params: Any) -> list[tf.Tensor]:
        """The SDK's way to the loss. It wants a gradient even for a layer in inference mode."""
        variables = tf.nest.flatten(params)
        gradients = tf.gradients(self.weight_update.scale_loss(loss), variables)
        unreached = [v for g, v in zip(gradients, variables) if g is None]
        for variable in self.weight_update.trained(unreached):
            raise ValueError(f"{variable.name} has no gradient: the loss does not depend on it.")
        filled = [
            tf.zeros(v.shape, v.dtype) if g is None else g for g, v in zip(gradients, variables)
        ]
        return self.weight_update.for_sdk_accumulation(filled)

    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Any]],
        name: str | None = None,
        experimental_aggregate_gradients: bool = True,
    ) -> tf.Operation:
        pairs = list(grads_and_vars)
        self.build([variable for _, variable in pairs])
        return self.weight_update.apply(pairs, reduce=experimental_aggregate_gradients)

    def apply_rule(self, gradients: Sequence[tf.Tensor], variables: Sequence[Any]) -> None:
        pairs = [(g, v) for g, v in zip(gradients, variables) if g is not None]
        if not isinstance(self, RuleHooks):
            pairs = [(tf.cast(g, v.dtype), v) for g, v in pairs]
        if pairs:
            super().apply_gradients(pairs, experimental_aggregate_gradients=False)
        else:
            self.iterations.assign_add(1)


class _PenaltyHooks(keras.optimizers.Optimizer):
    """Passes each gradient, once clipped, through `self.penalized`."""

    def _transform_gradients(self, grads_and_vars: Any) -> Any:
        pairs = super()._transform_gradients(grads_and_vars)
        return [(self.penalized(gradient, variable), variable) for gradient, variable in pairs]


def with_penalty_hooks(optimizer_class: type) -> tuple[type, ...]:
    """Base classes, in the order that lets an update rule see the penalized gradients."""
    return optimizer_class, _PenaltyHooks


class RuleHooks(keras.optimizers.Optimizer):
    """Routes Keras 2.6's optimizer calls to an `UpdateRule`."""

    _HAS_AGGREGATE_GRAD = True

    def __init__(self, learning_rate: Any, name: str | None = None, **kwargs: Any) -> None:
        super().__init__(name or type(self).__name__, **kwargs)
        self._set_hyper("learning_rate", learning_rate)

    def add_float32_slot(self, name: str, shape: Sequence[int]) -> tf.Variable:
        # `add_slot` would give a float16 weight float16 state, in which squares underflow.
        with self._distribution_strategy_scope():
            slot = self.add_weight(name, shape, tf.float32, "zeros", trainable=False)
        self._weights.append(slot)
        return slot

    def _create_slots(self, var_list: Sequence[Any]) -> None:
        self.create_slots(var_list)

    def _transform_gradients(self, grads_and_vars: Any) -> Any:
        pairs = list(super()._transform_gradients(grads_and_vars))
        self.before_update(pairs)
        return pairs

    def _resource_apply_dense(self, grad: Any, var: Any, apply_state: Any = None) -> tf.Operation:
        return self.update_variable(var, grad, self._decayed_lr(tf.float32))

    def _resource_apply_sparse(
        self, grad: Any, var: Any, indices: Any, apply_state: Any = None
    ) -> Any:
        return self._resource_apply_dense(tf.IndexedSlices(grad, indices, tf.shape(var)), var)

    def step_count(self) -> tf.Tensor:
        return tf.convert_to_tensor(self.iterations)

    def get_config(self) -> dict[str, Any]:
        learning_rate = self._serialize_hyperparameter("learning_rate")
        return {**super().get_config(), "learning_rate": learning_rate}
