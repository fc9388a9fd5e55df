"""A run's data: split as the run or the one it starts from had it, and compared by content."""

from __future__ import annotations

import collections
import logging
import os
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ipu_train.data.images.pixel_range import PixelRange
from ipu_train.data.inventory import holdout
from ipu_train.data.loading import data_folder, load_data, make_ready, measured_range
from ipu_train.data.overview import conflict_warning, overlap_warning, overview
from ipu_train.data.settings import DataSettings
from ipu_train.data.splits import ImageData
from ipu_train.errors import UserError
from ipu_train.runs.data_record import Contents, DataRecord
from ipu_train.runs.directory import Manifest, RunDirectory
from ipu_train.training.origin import Origin, weights_digest
from ipu_train.training.stored_options import stored_settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunData:
    """`overlap` counts the validation images that the weights are trained on, if that is known."""

    images: ImageData
    record: DataRecord
    fingerprint: str | None
    pixel_range: PixelRange | None
    overlap: int | None
    overview: list[str]
    warnings: list[str]


class Change(NamedTuple):
    """How data differs from a run's. It `is_edit` if it is the run's folder, changed in part."""

    description: str
    is_edit: bool


class DataFinder:
    """Loads the data once, however many runs it is compared with."""

    def __init__(self, settings: DataSettings, validates: bool) -> None:
        self._settings = settings
        self._validates = validates
        self._loaded: dict[tuple[int | None, bool], ImageData] = {}

    def change_from(self, directory: RunDirectory) -> Change | None:
        if self._settings.synthetic_data:
            return None
        manifest = directory.read_manifest()
        is_same_folder = manifest.data_folder == data_folder(self._settings)
        try:
            data = self._found(_format_1_seed(directory), 0, manifest)
        except UserError:
            if is_same_folder or not manifest.began_in_format_1:
                raise
            return Change("it is laid out in another way", False)
        if manifest.data_fingerprint is None:
            description = self._change_from_format_1(directory, manifest, data)
            return Change(description, is_same_folder) if description else None
        if manifest.data_fingerprint == holdout.fingerprint_of(data):
            return None
        record = directory.read_record()
        description, shares_images = _difference(record, manifest.architecture["classes"], data)
        return Change(description, is_same_folder and shares_images)

    def training_images(self, origin: Origin) -> int:
        """How many a new run would have."""
        found = self._found(None)
        if found.is_split:
            return found.train.size
        earlier = record_of_run(origin.directory, self._settings) if origin.directory else None
        return holdout.hold_out(found, self._settings.validation_share, earlier).train.size

    def for_new_run(self, seed: int, origin: Origin, trains: bool = True) -> RunData:
        found = self._found(None, seed)
        earlier = record_of_run(origin.directory, self._settings) if origin.directory else None
        is_unknown = origin.is_unknown or (earlier is None and _reads_folders(origin.directory))
        if origin.has_format_1 and not (trains or found.is_split):  # Its own recipe has its seed.
            earlier = holdout.record_of(self._found(seed), None)
        data = holdout.hold_out(found, self._settings.validation_share, earlier)
        record = holdout.record_of(data, earlier)
        record = replace(
            record,
            has_unknown_origin=record.has_unknown_origin or is_unknown,
            starting_weights=weights_digest(origin.source) if trains else 0,
        )
        pixel_range = measured_range(self._settings, data, origin.pixel_range)
        if not trains and origin.is_ours:
            pixel_range = origin.pixel_range
        trained = earlier.trained if earlier and not trains else record.trained
        return self._ready(found, data, record, pixel_range, trained)

    def for_resumed_run(
        self, seed: int, manifest: Manifest, record: DataRecord | None, pixel_range: Any
    ) -> RunData:
        """`record` is None for a run that is still in format 1."""
        splits_by_seed = manifest.began_in_format_1 and self._settings.source.reads_folders
        found = self._found(seed if splits_by_seed else None, seed, manifest)
        if manifest.data_fingerprint not in (None, holdout.fingerprint_of(found)):
            raise UserError(f"{self._settings.dataset_path} does not hold the run's images.")
        data = holdout.as_recorded(found, record) if record and found.train.contents else found
        record = record or holdout.record_of(data, None)
        return self._ready(found, data, record, pixel_range, record.trained)

    def _found(
        self, format_1_seed: int | None, seed: int = 0, manifest: Manifest | None = None
    ) -> ImageData:
        direct = manifest is None or manifest.architecture.get("decodes_directly", False)
        if (format_1_seed, direct) not in self._loaded or self._settings.synthetic_data:
            self._loaded[format_1_seed, direct] = load_data(
                self._settings, seed, format_1_seed=format_1_seed, decodes_directly=direct
            )
        return self._loaded[format_1_seed, direct]

    def _ready(
        self,
        found: ImageData,
        data: ImageData,
        record: DataRecord,
        pixel_range: PixelRange | None,
        trained: np.ndarray,
    ) -> RunData:
        make_ready(self._settings, data, pixel_range, self._validates)
        lines = overview(data) if data.train.contents else []
        count, warnings = (
            overlap_of(data, trained, record, self._settings) if self._validates else (0, [])
        )
        warnings += filter(None, [conflict_warning(data)])
        for line in lines:
            log.info("%s", line)
        for warning in warnings:
            log.warning("%s", warning)
        fingerprint = holdout.fingerprint_of(found)
        return RunData(data, record, fingerprint, pixel_range, count, lines, warnings)

    def _change_from_format_1(
        self, directory: RunDirectory, manifest: Manifest, data: ImageData
    ) -> str | None:
        if not _has_counts_of(manifest, data):
            return (
                f"it had {manifest.training_examples} training images of "
                f"{len(manifest.architecture['classes'])} classes, and has {data.train.size} of "
                f"{len(data.classes)}"
            )
        if manifest.data_folder != data_folder(self._settings):
            original = _format_1_data(directory, manifest.data_folder)
            if original and _sorted_digests(original) != _sorted_digests(data):
                return f"its images are those in {manifest.data_folder}"
        if self._settings.source.reads_folders:
            warn_of_format_1(directory)
        return None


