"""What one table claims: each image's class, split and subject."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Collection, Mapping, Sequence

from ipu_train.data.discovery.claims import Claim, Column, Metadata, Report
from ipu_train.data.discovery.matching import ImageIndex
from ipu_train.data.discovery.names import (
    header_key,
    is_number,
    is_split_file,
    named_split,
    names_classes,
    names_ids,
    names_subjects,
    plain_split,
    stem,
)
from ipu_train.data.discovery.settings import FolderSettings
from ipu_train.data.discovery.tables import read_sheets
from ipu_train.data.discovery.tables.grid import Grid, read_grid
from ipu_train.data.discovery.tables.label_columns import LabelColumn, read_labels
from ipu_train.data.discovery.tables.sheets import MAX_BYTES, TableFile
from ipu_train.data.discovery.tables.split_columns import read_splits
from ipu_train.errors import UserError

_PREDICT_HEADER = ["path", "label", "probability"]
# In a table of more than this for each image, a number fits an image's name only by chance.
_BYTES_FOR_IMAGE, _BYTES_BESIDES = 1 << 10, 1 << 20


class TableReader:
    """Reads the tables of one folder of images. `ids` stand for images in tables of splits.

    It `needs_classes` if the folders give none.
    """

    def __init__(self, index: ImageIndex, settings: FolderSettings, needs_classes: bool) -> None:
        self.ids: dict[str, Sequence[str]] = {}
        self._index, self._settings, self._needs_classes = index, settings, needs_classes

    def read(self, path: str, is_given: bool = False, text: str | None = None) -> list[Report]:
        """Reports on each sheet that names images. `is_given` tells that `labels` named it."""
        size = len(text) if text else os.path.getsize(path)
        takes_numbers = is_given or size < _BYTES_BESIDES + _BYTES_FOR_IMAGE * len(self._index)
        own_split = named_split(path)
        ids = self.ids if own_split or is_split_file(path) else {}

        def find(cell: str) -> Sequence[str]:
            is_name = takes_numbers or not is_number(cell)
            return ids.get(cell) or (self._index.find(cell, path, own_split) if is_name else ())

        reports = []
        try:
            if size > MAX_BYTES:
                raise UserError(f"it is over {MAX_BYTES >> 30} GiB, which is the most for a table.")
            for sheet in read_sheets(TableFile(path, self._settings.encoding, find, text)):
                grid = read_grid(sheet, find)
                if grid and (is_given or grid.titles != _PREDICT_HEADER):
                    split = plain_split(sheet.name) or own_split
                    reports.append(self._report(path, grid, split, ids, is_given))
        except UserError as error:
            split = own_split or self._index.split_of(path)
            return [Report(path, split=split, label_fault=_located(path, error))]
        return reports

    def _report(
        self,
        path: str,
        grid: Grid,
        named: str | None,
        ids: Mapping[str, Sequence[str]],
        is_given: bool,
    ) -> Report:
        settings = self._settings
        report = Report(path, split=named or self._index.split_of(path))
        if is_split_file(path) and grid.titles == ["", ""]:
            grid = replace(grid, titles=["image", stem(path)][:: -1 if grid.image_column else 1])
        chosen = grid.column_named(settings.label_column) if settings.label_column else None
        splits = read_splits(grid, [chosen], settings.split_column)
        subjects = self._subject_columns(grid, [chosen, *splits.columns])
        numbering = _numbering(grid)
        taken = [*splits.columns, *numbering]
        labels = None
        try:
            labels = self._labels(grid, [*subjects, *taken])
            # A table of nothing else may give the classes by a column such as `whale_id`.
            if not labels and self._needs_classes:
                labels = self._labels(grid, taken)
        except UserError as error:
            report.label_fault = _located(path, error)
        names = grid.columns[grid.image_column]
        blank = [None] * len(names)
        rows = zip(grid.numbers, names, labels.values if labels else blank, splits.values or blank)
        for line, name, label, split in rows:
            images = ids.get(name) or self._index.find(name, path, split or named, label)
            report.claims.append(Claim(images, label, split or named, line, name))
        if labels:
            images_in = grid.name_of(grid.image_column)
            report.columns = f"images in column {images_in}, classes in {labels.source}"
            report.is_sure = labels.is_sure or not (any(grid.titles) and grid.is_header_sure)
            # Beside class folders, a column that is merely the last one left may name subjects.
            if labels.is_sure or self._needs_classes or is_given:
                taken += labels.columns
        elif numbering:
            report.ids = {x: claim.images for x, claim in zip(grid.columns[0], report.claims)}
        report.metadata = Metadata([x.images for x in report.claims], self._metadata(grid, taken))
        has_chosen = self._group_column(grid) is not None
        report.names_subjects = has_chosen if settings.group_column else bool(subjects)
        report.splits_by_column = splits.values is not None
        fault = UserError(grid.fault) if splits.values and grid.fault else splits.fault
        report.split_fault = _located(path, fault) if fault else None
        return report

    def _labels(self, grid: Grid, taken: list[int]) -> LabelColumn | None:
        if grid.fault:
            raise UserError(grid.fault)
        chosen = self._settings.label_column if len(grid.columns) > 1 else None
        return read_labels(grid, taken, chosen, self._index.folder_names)

    def _group_column(self, grid: Grid) -> int | None:
        """Finds the column that the option `group-column` names, however it is spelled here."""
        name = self._settings.group_column
        if not name:
            return None
        exact = grid.column_named(name)
        alike = (n for n, x in enumerate(grid.titles) if header_key(x) == header_key(name))
        return next(alike, None) if exact is None else exact

    def _subject_columns(self, grid: Grid, taken: Collection[int | None]) -> list[int]:
        """Lists the columns whose headers suggest subjects, and so no classes."""
        chosen = self._group_column(grid)
        return [
            column
            for column, title in enumerate(grid.titles)
            if column == chosen
            or (
                column not in (grid.image_column, *taken)
                and not names_classes(title)
                and (names_subjects(title) or names_ids(title))
            )
        ]

    def _metadata(self, grid: Grid, taken: Collection[int]) -> list[Column]:
        """Lists the columns that give neither the image nor its class, and are not `taken`."""
        chosen = self._group_column(grid)
        skipped = {grid.image_column, *taken}
        if not self._settings.label_column:
            skipped.update(n for n, title in enumerate(grid.titles) if names_classes(title))
        return [
            Column(grid.name_of(column), cells, column == chosen)
            for column, cells in enumerate(grid.columns)
            if column == chosen or column not in skipped
        ]


def _numbering(grid: Grid) -> list[int]:
    """The first column, if it only numbers the images in the second."""
    first = grid.columns[0]
    if grid.image_column != 1 or len(grid.columns) != 2 or names_classes(grid.titles[0]):
        return []
    return [0] if "".join(first).isdecimal() and len(set(first)) == len(first) > 2 else []


def _located(path: str, error: UserError) -> UserError:
    return type(error)(f"{path}{',' if str(error).startswith('line') else ':'} {error}")
