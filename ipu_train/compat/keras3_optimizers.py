"""Keras 3's side of the seam, for optimizers."""

from __future__ import annotations

from typing import Any, Sequence

import tensorflow as tf

from ipu_train.compat.common import TWO_LOSS_SCALES, keras
from ipu_train.compat.keras3 import tf_variable


def live_config(optimizer: keras.optimizers.Optimizer) -> dict[str, Any]:
    """The config, but with a schedule as the object itself, which may have no config."""
    schedule = optimizer._learning_rate
    if not callable(schedule):
        return optimizer.get_config()
    optimizer._learning_rate = 0.0
    try:
        return {**optimizer.get_config(), "learning_rate": schedule}
    finally:
        optimizer._learning_rate = schedule


def copy_settings_outside_config(source: Any, target: Any) -> None:
    for name in ("_exclude_from_weight_decay", "_exclude_from_weight_decay_pattern"):
        if hasattr(source, name):
            setattr(target, name, getattr(source, name))


class WrapperHooks(keras.optimizers.Optimizer):
    """Routes Keras 3's optimizer calls to `self.weight_update`, a `WeightUpdate`."""

    weight_update: Any
    built: bool

    def __setattr__(self, name: str, value: Any) -> None:
        # Keras's LossScaleOptimizer clears this on the optimizer that it wraps.
        if name == "loss_scale_factor" and hasattr(self, "weight_update"):
            raise ValueError(TWO_LOSS_SCALES.format(other="Keras's LossScaleOptimizer"))
        super().__setattr__(name, value)

    def add_state(self, name: str, shape: Sequence[int], dtype: str, value: float) -> tf.Variable:
        initializer = keras.initializers.Constant(value)
        return self.add_variable(tuple(shape), initializer, dtype, name=name).value

    def build(self, variables: Sequence[Any]) -> None:
        if not self.built:
            self.weight_update.create_scalars()
            super().build(self.weight_update.trained(variables))
            self.weight_update.build(variables)

    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        if trainable_variables is None and not self.built:
            raise ValueError("Call build(variables) first, or pass the variables to apply().")
        variables = list(trainable_variables or self.weight_update.variables)
        if len(grads) != len(variables):
            raise ValueError(f"Got {len(grads)} gradients for {len(variables)} variables.")
        if not self.built:
            with keras.name_scope(self.name):
                self.build(variables)
            self.built = True
        self._check_variables_are_known(self.weight_update.trained(variables))
        self.weight_update.apply(list(zip(grads, variables)))

    def apply_base_update(self, gradients: Sequence[tf.Tensor], variables: Sequence[Any]) -> None:
        if variables:
            super().apply(list(gradients), list(variables))
        else:
            self._iterations.assign_add(1)

    def _all_reduce_sum_gradients(self, grads_and_vars: Any) -> Any:
        return grads_and_vars  # Reduced already, ahead of clipping.

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        super().finalize_variable_values(self.weight_update.trained(var_list))
        self.weight_update.review_training()


class _PenaltyHooks(keras.optimizers.Optimizer):
    """Passes each gradient, once clipped and reduced, through `self.penalized`."""

    def _distributed_tf_update_step(self, strategy: Any, pairs: Any, learning_rate: Any) -> None:
        # Every replica holds the same gradient by now.
        pairs = [
            (self.penalized(strategy.experimental_local_results(g)[0], v), v) for g, v in pairs
        ]
        super()._distributed_tf_update_step(strategy, pairs, learning_rate)


def with_penalty_hooks(optimizer_class: type) -> tuple[type, ...]:
    """Base classes, in the order that lets an update rule see the penalized gradients."""
    return _PenaltyHooks, optimizer_class


class RuleHooks(keras.optimizers.Optimizer):
    """Routes Keras 3's optimizer calls to an `UpdateRule`."""

    def add_float32_slot(self, name: str, shape: Sequence[int]) -> tf.Variable:
        return self.add_variable(tuple(shape), "zeros", "float32", name=name).value

    def build(self, variables: Sequence[Any]) -> None:
        if not self.built:
            super().build(variables)
            self.create_slots(variables)

    def _distributed_tf_update_step(self, strategy: Any, pairs: Any, learning_rate: Any) -> None:
        self.before_update([(strategy.experimental_local_results(g)[0], v) for g, v in pairs])
        super()._distributed_tf_update_step(strategy, pairs, learning_rate)

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        self.update_variable(tf_variable(variable), gradient, learning_rate)

    def step_count(self) -> tf.Tensor:
        return tf.convert_to_tensor(self.iterations)
