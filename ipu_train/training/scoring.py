"""Scoring a stored run's model on held-out data."""

from __future__ import annotations

import contextlib
import logging
from dataclasses import replace

from ipu_train.compat import releasing_gradients
from ipu_train.data.discovery import holdout
from ipu_train.data.loading import absolute_paths, data_folder, load_data, make_ready
from ipu_train.data.overview import overview
from ipu_train.data.splits import ImageData
from ipu_train.errors import UserError
from ipu_train.results.evaluation import evaluate
from ipu_train.results.trained_model import TrainedModel
from ipu_train.results.views import Views
from ipu_train.runs.data_record import DataRecord
from ipu_train.runs.directory import RunDirectory
from ipu_train.runtime.devices import open_runtime
from ipu_train.runtime.failures import explained_failures
from ipu_train.training.earlier_data import by_content, is_earlier, record_of_run
from ipu_train.training.run_data import overlap_of
from ipu_train.training.settings import Settings
from ipu_train.training.stored_options import stored_settings

log = logging.getLogger(__name__)


def score_run(
    directory: RunDirectory,
    trained: TrainedModel,
    settings: Settings,
    split: str,
    checkpoint: object,
) -> dict[str, object]:
    """Scores a run's model on a split of the data, and returns what `evaluate` prints."""
    architecture, path = trained.architecture, directory.path
    if settings.data.input_shape != architecture.input_shape:
        raise UserError(
            f"{path} holds a {architecture.name} for images of shape {architecture.input_shape}. "
            "Give a dataset of that kind."
        )
    runtime = open_runtime(settings.runtime)
    data, record = _scored_data(directory, trained, settings, split)
    if split == "test" and _has_chosen(directory, checkpoint, data, record):
        raise UserError(
            f"These test images validated {path}, and so chose this model: they cannot give it a "
            "test score. Leave --split test out for its validation score, or score the final model "
            "of a run without patience."
        )
    for line in overview(data)[1:] if settings.data.source.reads_folders else ():
        log.info("%s", line)
    overlap, warnings = (
        overlap_of(data, record.trained, record, settings.data) if record else (None, [])
    )
    for warning in warnings:
        log.warning("%s", warning)
    with explained_failures(runtime.cluster), releasing_gradients():
        views = Views.of_settings(settings.data) if settings.scoring.tta else None
        evaluation = evaluate(runtime, architecture, trained.weights, data.validation, views)
    if evaluation is None:
        return architecture.task.unscored()
    for warning in evaluation.warnings(architecture.classes):
        log.warning("%s", warning)
    per_class = evaluation.per_class(architecture.classes)
    return {**evaluation.scores(), "validation_overlap": overlap, "per_class": per_class}


def own_data(directory: RunDirectory, trained: TrainedModel, settings: Settings) -> ImageData:
    """The images that the run trained on, and those that it held out."""
    data, record = _scored_data(directory, trained, settings, "validation")
    if not data.train.size:  # Scoring reads no training part of a folder that has both.
        direct = trained.architecture.decodes_directly
        train = load_data(settings.data, settings.run.seed or 0, decodes_directly=direct).train
        if record:
            is_own = holdout.contents_of(train).are_among(record.train.all_digests)
            train = train.subset(is_own.nonzero()[0])
        data = replace(data, train=train)
        make_ready(settings.data, data, trained.architecture.pixel_range, validates=True)
    if not data.train.size:
        raise UserError(
            "--quantize needs the run's training images. Put them back where they were."
        )
    return data


def _scored_data(
    directory: RunDirectory, trained: TrainedModel, settings: Settings, split: str
) -> tuple[ImageData, DataRecord | None]:
    """The run's images, ready to be read, and the record that has kept its held-out ones apart."""
    architecture, path = trained.architecture, directory.path
    data = _data(directory, settings, trained, split)
    if len(data.classes) != len(architecture.classes):
        raise UserError(
            f"{path} knows {len(architecture.classes)} classes, not {len(data.classes)}."
        )
    record = _record(directory, settings, data)
    if record and record.validation.labels.size:
        _warn_of_missing_images(directory, settings, data, record, split)
    data = holdout.for_scoring(data, record)
    make_ready(settings.data, data, architecture.pixel_range, validates=True)
    return data, record


def _data(
    directory: RunDirectory, settings: Settings, trained: TrainedModel, split: str
) -> ImageData:
    """Loads the data to score. An earlier release's run gets its images back by their content."""
    known, direct = trained.architecture.classes, trained.architecture.decodes_directly
    manifest, seed, record = directory.read_manifest(), settings.run.seed or 0, None
    if split != "test" and is_earlier(manifest, settings.data):
        with contextlib.suppress(UserError):
            record = record_of_run(directory, settings.data)
    try:
        data = load_data(
            settings.data, seed, known_classes=known, split=split, decodes_directly=direct
        )
    except UserError:
        found = record and by_content(settings.data, manifest, record)
        if not found:
            raise
        return found
    is_other = record and holdout.missing_from(data, record)
    return (record and is_other and by_content(settings.data, manifest, record)) or data


def _has_chosen(
    directory: RunDirectory, checkpoint: object, data: ImageData, record: DataRecord | None
) -> bool:
    """Whether the images to score picked the best checkpoint, or stopped the run."""
    stopped = "stopped_at_epoch" in (directory.results()[0] or {})
    is_chosen = checkpoint == "best" or (stopped and checkpoint in (None, "last"))
    if not is_chosen or directory.read_manifest().chosen_by != "validation":
        return False
    if record is None:
        return not stored_settings(directory).data.source.reads_folders
    validated = holdout.contents_of(data.validation).are_among(record.validation.all_digests)
    return bool(2 * validated.sum() > len(validated))


def _warn_of_missing_images(
    directory: RunDirectory, settings: Settings, data: ImageData, record: DataRecord, split: str
) -> None:
    """Warns if the run's own data has lost some of its validation images."""
    manifest, missing = directory.read_manifest(), holdout.missing_from(data, record)
    places = data_folder(settings.data), absolute_paths(settings.data)
    is_own = split != "test" and places == (manifest.data_folder, manifest.data_paths or {})
    total = len(record.validation.labels)
    if missing and (is_own or missing < total):
        log.warning(
            "%s of the run's %s validation images are missing or changed, so this score cannot be "
            "compared with the run's.",
            *(f"{missing:,}", f"{total:,}"),
        )


def _record(directory: RunDirectory, settings: Settings, data: ImageData) -> DataRecord | None:
    """Returns the run's record of its images. Data with a validation part can do without it."""
    try:
        record = record_of_run(directory, settings.data)
    except UserError as error:
        if not data.is_split:
            raise
        log.warning("%s", error)
        return None
    is_own_folder = directory.read_manifest().data_folder == data_folder(settings.data)
    if record is None and is_own_folder and not data.is_split:
        raise UserError(
            f"The images in {settings.data.dataset_path} have changed, and {directory.path} is "
            "too old to tell which of them it held out. Restore them, or "
            "score other images with --dataset-path."
        )
    return record
