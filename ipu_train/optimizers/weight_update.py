"""Runs `update` for a wrapped optimizer: reads its state from variables, and writes it back."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Sequence

import numpy as np

from ipu_train.batch_config import BatchConfig
from ipu_train.compat import (
    Array,
    GradientPairs,
    Variable,
    backend,
    is_ipu_strategy,
    keras_api,
    ops,
    optimizer_api,
    tree,
)
from ipu_train.compat.poplar import sdk_accumulation
from ipu_train.normalization import carriers, pooling, recording
from ipu_train.normalization.carriers import carrier_of
from ipu_train.normalization.pooling import MomentSource
from ipu_train.normalization.recording import Recorder, recorder_behind, recorder_of, taking_care_of
from ipu_train.optimizers import distributed, loss_scale, update
from ipu_train.optimizers.accumulation import Accumulator
from ipu_train.optimizers.hooks import ModelHooks, has_summed_loss
from ipu_train.optimizers.options import UpdateOptions
from ipu_train.optimizers.review import FitReview, UpdateCounts
from ipu_train.optimizers.snapshot import Snapshot
from ipu_train.optimizers.update import LossScale, MicroBatch, UpdateSettings, UpdateState

_REPEATED_PENALTIES = (
    "The loss is a sum over examples, so {} the model's regularizers and other penalties would "
    "count once for each micro-batch, instead of once an update. {}"
)


class WeightUpdate:
    """Holds the state that a wrapped optimizer adds to its base, and steps it by `update`."""

    def __init__(self, optimizer: optimizer_api.WrapperHooks, options: UpdateOptions) -> None:
        self.optimizer = optimizer
        self.options = options
        self.batch = options.batch or BatchConfig(gradient_accumulation_count=1)
        self.steps = self.batch.gradient_accumulation_count if options.accumulates else 1
        #: The variables that it was built for, and its own, in the order of saved files.
        self.variables: list[Variable] = []
        self.state: list[Variable] = []
        self.loss_scale: LossScale | None = None
        self.accumulator: Accumulator | None = None
        self.scaled_losses = loss_scale.ScaledLossTracker(options.loss_scale)
        #: The optimizer that this one was made from, until `build` restores its slots.
        self.inherited: Snapshot | None = None
        self.review = FitReview(options, self.batch, self.steps, self.counts)
        self.hooks: ModelHooks | None = None
        model = optimizer.trained_model()
        if model is not None and not is_ipu_strategy():
            carriers.open_moments_buffers(model)
            if options.accumulates:
                self.hooks = ModelHooks.of(model)
                self.hooks.register(self.review)

    def trained(self, variables: Sequence[Variable]) -> list[Variable]:
        """Returns the variables that the base optimizer steps: all but the moving statistics."""
        found = [carrier_of(variable) for variable in variables]
        for carrier in found:
            if carrier and not self.options.moves_statistics:
                raise carrier.missing_wrapper()
        return [variable for variable, carrier in zip(variables, found) if not carrier]

    def create_scalars(self) -> LossScale:
        if self.loss_scale is None:
            scale = loss_scale.initial_scale(self.options.loss_scale)
            self.loss_scale = LossScale(
                self._add_state("loss_scale", (), "float32", scale),
                *(self._add_state(x, (), backend.widest_integer, 0) for x in LossScale._fields[1:]),
            )
            if self.steps > 1:
                self.accumulator = Accumulator(self._add_state)
        return self.loss_scale

    @backend.untraced
    def build(self, variables: Sequence[Variable]) -> None:
        self.variables = self.variables or list(variables)
        recorders = self._recorders(variables)
        if self.accumulator:
            self.accumulator.build(variables, recorders)
        inherited, self.inherited = self.inherited, None
        if inherited:
            inherited.restore_slots(self.optimizer)

    @backend.untraced
    def scale_loss(self, loss: Array) -> Array:
        setting = self.options.loss_scale
        if setting is None:
            return loss
        self.scaled_losses.note_scaling()
        return loss_scale.scaled(loss, setting, self.create_scalars().scale)

    @backend.untraced
    def apply(self, pairs: GradientPairs, reduce: bool = True) -> object:
        """Takes one replica's gradients of one micro-batch, or of their mean."""
        self._check_devices()
        self._check_model()
        if all(gradient is None for gradient, _ in pairs):
            raise ValueError("No gradients provided for any variable.")
        if self.accumulator:
            pairs = self.accumulator.fill_gaps(pairs)
        weights = self.trained([variable for _, variable in pairs])
        reached = [(g, v) for g, v in pairs if g is not None and not carrier_of(v)]
        targets = [variable for _, variable in reached]
        settings = self._settings(targets, self._sources(pairs), self.scaled_losses.note_applying())
        if settings.loss_is_summed:
            self._check_penalties()
        # A sparse gradient stays so where nothing is added to it, as some rules then differ.
        is_alone = self.steps == 1 and not backend.has_strategy()
        own = MicroBatch(
            [backend.widened(gradient, keep_sparse=is_alone) for gradient, _ in reached],
            [source.take() for source in settings.sources],
            self.hooks.weight(self.batch) if self.hooks else 1.0,
        )
        total, correction = self._over_replicas(settings, update.weighted(settings, own), reduce)

        def run(total: MicroBatch, correction: Array) -> None:
            self._run(replace(settings, correction=correction), weights, targets, total)

        return backend.once_for_all_replicas(run, total, correction)

    def flush(self) -> None:
        if not (self.accumulator and self.accumulator.micro_batches.numpy()):
            return
        self._check_model()
        # A loaded optimizer no longer knows which of its weights have had gradients.
        known = [x for x in self.accumulator.reached.values() or self.variables if x.trainable]
        weights = self.trained(known)
        sources = self._sources([(ops.zeros(x.shape, x.dtype), x) for x in known])
        settings = self._settings(weights, sources, self.scaled_losses.latest)
        with backend.scope_of(self.accumulator.micro_batches):
            if settings.loss_is_summed and self.hooks and self.hooks.shares_penalties():
                self._complete_penalties(self.accumulator, self.hooks, weights, settings.is_scaled)
            self._run(settings, weights, weights, None)

    def counts(self) -> UpdateCounts:
        """Reads how many updates were applied and skipped, and how many micro-batches wait."""
        scale = self.loss_scale
        return UpdateCounts(
            applied=int(self.optimizer.iterations.numpy()),
            skipped=int(scale.skipped_updates.numpy()) if scale else 0,
            consecutive_skips=int(scale.consecutive_skips.numpy()) if scale else 0,
            waiting=int(self.accumulator.micro_batches.numpy()) if self.accumulator else 0,
        )

    def on_fit_end(self) -> None:
        """Reviews a `fit` that has just ended, unless the model's hooks are going to."""
        self.scaled_losses.note_end_of_fit()
        if not (self.hooks and self.hooks.is_fitting):
            self.review.finish(batch_sizes=())

    def for_sdk_accumulation(self, gradients: list[Array]) -> list[Array]:
        self._check_devices()
        model = self.optimizer.trained_model()
        return distributed.for_sdk_accumulation(gradients, model, self.batch)

    def to_file(self, variable: Variable) -> np.ndarray:
        return recording.to_file(variable.numpy()) if self._is_pool(variable) else variable.numpy()

    def from_file(self, variable: Variable, value: np.ndarray) -> np.ndarray:
        return recording.from_file(np.asarray(value)) if self._is_pool(variable) else value

    def completed(self, values: Sequence[np.ndarray], expected: int) -> list[np.ndarray]:
        """Appends a zero to saved values that lack the excess weight, as release 0.1's do."""
        lacks_last = self.accumulator is not None and len(values) == expected - 1
        return [*values, np.zeros(())] if lacks_last else list(values)

    def _run(
        self,
        settings: UpdateSettings,
        weights: Sequence[Variable],
        reached: Sequence[Variable],
        micro_batch: MicroBatch | None,
    ) -> None:
        """Runs the update and writes every result. Without a micro-batch, it flushes."""
        accumulator = self.accumulator
        sources = settings.sources
        sums = accumulator.variables_for(reached, sources) if accumulator else None
        statistics = [pooling.variables_of(source.layer) for source in sources]
        variables = UpdateState(self.create_scalars(), statistics, sums)
        old = tree.map_structure(backend.read, variables)
        if micro_batch is None:
            new, result = update.flush(settings, old)
        else:
            new, result = update.update(settings, old, micro_batch)

        def apply_rule() -> None:
            # The base optimizer gets to warn of the weights that have no gradient.
            by_weight = dict(zip(map(id, reached), result.gradients))
            gradients = [by_weight.get(id(weight)) for weight in weights]
            with taking_care_of(self._recorders(weights)):
                backend.on_each_replica(partial(self.optimizer.apply_rule, gradients, weights))

        written = [*weights, *optimizer_api.base_variables(self.optimizer)]
        backend.run_if(result.should_apply, apply_rule, written)
        for variable, before, after in zip(*map(tree.flatten, (variables, old, new))):
            if after is not before:
                backend.assign(variable, after)
        if accumulator and sums and new.accumulation:
            accumulator.start_afresh_if(new.accumulation.micro_batches == 0, sums)
        skips = new.loss_scale.consecutive_skips
        backend.require(skips < loss_scale.MAX_CONSECUTIVE_SKIPS, loss_scale.NEVER_FINITE)

    def _settings(
        self, weights: Sequence[Variable], sources: Sequence[MomentSource], is_scaled: bool
    ) -> UpdateSettings:
        model = self.optimizer.trained_model() if self.hooks or is_ipu_strategy() else None
        return UpdateSettings(
            micro_batches=self.steps,
            sources=sources,
            momentum=self.options.bn_momentum,
            overwritten=[getattr(x, "overwrite_with_gradient", False) for x in weights],
            is_scaled=is_scaled,
            scale_is_dynamic=self.options.loss_scale == loss_scale.DYNAMIC,
            loss_is_summed=has_summed_loss(model, self.batch),
        )

    def _sources(self, pairs: GradientPairs) -> list[MomentSource]:
        """Returns a source for each batch norm that this micro-batch may have trained."""
        if not self.options.moves_statistics:
            return []
        recorders = [x for x in self._recorders([v for _, v in pairs]) if x.layer.trainable]
        averaged = self.batch.gradient_accumulation_count // self.steps
        carried = carriers.moments_among(pairs, self.batch, averaged)
        sources: list[MomentSource] = [*carried, *recorders]
        if not backend.is_stateless:
            self.review.note_new_layers([source.layer for source in sources])
        return sources

    def _recorders(self, variables: Sequence[Variable]) -> list[Recorder]:
        """Returns the recorders of the model, and of any other layer with one of these weights."""
        found: list[Recorder | None] = []
        if self.hooks:
            found += self.hooks.find_batch_norms(warn_of_new=True)
        for variable in variables:
            carrier = carrier_of(variable)
            found.append(recorder_of(carrier.layer) if carrier else recorder_behind(variable))
        recorders = [recorder for recorder in dict.fromkeys(found) if recorder]
        for recorder in recorders:
            recorder.pools |= self.steps > 1
        return recorders

    def _over_replicas(
        self, settings: UpdateSettings, own: MicroBatch, reduce: bool
    ) -> tuple[MicroBatch, Array]:
        """Returns the sum of all replicas' micro-batches, and its `UpdateSettings.correction`."""
        correction = 1.0
        if reduce and backend.has_strategy():
            own, correction = distributed.over_replicas(own, settings.overwritten)
        elif not reduce and self.batch.num_replicas > 1 and settings.sources:
            raise ValueError(
                "Batch-norm moments must be pooled over replicas by the optimizer: leave "
                "experimental_aggregate_gradients on, and do not all-reduce them yourself."
            )
        if settings.loss_is_summed:
            by_sdk = sdk_accumulation(self.optimizer.trained_model())
            return own, float(by_sdk.count if by_sdk else 1)
        return own, correction

    def _check_devices(self) -> None:
        if is_ipu_strategy() and self.steps > 1:
            raise ValueError(
                "On an IPU the SDK accumulates: drop add_gradient_accumulation_to_optimizer, "
                "and call model.set_gradient_accumulation_options(count, 'running_mean')."
            )
        if self.options.batch:
            backend.check_replicas(self.batch)

    def _check_penalties(self) -> None:
        """Refuses a summed loss whose penalties would count once for each micro-batch."""
        if is_ipu_strategy():
            # Keras divides the penalties by the replicas that the strategy knows of.
            repeats = self.batch.num_micro_batches_per_weight_update > backend.replicas_in_sync()
            if repeats and self.optimizer.trained_model().losses:
                raise ValueError(_REPEATED_PENALTIES.format("on an IPU", self._use_a_mean()))
        elif self.steps > 1 and self.hooks and self.hooks.has_unshared_penalties:
            where = "in a compute_loss or a training step of your own"
            raise ValueError(_REPEATED_PENALTIES.format(where, self._use_a_mean()))

    def _complete_penalties(
        self,
        accumulator: Accumulator,
        hooks: ModelHooks,
        weights: Sequence[Variable],
        is_scaled: bool,
    ) -> None:
        """Adds the shares of the penalties that the missing micro-batches would have brought."""
        if hooks.shares_call_penalties:
            raise ValueError(
                "flush cannot weigh an activity regularizer or add_loss against a summed loss. "
                f"The micro-batches are still waiting. {self._use_a_mean()}"
            )
        factor = 1 - int(accumulator.micro_batches.numpy()) / self.steps
        if is_scaled:
            factor *= float(self.create_scalars().scale.numpy())
        penalties = partial(keras_api.weight_penalties, hooks.model)
        if penalties():
            accumulator.add(weights, backend.gradients_of_sum(penalties, weights), factor)

    def _use_a_mean(self) -> str:
        return (
            "Compile with the loss's default reduction, a mean. With "
            f"loss_weights=[{self.batch.global_batch_size}], that is as large as the sum."
        )

    def _check_model(self) -> None:
        if self.options.needs_model and self.hooks is None:
            raise ValueError(
                "This optimizer was loaded or copied without the model that it was prepared for. "
                "Call optimizer = ipu_train.prepare(model, optimizer, batch_config), which keeps "
                "its state, and compile with the result."
            )

    def _is_pool(self, variable: Variable) -> bool:
        pools = self.accumulator.recorded.values() if self.accumulator else ()
        return any(variable is pool for pool in pools)

    def _add_state(self, name: str, shape: Sequence[int], dtype: str, value: float) -> Variable:
        self.state.append(self.optimizer.add_state(name, shape, dtype, value))
        return self.state[-1]
