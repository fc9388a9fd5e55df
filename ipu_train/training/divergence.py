"""Telling that a run has diverged, so that it ends as a failure and not with a score."""

from __future__ import annotations

import logging
import math
import statistics

from ipu_train.errors import RunError
from ipu_train.optimizers.loss_scale import ALL_SKIPPED
from ipu_train.training.history import History

log = logging.getLogger(__name__)

_EXPLOSION = 100
# A dynamic loss scale may take this many skipped updates to come down from where it starts.
_SKIPS_TO_FIND_SCALE = 15


def diverged(evidence: str) -> RunError:
    return RunError(
        f"Training diverged: {evidence}. Lower the learning rate, for instance to a tenth, or warm "
        "it up with lr-warmup-params. In float16, try --auto-loss-scaling or --precision 32.32."
    )


def check_updates(applied: int, skipped: int, scale_is_dynamic: bool) -> None:
    """Raises a `RunError` if most updates were skipped, and warns if many were."""
    if skipped and not applied:
        raise RunError(ALL_SKIPPED)
    unexplained = skipped - _SKIPS_TO_FIND_SCALE if scale_is_dynamic else skipped
    evidence = f"{skipped} of {applied + skipped} updates were skipped, since they were not finite"
    if unexplained > applied:
        raise diverged(evidence)
    if unexplained > applied / 10:
        log.warning("%s. A lower learning rate or loss scale may help.", evidence)


def check_losses(history: History, guessing: float) -> None:
    """Raises a `RunError` if the loss has exploded, and ends near that of `guessing`."""
    recent = [x if math.isfinite(x) else math.inf for x in history.recent_losses]
    if recent[-2:] == [math.inf] * 2:
        raise diverged("its last losses are not finite")
    if history.first_loss is None:
        return
    exploded = history.peak_loss > _EXPLOSION * max(history.first_loss, guessing)
    if exploded and statistics.median(recent) > 0.95 * guessing:
        raise diverged(
            f"the loss rose from {history.first_loss:.3g} to {history.peak_loss:.3g}, and ends no "
            "better than guessing"
        )
