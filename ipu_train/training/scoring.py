"""Scoring a stored run's model on held-out data."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Callable

import numpy as np

from ipu_train.compat import releasing_gradients
from ipu_train.data import holdout
from ipu_train.data.examples import Examples
from ipu_train.data.images.pixel_range import Levels, warn_of_lost_levels
from ipu_train.data.lineage import Lineage
from ipu_train.data.loading import (
    absolute_paths,
    data_folder,
    load_data,
    load_examples,
    request_for,
)
from ipu_train.data.overview import overview
from ipu_train.data.preprocessing import Preprocessing
from ipu_train.errors import UserError
from ipu_train.results.alarms import Alarm
from ipu_train.results.evaluation import evaluate
from ipu_train.results.scored_groups import with_scored_groups
from ipu_train.results.trained_model import TrainedModel
from ipu_train.results.training_filter import TrainingFilter
from ipu_train.results.views import Views
from ipu_train.runs import stored_data
from ipu_train.runs.data_record import DataRecord
from ipu_train.runs.directory import RunDirectory
from ipu_train.runtime.devices import open_runtime
from ipu_train.runtime.failures import explained_failures
from ipu_train.training.run_data import overlap_and_warnings
from ipu_train.training.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scoring:
    """The options of `evaluate`. `alarm_without` sets any threshold, less the given digests."""

    split: str
    checkpoint: object
    fastest: bool
    alarm_without: Callable[[np.ndarray], Alarm | None]


def score_run(
    directory: RunDirectory,
    trained: TrainedModel,
    settings: Settings,
    scoring: Scoring,
) -> dict[str, object]:
    """Scores a run's model on a split of the data, and returns what `evaluate` prints."""
    architecture = trained.architecture
    path = directory.path
    if settings.data.input_shape != architecture.input_shape:
        raise UserError(
            f"{path} holds a {architecture.name} for images of shape {architecture.input_shape}. "
            "Give a dataset of that kind."
        )
    runtime = open_runtime(settings.runtime)
    examples, record = _scored_examples(directory, trained, settings, scoring.split)
    if scoring.split == "test" and _was_chosen_by_validation(directory, scoring.checkpoint):
        examples = _apart_from_validation(directory, trained, settings, examples, record)
    if settings.data.source.reads_folders:
        for line in overview(examples, architecture.pixel_range)[1:]:
            log.info("%s", line)
    alarm = scoring.alarm_without(examples.validation.digests)
    lineage = record.lineage if record else Lineage()
    overlap, warnings = overlap_and_warnings(examples, lineage, settings.data)
    with explained_failures(runtime.cluster), releasing_gradients():
        views = Views.of_settings(settings.data) if settings.scoring.tta else None
        evaluation = evaluate(
            runtime,
            architecture,
            trained.weights,
            examples.validation,
            views,
            fastest=scoring.fastest,
        )
    if evaluation is None:
        return architecture.task.unscored()
    warnings += evaluation.warnings(architecture.classes)
    for warning in warnings:
        log.warning("%s", warning)
    scores = evaluation.scores()
    if alarm:
        scores["alarm"] = alarm.scores(evaluation, architecture.classes)
    return {
        **scores,
        "validation_overlap": overlap if record else None,
        "per_class": evaluation.per_class(architecture.classes),
        "warnings": warnings,
    }


def own_examples(directory: RunDirectory, trained: TrainedModel, settings: Settings) -> Examples:
    """The images that the run trained on and held out, as far as they are still there."""
    record = stored_data.read_record(directory, settings.data)
    if record is None or settings.data.synthetic_data:
        examples = load_data(settings.data, settings.run.seed or 0)
    else:
        request = request_for(settings.data, trained.architecture.preprocessing)
        manifest = directory.read_manifest()
        found = stored_data.load_to_resume(directory, manifest, request, record.examples)
        examples = holdout.known_to(found, record.examples)
    holdout.check_scorable(examples, settings.data.dataset_path)
    if not len(examples.train):
        raise UserError(
            "--quantize needs the run's training images. Put them back where they were."
        )
    return examples


def training_filter(directory: RunDirectory) -> TrainingFilter | None:
    """Gives a filter of all images that the run's weights have seen, if its record can be read."""
    try:
        record = stored_data.read_record(directory, directory.stored_data_settings())
    except UserError:
        return None
    return TrainingFilter.of(record.lineage.trained) if record else None


