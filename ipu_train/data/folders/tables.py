"""Label tables: which image has which class, and in which split."""

from __future__ import annotations

import collections
import os
import re
from dataclasses import dataclass
from typing import Collection, Iterator, NamedTuple

from ipu_train.data.folders import columns
from ipu_train.data.folders.index import ImageIndex
from ipu_train.data.folders.names import TRAIN, loosely, split_name
from ipu_train.data.folders.table_text import read_grid
from ipu_train.data.folders.walking import Folder
from ipu_train.errors import UserError

# A folder with more has a text for each image, such as its caption or its boxes.
_MOST_TABLES_IN_FOLDER = 20
_NO_LABELS = re.compile("submission|readme|licen[cs]e", re.IGNORECASE)
_PREDICT_HEADER = ["path", "label", "probability"]


class Row(NamedTuple):
    """`images` are all that fit `cell`, so a sound row has one."""

    line: int
    cell: str
    images: list[str]
    label: str | None
    split: str


@dataclass(frozen=True)
class Table:
    """`is_sure` is false if nothing but the lack of other columns made one the class."""

    path: str
    source: str
    rows: list[Row]
    is_sure: bool


def read_table(path: str, index: ImageIndex, column: str | None, given: bool) -> Table | None:
    """None if it is no label table. `given` tells that the user named it."""
    own_split = _named_split(path)
    grid = read_grid(path, lambda cell: index.find(cell, path, own_split))
    if grid is None or (grid.header == _PREDICT_HEADER and not given):
        return None
    try:
        split_column, splits = columns.read_splits(grid)
        labels = columns.read_labels(grid, split_column, column)
    except UserError as error:
        raise type(error)(f"{path}, {error}") from None
    if labels is None:
        return None
    rows, found, labels_in = [], [], collections.defaultdict(set)
    for line, label, said in zip(grid.lines, labels.values, splits):
        images = index.find(line.cells[grid.image_column], path, said or own_split)
        if len(images) > 1 and label:
            images = [x for x in images if _lies_in(x, label)] or images
        found.append(images)
        labels_in[_folder(images)].add(label)
    for line, label, said, images in zip(grid.lines, labels.values, splits, found):
        by_folder = index.split_of(images[0] if images else path)
        if images and label and _lies_in(images[0], label) and len(labels_in[_folder(images)]) == 1:
            # That folder is a class, even if it has the name of a split.
            by_folder = index.split_of(_folder(images))
        # `val.csv` may pick from `train/`, and `train.csv` may also cover `val/`.
        split = said or (own_split if own_split != TRAIN else None) or by_folder or TRAIN
        rows.append(Row(line.number, line.cells[grid.image_column], images, label, split))
    has_header = any(grid.header)
    return Table(path, f"{path} ({labels.source})", rows, labels.is_sure or not has_header)


def possible_tables(folder: Folder, skipped: Collection[Folder]) -> Iterator[str]:
    if len(folder.tables) <= _MOST_TABLES_IN_FOLDER:
        yield from (x for x in folder.tables if not _NO_LABELS.search(os.path.basename(x)))
    else:
        yield from (x for x in folder.tables if not x.lower().endswith(".txt"))
    for child in folder.children:
        if child not in skipped:
            yield from possible_tables(child, skipped)


def find_tables(
    paths: Collection[str], index: ImageIndex, column: str | None
) -> tuple[list[Table], dict[str, UserError]]:
    """The label tables among `paths`, and for each split a fault in what may be meant as one."""
    tables, errors = [], []
    for path in paths:
        try:
            tables.append(read_table(path, index, column, given=False))
        except UserError as error:
            errors.append((index.split_of(path) or _named_split(path) or TRAIN, error))
    sure = [table for table in tables if table and table.is_sure]
    if sure:  # The others then describe images in some other way.
        errors = [x for x in errors if not isinstance(x[1], columns.UnclearColumnError)]
    return sure or [table for table in tables if table], dict(reversed(errors))


def _named_split(path: str) -> str | None:
    named = split_name(os.path.splitext(os.path.basename(path))[0])
    return named.split if named else None


def _folder(images: list[str]) -> str:
    return os.path.dirname(images[0]) if images else ""


def _lies_in(path: str, label: str) -> bool:
    return loosely(os.path.basename(os.path.dirname(path))) == loosely(label)
