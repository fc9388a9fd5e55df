"""What `ipu-train inspect` prints. This loads no TensorFlow."""

from __future__ import annotations

import csv
import os
from pathlib import Path
from typing import Iterator

import numpy as np

from ipu_train.data.examples import Examples
from ipu_train.data.holdout import check_scorable, hold_out
from ipu_train.data.images.pixel_range import warn_of_lost_levels
from ipu_train.data.images.store import FolderImages
from ipu_train.data.label_table import LabelTable
from ipu_train.data.loading import load_data, measured_range
from ipu_train.data.overview import exact_copies, overview, score_warnings
from ipu_train.data.settings import DataSettings
from ipu_train.errors import UserError, counted
from ipu_train.files import replacing

_MOST_COPIES_SHOWN = 10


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
    table = LabelTable.of(examples, root)
    rows = [table.header, *table.rows]
    is_ascii = all(cell.isascii() for row in rows for cell in row)
    encoding = "utf-8" if is_ascii else "utf-8-sig"  # The mark tells a spreadsheet the encoding.
    with replacing(output) as partial, partial.open("w", encoding=encoding, newline="") as file:
        csv.writer(file).writerows(rows)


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
    copies = sum(len(x) - 1 for x in groups)
    yield f"Duplicates: {counted(copies, 'image is an exact copy', 'images are exact copies')}."
    for group in groups[:_MOST_COPIES_SHOWN]:
        names = [examples.name(index) for index in group]
        yield "  " + " = ".join([*names[:3], "..."] if len(names) > 3 else names)
