"""The warnings before and after `fit`, which a compiled step cannot give."""

from __future__ import annotations

import math
import numbers
import warnings
from typing import Any, Callable, Collection, Iterator, NamedTuple, Sequence

from ipu_train.batch_config import BatchConfig
from ipu_train.compat import backend, keras, optimizer_api, tree
from ipu_train.normalization import pooling
from ipu_train.normalization.recording import Recorder
from ipu_train.optimizers.loss_scale import DYNAMIC, MAX_CONSECUTIVE_SKIPS, NEVER_FINITE
from ipu_train.optimizers.options import UpdateOptions

# From here, through `fit` and its override, to the program that called it.
_CALLER_OF_FIT = 4


class UpdateCounts(NamedTuple):
    applied: int
    skipped: int
    consecutive_skips: int
    #: Micro-batches that are accumulated towards the next update.
    waiting: int


def review_optimizer(optimizer: keras.optimizers.Optimizer, superseded: Collection[object]) -> None:
    """Warns if `fit` uses an optimizer that `prepare` has replaced."""
    if getattr(optimizer, "inner_optimizer", optimizer) in superseded:
        warnings.warn(
            "fit uses the optimizer that was passed to ipu_train.prepare, so the BatchConfig has "
            "no effect. Compile with the optimizer that prepare returns.",
            stacklevel=_CALLER_OF_FIT,
        )


class FitReview:
    """Compares a wrapped optimizer's `counts` before and after `fit`, and warns of trouble."""

    def __init__(
        self,
        options: UpdateOptions,
        batch: BatchConfig,
        steps: int,
        counts: Callable[[], UpdateCounts],
    ) -> None:
        self.options, self.batch, self.steps, self.counts = options, batch, steps, counts
        self._before = UpdateCounts(0, 0, 0, 0)
        #: The highest momentum of a layer that had its initial statistics at the first step.
        self._momentum: float | None = None

    def start(self, norms: Sequence[keras.layers.Layer]) -> None:
        self._before = self.counts()
        if norms:  # An eager step would move their statistics before the optimizer sees them.
            self.note_new_layers(norms)

    def note_new_layers(self, layers: Sequence[keras.layers.Layer]) -> None:
        if self._momentum is None:
            shared = self.options.bn_momentum
            with backend.outside_trace():
                new = [x for x in layers if not (x.built and x.moving_mean.numpy().any())]
                momenta = [float(x.momentum if shared is None else shared) for x in new]
            self._momentum = max(momenta, default=0.0)

    def has_advanced(self) -> bool:
        return self.counts() != self._before

    def finish(self, batch_sizes: Sequence[int]) -> None:
        """Gives the warnings. `batch_sizes` are those that a replica was seen to have."""
        before, self._before = self._before, self.counts()
        if self._before.consecutive_skips >= MAX_CONSECUTIVE_SKIPS:
            raise FloatingPointError(NEVER_FINITE)
        for notice in self._notices(before, self._before, batch_sizes):
            warnings.warn(notice, stacklevel=_CALLER_OF_FIT)

    def _notices(
        self, before: UpdateCounts, now: UpdateCounts, batch_sizes: Sequence[int]
    ) -> Iterator[str]:
        batch = self.batch
        applied, skipped = now.applied - before.applied, now.skipped - before.skipped
        if batch_sizes and batch.micro_batch_size not in batch_sizes:
            yield (
                f"fit ran at a batch size of {batch_sizes[0]} on each replica, but the BatchConfig "
                f"has micro_batch_size={batch.micro_batch_size}, so its updates are not of "
                f"{batch.global_batch_size} examples. Batch the data by "
                f"batch_size={batch.micro_batch_size * batch.num_replicas}."
            )
        if skipped and not applied:
            yield (
                f"fit applied no weight update: all {skipped} were skipped, because their "
                "gradients or batch statistics were not finite. Check the data for NaN and "
                "infinity. In float16, a dynamic loss scale skips a few updates until it is low "
                "enough."
            )
        elif skipped and self.options.loss_scale != DYNAMIC:
            yield (
                f"fit skipped {skipped} of its {applied + skipped} weight updates, because their "
                "gradients or batch statistics were not finite. Check the data for NaN and "
                "infinity, and lower the learning rate or a static loss scale."
            )
        if now.waiting:
            opening = "fit" if applied or skipped else "fit applied no weight update. It"
            yield (
                f"{opening} ended with {now.waiting} of the {self.steps} micro-batches of an "
                "update accumulated, which stay unapplied until training goes on. Call "
                "optimizer.flush(), or give fit a number of steps that is a multiple of "
                "gradient_accumulation_count."
            )
        stale = pooling.stale_statistics_notice(self._momentum or 0.0, now.applied)
        if stale and now.applied:
            yield f"{stale} Call ipu_train.recalibrate(model, batches), or lower the momentum."


def add_schedule_check(
    optimizer: keras.optimizers.Optimizer, fit_arguments: dict[str, Any]
) -> None:
    """Adds a callback to the arguments of `fit`, for a schedule under accumulation."""
    update = getattr(optimizer, "weight_update", None)
    callbacks = fit_arguments.get("callbacks") or []
    if update and update.steps > 1 and isinstance(callbacks, (list, tuple)):
        schedule = optimizer_api.live_config(optimizer).get("learning_rate")
        if hasattr(schedule, "__dict__"):
            check = _ScheduleCheck(update.review, schedule, fit_arguments.get("initial_epoch", 0))
            fit_arguments["callbacks"] = [*callbacks, check]


class _ScheduleCheck(keras.callbacks.Callback):
    """Warns of a schedule whose length counts the micro-batches of `fit`, and not its updates."""

    def __init__(self, review: FitReview, schedule: object, first_epoch: int) -> None:
        super().__init__()
        values = tree.flatten(list(vars(schedule).values()))
        self._lengths = [x for x in values if isinstance(x, numbers.Real)]
        self._review, self._first_epoch = review, first_epoch
        self._start = self._micro_batches()

    def on_train_begin(self, logs: object = None) -> None:
        if self.params["steps"]:
            self._check(self.params["steps"])

    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        if epoch == self._first_epoch:  # For data that does not know its length.
            self._check(self._micro_batches() - self._start)

    def _micro_batches(self) -> int:
        applied, skipped, _, waiting = self._review.counts()
        return (applied + skipped) * self._review.steps + waiting

    def _check(self, steps_per_epoch: int) -> None:
        steps = self._start + (self.params["epochs"] - self._first_epoch) * steps_per_epoch
        count, lengths, self._lengths = self._review.steps, self._lengths, []
        # A length that was rounded up in each epoch is meant as one of updates.
        updates = max(steps / count, math.ceil(steps_per_epoch / count) * self.params["epochs"])
        if any(math.ceil(updates) < x <= steps for x in lengths):
            warnings.warn(
                f"A learning-rate schedule counts weight updates, not micro-batches. This fit ends "
                f"after {steps // count} updates ({steps} micro-batches, {count} to an update), so "
                f"it will not get through its schedule. Give that {steps // count} steps.",
                stacklevel=2,
            )


def review_fit_by_another_optimizer(recorders: Sequence[Recorder]) -> None:
    """Warns of batch norms without weights, whose statistics a plain optimizer cannot move."""
    for recorder in recorders:
        layer = recorder.layer
        if not (layer.center or layer.scale) and recorder.is_waiting():
            warnings.warn(
                f"The statistics of layer {layer.name!r} have not moved, since the model is "
                "prepared and this optimizer is not. Compile with the one that "
                "ipu_train.prepare(model, optimizer, batch_config) returns.",
                stacklevel=_CALLER_OF_FIT,
            )
