"""The tables of one data set together: which are heeded, and how they divide the images."""

from __future__ import annotations

import os
import re
from typing import Collection, Iterator, Mapping

from ipu_train.data.inventory.columns import UnclearColumnError
from ipu_train.data.inventory.index import ImageIndex
from ipu_train.data.inventory.names import (
    TEST,
    TRAIN,
    UNLABELLED,
    VALIDATION,
    loosely,
    plain_split,
    words,
)
from ipu_train.data.inventory.settings import FolderSettings
from ipu_train.data.inventory.tables import Row, Table, named_split, read_table, stem
from ipu_train.data.inventory.walking import Folder
from ipu_train.errors import UserError

# A folder with more has a text for each image, such as its caption or its boxes.
_MOST_TABLES_IN_FOLDER = 20
_NO_LABELS = re.compile("submission|readme|licen[cs]e", re.IGNORECASE)
_SAMPLE = re.compile(r"(?:sample|example|dummy)(?!s)", re.IGNORECASE)
_TRAIN_AND_VALIDATION = re.compile(r"train(?:ing)?[\W_]*val", re.IGNORECASE)
_SPLITS = re.compile("split|partition", re.IGNORECASE)


class TableSet:
    """`tables` name images, and of those the `labelled` give the classes.

    `unused` says of some files why they are left aside, and `doubts` why they give no split.
    It `divides` a table of all images by other tables. No table is looked for in `skipped`.
    """

    def __init__(self, root: Folder, settings: FolderSettings, skipped: Collection[Folder]) -> None:
        self.tables: list[Table] = []
        self.unused: dict[str, str] = {}
        self.doubts: dict[str, str] = {}
        self.divides = False
        self._unions: set[str] = set()
        self._column = settings.label_column
        paths = list(_possible_tables(root, skipped))
        index = ImageIndex(root) if paths or settings.labels else None
        if index and settings.labels:
            self._read_given(settings.table_path(root.path), paths, index, root.path)
        elif index:
            self._read_found(paths, index)
        labelled = [x for x in self.tables if x.has_labels]
        sure = [x for x in labelled if x.is_sure]
        self.labelled = sure or labelled
        # Beside a sure table, an unclear one describes the images in some other way.
        self.faulty = [x for x in self.tables if x.fault and not (sure and _is_unclear(x.fault))]
        for table in (x for x in self.tables if x.fault):
            self.unused[table.path] = str(table.fault)[len(table.path) :].strip(", .")
        self.doubts.update((x.path, x.doubt) for x in self.tables if x.doubt)
        stating = {x.path for x in self.tables if any(row.is_stated for row in x.rows)}
        for path in set(paths).difference(stating, self.unused, self.doubts):
            if named_split(path) in (VALIDATION, TEST) or _SPLITS.search(stem(path)):
                why = "--labels names another table" if settings.labels else "it is not understood"
                self.doubts[path] = why
        self._stated = self._stated_splits()

    def rows(self, split: str) -> list[tuple[Table, Row]]:
        """Those that give a class to an image of that split."""
        for table in self.faulty:
            if table.fault and table.split == split:
                raise table.fault
        rows = [(x, row) for x in self.labelled for row in x.rows if row.label]
        stated = [(x, row) for x, row in rows if row.split != TRAIN or self._states(x, row)]
        others = [(x, row) for x, row in rows if row.split == TRAIN and not self._states(x, row)]
        division = self.divide({row.image: row.label for _, row in others if row.image})
        found = [(x, row) for x, row in stated if row.split == split]
        if split == TRAIN:
            self._refuse_folds(found)
        if not division:
            return found + (others if split == TRAIN else [])
        # A table of all images adds nothing to those of each split.
        known = {row.image for _, row in stated}
        self.divides = True
        return found + [
            (x, row)
            for x, row in others
            if (row.image not in known and division.get(row.image) == split)
            or (not row.image and not stated and split == TRAIN)
        ]

    def divide(self, labels: Mapping[str, str | None]) -> dict[str, str]:
        """The splits that the tables state for these images. Empty if they hold none out.

        If they list training images too, an image that they do not list is in no split.
        """
        stated = {path: self._stated[path] for path in labels if path in self._stated}
        held_out = {x: found for x, found in stated.items() if found.keys() - {TRAIN}}
        if not held_out:
            return {}
        lists_training = len(held_out) < len(stated)
        division = dict.fromkeys(stated if lists_training else labels, TRAIN)
        division.update((x, VALIDATION if VALIDATION in y else TEST) for x, y in held_out.items())
        for path, found in held_out.items():
            if TRAIN in found:
                self.doubts[found[division[path]]] = f"{found[TRAIN]} has {path} in training"
                return {}
        trained = {labels[path] for path, split in division.items() if split == TRAIN}
        for path in (x for x in held_out if labels[x] not in trained):
            self.doubts[held_out[path][division[path]]] = f"it leaves {labels[path]} untrained"
            return {}
        return division

    def stating(self, images: Collection[str], split: str) -> list[str]:
        """The tables that put any of these images in that split."""
        found = (self._stated.get(path, {}).get(split) for path in images)
        return sorted(set(filter(None, found)))

    def _read_given(self, path: str, found: list[str], index: ImageIndex, root: str) -> None:
        given = read_table(path, index, self._column, given=True)
        if given and given.fault:
            raise given.fault
        if given is None or not given.has_labels:
            raise UserError(
                f"{path} is not a label table for {root}. From line 1 on, each row needs the name "
                "or path of an image in that folder, and its class."
            )
        self.tables.append(given)
        if any(row.split != TRAIN for row in given.rows):
            return
        # `train.csv` brings its `val.csv`, and `train/labels.csv` its `val/labels.csv`.
        wanted = (TEST,) if _TRAIN_AND_VALIDATION.search(stem(path)) else (VALIDATION, TEST)
        folder = os.path.dirname(path)
        beside = (os.path.join(folder, name) for name in os.listdir(folder or "."))
        for other in sorted({*found, *beside}):
            is_held_out = (named_split(other) or index.split_of(other)) in wanted
            if is_held_out and other != path and _less_split(other) == _less_split(path):
                self._read(other, index)

    def _read_found(self, paths: list[str], index: ImageIndex) -> None:
        samples = [x for x in paths if _SAMPLE.search(stem(x))]
        of_images = {x for x in paths if x.lower().endswith(".txt") and index.find(stem(x), x)}
        for path in paths:
            if path not in samples and (path not in of_images or len(of_images) == 1):
                self._read(path, index)
        has_labels = any(x.has_labels or x.fault for x in self.tables)
        for path in samples:
            table = None if has_labels else read_table(path, index, self._column, given=False)
            if table and any(row.split == TRAIN for row in table.rows):
                self.tables.append(table)
            else:
                self.unused[path] = "a sample, by its name"

    def _read(self, path: str, index: ImageIndex) -> None:
        table = read_table(path, index, self._column, given=False)
        self.tables += [table] if table else []

    def _states(self, table: Table, row: Row) -> bool:
        return row.is_stated and table.path not in self._unions

    def _stated_splits(self) -> dict[str, dict[str, str]]:
        """For each image, the splits that it is said to be in, and a table that says so."""
        # Beside `val.txt`, `trainval.txt` does not tell which images are for training.
        has_validation = any(x.split == VALIDATION for x in self.tables)
        unions = (x.path for x in self.tables if _TRAIN_AND_VALIDATION.search(stem(x.path)))
        self._unions = {x for x in unions if has_validation and named_split(x) == TRAIN}
        stated: dict[str, dict[str, str]] = {}
        for table, row in ((x, row) for x in self.tables for row in x.rows):
            if row.image and row.split != UNLABELLED and self._states(table, row):
                stated.setdefault(row.image, {}).setdefault(row.split, table.path)
        return stated

    def _refuse_folds(self, training: list[tuple[Table, Row]]) -> None:
        if len({table.path for table, _ in training}) > 1:
            for table, row in training:
                other = self._stated.get(row.image, {}).get(VALIDATION)
                if other:
                    raise UserError(
                        f"{table.path}, line {row.line}: {row.cell} is for training here, but for "
                        f"validation in {other}. Name one training table with --labels."
                    )


