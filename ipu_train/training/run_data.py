"""A run's data: split as the run or the ones before it had it, and compared by content."""

from __future__ import annotations

import collections
import contextlib
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ipu_train.data import holdout
from ipu_train.data.discovery.names import TEST, TRAIN
from ipu_train.data.examples import Examples
from ipu_train.data.lineage import Lineage
from ipu_train.data.loading import data_folder, load_data, request_for
from ipu_train.data.overview import overlap, score_warnings
from ipu_train.data.preprocessing import Preprocessing
from ipu_train.data.settings import DataSettings
from ipu_train.errors import UserError
from ipu_train.model.architecture import Architecture
from ipu_train.results.scored_groups import with_scored_groups
from ipu_train.runs import stored_data
from ipu_train.runs.data_record import DataRecord
from ipu_train.runs.directory import Manifest, RunDirectory
from ipu_train.tasks import Task
from ipu_train.training.origin import Origin, weights_digest
from ipu_train.training.settings import Settings

_UNKNOWN_ORIGIN = (
    "It is unknown which images the starting weights were trained on. If any of those are scored "
    "now, the score is too high. Start from their run directory, if you have it."
)


class RunData(NamedTuple):
    """A run's examples with their record, and the fingerprint of the data as it was found."""

    examples: Examples
    record: DataRecord
    fingerprint: str | None


class DataChange(NamedTuple):
    """How data differs from a run's. `is_edit` means the run's own folder, changed in part."""

    description: str
    is_edit: bool


class DataFinder:
    """Loads the data once, however many runs it is compared with."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._data = settings.data
        self._loaded: dict[tuple[Preprocessing, Path | None, Task | None], Examples] = {}

    def reshape(self, data: DataSettings) -> None:
        """Has a new run's images read for another image size than the one that was asked for."""
        self._data = data

    def change_from(self, directory: RunDirectory) -> DataChange | None:
        """Tells how the data differs from that of the run in `directory`, or returns None."""
        if self._data.synthetic_data:
            return None
        manifest = directory.read_manifest()
        is_same_folder = manifest.data_folder == data_folder(self._data)
        record = stored_data.read_record(directory, self._data)
        if record is None:
            classes = len(manifest.architecture["classes"])
            description = (
                f"it had {manifest.training_examples} training images of {classes} classes"
            )
            return DataChange(description, is_same_folder)
        found = self._found_for(directory, manifest, record)
        if not _holds_run(found, manifest, record):
            description, shares_images = _difference(record.examples, found)
            return DataChange(description, is_same_folder and shares_images)
        if stored_data.is_regrouped(directory, found, record.examples):
            description = "images on both sides of its split are in one group now"
            return DataChange(description, is_same_folder)
        return None

    def for_new_run(self, seed: int, origin: Origin, previous: DataRecord | None) -> RunData:
        """Splits the images for a new run. It keeps to the splits of `origin` and `previous`."""
        settings = self._settings
        found = self._found(seed)
        parent = self._record_of(origin, found, seed)
        lineage = parent.lineage if parent else Lineage(has_unknown_origin=_is_unknown(origin))
        examples = None
        if not settings.run.training:
            # Weights that are only scored keep their own split, if this is their data.
            recorded = parent.examples if parent else None
            examples = with_scored_groups(holdout.for_scoring(found, recorded, lineage), recorded)
        if examples is None or not len(examples.train):
            share = self._data.validation_share if settings.scoring.validation else 0
            examples = holdout.hold_out(found, share, lineage, _to_keep(found, parent, previous))
        if _needs_selection(settings, examples):
            examples = holdout.with_selection(examples, self._data.validation_share)
        starting_weights = weights_digest(origin.source) if settings.run.training else 0
        record = DataRecord.of(examples, lineage, starting_weights)
        return RunData(examples, record, None if self._data.synthetic_data else found.fingerprint())

    def for_resumed_run(
        self, seed: int, directory: RunDirectory, manifest: Manifest, record: DataRecord | None
    ) -> RunData:
        """Restores a run's own split and order. A run on synthetic data may have no `record`."""
        if record is None or self._data.synthetic_data:
            examples = self._found(seed)
            return RunData(examples, DataRecord.of(examples, Lineage()), None)
        found = self._found_for(directory, manifest, record)
        if not _holds_run(found, manifest, record):
            raise UserError(f"{self._data.dataset_path} does not hold the run's images.")
        examples = stored_data.restored(manifest, found, record.examples, self._data)
        return RunData(examples, record, manifest.data_fingerprint or found.fingerprint())

    def _record_of(self, origin: Origin, found: Examples, seed: int) -> DataRecord | None:
        if origin.is_unmarked and not (self._settings.run.training or found.is_split):
            return stored_data.record_of_unmarked(self._data, seed)
        return stored_data.read_record(origin.directory, self._data) if origin.directory else None

    def _found(self, seed: int = 0) -> Examples:
        key = self._data.preprocessing, None, self._data.chosen_task
        if key not in self._loaded or self._data.synthetic_data:
            self._loaded[key] = load_data(self._data, seed)
        return self._loaded[key]

    def _found_for(
        self, directory: RunDirectory, manifest: Manifest, record: DataRecord
    ) -> Examples:
        stored = Architecture.from_mapping(manifest.architecture, directory.manifest).preprocessing
        request = request_for(self._data, replace(stored, pixel_range=None))
        is_own = stored_data.is_read_otherwise(manifest, request)

        def read_for(task: Task | None) -> Examples:
            key = request.preprocessing, directory.path if is_own else None, task
            if key not in self._loaded:
                wanted = replace(request, task=task)
                self._loaded[key] = stored_data.load_to_resume(
                    directory, manifest, wanted, record.examples
                )
            return self._loaded[key]

        task = record.examples.task
        if is_own:
            return read_for(task)
        # A new run can use the first reading too. The second is for a run that named its task.
        for attempt in (request.task, task):
            with contextlib.suppress(UserError):
                if read_for(attempt).task == task:
                    return read_for(attempt)
        return read_for(request.task)


