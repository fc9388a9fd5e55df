"""Scoring an exported ONNX file on a folder of labelled images. This loads no TensorFlow."""

from __future__ import annotations

import logging
from typing import AbstractSet

import numpy as np
import scipy.special

from ipu_train.data import holdout
from ipu_train.data.examples import Examples
from ipu_train.data.lineage import Lineage
from ipu_train.data.loading import load_data
from ipu_train.data.overview import overview
from ipu_train.data.settings import DataSettings
from ipu_train.errors import UserError, counted
from ipu_train.results.onnx_predictor import OnnxPredictor
from ipu_train.results.scored_groups import with_scored_groups
from ipu_train.results.training_filter import TrainingFilter

log = logging.getLogger(__name__)

# The chance that a folder of new images is refused for false matches.
_LUCK = 1e-5
_NO_FILTER = (
    "This export cannot recognize all its training images. If any of those are scored now, the "
    "score is too high. Export its run again, or evaluate the run."
)


def score_export(predictor: OnnxPredictor, settings: DataSettings, split: str) -> dict[str, object]:
    """Scores the folder's `split`, or all its images if it has none, as `evaluate` prints it."""
    task = predictor.task
    classes = predictor.classes
    found = load_data(
        settings,
        preprocessing=predictor.preprocessing,
        known_classes=classes,
        split=split,
        keeps_pixels=False,
    )
    found.check_units(task)
    examples = holdout.for_scoring(found, None, Lineage())
    holdout.check_scorable(examples, settings.dataset_path)
    examples = with_scored_groups(examples, None)
    examples, warnings = without_trained(
        examples, predictor.training_filter, predictor.training_sample, settings.dataset_path
    )
    scored = examples.validation
    for line in overview(examples, predictor.preprocessing.pixel_range)[1:]:
        log.info("%s", line)
    answers = predictor.predict([scored.name(index) for index in range(len(scored))])
    evaluation = task.evaluate(task.logits_of(answers.values), scored.targets, scored.groups)
    warnings += evaluation.warnings(classes)
    for warning in warnings:
        log.warning("%s", warning)
    alarm = predictor.alarm
    return {
        **evaluation.scores(),
        **({"alarm": alarm.scores(evaluation, classes)} if alarm else {}),
        "validation_overlap": None,
        "per_class": evaluation.per_class(classes),
        "warnings": warnings,
    }


def without_trained(
    examples: Examples, seen: TrainingFilter | None, sample: AbstractSet[int], folder: str
) -> tuple[Examples, list[str]]:
    """Keeps training images from being scored, and gives any warnings.

    Matches that chance explains are left out. More are refused, since other images of their
    subjects may be there too, which only the run can tell.
    """
    refusal = UserError(
        f"The model was trained on some of the images in {folder}, and an export cannot tell their "
        "altered copies. Score other images, or evaluate its run, which leaves them out."
    )
    is_scored = examples.splits == examples.scored_split
    if seen is None:
        if not sample.isdisjoint(examples.digests[is_scored].tolist()):
            raise refusal
        return examples, [_NO_FILTER]
    is_match = is_scored & (seen.matches(examples.digests) | seen.matches(examples.pixel_digests))
    if not is_match.any():
        return examples, []
    matches = len(np.unique(examples.pixel_digests[is_match]))
    chance = scipy.special.bdtrc(matches - 1, 2 * int(is_scored.sum()), seen.false_match_rate)
    if chance < _LUCK or is_match.sum() == is_scored.sum():
        raise refusal
    warning = (
        f"{counted(is_match.sum(), 'image is', 'images are')} not scored, since the model may "
        f"have been trained on them, such as {examples.name(int(is_match.argmax()))}."
    )
    return examples.subset(~is_match), [warning]
