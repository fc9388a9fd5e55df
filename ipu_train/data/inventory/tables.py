"""One table: which image has which class, and in which split."""

from __future__ import annotations

import collections
import os
from dataclasses import dataclass, field
from typing import NamedTuple, Sequence

from ipu_train.data.inventory import columns
from ipu_train.data.inventory.index import ImageIndex, lies_in
from ipu_train.data.inventory.names import TRAIN, split_name
from ipu_train.data.inventory.split_columns import read_splits
from ipu_train.data.inventory.table_text import Grid, read_grid
from ipu_train.errors import UserError

_PREDICT_HEADER = ["path", "label", "probability"]


class Row(NamedTuple):
    """`images` are all that fit `cell`, so a sound row has one.

    Its split `is_stated` if a column or the table's name gives it.
    """

    line: int
    cell: str
    images: list[str]
    label: str | None
    split: str
    is_stated: bool

    @property
    def image(self) -> str:
        """Empty unless the row is sound."""
        return self.images[0] if len(self.images) == 1 else ""


@dataclass
class Table:
    """It may only list images, or have a `fault` that matters once its classes are needed.

    `split` is the one of its name or folder. `is_sure` is false if nothing but the lack of other
    columns made one the class. `doubt` tells of a column that may hold splits.
    """

    path: str
    split: str
    rows: list[Row] = field(default_factory=list)
    source: str = ""
    is_sure: bool = False
    fault: UserError | None = None
    doubt: str | None = None

    @property
    def has_labels(self) -> bool:
        return bool(self.source)


def read_table(path: str, index: ImageIndex, column: str | None, given: bool) -> Table | None:
    """None if it names no images. `given` tells that the user named it."""
    own_split = named_split(path)
    table = Table(path, index.split_of(path) or own_split or TRAIN)
    try:
        grid = read_grid(path, lambda cell: index.find(cell, path, own_split))
    except UserError as error:
        table.fault = error
        return table
    if grid is None or (grid.header == _PREDICT_HEADER and not given):
        return None
    splits = labels = None
    try:
        splits = read_splits(grid)
        labels = columns.read_labels(grid, splits.columns, column)
    except UserError as error:
        table.fault = type(error)(f"{path}, {error}")
    if labels:
        images = columns.title_of(grid, grid.image_column)
        table.source = f"{path} (images in column {images}, classes in {labels.source})"
        table.is_sure = labels.is_sure or not (any(grid.header) and grid.is_header_sure)
    if splits:
        values = labels.values if labels else [None] * len(grid.lines)
        table.rows, table.doubt = _rows(path, grid, index, values, splits.values), splits.doubt
    return table


def stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def named_split(path: str) -> str | None:
    named = split_name(stem(path))
    return named.split if named and "partition" not in named.affix else None


def _rows(
    path: str,
    grid: Grid,
    index: ImageIndex,
    labels: Sequence[str | None],
    splits: Sequence[str | None],
) -> list[Row]:
    own_split = named_split(path)
    rows, found, labels_in = [], [], collections.defaultdict(set)
    for line, label, said in zip(grid.lines, labels, splits):
        found.append(index.find(line.cells[grid.image_column], path, said or own_split, label))
        labels_in[_folder(found[-1])].add(label)
    for line, label, said, images in zip(grid.lines, labels, splits, found):
        by_folder = index.split_of(images[0] if images else path)
        if images and lies_in(images[0], label) and len(labels_in[_folder(images)]) == 1:
            # That folder is a class, even if it has the name of a split.
            by_folder = index.split_of(_folder(images))
        # `val.csv` may pick from `train/`, and `train.csv` may also cover `val/`.
        by_name = None if own_split == TRAIN and label else own_split
        split = said or by_name or by_folder or TRAIN
        cell = line.cells[grid.image_column]
        rows.append(Row(line.number, cell, images, label, split, split in (said, own_split)))
    return rows


def _folder(images: list[str]) -> str:
    return os.path.dirname(images[0]) if images else ""
