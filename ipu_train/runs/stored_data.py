"""Opening the data of a stored run. An older format's is made today's here, and nowhere later."""

from __future__ import annotations

from ipu_train.data import holdout
from ipu_train.data.discovery.names import TRAIN
from ipu_train.data.examples import SELECTION, Examples
from ipu_train.data.grouping import with_known_groups
from ipu_train.data.images.store import FolderImages
from ipu_train.data.loading import load_examples
from ipu_train.data.request import DataRequest
from ipu_train.data.settings import DataSettings
from ipu_train.data.sources import SOURCES
from ipu_train.runs.data_record import DataRecord
from ipu_train.runs.directory import Manifest, RunDirectory
from ipu_train.runs.legacy import folders, format_1, selection


def read_record(directory: RunDirectory, settings: DataSettings) -> DataRecord | None:
    """A run's record of its images, or None if it has none and they have changed."""
    if directory.read_manifest().format_version == 1:
        return format_1.record_of_run(directory, settings)
    return directory.read_record()


def record_of_unmarked(settings: DataSettings, seed: int) -> DataRecord:
    """The record for a checkpoint that does not name its run, if that had these options."""
    return format_1.record_of_recipe(settings, seed)


def load_to_resume(
    directory: RunDirectory, manifest: Manifest, request: DataRequest, recorded: Examples
) -> Examples:
    """Loads the data that is to be compared with a run's `recorded` images.

    Only the chief need have the `directory`, so the `manifest` is given.
    """
    if is_read_otherwise(manifest, request):
        return folders.as_it_was_read(directory, manifest, request, recorded)
    return load_examples(request)


def load_to_score(
    directory: RunDirectory, request: DataRequest, recorded: Examples | None
) -> Examples:
    if (
        recorded
        and request.split != "test"
        and is_read_otherwise(directory.read_manifest(), request)
    ):
        return folders.to_score(request, recorded)
    return load_examples(request)


def restored(
    manifest: Manifest, found: Examples, recorded: Examples, settings: DataSettings
) -> Examples:
    """Puts the images that were `found` in the run's own splits and order."""
    examples = holdout.as_recorded(found, recorded)
    if manifest.chosen_by != "training":
        return examples
    if SELECTION not in recorded.splits:
        return selection.restored(examples, settings.validation_share)
    return examples.moving(examples.splits == SELECTION, SELECTION, found.provenance.sources[TRAIN])


def is_regrouped(directory: RunDirectory, found: Examples, recorded: Examples) -> bool:
    """Whether subjects have been named since a run began, which its split cuts.

    What only evidence shows does not count, so that a run goes on when its files are renamed.
    """
    if not isinstance(found.images, FolderImages):
        return False
    if directory.read_manifest().began_in_format:
        folders.warn_of_leak(directory, found, recorded)
        return False
    return holdout.cuts_groups(with_known_groups(found), recorded)


def is_read_otherwise(manifest: Manifest, request: DataRequest) -> bool:
    """Whether the release that began a run may have found other images, classes or groups."""
    return manifest.began_in_format is not None and SOURCES[request.name].reads_folders
