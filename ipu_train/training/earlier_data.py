"""The images of a run from an earlier release, which read and split a folder in other ways."""

from __future__ import annotations

import contextlib
import logging
import os
from dataclasses import replace

from ipu_train.data.discovery import earlier, holdout
from ipu_train.data.loading import data_folder, load_data, request_for
from ipu_train.data.settings import DataSettings
from ipu_train.data.sources import imagenet
from ipu_train.data.splits import ImageData
from ipu_train.errors import UserError, reading_files
from ipu_train.runs.data_record import DataRecord
from ipu_train.runs.directory import Manifest, RunDirectory
from ipu_train.training.stored_options import stored_settings

log = logging.getLogger(__name__)


def is_earlier(manifest: Manifest, settings: DataSettings) -> bool:
    """Whether the run has folders of images, and began before they had an inventory."""
    reads_folders = settings.source.reads_folders and not settings.synthetic_data
    return reads_folders and not manifest.architecture.get("decodes_directly")


def as_it_was_read(
    settings: DataSettings, manifest: Manifest, record: DataRecord | None, seed: int
) -> ImageData:
    """Loads an earlier run's data as that run read it, or as it is now if it has been edited."""
    classes = manifest.architecture["classes"]
    if record is None or manifest.run_id is None:
        return _as_format_1(settings, seed)
    try:
        data = load_data(settings, seed, decodes_directly=False)
    except UserError:
        found = by_content(settings, manifest, record)
        if found is None:
            raise
        return found
    is_same = holdout.fingerprint_of(data) == manifest.data_fingerprint
    if is_same or earlier.is_edited(data, record, classes):
        return data
    return by_content(settings, manifest, record) or data


def by_content(settings: DataSettings, manifest: Manifest, record: DataRecord) -> ImageData | None:
    """Finds the images of a record in the folder by their digests, or returns None."""
    with reading_files():
        return earlier.by_content(request_for(settings), record, manifest.architecture["classes"])


def _as_format_1(settings: DataSettings, seed: int, **wanted: bool) -> ImageData:
    request = request_for(settings, **wanted)
    with reading_files():
        has_records = settings.dataset == "imagenet" and imagenet.records_in(request.root)
        if settings.source.reads_folders and not has_records:
            return earlier.as_format_1(request, seed)
        return settings.source.load(request)


def record_of_run(directory: RunDirectory, settings: DataSettings) -> DataRecord | None:
    """Returns a run's record of its images. For format 1, which has none, it splits them again."""
    manifest = directory.read_manifest()
    if manifest.has_record:
        return directory.read_record()
    if not stored_settings(directory).data.source.reads_folders:
        return None
    is_there = manifest.data_folder and os.path.isdir(manifest.data_folder)
    data = _stored_data(directory, manifest.data_folder if is_there else data_folder(settings))
    if data and data.is_held_out:
        _warn(directory)
    return holdout.record_of(data, None) if data else None


def record_of_recipe(settings: DataSettings, seed: int) -> DataRecord:
    """Splits the images as a recipe with this seed did in format 1, and returns their record."""
    return holdout.record_of(_as_format_1(settings, seed), None)


def change_without_record(
    directory: RunDirectory, settings: DataSettings, data: ImageData
) -> str | None:
    """How `data` differs from that of a run of format 1, as far as that can be told."""
    manifest = directory.read_manifest()
    if not _has_counts_of(manifest, data):
        return (
            f"it had {manifest.training_examples} training images of "
            f"{len(manifest.architecture['classes'])} classes, and has {data.train.size} of "
            f"{len(data.classes)}"
        )
    if manifest.data_folder != data_folder(settings):
        original = _stored_data(directory, manifest.data_folder)
        if original and _sorted_digests(original) != _sorted_digests(data):
            return f"its images are those in {manifest.data_folder}"
    if settings.source.reads_folders:
        _warn(directory)
    return None


def _stored_data(directory: RunDirectory, folder: str | None) -> ImageData | None:
    """The run's data as it read it, if `folder` still seems to hold that."""
    stored = stored_settings(directory)
    if folder and os.path.isdir(folder):
        with contextlib.suppress(UserError):
            settings, seed = replace(stored.data, dataset_path=folder), stored.run.seed or 0
            data = _as_format_1(settings, seed, keeps_pixels=False, downloads=False)
            return data if _has_counts_of(directory.read_manifest(), data) else None
    return None


def _has_counts_of(manifest: Manifest, data: ImageData) -> bool:
    stored = manifest.training_examples, list(manifest.architecture["classes"])
    return stored == (data.train.size, list(data.classes))


def _sorted_digests(data: ImageData) -> list[int]:
    return sorted(holdout.all_contents(data).digests.tolist())


def _warn(directory: RunDirectory) -> None:
    log.warning(
        "%s has stored format 1, which knows its images only by their names and number. Its split "
        "and score hold if no image has been renamed or replaced since.",
        directory.path,
    )
