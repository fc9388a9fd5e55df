"""One weight update: reduce, accumulate, unscale, then apply everything or nothing."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np
import tensorflow as tf

from ipu_train.batch_config import BatchConfig
from ipu_train.compat import is_ipu_strategy, sum_over_replicas
from ipu_train.compat.poplar import layers_in_several_stages, sdk_accumulation
from ipu_train.normalization.batch_norm import BatchNormIPU
from ipu_train.normalization.carriers import carrier_of
from ipu_train.normalization.recording import taking_care_of
from ipu_train.optimizers import review
from ipu_train.optimizers.accumulation import Accumulator, Contribution, is_overwritten
from ipu_train.optimizers.float16 import widened
from ipu_train.optimizers.loss_scale import (
    MAX_CONSECUTIVE_SKIPS,
    NEVER_FINITE,
    LossScale,
    LossScaleSetting,
    ScaledLossTracker,
    scale_in_force,
)
from ipu_train.optimizers.statistics import Statistics
from ipu_train.optimizers.watch import Watch


@dataclass(frozen=True)
class UpdateOptions:
    """What the `add_*` functions have asked for."""

    loss_scale: LossScaleSetting = None
    batch: BatchConfig | None = None
    accumulates: bool = False
    moves_statistics: bool = False
    bn_momentum: float | None = None
    #: The name of the model whose batch norms `prepare` has made record their moments.
    prepared_model: str | None = None
    needs_model: bool = False


class _Targets(NamedTuple):
    """What one call of `apply` may change."""

    weights: list[Any]
    reached: list[Any]
    sources: list[Any]


class WeightUpdate:
    """The arithmetic and state of a wrapped optimizer, the same for both Keras generations."""

    def __init__(self, optimizer: Any, options: UpdateOptions) -> None:
        self.options = options
        self.batch = options.batch or BatchConfig(gradient_accumulation_count=1)
        self.steps = self.batch.gradient_accumulation_count if options.accumulates else 1
        self.variables: list[Any] = []
        self.state: list[tf.Variable] = []
        self.loss_scale: LossScale | None = None
        self.scaled_losses = ScaledLossTracker()
        #: A `Snapshot` of the optimizer that this one was made from, until `build` restores it.
        self.inherited: Any = None
        self._optimizer = optimizer
        self._accumulator: Accumulator | None = None
        self._watch = self._watch_model()
        self.statistics = Statistics(self.batch, self.steps, options.bn_momentum, self._watch)
        self._reviewed = review.Progress(0, 0, 0)

    def _watch_model(self) -> Watch | None:
        """The engine and the SDK run whole micro-batches, and their forward passes stay pure."""
        model = self._optimizer.trained_model()
        if model is None or not self.options.accumulates or is_ipu_strategy():
            return None
        watch = Watch.of(model)
        watch.serve(self)
        return watch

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
            if self.steps > 1:
                self._accumulator = Accumulator(self.steps, self._add_state)
        return self.loss_scale

    @tf.autograph.experimental.do_not_convert
    def build(self, variables: Sequence[Any]) -> None:
        self.variables = self.variables or list(variables)
        if self._accumulator:
            self._accumulator.build(variables, self.statistics.recorders(variables))
        inherited, self.inherited = self.inherited, None
        if inherited:
            inherited.restore_slots(self._optimizer)

    def completed(self, values: Sequence[Any], expected: int) -> list[Any]:
        """A saved optimizer's values. Release 0.1 had no last one, and counted as if it were 0."""
        lacks_last = self._accumulator is not None and len(values) == expected - 1
        return [*values, np.zeros(())] if lacks_last else list(values)

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        if self.options.loss_scale is None:
            return loss
        self.scaled_losses.note_scaling()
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
        if accumulation.count != self.batch.gradient_accumulation_count:
            warnings.warn(
                f"The SDK is set to accumulate {accumulation.count} micro-batch(es), but the "
                f"BatchConfig has {self.batch.gradient_accumulation_count}. Give both the same.",
                stacklevel=2,
            )
        if not accumulation.sums or accumulation.count == 1:
            return gradients
        return [tf.convert_to_tensor(gradient) / accumulation.count for gradient in gradients]

    @tf.autograph.experimental.do_not_convert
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
        if self.options.needs_model and self._watch is None:
            raise ValueError(
                "This optimizer was loaded or copied without the model that it was prepared for. "
                "Call optimizer = ipu_train.prepare(model, optimizer, batch_config), which keeps "
                "its state, and compile with the result."
            )
        if self._accumulator:
            pairs = self._accumulator.fill_gaps(pairs)
        weights = self.trained([variable for _, variable in pairs])
        pairs = [(None if g is None else self._widened(g), variable) for g, variable in pairs]
        sources, sums = self.statistics.gather(pairs) if self.options.moves_statistics else ([], [])
        reached = [(g, v) for g, v in pairs if g is not None and not carrier_of(v)]
        own = self._weighted(Contribution([g for g, _ in reached], sums, 1.0), reached)
        targets = _Targets(weights, [v for _, v in reached], sources)

        factor = self._unscaling() / self.steps
        if reduce and tf.distribute.has_strategy():
            own, replicas = _over_replicas(own, targets.reached)
            # Keras has divided the loss by `num_replicas_in_sync`, which IPUStrategy puts at 1
            # whatever its replicas. Counting them covers both cases.
            factor *= replica.num_replicas_in_sync / replicas
        elif self.batch.num_replicas > 1 and sources:
            raise ValueError(
                "Batch-norm moments must be pooled over replicas by the optimizer: leave "
                "experimental_aggregate_gradients on, and do not all-reduce them yourself."
            )

        def merged(strategy: tf.distribute.Strategy, *values: Any) -> tf.Operation:
            # Every replica now holds the same values.
            own, factor = tf.nest.map_structure(lambda x: _first_copy(strategy, x), values)

            def finish(total: Contribution) -> tf.Tensor:
                return self._finish(strategy, targets, total, factor)

            if self._accumulator:
                return tf.group(self._accumulator.add(targets.reached, sources, own, finish))
            return tf.group(finish(own))

        return replica.merge_call(merged, args=(own, factor))

    def progress(self) -> review.Progress:
        skipped = self.loss_scale.skipped_updates.numpy() if self.loss_scale else 0
        waiting = self._accumulator.taken.numpy() if self._accumulator else 0
        return review.Progress(int(self._optimizer.iterations.numpy()), int(skipped), int(waiting))

    def on_fit_end(self) -> None:
        """For the `fit` of a model that has no `Watch` to review it."""
        if not (self._watch and self._watch.is_fitting):
            review.review_fit(self, self._reviewed, batch_sizes=())
        self._reviewed = self.progress()

    def _widened(self, gradient: Any) -> Any:
        """A sparse gradient stays so where nothing is added to it, as some rules then differ."""
        is_alone = self.steps == 1 and not tf.distribute.has_strategy()
        if isinstance(gradient, tf.IndexedSlices) and is_alone:
            return _with_values(gradient, widened)
        return widened(gradient)

    def _weighted(self, own: Contribution, pairs: Sequence[tuple[Any, Any]]) -> Contribution:
        """Makes a short micro-batch count by its share of the examples."""
        if self._watch is None or self.batch.num_micro_batches_per_weight_update == 1:
            return own
        weight = self._watch.weight(self.batch.micro_batch_size)
        gradients = [
            # The gradients of an empty micro-batch may be NaN.
            g if is_overwritten(v) else tf.math.multiply_no_nan(g, tf.cast(weight, g.dtype))
            for g, v in pairs
        ]
        return Contribution(gradients, own.sums, weight)

    def _finish(
        self, strategy: tf.distribute.Strategy, targets: _Targets, total: Contribution, factor: Any
    ) -> tf.Tensor:
        gradients = total.gradients
        if not isinstance(total.weight, float):
            factor = tf.math.divide_no_nan(factor, total.weight)
        if not isinstance(factor, float) or factor != 1:
            gradients = [
                g if is_overwritten(v) else _with_values(g, lambda x: x * tf.cast(factor, x.dtype))
                for g, v in zip(gradients, targets.reached)
            ]
        values = [getattr(x, "values", x) for x in tf.nest.flatten([gradients, total.sums])]
        finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(x)) for x in values])

        def commit() -> bool:
            # The base optimizer gets to warn of the weights that have no gradient.
            by_weight = {id(v): g for g, v in zip(gradients, targets.reached)}
            given = [by_weight.get(id(weight)) for weight in targets.weights]
            with taking_care_of(self.statistics.recorders(targets.weights)):
                strategy.extended.call_for_each_replica(
                    lambda: self._optimizer.apply_base_update(given, targets.weights)
                )
            self.statistics.commit(targets.sources, total.sums)
            return True

        def skip() -> bool:
            self.statistics.drop(targets.sources, total.sums)
            skips = self.create_scalars().consecutive_skips + 1
            tf.debugging.Assert(skips < MAX_CONSECUTIVE_SKIPS, [NEVER_FINITE])
            return False

        if is_ipu_strategy(strategy):
            statistics = [x for y in targets.sources for x in (y.moving_mean, y.moving_variance)]
            written = [*targets.reached, *self._optimizer.base_state(), *statistics]
            _keep_only_if(finite, written, commit)
        else:
            tf.cond(finite, commit, skip)
        self.create_scalars().record(finite)
        return finite

    def _unscaling(self) -> Any:
        if self.options.loss_scale is None:
            return 1.0
        is_scaled, was_unscaled = self.scaled_losses.note_applying()
        if is_scaled:
            return 1.0 if was_unscaled else 1 / self.create_scalars().scale
        warnings.warn(
            "This step does not call optimizer.scale_loss(loss), so it trains without loss "
            "scaling. Take the gradients of the scaled loss; the optimizer unscales them.",
            stacklevel=2,
        )
        return 1.0

    def _check_strategy(self, strategy: tf.distribute.Strategy) -> None:
        replicas = strategy.num_replicas_in_sync
        if is_ipu_strategy(strategy):
            if self.steps > 1:
                raise ValueError(
                    "On an IPU the SDK accumulates: drop add_gradient_accumulation_to_optimizer, "
                    "and call model.set_gradient_accumulation_options(count, 'running_mean')."
                )
            if replicas == 1:  # IPUStrategy does not know its replicas.
                return
        if self.options.batch and self.batch.num_replicas != replicas:
            raise ValueError(
                f"The BatchConfig has num_replicas={self.batch.num_replicas}, but the "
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


def _over_replicas(own: Contribution, variables: Sequence[Any]) -> tuple[Contribution, tf.Tensor]:
    """The sums of gradients and moments, with the mean weight, and the number of replicas."""
    replica = tf.distribute.get_replica_context()

    def in_own_row(gradient: tf.Tensor) -> tf.Tensor:
        # There is no all-reduce for a maximum.
        row = tf.one_hot(replica.replica_id_in_sync_group, replica.num_replicas_in_sync)
        return tf.tensordot(tf.cast(row, gradient.dtype), gradient, axes=0)

    overwritten = [is_overwritten(variable) for variable in variables]
    gradients = [in_own_row(g) if by_row else g for g, by_row in zip(own.gradients, overwritten)]
    weights = [] if isinstance(own.weight, float) else [own.weight]
    parts = [tf.ones(()), gradients, own.sums, weights]
    summed = sum_over_replicas(tf.nest.flatten(parts))
    replicas, gradients, sums, weights = tf.nest.pack_sequence_as(parts, summed)
    gradients = [tf.reduce_max(g, 0) if by_row else g for g, by_row in zip(gradients, overwritten)]
    return Contribution(gradients, sums, weights[0] / replicas if weights else 1.0), replicas


def _with_values(gradient: Any, change: Callable[[tf.Tensor], tf.Tensor]) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(change(gradient.values), gradient.indices, gradient.dense_shape)
    return change(gradient)