def _scored_examples(
    directory: RunDirectory, trained: TrainedModel, settings: Settings, split: str
) -> tuple[Examples, DataRecord | None]:
    """Loads the images to score, and the run's record of its own images."""
    architecture = trained.architecture
    if settings.data.synthetic_data:
        return load_data(settings.data, settings.run.seed or 0), None
    record = None
    damage = None
    try:
        record = stored_data.read_record(directory, settings.data)
    except UserError as error:
        damage = error
    recorded = record.examples if record else None
    request = request_for(
        settings.data, architecture.preprocessing, known_classes=architecture.classes, split=split
    )
    found = stored_data.load_to_score(directory, request, recorded)
    if len(found.classes) != len(architecture.classes):
        raise UserError(
            f"{directory.path} knows {len(architecture.classes)} classes, not {len(found.classes)}."
        )
    found.check_units(architecture.task)
    if recorded is None:
        _check_without_record(directory, settings, found, damage)
    elif len(recorded.validation):
        found = _noting_missing_images(directory, settings, found, recorded, split)
    examples = holdout.for_scoring(found, recorded, record.lineage if record else Lineage())
    holdout.check_scorable(examples, settings.data.dataset_path)
    _check_levels(examples.validation, architecture.preprocessing)
    warn_of_lost_levels(examples.levels(), architecture.pixel_range)
    return with_scored_groups(examples, recorded), record


def _check_levels(scored: Examples, preprocessing: Preprocessing) -> None:
    """Refuses images that the run has no pixel range for, unless they fill their number type's."""
    brightest = np.nan_to_num([Levels(*row).brightest for row in scored.levels()])
    problem = preprocessing.range_problem(brightest.max(initial=0))
    if problem:
        raise UserError(f"{scored.name(int(brightest.argmax()))}: {problem}.")


def _was_chosen_by_validation(directory: RunDirectory, checkpoint: object) -> bool:
    """Whether the validation images picked this checkpoint as the best, or stopped the run."""
    stopped = "stopped_at_epoch" in (directory.results()[0] or {})
    is_chosen = checkpoint == "best" or (stopped and checkpoint in (None, "last"))
    return is_chosen and directory.read_manifest().chosen_by == "validation"


def _apart_from_validation(
    directory: RunDirectory,
    trained: TrainedModel,
    settings: Settings,
    examples: Examples,
    record: DataRecord | None,
) -> Examples:
    """Keeps the test images that had no part in choosing the model, and refuses if few are left."""
    count = len(examples.validation)
    if record is None:
        remaining = count if directory.stored_data_settings().source.reads_folders else 0
    else:
        chooser = record.examples.validation
        whole = examples
        if settings.data.source.reads_folders and _is_own_data(directory, settings):
            whole = load_examples(request_for(settings.data, trained.architecture.preprocessing))
        examples = holdout.without_groups_of(examples, chooser, whole)
        remaining = len(examples.validation)
    if 2 * remaining < count:
        raise UserError(
            f"These test images, or others of their groups, validated {directory.path}, and so "
            "chose this model: they cannot give it a test score. Leave --split test out for its "
            "validation score, or score the final model of a run without patience."
        )
    return examples


def _is_own_data(directory: RunDirectory, settings: Settings) -> bool:
    manifest = directory.read_manifest()
    places = data_folder(settings.data), absolute_paths(settings.data)
    return places == (manifest.data_folder, manifest.data_paths or {})


def _noting_missing_images(
    directory: RunDirectory, settings: Settings, found: Examples, recorded: Examples, split: str
) -> Examples:
    """Adds a warning if the run's own data has lost some of its validation images."""
    is_own = split != "test" and _is_own_data(directory, settings)
    missing = holdout.missing_from(found, recorded)
    total = len(recorded.validation)
    if not missing or (missing == total and not is_own):
        return found
    warning = (
        f"{missing:,} of the run's {total:,} validation images are missing or changed, so this "
        "score cannot be compared with the run's."
    )
    return found.noting(warnings=[warning])


def _check_without_record(
    directory: RunDirectory, settings: Settings, found: Examples, damage: UserError | None
) -> None:
    """Refuses to score without the run's record, unless the data has a validation part."""
    if damage and not found.is_split:
        raise damage
    if damage:
        log.warning("%s", damage)
    elif directory.read_manifest().data_folder == data_folder(settings.data) and not found.is_split:
        raise UserError(
            f"The images in {settings.data.dataset_path} have changed, and {directory.path} is "
            "too old to tell which of them it held out. Restore them, or "
            "score other images with --dataset-path."
        )