def check_agreement(table: Table, classes: Mapping[str, str], place: str) -> str | None:
    """Folders such as `day1` and `day2` are no classes if a table says otherwise.

    `classes` has each image's folder. It returns how a table of few of the images differs.
    """
    rows = [x for x in table.rows if x.label and x.image in classes and x.split != UNLABELLED]
    pairs = [(loosely(classes[x.image]), loosely(x.label or "")) for x in rows]
    folders, labels = set(map(loosely, set(classes.values()))), {label for _, label in pairs}
    # Numbers may count the folders from another start, and one for each image is its id.
    has_same_names = labels <= folders or any(not x.isdecimal() for x in labels & folders)
    if not has_same_names and len(labels) == len(rows) and all(map(str.isdecimal, labels)):
        return None
    by_folder = {x: x for x in labels & folders} if has_same_names else {}
    by_label = dict(by_folder)
    for row, (name, label) in zip(rows, pairs):
        if (by_folder.setdefault(name, label), by_label.setdefault(label, name)) != (label, name):
            difference = f"line {row.line}: the table's classes are not those of the folders"
            if has_same_names or len(rows) > len(classes) / 2:
                raise UserError(
                    f"{table.path}, {difference} in {place}. Give --labels {table.path} for the "
                    "table's, or --folder-layout classes for the folders'."
                )
            return difference
    return None


def _possible_tables(folder: Folder, skipped: Collection[Folder]) -> Iterator[str]:
    has_many = len(folder.tables) > _MOST_TABLES_IN_FOLDER
    for path in folder.tables:
        is_of_image = has_many and path.lower().endswith(".txt") and not plain_split(stem(path))
        if not is_of_image and not _NO_LABELS.search(stem(path)):
            yield path
    for child in folder.children:
        if child not in skipped:
            yield from _possible_tables(child, skipped)


def _less_split(path: str) -> list[str]:
    return [word for word in words(os.path.basename(path)) if not plain_split(word)]


def _is_unclear(error: UserError) -> bool:
    return isinstance(error, UnclearColumnError)