def overlap_of(
    data: ImageData, trained: np.ndarray, record: DataRecord, settings: DataSettings
) -> tuple[int | None, list[str]]:
    """How many validation images have `trained` digests, unless that is unknown, and warnings."""
    count, warning = overlap_warning(data, trained)
    warnings = [warning] if warning else []
    # Whoever trains on a public data set keeps to its published split.
    if not (record.has_unknown_origin and settings.source.reads_folders):
        return count, warnings
    unknown = (
        "It is unknown which images the starting weights were trained on. If any of those are "
        "scored now, the score is too high. Start from their run directory, if you have it."
    )
    return count or None, [*warnings, unknown]


def record_of_run(directory: RunDirectory, settings: DataSettings) -> DataRecord | None:
    """Format 1 has none, so its split is drawn again: in its folder, or that of `settings`."""
    manifest = directory.read_manifest()
    if manifest.format_version > 1:
        return directory.read_record()
    folder = manifest.data_folder
    if not (folder and os.path.isdir(folder)):
        folder = data_folder(settings)
    if not _reads_folders(directory):
        return None
    data = _format_1_data(directory, folder)
    if data and data.is_held_out:
        warn_of_format_1(directory)
    return holdout.record_of(data, None) if data else None


def warn_of_format_1(directory: RunDirectory) -> None:
    log.warning(
        "%s has stored format 1, which knows its images only by their names and number. Its split "
        "and score hold if no image has been renamed or replaced since.",
        directory.path,
    )


def _reads_folders(directory: RunDirectory | None) -> bool:
    return directory is not None and stored_settings(directory).data.source.reads_folders


def _format_1_seed(directory: RunDirectory) -> int | None:
    stored = stored_settings(directory)
    splits_by_seed = (
        directory.read_manifest().began_in_format_1 and stored.data.source.reads_folders
    )
    return stored.run.seed or 0 if splits_by_seed else None


def _format_1_data(directory: RunDirectory, folder: str | None) -> ImageData | None:
    """The run's data as it read it, if `folder` still seems to hold that."""
    if not (folder and os.path.isdir(folder)):
        return None
    settings = replace(stored_settings(directory).data, dataset_path=folder)
    seed = _format_1_seed(directory)
    try:
        data = load_data(settings, 0, format_1_seed=seed, keeps_pixels=False, downloads=False)
    except UserError:
        return None
    return data if _has_counts_of(directory.read_manifest(), data) else None


def _has_counts_of(manifest: Manifest, data: ImageData) -> bool:
    stored = manifest.training_examples, list(manifest.architecture["classes"])
    return stored == (data.train.size, list(data.classes))


def _joined(data: ImageData) -> Contents:
    return Contents.joined([holdout.contents_of(x) for x in (data.train, data.validation)])


def _sorted_digests(data: ImageData) -> list[int]:
    return sorted(_joined(data).digests.tolist())


def _difference(record: DataRecord, classes: list[str], data: ImageData) -> tuple[str, bool]:
    """What has changed, and whether any image is still there."""
    before, now = Contents.joined([record.train, record.validation]), _joined(data)
    files = [collections.Counter(x.digests.tolist()) for x in (before, now)]
    labelled = [
        collections.Counter(zip(x.digests.tolist(), (names[i] for i in x.labels.tolist())))
        for x, names in ((before, classes), (now, data.classes))
    ]
    gone, new = (sum((a - b).values()) for a, b in (files, files[::-1]))
    relabelled = sum((labelled[0] - labelled[1]).values()) - gone
    changes = [f"{gone:,} of its {len(before.labels):,} images are gone"] * bool(gone)
    if new:
        added = files[1] - files[0]
        place = next(i for i, digest in enumerate(now.digests.tolist()) if digest in added)
        split, index = (data.train, place)
        if place >= data.train.size:
            split, index = data.validation, place - data.train.size
        changes.append(f"{new:,} are new, such as {split.name(index)}")
    changes += [f"{relabelled:,} have another class"] * bool(relabelled)
    return "; ".join(changes) or "images are in other splits", gone < len(before.labels)
