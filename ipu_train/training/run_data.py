"""A run's data: split as the run or the one it starts from had it, and compared by content."""

from __future__ import annotations

import collections
import logging
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ipu_train.data.discovery import holdout
from ipu_train.data.images.pixel_range import PixelRange
from ipu_train.data.loading import data_folder, load_data, make_ready, measured_range
from ipu_train.data.overview import conflict_warning, overlap_warning, overview
from ipu_train.data.settings import DataSettings
from ipu_train.data.splits import ImageData
from ipu_train.errors import UserError
from ipu_train.runs.data_record import Contents, DataRecord, fingerprint
from ipu_train.runs.directory import Manifest, RunDirectory
from ipu_train.training.earlier_data import (
    as_it_was_read,
    change_without_record,
    is_earlier,
    record_of_recipe,
    record_of_run,
)
from ipu_train.training.origin import Origin, weights_digest
from ipu_train.training.stored_options import stored_settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunData:
    """A run's images, ready to be read, with their record and what the log says of them.

    `overlap` counts the validation images that the weights are trained on, if that is known.
    """

    images: ImageData
    record: DataRecord
    fingerprint: str | None
    pixel_range: PixelRange | None
    overlap: int | None
    overview: list[str]
    warnings: list[str]


class DataChange(NamedTuple):
    """How data differs from a run's. It `is_edit` if it is the run's folder, changed in part."""

    description: str
    is_edit: bool


class DataFinder:
    """Loads the data once, however many runs it is compared with."""

    def __init__(self, settings: DataSettings, validates: bool) -> None:
        self._settings = settings
        self._validates = validates
        self._loaded: dict[tuple[str | None, int] | None, ImageData] = {}

    def change_from(self, directory: RunDirectory) -> DataChange | None:
        """Tells how the data differs from that of the run in `directory`, or returns None."""
        if self._settings.synthetic_data:
            return None
        manifest, seed = directory.read_manifest(), stored_settings(directory).run.seed or 0
        record = directory.read_record() if manifest.has_record else None
        is_same_folder = manifest.data_folder == data_folder(self._settings)
        data = self._found_for(manifest, record, seed)
        if record is None:
            description = change_without_record(directory, self._settings, data)
            return DataChange(description, is_same_folder) if description else None
        if not _holds_run(data, manifest, record):
            # Copies that were kept out of training are not new.
            data = holdout.hold_out(data, 0) if data.is_split else data
            description, shares_images = _difference(record, manifest.architecture["classes"], data)
            return DataChange(description, is_same_folder and shares_images)
        has_groups = data.inventory and not is_earlier(manifest, self._settings)
        if has_groups and holdout.cuts_groups(holdout.as_recorded(data, record)):
            return DataChange(
                "images on both sides of its split are in one group now", is_same_folder
            )
        return None

    def new_split(self, origin: Origin) -> ImageData:
        """The images as a new run would have them."""
        earlier = record_of_run(origin.directory, self._settings) if origin.directory else None
        return holdout.hold_out(self._found(), self._settings.validation_share, earlier)

    def for_new_run(self, seed: int, origin: Origin, trains: bool = True) -> RunData:
        """Splits the images for a new run, keeping held out what its `origin` held out."""
        found = self._found(seed)
        earlier = record_of_run(origin.directory, self._settings) if origin.directory else None
        is_unknown = origin.is_unknown or (earlier is None and _reads_folders(origin.directory))
        if origin.is_unmarked and not (trains or found.is_split):
            earlier = record_of_recipe(self._settings, seed)
        # Weights that are only scored keep the split that they were trained with, if this is it.
        data = found if trains else holdout.for_scoring(found, earlier)
        if trains or not data.train.size:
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
        return self._ready(holdout.fingerprint_of(found), data, record, pixel_range, trained)

    def for_resumed_run(
        self,
        seed: int,
        manifest: Manifest,
        record: DataRecord | None,
        pixel_range: PixelRange | None,
    ) -> RunData:
        """Restores a run's own split and order. A run that has no `record` yet gets one."""
        found = self._found_for(manifest, record, seed)
        if record and not _holds_run(found, manifest, record):
            raise UserError(f"{self._settings.dataset_path} does not hold the run's images.")
        data = holdout.as_recorded(found, record) if record and found.train.contents else found
        record = record or holdout.record_of(data, None)
        fingerprint = manifest.data_fingerprint or holdout.fingerprint_of(found)
        return self._ready(fingerprint, data, record, pixel_range, record.trained)

    def _found(self, seed: int = 0) -> ImageData:
        if None not in self._loaded or self._settings.synthetic_data:
            self._loaded[None] = load_data(self._settings, seed)
        return self._loaded[None]

    def _found_for(self, manifest: Manifest, record: DataRecord | None, seed: int) -> ImageData:
        if not is_earlier(manifest, self._settings):
            return self._found(seed)
        key = manifest.run_id, seed
        if key not in self._loaded:
            self._loaded[key] = as_it_was_read(self._settings, manifest, record, seed)
        return self._loaded[key]

    def _ready(
        self,
        fingerprint: str | None,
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
        return RunData(data, record, fingerprint, pixel_range, count, lines, warnings)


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


def _reads_folders(directory: RunDirectory | None) -> bool:
    return directory is not None and stored_settings(directory).data.source.reads_folders


def _holds_run(data: ImageData, manifest: Manifest, record: DataRecord) -> bool:
    """Whether the data is what the run was given, or what it made of that."""
    made = fingerprint(manifest.architecture["classes"], record.train, record.validation)
    return holdout.fingerprint_of(data) in (manifest.data_fingerprint, made)


def _difference(record: DataRecord, classes: list[str], data: ImageData) -> tuple[str, bool]:
    """What has changed, and whether any image is still there."""
    before, now = Contents.joined([record.train, record.validation]), holdout.all_contents(data)
    files = [collections.Counter(x.digests.tolist()) for x in (before, now)]
    labelled = [
        collections.Counter(zip(x.digests.tolist(), (names[i] for i in x.labels.tolist())))
        for x, names in ((before, classes), (now, data.classes))
    ]
    gone, new = (sum((a - b).values()) for a, b in (files, files[::-1]))
    relabelled = sum((labelled[0] - labelled[1]).values()) - gone
    changes = [f"{gone:,} of its {len(before.labels):,} images are gone"] if gone else []
    if new:
        added = files[1] - files[0]
        place = next(i for i, digest in enumerate(now.digests.tolist()) if digest in added)
        split, index = (data.train, place)
        if place >= data.train.size:
            split, index = data.validation, place - data.train.size
        changes.append(f"{new:,} are new, such as {split.name(index)}")
    changes += [f"{relabelled:,} have another class"] if relabelled else []
    return "; ".join(changes) or "images are in other splits", gone < len(before.labels)
