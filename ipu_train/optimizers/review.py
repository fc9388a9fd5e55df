"""What is said before and after `fit`, since a compiled step cannot say it."""

from __future__ import annotations

import warnings
from typing import Any, Collection, Iterator, NamedTuple, Sequence

from ipu_train.normalization import pooling
from ipu_train.normalization.recording import Recorder
from ipu_train.optimizers.loss_scale import DYNAMIC, MAX_CONSECUTIVE_SKIPS, NEVER_FINITE

# From here, through `fit` and its override, to the program that called it.
_CALLER_OF_FIT = 4


class Progress(NamedTuple):
    applied: int
    skipped: int
    #: Micro-batches that are accumulated towards the next update.
    waiting: int


def review_optimizer(optimizer: Any, superseded: Collection[Any]) -> None:
    """Catches a call of `prepare` whose result was thrown away."""
    if getattr(optimizer, "inner_optimizer", optimizer) in superseded:
        warnings.warn(
            "fit uses the optimizer that was passed to ipu_train.prepare, so the BatchConfig has "
            "no effect. Compile with the optimizer that prepare returns.",
            stacklevel=_CALLER_OF_FIT,
        )


def review_fit(update: Any, before: Progress, batch_sizes: Sequence[int]) -> None:
    """`update` is the `WeightUpdate`, and `batch_sizes` those that a replica was seen to have."""
    if update.loss_scale and update.loss_scale.consecutive_skips.numpy() >= MAX_CONSECUTIVE_SKIPS:
        raise FloatingPointError(NEVER_FINITE)
    for notice in _notices(update, before, batch_sizes):
        warnings.warn(notice, stacklevel=_CALLER_OF_FIT)


def review_fit_by_another_optimizer(recorders: Sequence[Recorder]) -> None:
    """Such an optimizer moves a layer's statistics with its weights, so only if it has some."""
    for recorder in recorders:
        layer = recorder.layer
        if not (layer.center or layer.scale) and recorder.is_waiting():
            warnings.warn(
                f"The statistics of layer {layer.name!r} have not moved, since the model is "
                "prepared and this optimizer is not. Compile with the one that "
                "ipu_train.prepare(model, optimizer, batch_config) returns.",
                stacklevel=_CALLER_OF_FIT,
            )


def _notices(update: Any, before: Progress, batch_sizes: Sequence[int]) -> Iterator[str]:
    now, batch = update.progress(), update.batch
    applied, skipped = now.applied - before.applied, now.skipped - before.skipped
    if batch_sizes and batch.micro_batch_size not in batch_sizes:
        yield (
            f"fit ran at a batch size of {batch_sizes[0]} on each replica, but the BatchConfig has "
            f"micro_batch_size={batch.micro_batch_size}, so its updates are not of "
            f"{batch.global_batch_size} examples. Batch the data by "
            f"batch_size={batch.micro_batch_size * batch.num_replicas}."
        )
    if skipped and not applied:
        yield (
            f"fit applied no weight update: all {skipped} were skipped, because their gradients or "
            "batch statistics were not finite. Check the data for NaN and infinity. In float16, a "
            "dynamic loss scale skips a few updates until it is low enough."
        )
    elif skipped and update.options.loss_scale != DYNAMIC:
        yield (
            f"fit skipped {skipped} of its {applied + skipped} weight updates, because their "
            "gradients or batch statistics were not finite. Check the data for NaN and infinity, "
            "and lower the learning rate or a static loss scale."
        )
    if now.waiting:
        opening = "fit ended" if applied or skipped else "fit applied no weight update. It ended"
        yield (
            f"{opening} with {now.waiting} of the {update.steps} micro-batches of an update "
            "accumulated, which stay unapplied until training goes on. Give it a number of steps "
            "that is a multiple of gradient_accumulation_count."
        )
    momentum = update.statistics.momentum_of_new_layers or 0.0
    stale = pooling.stale_statistics_notice(momentum, now.applied)
    if stale and now.applied:
        yield f"{stale} Call ipu_train.recalibrate(model, batches), or lower the momentum."
