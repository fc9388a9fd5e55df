"""The methods through which Keras 2.6 and the Poplar SDK call our optimizers."""

from __future__ import annotations

from typing import Iterable, Sequence

import numpy as np
import tensorflow as tf

from ipu_train.compat.backends import GradientPairs
from ipu_train.compat.common import TWO_LOSS_SCALES, keras


class Keras2WrapperHooks(keras.optimizers.Optimizer):
    """Routes Keras 2.6's optimizer calls, and the SDK's, to `self.weight_update`, a `WeightUpdate`.

    The SDK refuses an optimizer that overrides `minimize`.
    """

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
        """Returns the base optimizer's variables, without ours."""
        return list(super().weights)

    def variables(self) -> list[tf.Variable]:
        return self.weights

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        super().set_weights(self.weight_update.completed(weights, len(self.weights)))

    def get_scaled_loss(self, loss: tf.Tensor) -> tf.Tensor:
        """Scales the loss, for a step that was written for `LossScaleOptimizer`."""
        return self.weight_update.scale_loss(loss)

    def get_unscaled_gradients(self, grads: Sequence[tf.Tensor | None]) -> list[tf.Tensor | None]:
        self.weight_update.scaled_losses.note_unscaling()
        scale = self.loss_scale
        return [
            g if g is None else tf.convert_to_tensor(g) / tf.cast(scale, g.dtype) for g in grads
        ]

    def build(self, variables: Sequence[tf.Variable]) -> None:
        with tf.init_scope():
            self._create_all_weights(variables)

    def _create_all_weights(self, var_list: Sequence[tf.Variable]) -> None:
        self.weight_update.create_scalars()
        super()._create_all_weights(self.weight_update.trained(var_list))
        self.weight_update.build(var_list)

    def _transform_loss(self, loss: tf.Tensor) -> tf.Tensor:
        hooks = self.weight_update.hooks
        loss = super()._transform_loss(loss)
        # This generation's models have no `compute_loss` to do so in.
        if hooks and hooks.is_fitting and type(hooks.model).train_step is keras.Model.train_step:
            loss = hooks.with_penalties_shared(loss)
        return self.weight_update.scale_loss(loss)

    def get_gradients(self, loss: tf.Tensor, params: object) -> list[tf.Tensor]:
        """Returns the scaled loss's gradients to the SDK, with zeros for unused statistics."""
        variables = tf.nest.flatten(params)
        gradients = tf.gradients(self.weight_update.scale_loss(loss), variables)
        unreached = [v for g, v in zip(gradients, variables) if g is None]
        if unused := self.weight_update.trained(unreached):
            raise ValueError(f"{unused[0].name} has no gradient: the loss does not depend on it.")
        filled = [
            tf.zeros(v.shape, v.dtype) if g is None else g for g, v in zip(gradients, variables)
        ]
        return self.weight_update.for_sdk_accumulation(filled)

    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[tf.Tensor | None, tf.Variable]],
        name: str | None = None,
        experimental_aggregate_gradients: bool = True,
    ) -> tf.Operation:
        pairs = list(grads_and_vars)
        self.build([variable for _, variable in pairs])
        return self.weight_update.apply(pairs, reduce=experimental_aggregate_gradients)

    def apply_rule(self, gradients: Sequence[tf.Tensor], variables: Sequence[tf.Variable]) -> None:
        """Takes one step of the base optimizer, with gradients that are reduced already."""
        pairs = [(g, v) for g, v in zip(gradients, variables) if g is not None]
        if not isinstance(self, Keras2RuleHooks):
            pairs = [(tf.cast(g, v.dtype), v) for g, v in pairs]
        if pairs:
            super().apply_gradients(pairs, experimental_aggregate_gradients=False)
        else:
            self.iterations.assign_add(1)


class Keras2PenaltyHooks(keras.optimizers.Optimizer):
    """Passes each gradient, once clipped, through `self.penalized`."""

    def _transform_gradients(self, grads_and_vars: GradientPairs) -> GradientPairs:
        pairs = super()._transform_gradients(grads_and_vars)
        return [(self.penalized(gradient, variable), variable) for gradient, variable in pairs]


class Keras2RuleHooks(keras.optimizers.Optimizer):
    """Routes Keras 2.6's optimizer calls to a `RuleOptimizer`."""

    _HAS_AGGREGATE_GRAD = True

    def __init__(self, learning_rate: object, name: str | None = None, **kwargs: object) -> None:
        super().__init__(name or type(self).__name__, **kwargs)
        self._set_hyper("learning_rate", learning_rate)

    def add_float32_slot(self, name: str, shape: Sequence[int]) -> tf.Variable:
        # `add_slot` would give a float16 weight float16 state, in which squares underflow.
        with self._distribution_strategy_scope():
            slot = self.add_weight(name, shape, tf.float32, "zeros", trainable=False)
        self._weights.append(slot)
        return slot

    def _create_slots(self, var_list: Sequence[tf.Variable]) -> None:
        self.create_slots(var_list)

    def _transform_gradients(self, grads_and_vars: GradientPairs) -> GradientPairs:
        pairs = list(super()._transform_gradients(grads_and_vars))
        self.before_update(pairs)
        return pairs

    def _resource_apply_dense(
        self, grad: tf.Tensor, var: tf.Variable, apply_state: object = None
    ) -> tf.Operation:
        return self.update_variable(var, grad, self._decayed_lr(tf.float32))

    def _resource_apply_sparse(
        self, grad: tf.Tensor, var: tf.Variable, indices: tf.Tensor, apply_state: object = None
    ) -> tf.Operation:
        return self._resource_apply_dense(tf.IndexedSlices(grad, indices, tf.shape(var)), var)

    def get_config(self) -> dict[str, object]:
        learning_rate = self._serialize_hyperparameter("learning_rate")
        return {**super().get_config(), "learning_rate": learning_rate}
