"""The methods through which Keras 3 calls our optimizers."""

from __future__ import annotations

from typing import Mapping, MutableMapping, Sequence

import numpy as np
from keras.src.utils.naming import auto_name, to_snake_case

from ipu_train.compat.backends import Array, GradientPairs, Variable, backend
from ipu_train.compat.common import TWO_LOSS_SCALES, keras
from ipu_train.lazy import tf


class Keras3WrapperHooks(keras.optimizers.Optimizer):
    """Routes Keras 3's optimizer calls to `self.weight_update`, a `WeightUpdate`."""

    built: bool

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        if self.name.startswith(to_snake_case(type(self).__name__)) and not kwargs.get("name"):
            self.name: str = auto_name(self._base.__name__)

    def __setattr__(self, name: str, value: object) -> None:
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
    def variables(self) -> list[Variable]:
        """The optimizer's state. Ours is left out if it only counts skipped updates."""
        update = self.weight_update
        if update.options.loss_scale is not None or update.steps > 1 or backend.is_stateless:
            return super().variables
        return self.base_state()

    def base_state(self) -> list[Variable]:
        """Returns the base optimizer's variables, without ours."""
        added = set(map(id, self.weight_update.state))
        return [x for x in super().variables if id(backend.variable(x)) not in added]

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        if not (self.built and self._assign_all(weights)):
            super().set_weights(weights)

    def save_own_variables(self, store: MutableMapping[str, np.ndarray]) -> None:
        for index, variable in enumerate(super().variables):
            store[str(index)] = self.weight_update.to_file(backend.variable(variable))

    def load_own_variables(self, store: Mapping[str, np.ndarray]) -> None:
        if not self._assign_all([store[str(index)] for index in range(len(store.keys()))], True):
            super().load_own_variables(store)

    def _assign_all(self, values: Sequence[np.ndarray], is_file: bool = False) -> bool:
        """Assigns the state of a wrapped or a plain optimizer. Returns whether it fitted."""
        everything = super().variables
        for variables, given in (
            (everything, self.weight_update.completed(values, len(everything))),
            (self.base_state(), values),
        ):
            if [tuple(x.shape) for x in variables] == [np.shape(x) for x in given]:
                for variable, value in zip(variables, given):
                    own = backend.variable(variable)
                    variable.assign(self.weight_update.from_file(own, value) if is_file else value)
                return True
        return False

    def build(self, variables: Sequence[Variable]) -> None:
        if not self.built:
            self.weight_update.create_scalars()
            super().build(self.weight_update.trained(variables))
            self.weight_update.build(variables)

    @backend.untraced
    def apply(
        self, grads: Sequence[Array | None], trainable_variables: Sequence[Variable] | None = None
    ) -> None:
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

    def apply_rule(self, gradients: Sequence[Array], variables: Sequence[Variable]) -> None:
        """Takes one step of the base optimizer, with gradients that are reduced already."""
        if any(gradient is not None for gradient in gradients):
            super().apply(list(gradients), list(variables))
        else:
            self._iterations.assign_add(1)

    def _all_reduce_sum_gradients(self, grads_and_vars: GradientPairs) -> GradientPairs:
        return grads_and_vars  # Reduced already, ahead of clipping.

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        if self._iterations._value is None:  # On JAX, the first step has raised an error.
            return
        # Until the first update, the averages that would replace the weights are zeros.
        if self.iterations.numpy() > 0:
            super().finalize_variable_values(self.weight_update.trained(var_list))
        self.weight_update.on_fit_end()


class Keras3PenaltyHooks(keras.optimizers.Optimizer):
    """Passes each gradient, once clipped and reduced, through `self.penalized`."""

    def _backend_update_step(
        self, grads: list[Array], variables: list[Variable], learning_rate: Array
    ) -> None:
        if keras.backend.backend() != "tensorflow":  # There, this comes ahead of the all-reduce.
            grads = list(map(self.penalized, grads, variables))
        super()._backend_update_step(grads, variables, learning_rate)

    def _distributed_tf_update_step(
        self, strategy: tf.distribute.Strategy, pairs: GradientPairs, learning_rate: Array
    ) -> None:
        # Every replica holds the same gradient by now.
        pairs = [
            (self.penalized(strategy.experimental_local_results(g)[0], v), v) for g, v in pairs
        ]
        super()._distributed_tf_update_step(strategy, pairs, learning_rate)


class Keras3RuleHooks(keras.optimizers.Optimizer):
    """Routes Keras 3's optimizer calls to a `RuleOptimizer`."""

    def add_float32_slot(self, name: str, shape: Sequence[int]) -> tf.Variable:
        return self.add_variable(tuple(shape), "zeros", "float32", name=name).value

    def build(self, variables: Sequence[Variable]) -> None:
        if not self.built:
            super().build(variables)
            self.create_slots(variables)

    def _distributed_tf_update_step(
        self, strategy: tf.distribute.Strategy, pairs: GradientPairs, learning_rate: Array
    ) -> None:
        self.before_update([(strategy.experimental_local_results(g)[0], v) for g, v in pairs])
        super()._distributed_tf_update_step(strategy, pairs, learning_rate)

    def update_step(self, gradient: Array, variable: Variable, learning_rate: Array) -> None:
        self.update_variable(backend.variable(variable), gradient, learning_rate)