def _needs_selection(settings: Settings, examples: Examples) -> bool:
    """Whether `patience` needs training images to go by, since test images choose nothing."""
    is_patient = bool(settings.scoring.patience) and settings.run.training
    return is_patient and examples.scored_split == TEST


def overlap_and_warnings(
    examples: Examples, lineage: Lineage, settings: DataSettings
) -> tuple[int | None, list[str]]:
    """How many validation images the weights have seen, unless that is unknown, and warnings."""
    count = len(overlap(examples, lineage.trained))
    warnings = score_warnings(examples, lineage.trained)
    # Whoever trains on a public data set keeps to its published split.
    if lineage.has_unknown_origin and settings.source.reads_folders and len(examples.validation):
        return count or None, [*warnings, _UNKNOWN_ORIGIN]
    return count, warnings


def _is_unknown(origin: Origin) -> bool:
    """Whether weights without a record may have been trained on a user's images."""
    if origin.directory is None:
        return origin.is_unknown
    return origin.directory.stored_data_settings().source.reads_folders


def _to_keep(found: Examples, *records: DataRecord | None) -> Examples | None:
    """The first of these runs' examples from which any of the `found` images were held out."""
    for examples in (record.examples for record in records if record):
        if examples.provenance.is_held_out and examples.are_among(found.all_digests).any():
            return examples
    return None


def _holds_run(found: Examples, manifest: Manifest, record: DataRecord) -> bool:
    """Whether the data is what the run was given, or what it made of that."""
    return found.fingerprint() in (manifest.data_fingerprint, record.examples.fingerprint())


def _difference(before: Examples, found: Examples) -> tuple[str, bool]:
    """What has changed, and whether any image is still there."""
    now = found.subset(found.is_used)
    if now.is_split:  # Copies that were kept out of training are not new.
        is_copy = now.are_among(now.validation.all_digests) & (now.splits == TRAIN)
        now = now.subset(~is_copy | now.are_among(before.train.digests))
    files = [collections.Counter(x.digests.tolist()) for x in (before, now)]
    labelled = [
        collections.Counter(zip(x.digests.tolist(), map(x.label_text, range(len(x)))))
        for x in (before, now)
    ]
    gone = sum((files[0] - files[1]).values())
    added = files[1] - files[0]
    relabelled = sum((labelled[0] - labelled[1]).values()) - gone
    changes = []
    if gone:
        changes.append(f"{gone:,} of its {len(before):,} images are gone")
    if added:
        first = int(np.isin(now.digests, np.array(list(added), "u8")).argmax())
        changes.append(f"{sum(added.values()):,} are new, such as {now.name(first)}")
    if relabelled:
        changes.append(f"{relabelled:,} have another label")
    return "; ".join(changes) or "images are in other splits", gone < len(before)
