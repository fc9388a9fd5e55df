"""A threshold for one class, from the rate of false alarms that the user can bear."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Sequence

import numpy as np

from ipu_train.errors import UserError, listed, suggestion
from ipu_train.results.predictions import Predictions
from ipu_train.tasks import estimates
from ipu_train.tasks.base import Task
from ipu_train.tasks.evaluation import Evaluation, PerImage

_MOST_CLASSES_NAMED = 10
# An export computes in float32, where a higher probability cannot be told from 1.
_HIGHEST_THRESHOLD = 1 - 2**-20


@dataclass(frozen=True)
class Alarm:
    """The class or tag `positive` is named wherever its probability is at least `threshold`."""

    positive: str
    false_alarm_rate: float
    threshold: float

    def applied_to(self, task: Task, classes: Sequence[str]) -> Task:
        return task.with_threshold(classes.index(self.positive), self.threshold, len(classes))

    def scores(self, evaluation: Evaluation, classes: Sequence[str]) -> dict[str, object]:
        """Gives what it does on some images, each share with its 95% interval."""
        results = evaluation.per_image()
        output = classes.index(self.positive)
        is_positive = evaluation.task.has_output(results.targets, output)
        is_raised = _probabilities(results, output) >= self.threshold
        shares = {
            "false_alarm_rate": (is_raised, ~is_positive),
            "recall": (is_raised, is_positive),
            "precision": (is_positive, is_raised),
        }
        scores: dict[str, object] = dict(vars(self))
        for name, (flags, is_counted) in shares.items():
            groups = None if evaluation.groups is None else evaluation.groups[is_counted]
            found = estimates.share_of(flags[is_counted], groups)
            scores[f"validation_{name}"] = found.value
            scores[f"validation_{name}_interval"] = found.interval
        return scores


def alarm_for(
    predictions: Predictions,
    task: Task,
    classes: Sequence[str],
    positive: str,
    rate: float,
    scored: np.ndarray | None = None,
) -> Alarm:
    """Sets the threshold by the stored outputs of images that are not `positive`.

    It takes those out of fold if they are enough, and else the held-out ones too. It leaves out
    the images that are about to be `scored`, which are given by their digests.
    """
    output = _output_of(positive, classes, predictions, task)
    is_usable = predictions.is_own & ~task.has_output(predictions.results.targets, output)
    is_spare = is_usable & ~np.isin(predictions.digests, () if scored is None else scored)
    needed = math.ceil(1 / rate - 1 - 1e-9)
    for is_chosen in (is_spare & ~predictions.is_held_out, is_spare):
        if is_chosen.sum() >= needed:
            negatives = _probabilities(predictions.results.take(is_chosen), output)
            return Alarm(positive, rate, _threshold(negatives, rate))
    remedy = "Allow a higher rate, or train on more images."
    if not predictions.is_own[~predictions.is_held_out].any():
        remedy = f"A distilled or wholly trained network has only its held-out images. {remedy}"
    if is_usable.sum() >= needed:
        remedy = (
            "The images that are scored must not set it too, so score others, with --dataset-path "
            "or --split test."
        )
    raise UserError(
        f"A false-alarm rate of {100 * rate:g}% needs the outputs of {needed:,} unseen images that "
        f"are not {positive}, and this run has {is_spare.sum():,} to spare. {remedy}"
    )


def _output_of(positive: str, classes: Sequence[str], predictions: Predictions, task: Task) -> int:
    if not predictions.results.log_odds.shape[1]:
        raise UserError(
            "--positive needs a run for tags, or for up to 200 classes. This one keeps no "
            f"probability for each of its {task.plural}."
        )
    if positive not in classes:
        names = listed(list(classes), _MOST_CLASSES_NAMED)
        hint = suggestion(positive, classes) or f" They are {names}."
        raise UserError(f"--positive {positive} is none of the run's {task.plural}.{hint}")
    return classes.index(positive)


def _threshold(negatives: np.ndarray, rate: float) -> float:
    """Gives the least threshold that a new image like these passes with a chance of at most `rate`.

    That is just above the one of rank `rate * (count + 1)` from the top (Vovk et al., 2005).
    """
    rank = math.floor(rate * (len(negatives) + 1) + 1e-9)
    highest_passed = np.sort(negatives)[-rank]
    if highest_passed > _HIGHEST_THRESHOLD:
        raise UserError(
            f"The model is all but certain of over {100 * rate:g}% of its false alarms, so no "
            "threshold keeps that rate. Allow a higher one, or check the labels in the report."
        )
    return float(np.nextafter(highest_passed, 1))


def _probabilities(results: PerImage, output: int) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -results.log_odds[:, output].astype(np.float64)))
