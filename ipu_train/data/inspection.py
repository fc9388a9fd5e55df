"""What `ipu-train inspect` prints. This loads no TensorFlow."""

from __future__ import annotations

import csv
import os
from pathlib import Path
from typing import Iterator

import numpy as np

from ipu_train.data.discovery.holdout import hold_out
from ipu_train.data.discovery.image_data import FolderSplit
from ipu_train.data.discovery.inventory import Inventory
from ipu_train.data.discovery.names import TEST
from ipu_train.data.loading import load_data, make_ready, measured_range
from ipu_train.data.overview import class_counts, conflict_warning, copies, overview
from ipu_train.data.settings import DataSettings
from ipu_train.data.splits import ImageData
from ipu_train.errors import UserError
from ipu_train.files import as_cell, replacing

_MOST_COPIES_SHOWN = 10
_WIDEST_NAME = 60


def inspect_folder(settings: DataSettings, output: Path | None = None) -> list[str]:
    """Describes a folder in lines to print, and writes its inventory to any `output`."""
    if output and (os.path.lexists(output) or output.suffix.lower() != ".csv"):
        raise UserError(f"--output {output} exists already, or is no .csv. Name a new CSV file.")
    data = hold_out(load_data(settings, 0, keeps_pixels=False), settings.validation_share)
    make_ready(settings, data, measured_range(settings, data), validates=False)
    assert data.inventory is not None
    lines = [*overview(data), "", *_classes(data), _sizes(data.inventory), *_duplicates(data)]
    if conflict := conflict_warning(data):
        lines.append(f"Warning: {conflict}")
    if output:
        _write_table(data, data.inventory, os.path.expanduser(settings.dataset_path), output)
        lines.append(f"The inventory is in {output}. Edit it as you like, and give it as --labels.")
    return lines


def _write_table(data: ImageData, inventory: Inventory, root: str, output: Path) -> None:
    assert isinstance(data.train, FolderSplit) and isinstance(data.validation, FolderSplit)
    validation = {} if data.validates_on_test else {"val": data.validation.rows}
    splits = {"train": data.train.rows, **validation, "test": inventory.rows_in(TEST)}
    groups: dict[int, str] = {}
    is_ascii = "".join([*inventory.pictures.paths, *data.classes]).isascii()
    encoding = "utf-8" if is_ascii else "utf-8-sig"  # The mark tells a spreadsheet the encoding.
    with replacing(output) as partial, partial.open("w", encoding=encoding, newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "split", "group"])
        for split, row in ((name, x) for name, rows in splits.items() for x in rows.tolist()):
            path = os.path.relpath(inventory.pictures.paths[row], root).replace(os.sep, "/")
            group = groups.setdefault(inventory.groups[row], f"g{len(groups) + 1}")
            label = data.classes[inventory.labels[row]]
            writer.writerow([as_cell(path), as_cell(label), split, group])


def _classes(data: ImageData) -> Iterator[str]:
    train, validation = (class_counts(x, data.classes) for x in (data.train, data.validation))
    width = min(max(len("Class"), *map(len, data.classes)), _WIDEST_NAME)
    yield f"{'Class':{width}}  Training  Validation"
    for name, trained, scored in zip(data.classes, train, validation):
        yield f"{name:{width}}  {trained:8,}  {scored:10,}"
    yield ""
    most, least = (data.classes[int(x)] for x in (train.argmax(), train.argmin()))
    ratio = f"{most} has {train.max() / train.min():.1f} times the training images of {least}"
    yield f"Imbalance: {'none' if most == least else ratio}."


def _sizes(inventory: Inventory) -> str:
    sizes = inventory.facts["size"]
    ordered = sizes[np.argsort(sizes.prod(axis=1, dtype=np.int64))]
    shown = ["{} x {}".format(*ordered[x]) for x in (0, len(sizes) // 2, -1)]
    if (sizes == sizes[0]).all():
        return f"Sizes: all {shown[0]} pixels."
    return f"Sizes: from {shown[0]} to {shown[2]} pixels, with a median of {shown[1]}."


def _duplicates(data: ImageData) -> Iterator[str]:
    groups = copies(data)
    yield f"Duplicates: {sum(len(x) - 1 for x in groups):,} image(s) are copies of others."
    for group in groups[:_MOST_COPIES_SHOWN]:
        names = [name for name, _ in group]
        yield "  " + " = ".join([*names[:3], "..."] if len(names) > 3 else names)
