"""Scoring an exported ONNX file on a folder of labelled images. This loads no TensorFlow."""

from __future__ import annotations

import logging

from ipu_train.data import holdout
from ipu_train.data.lineage import Lineage
from ipu_train.data.loading import load_data
from ipu_train.data.overview import overview
from ipu_train.data.settings import DataSettings
from ipu_train.errors import UserError
from ipu_train.results.onnx_predictor import OnnxPredictor

log = logging.getLogger(__name__)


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
    scored = examples.validation
    if not predictor.training_sample.isdisjoint(scored.digests.tolist()):
        raise UserError(
            f"The model was trained on some of the images in {settings.dataset_path}, and an "
            "export cannot tell all of those. Score other images, or evaluate its run, which "
            "leaves them out."
        )
    for line in overview(examples, predictor.preprocessing.pixel_range)[1:]:
        log.info("%s", line)
    answers = predictor.predict([scored.name(index) for index in range(len(scored))])
    evaluation = task.evaluate(task.logits_of(answers.values), scored.targets)
    warnings = evaluation.warnings(classes)
    for warning in warnings:
        log.warning("%s", warning)
    alarm = predictor.alarm
    return {
        **evaluation.scores(),
        **({"alarm": alarm.scores(evaluation.per_image(), task, classes)} if alarm else {}),
        "validation_overlap": None,
        "per_class": evaluation.per_class(classes),
        "warnings": warnings,
    }
