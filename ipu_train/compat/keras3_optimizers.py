"""Keras 3's side of the seam, for optimizers."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
from keras.src.utils.naming import auto_name, to_snake_case

from ipu_train.compat.backends import Array, Variable, backend
from ipu_train.compat.common import TWO_LOSS_SCALES, keras
from ipu_train.lazy import tf

_BOOKKEEPING = {
    *("built", "_lock", "_tracked", "_variables", "_learning_rate", "_var_to_optimizer_idx"),
    *("_trainable_variables", "_trainable_variables_indices", "_weight_decay_by_var_key"),
    *("_inner_optimizers", "_optimizer_map", "_update_uid", "loss_scale_factor"),
}


def live_config(optimizer: keras.optimizers.Optimizer) -> dict[str, Any]:
    """The config, but with a schedule as the object itself, which may have no config.

    A `MultiOptimizer`'s parts stay themselves too, as programs set their learning rates.
    """
    if is_several(optimizer):
        names = ("loss_scale_factor", "name")
        return {
            "optimizer_map": optimizer._optimizer_map,
            **{x: getattr(optimizer, x) for x in names},
        }
    schedule = optimizer._learning_rate
    if not callable(schedule):
        return optimizer.get_config()
    optimizer._learning_rate = 0.0
    try:
        return {**optimizer.get_config(), "learning_rate": schedule}
    finally:
        optimizer._learning_rate = schedule


def from_live_config(kind: Any, config: dict[str, Any]) -> keras.optimizers.Optimizer:
    return kind(**config) if "optimizer_map" in config else kind.from_config(config)


def settings_outside_config(optimizer: keras.optimizers.Optimizer) -> dict[str, Any]:
    """Its attributes, less those in which Keras keeps track of its variables."""
    return {k: v for k, v in vars(optimizer).items() if k not in _BOOKKEEPING and "_self_" not in k}


def base_variables(optimizer: keras.optimizers.Optimizer) -> list[Any]:
    """Its state, less what our wrappers add."""
    added = set(map(id, optimizer.weight_update.state)) if hasattr(optimizer, "_base") else ()
    return [x for x in optimizer.variables if id(backend.variable(x)) not in added]


def trained_keys(optimizer: keras.optimizers.Optimizer) -> list[str]:
    """Those of the variables that it was built for, in order."""
    return [backend.key(x) for x in optimizer._trainable_variables]


def averages(optimizer: keras.optimizers.Optimizer) -> list[tuple[Any, Any]]:
    """Each moving average that `use_ema` keeps, with its weight."""
    kept = getattr(optimizer, "_model_variables_moving_average", ())
    return [pair for pair in zip(kept, optimizer._trainable_variables) if pair[0] is not None]


def is_several(optimizer: Any) -> bool:
    """Whether it hands each variable to one of several optimizers."""
    return isinstance(optimizer, keras.optimizers.MultiOptimizer)


class WrapperHooks(keras.optimizers.Optimizer):
    """Routes Keras 3's optimizer calls to `self.weight_update`, a `WeightUpdate`."""

    weight_update: Any
    built: bool

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.name.startswith(to_snake_case(type(self).__name__)) and not kwargs.get("name"):
            self.name: str = auto_name(self._base.__name__)

    def __setattr__(self, name: str, value: Any) -> None:
        # These two set it on the optimizers that they wrap.
        if name == "loss_scale_factor" and hasattr(self, "weight_update"):
            raise ValueError(
                TWO_LOSS_SCALES.format(other="Keras's LossScaleOptimizer or MultiOptimizer")
                + " Wrap a MultiOptimizer as a whole, and not its parts."
            )
        super().__setattr__(name, value)

    def add_state(self, name: str, shape: Sequence[int], dtype: str, value: float) -> Variable:
        initializer = keras.initializers.Constant(value)
        return backend.variable(self.add_variable(tuple(shape), initializer, dtype, name=name))

    @property
    def variables(self) -> list[Any]:
        """The base optimizer's alone, if we have only the count of skipped updates to add."""
        update, variables = self.weight_update, super().variables
        if update.options.loss_scale is not None or update.steps > 1 or backend.is_stateless:
            return variables
        added = set(map(id, update.state))
        return [x for x in variables if id(backend.variable(x)) not in added]

    def set_weights(self, weights: Sequence[Any]) -> None:
        if not (self.built and self._assign_all(weights)):
            super().set_weights(weights)

    def save_own_variables(self, store: Any) -> None:
        for index, variable in enumerate(super().variables):
            store[str(index)] = self.weight_update.to_file(backend.variable(variable))

    def load_own_variables(self, store: Any) -> None:
        if not self._assign_all([store[str(index)] for index in range(len(store.keys()))], True):
            super().load_own_variables(store)

    def _assign_all(self, values: Sequence[Any], is_file: bool = False) -> bool:
        """Takes the state of a wrapped optimizer, or of a plain one."""
        everything = super().variables
        for variables, given in (
            (everything, self.weight_update.completed(values, len(everything))),
            (base_variables(self), values),
        ):
            if [tuple(x.shape) for x in variables] == [np.shape(x) for x in given]:
                for variable, value in zip(variables, given):
                    own = backend.variable(variable)
                    variable.assign(self.weight_update.from_file(own, value) if is_file else value)
                return True
        return False

    def build(self, variables: Sequence[Any]) -> None:
        if not self.built:
            self.weight_update.create_scalars()
            super().build(self.weight_update.trained(variables))
            self.weight_update.build(variables)

    @backend.untraced
    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        if not len(grads):
            return
        if trainable_variables is None and not self.built:
            raise ValueError("Call build(variables) first, or pass the variables to apply().")
        variables = list(
            self.weight_update.variables if trainable_variables is None else trainable_variables
        )
        if len(grads) != len(variables):
            raise ValueError(f"Got {len(grads)} gradients for {len(variables)} variables.")
        if not self.built:
            with keras.name_scope(self.name):
                self.build(variables)
            self.built = True
        self._check_variables_are_known(self.weight_update.trained(variables))
        self.weight_update.apply(list(zip(grads, variables)))

    def apply_rule(self, gradients: Sequence[Array], variables: Sequence[Any]) -> None:
        if any(gradient is not None for gradient in gradients):
            super().apply(list(gradients), list(variables))
        else:
            self._iterations.assign_add(1)

    def _all_reduce_sum_gradients(self, grads_and_vars: Any) -> Any:
        return grads_and_vars  # Reduced already, ahead of clipping.

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        if self._iterations._value is None:  # On JAX, the first step has raised an error.
            return
        # Until the first update, the averages that would replace the weights are zeros.
        if self.iterations.numpy() > 0:
            super().finalize_variable_values(self.weight_update.trained(var_list))
        self.weight_update.review.on_fit_end()


class _PenaltyHooks(keras.optimizers.Optimizer):
    """Passes each gradient, once clipped and reduced, through `self.penalized`."""

    def _backend_update_step(self, grads: Any, variables: Any, learning_rate: Any) -> None:
        if keras.backend.backend() != "tensorflow":  # There, this comes ahead of the all-reduce.
            grads = list(map(self.penalized, grads, variables))
        super()._backend_update_step(grads, variables, learning_rate)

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
        self.update_variable(backend.variable(variable), gradient, learning_rate)

    def step_count(self) -> tf.Tensor:
        return tf.convert_to_tensor(self.iterations)
