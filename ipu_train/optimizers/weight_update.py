"""One weight update: reduce, accumulate, unscale, then apply everything or nothing."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any, Callable, Sequence

import numpy as np
import tensorflow as tf

from ipu_train.batch_config import BatchConfig
from ipu_train.compat import is_ipu_strategy, keras_api, sum_over_replicas
from ipu_train.compat.poplar import layers_in_several_stages, sdk_accumulation
from ipu_train.normalization import pooling
from ipu_train.normalization.batch_norm import BatchNormIPU
from ipu_train.normalization.carriers import carrier_of
from ipu_train.normalization.pooling import Shifted
from ipu_train.optimizers.accumulation import Accumulator
from ipu_train.optimizers.float16 import widened
from ipu_train.optimizers.loss_scale import (
    MAX_CONSECUTIVE_SKIPS,
    NEVER_FINITE,
    LossScale,
    LossScaleSetting,
    ScaledLossTracker,
    scale_in_force,
)


@dataclass(frozen=True)
class UpdateOptions:
    """What the `add_*` functions have asked for."""

    loss_scale: LossScaleSetting = None
    batch: BatchConfig | None = None
    accumulates: bool = False
    moves_statistics: bool = False
    bn_momentum: float | None = None


class WeightUpdate:
    """The arithmetic and state of a wrapped optimizer, the same for both Keras generations."""

    def __init__(self, optimizer: Any, options: UpdateOptions) -> None:
        self.options = options
        self.variables: list[Any] = []
        self.state: list[tf.Variable] = []
        self.loss_scale: LossScale | None = None
        self._optimizer = optimizer
        self._batch = options.batch or BatchConfig(gradient_accumulation_count=1)
        self._steps = self._batch.gradient_accumulation_count if options.accumulates else 1
        self._accumulator: Accumulator | None = None
        self._scaled_losses = ScaledLossTracker()
        self._momentum_of_new_layers: float | None = None

    def trained(self, variables: Sequence[Any]) -> list[Any]:
        """The variables that the base optimizer gets to see."""
        carriers = [carrier_of(variable) for variable in variables]
        for carrier in carriers:
            if carrier and not self.options.moves_statistics:
                raise carrier.missing_wrapper()
        return [variable for variable, carrier in zip(variables, carriers) if not carrier]

    def create_scalars(self) -> LossScale:
        if self.loss_scale is None:
            self.loss_scale = LossScale(self.options.loss_scale, self._add_state)
            if self._steps > 1:
                self._accumulator = Accumulator(self._steps, self._add_state)
        return self.loss_scale

    def build(self, variables: Sequence[Any]) -> None:
        self.variables = self.variables or list(variables)
        if self._accumulator:
            self._accumulator.build(variables)

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        if self.options.loss_scale is None:
            return loss
        self._scaled_losses.note_scaling()
        loss, scale = widened(loss), self.create_scalars().scale
        if is_ipu_strategy():  # The gradient of a pipeline stage can capture no variable.
            scale = tf.convert_to_tensor(scale)
        scale_in_force.note(scale)
        return loss * tf.cast(scale, loss.dtype)

    def for_sdk_accumulation(self, gradients: list[tf.Tensor]) -> list[tf.Tensor]:
        """Checks how the SDK is set up, and divides the gradients if it is about to sum them.

        Each of the SDK's setters puts its reduction back to a sum, unless it is told otherwise.
        """
        model = self._optimizer.trained_model()
        accumulation = sdk_accumulation(model)
        if accumulation is None:
            return gradients
        self._check_strategy(tf.distribute.get_strategy())
        for layer in layers_in_several_stages(model):
            if isinstance(layer, BatchNormIPU) and layer.trainable:
                raise ValueError(
                    f"Layer {layer.name!r} is called in several pipeline stages, so its calls "
                    "cannot be pooled. Put them in one stage, or give each call its own layer."
                )
        if accumulation.count != self._batch.gradient_accumulation_count:
            warnings.warn(
                f"The SDK is set to accumulate {accumulation.count} micro-batch(es), but the "
                f"BatchConfig has {self._batch.gradient_accumulation_count}. Give both the same.",
                stacklevel=2,
            )
        if not accumulation.sums or accumulation.count == 1:
            return gradients
        return [tf.convert_to_tensor(gradient) / accumulation.count for gradient in gradients]

    def apply(self, pairs: Sequence[tuple[Any, Any]], reduce: bool = True) -> tf.Operation:
        """Takes one replica's gradients of one micro-batch, or of their mean."""
        replica = tf.distribute.get_replica_context()
        if replica is None:
            raise RuntimeError(
                "Apply gradients inside strategy.run, not in a cross-replica context."
            )
        self._check_strategy(replica.strategy)
        if all(gradient is None for gradient, _ in pairs):
            raise ValueError("No gradients provided for any variable.")
        if self._accumulator:
            pairs = self._accumulator.fill_gaps(pairs)
        pairs = [
            (widened(gradient), variable) for gradient, variable in pairs if gradient is not None
        ]
        weights = self.trained([variable for _, variable in pairs])
        gradients = [gradient for gradient, variable in pairs if not carrier_of(variable)]
        layers, sums = self._moment_sums(pairs)

        factor = self._unscaling() / self._steps
        if reduce and tf.distribute.has_strategy():
            # Keras has divided the loss by `num_replicas_in_sync`, which IPUStrategy puts at 1
            # whatever its replicas. Counting them covers both cases.
            summed = sum_over_replicas([tf.ones(()), *tf.nest.flatten([gradients, sums])])
            gradients, sums = tf.nest.pack_sequence_as([gradients, sums], summed[1:])
            factor *= replica.num_replicas_in_sync / summed[0]
        elif layers and self._batch.num_replicas > 1:
            raise ValueError(
                "Batch-norm moments must be pooled over replicas by the optimizer: leave "
                "experimental_aggregate_gradients on, and do not all-reduce them yourself."
            )

        def merged(strategy: tf.distribute.Strategy, *values: Any) -> tf.Operation:
            # Every replica now holds the same values.
            first = tf.nest.map_structure(lambda x: _first_copy(strategy, x), values)
            return tf.group(self._advance(strategy, weights, layers, *first))

        return replica.merge_call(merged, args=(gradients, sums, factor))

    def review_training(self) -> None:
        """Reports, at the end of `fit`, what a compiled step cannot."""
        if self.loss_scale and self.loss_scale.consecutive_skips.numpy() >= MAX_CONSECUTIVE_SKIPS:
            raise FloatingPointError(NEVER_FINITE)
        updates = int(self._optimizer.iterations.numpy())
        notice = pooling.stale_statistics_notice(self._momentum_of_new_layers or 0.0, updates)
        if notice and updates:
            remedy = "Call ipu_train.recalibrate(model, batches), or lower the momentum."
            warnings.warn(f"{notice} {remedy}", stacklevel=2)

    def _advance(
        self,
        strategy: tf.distribute.Strategy,
        weights: list[Any],
        layers: list[Any],
        gradients: list[tf.Tensor],
        sums: list[Shifted],
        factor: Any,
    ) -> tf.Tensor:
        def finish(gradients: list[tf.Tensor], sums: list[Shifted]) -> tf.Tensor:
            if not isinstance(factor, float) or factor != 1:
                gradients = [gradient * tf.cast(factor, gradient.dtype) for gradient in gradients]
            values = tf.nest.flatten([gradients, sums])
            finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(x)) for x in values])
            if is_ipu_strategy(strategy):
                statistics = [x for y in layers for x in (y.moving_mean, y.moving_variance)]
                written = [*weights, *self._optimizer.base_state(), *statistics]
                _keep_only_if(finite, written, lambda: commit(gradients, sums))
            else:
                tf.cond(finite, lambda: commit(gradients, sums), self._skip)
            self.create_scalars().record(finite)
            return finite

        def commit(gradients: list[tf.Tensor], sums: list[Shifted]) -> bool:
            strategy.extended.call_for_each_replica(
                lambda: self._optimizer.apply_base_update(gradients, weights)
            )
            # Micro-batches that were averaged before they reached us count too.
            averaged = self._batch.gradient_accumulation_count // self._steps
            for layer, layer_sums in zip(layers, sums):
                pooled = pooling.from_sums(layer_sums, tf.convert_to_tensor(layer.moving_mean))
                pooled = pooled._replace(count=pooled.count * averaged)
                layer.move_statistics(pooled, self._momentum(layer))
            return True

        if self._accumulator:
            return self._accumulator.add(weights, layers, gradients, sums, when_full=finish)
        return finish(gradients, sums)

    def _skip(self) -> bool:
        skips = self.create_scalars().consecutive_skips + 1
        tf.debugging.Assert(skips < MAX_CONSECUTIVE_SKIPS, [NEVER_FINITE])
        return False

    def _moment_sums(self, pairs: Sequence[tuple[Any, Any]]) -> tuple[list[Any], list[Shifted]]:
        found: dict[int, tuple[Any, dict[bool, tf.Tensor]]] = {}
        for gradient, variable in pairs:
            carrier = carrier_of(variable)
            if carrier:
                found.setdefault(id(carrier.layer), (carrier.layer, {}))[1][carrier.is_mean] = (
                    gradient
                )
        layers, sums = [], []
        for layer, moments in found.values():
            if len(moments) != 2:
                raise ValueError(
                    f"Pass both moving statistics of layer {layer.name!r}, or neither."
                )
            count = layer.micro_batch_count(self._batch.micro_batch_size)
            layers.append(layer)
            sums.append(pooling.to_sums(Shifted(moments[True], moments[False], count)))
        if self._momentum_of_new_layers is None:
            momenta = [self._momentum(layer) for layer in layers if _is_untrained(layer)]
            self._momentum_of_new_layers = max(momenta, default=0.0)
        return layers, sums

    def _momentum(self, layer: Any) -> float:
        return layer.momentum if self.options.bn_momentum is None else self.options.bn_momentum

    def _unscaling(self) -> Any:
        if self.options.loss_scale is None:
            return 1.0
        if self._scaled_losses.note_applying():
            return 1 / self.create_scalars().scale
        warnings.warn(
            "This step does not call optimizer.scale_loss(loss), so it trains without loss "
            "scaling. Take the gradients of the scaled loss; the optimizer unscales them.",
            stacklevel=2,
        )
        return 1.0

    def _check_strategy(self, strategy: tf.distribute.Strategy) -> None:
        replicas = strategy.num_replicas_in_sync
        if is_ipu_strategy(strategy):
            if self._steps > 1:
                raise ValueError(
                    "On an IPU the SDK accumulates: drop add_gradient_accumulation_to_optimizer, "
                    "and call model.set_gradient_accumulation_options(count, 'running_mean')."
                )
            if replicas == 1:  # IPUStrategy does not know its replicas.
                return
        if self.options.batch and self._batch.num_replicas != replicas:
            raise ValueError(
                f"The BatchConfig has num_replicas={self._batch.num_replicas}, but the "
                f"strategy runs {replicas}. Pass num_replicas=strategy.num_replicas_in_sync, and "
                "keep the global batch through gradient_accumulation_count."
            )

    def _add_state(self, name: str, shape: Sequence[int], dtype: str, value: float) -> tf.Variable:
        self.state.append(self._optimizer.add_state(name, shape, dtype, value))
        return self.state[-1]


def _keep_only_if(
    condition: tf.Tensor, variables: Sequence[tf.Variable], update: Callable[[], Any]
) -> None:
    """Runs `update` in any case, then selects each variable's new or old value.

    Poplar copies every input and output of a conditional, which for the weights and their state
    can take half a chip. A selection is elementwise, like the update itself.
    """
    before = [tf.identity(variable) for variable in variables]
    update()
    for variable, old in zip(variables, before):
        variable.assign(tf.where(condition, variable, old))


def _first_copy(strategy: tf.distribute.Strategy, value: Any) -> Any:
    return value if isinstance(value, float) else strategy.experimental_local_results(value)[0]


def _is_untrained(layer: Any) -> bool:
    with tf.init_scope():
        return not np.any(keras_api.tf_variable(layer.moving_mean).numpy())
