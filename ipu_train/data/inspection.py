"""What `ipu-train inspect` prints. This loads no TensorFlow."""

from __future__ import annotations

import csv
import os
from pathlib import Path
from typing import Iterator

import numpy as np

from ipu_train.data.discovery.names import TEST, TRAIN, VALIDATION
from ipu_train.data.discovery.tables.label_columns import stating_title
from ipu_train.data.examples import Examples
from ipu_train.data.holdout import check_scorable, hold_out
from ipu_train.data.images.pixel_range import warn_of_lost_levels
from ipu_train.data.images.store import FolderImages
from ipu_train.data.loading import load_data, measured_range
from ipu_train.data.overview import exact_copies, overview, score_warnings
from ipu_train.data.settings import DataSettings
from ipu_train.errors import UserError
from ipu_train.files import as_cell, replacing
from ipu_train.tasks.reading.base import Cells
from ipu_train.tasks.reading.choice import possible_tasks

_MOST_COPIES_SHOWN = 10
_SPLIT_NAMES = {TRAIN: "train", VALIDATION: "val", TEST: "test"}


def inspect_folder(
    settings: DataSettings, previous: Examples | None = None, output: Path | None = None
) -> list[str]:
    """Describes a folder in lines to print, and writes its table to any `output`.

    `previous` are the examples of the last run on this folder, whose sides the next one keeps.
    """
    if output and (os.path.lexists(output) or output.suffix.lower() != ".csv"):
        raise UserError(f"--output {output} exists already, or is no .csv. Name a new CSV file.")
    found = load_data(settings, keeps_pixels=False)
    examples = hold_out(found, settings.validation_share, previous=previous)
    pixel_range = measured_range(settings, examples)
    warn_of_lost_levels(examples.levels(), pixel_range)
    lines = [*overview(examples, pixel_range), f"Task: {examples.task.name}.", ""]
    targets = examples.train.targets, examples.validation.targets
    lines += examples.task.reader.table(*targets, examples.classes)
    lines += [_sizes(found), *_duplicates(found)]
    lines += [f"Warning: {x}" for x in score_warnings(examples, examples.train.all_digests)]
    try:
        check_scorable(examples, settings.dataset_path)
    except UserError as error:
        lines.append(f"Warning: {error}")
    if output:
        _write_table(examples, os.path.expanduser(settings.dataset_path), output)
        lines.append(f"The table is in {output}. Edit it as you like, and give it as --labels.")
    return lines


def _write_table(examples: Examples, root: str, output: Path) -> None:
    groups: dict[int, str] = {}
    paths = [examples.name(index) for index in range(len(examples))]
    columns = _label_columns(examples)
    is_ascii = "".join([*paths, *examples.classes]).isascii()
    encoding = "utf-8" if is_ascii else "utf-8-sig"  # The mark tells a spreadsheet the encoding.
    with replacing(output) as partial, partial.open("w", encoding=encoding, newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", *map(as_cell, columns), "split", "group"])
        for split, name in _SPLIT_NAMES.items():
            for index in np.flatnonzero(examples.splits == split).tolist():
                path = os.path.relpath(paths[index], root).replace(os.sep, "/")
                cells = [as_cell(column[index]) for column in columns.values()]
                group = groups.setdefault(examples.groups[index], f"g{len(groups) + 1}")
                writer.writerow([as_cell(path), *cells, name, group])


def _label_columns(examples: Examples) -> dict[str, list[str]]:
    """The labels by their headers, which name the task unless a plain `label` is read rightly."""
    task = examples.task
    columns = task.reader.columns(examples.targets, examples.classes)
    if list(columns) == ["label"] and possible_tasks(Cells.of(columns)) == [task]:
        return columns
    return {stating_title(task, name): cells for name, cells in columns.items()}


def _sizes(examples: Examples) -> str:
    assert isinstance(examples.images, FolderImages)
    sizes = examples.images.facts["size"][examples.rows]
    ordered = sizes[np.argsort(sizes.prod(axis=1, dtype=np.int64))]
    shown = ["{} x {}".format(*ordered[x]) for x in (0, len(sizes) // 2, -1)]
    if (sizes == sizes[0]).all():
        return f"Sizes: all {shown[0]} pixels."
    return f"Sizes: from {shown[0]} to {shown[2]} pixels, with a median of {shown[1]}."


def _duplicates(examples: Examples) -> Iterator[str]:
    groups = exact_copies(examples)
    yield f"Duplicates: {sum(len(x) - 1 for x in groups):,} image(s) are exact copies of others."
    for group in groups[:_MOST_COPIES_SHOWN]:
        names = [examples.name(index) for index in group]
        yield "  " + " = ".join([*names[:3], "..."] if len(names) > 3 else names)
