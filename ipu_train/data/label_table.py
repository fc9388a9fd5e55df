"""A folder's examples as a table that `--labels` takes."""

from __future__ import annotations

import os
from typing import NamedTuple

import numpy as np

from ipu_train.data.discovery.names import TEST, TRAIN, VALIDATION
from ipu_train.data.discovery.tables.label_columns import stating_title
from ipu_train.data.examples import SELECTION, Examples
from ipu_train.files import as_cell
from ipu_train.tasks.reading.base import Cells
from ipu_train.tasks.reading.choice import possible_tasks

_SPLIT_NAMES = {TRAIN: "train", SELECTION: "train", VALIDATION: "val", TEST: "test"}


class LabelTable(NamedTuple):
    """Cells that are safe in a spreadsheet: a path, the labels, a split and a group.

    `order` has the index of each row's example.
    """

    header: list[str]
    rows: list[list[str]]
    order: list[int]

    @classmethod
    def of(cls, examples: Examples, root: str) -> LabelTable:
        columns = _label_columns(examples)
        order = [x for own in _SPLIT_NAMES for x in np.flatnonzero(examples.splits == own).tolist()]
        groups: dict[int, str] = {}
        rows = []
        for index in order:
            cells = [as_cell(column[index]) for column in columns.values()]
            group = groups.setdefault(examples.groups[index], f"g{len(groups) + 1}")
            split = _SPLIT_NAMES[examples.splits[index]]
            rows.append([path_cell(examples.name(index), root), *cells, split, group])
        return cls(["path", *map(as_cell, columns), "split", "group"], rows, order)


def path_cell(path: str, root: str) -> str:
    return as_cell(os.path.relpath(path, root).replace(os.sep, "/"))


def _label_columns(examples: Examples) -> dict[str, list[str]]:
    """The labels by their headers, which name the task unless a plain `label` is read rightly."""
    task = examples.task
    columns = task.reader.columns(examples.targets, examples.classes)
    if list(columns) == ["label"] and possible_tasks(Cells.of(columns)) == [task]:
        return columns
    return {stating_title(task, name): cells for name, cells in columns.items()}
