"""Finding the last run on a folder of images, whose split the next run keeps."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Iterator, NamedTuple

from ipu_train.data.loading import data_folder
from ipu_train.data.settings import DataSettings
from ipu_train.errors import UserError
from ipu_train.runs.data_record import DataRecord
from ipu_train.runs.directory import RunDirectory


class PreviousRun(NamedTuple):
    """A run's record, and how many runs have handed its split on to it."""

    record: DataRecord
    generation: int


def previous_run(parent: Path, settings: DataSettings) -> PreviousRun | None:
    """The latest of the runs in `parent` that held out images of this folder by these options."""
    if not settings.source.reads_folders or settings.synthetic_data:
        return None
    runs = sorted(_runs_on(data_folder(settings), parent), key=lambda x: x[0], reverse=True)
    for (generation, *_), directory in runs:
        with contextlib.suppress(UserError):  # Another run's damage must not stop this one.
            if _split_options(directory.stored_data_settings()) == _split_options(settings):
                record = directory.read_record()
                if record.examples.provenance.is_held_out and len(record.examples.validation):
                    return PreviousRun(record, generation)
    return None


def _runs_on(folder: str, parent: Path) -> Iterator[tuple[tuple[int, int, str], RunDirectory]]:
    """Yields each run on a folder, after a key by which `finetune-10` follows `finetune-9`."""
    with contextlib.suppress(OSError):
        for directory in filter(lambda x: x.holds_run, map(RunDirectory, parent.iterdir())):
            with contextlib.suppress(UserError):
                manifest = directory.read_manifest()
                if manifest.data_folder == folder:
                    name = directory.path.name
                    yield (manifest.generation, len(name), name), directory


def _split_options(settings: DataSettings) -> tuple[object, ...]:
    folders = settings.folders
    return settings.validation_share, folders.group_column, folders.group_pattern
