"""Reading each image's label, split and subject from one table."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from typing import Collection, Mapping, Sequence

from ipu_train.data.discovery.matching import ImageIndex, has_image_suffix
from ipu_train.data.discovery.names import (
    TEST,
    VALIDATION,
    header_key,
    is_split_file,
    named_split,
    plain_split,
    stem,
    suggests_subjects,
)
from ipu_train.data.discovery.reports import (
    Column,
    Expected,
    LabelRow,
    Metadata,
    Report,
    UnclearError,
)
from ipu_train.data.discovery.settings import FolderSettings
from ipu_train.data.discovery.tables import read_sheets
from ipu_train.data.discovery.tables.damage import NAME_ENCODING, garbled_text, located
from ipu_train.data.discovery.tables.grid import Grid, read_grid
from ipu_train.data.discovery.tables.label_columns import LabelColumns, LabelFinder, chosen_columns
from ipu_train.data.discovery.tables.sheets import MAX_BYTES, TableFile
from ipu_train.data.discovery.tables.split_columns import SplitColumns, read_splits
from ipu_train.errors import UserError
from ipu_train.tasks.reading.cells import are_marks, list_items
from ipu_train.tasks.reading.spelling import is_number, names_classes

_PREDICT_HEADER = ["path", "label", "probability"]
# In a table of more than this for each image, a number fits an image's name only by chance.
_BYTES_FOR_IMAGE = 1 << 10
_BYTES_BESIDES = 1 << 20


class TableReader:
    """Reads the tables of one folder of images. `ids` stand for images in tables of splits.

    `needs_classes` is true if the folders give none. `known` are those of a model to be scored.
    """

    def __init__(
        self,
        index: ImageIndex,
        settings: FolderSettings,
        needs_classes: bool,
        expected: Expected,
        known: Collection[str] = (),
    ) -> None:
        self.ids: dict[str, Sequence[str]] = {}
        self._index = index
        self._settings = settings
        self._needs_classes = needs_classes
        self._expected = expected
        self._confirmed = {*index.folder_names, *known}

    def read(self, path: str, is_given: bool = False, text: str | None = None) -> list[Report]:
        """Reports on each sheet that names images. `is_given` tells that `labels` named it."""
        size = len(text) if text else os.path.getsize(path)
        takes_numbers = is_given or size < _BYTES_BESIDES + _BYTES_FOR_IMAGE * len(self._index)
        own_split = named_split(path)
        ids = self.ids if own_split or is_split_file(path) else {}

        def find(cell: str) -> Sequence[str]:
            is_name = takes_numbers or not is_number(cell)
            return ids.get(cell) or (self._index.find(cell, path, own_split) if is_name else ())

        file = TableFile(path, self._settings.encoding, find, text)
        reports = []
        try:
            if size > MAX_BYTES:
                raise UserError(f"it is over {MAX_BYTES >> 30} GiB, which is the most for a table.")
            for sheet in read_sheets(file):
                grid = read_grid(sheet, find)
                if grid and (is_given or grid.titles != _PREDICT_HEADER):
                    split = plain_split(sheet.name) or own_split
                    reports.append(self._report(file, grid, split, ids, is_given))
        except UserError as error:
            split = own_split or self._index.split_of(path)
            return [Report(path, split=split, label_fault=located(path, error))]
        if not reports and _has_garbled_names(file):
            fault = UnclearError(f"{path}: no image has a name that it gives. {NAME_ENCODING}")
            report = Report(path, split=own_split or self._index.split_of(path), label_fault=fault)
            report.split_fault = fault if own_split in (VALIDATION, TEST) else None
            return [report]
        return reports

    def _report(
        self,
        file: TableFile,
        grid: Grid,
        named: str | None,
        ids: Mapping[str, Sequence[str]],
        is_given: bool,
    ) -> Report:
        path = file.path
        report = Report(path, split=named or self._index.split_of(path))
        if is_split_file(path) and grid.titles == ["", ""]:
            grid = replace(grid, titles=["image", stem(path)][:: -1 if grid.image_column else 1])
        chosen = chosen_columns(grid, self._settings.label_column)
        splits = read_splits(grid, chosen, self._settings.split_column)
        subjects = self._subject_columns(grid, [*chosen, *splits.columns])
        numbering = _numbering(grid)
        taken = [*splits.columns, *numbering]
        labels = None
        try:
            labels = self._labels(grid, subjects, taken)
        except UserError as error:
            report.label_fault = located(path, error)
        names = grid.columns[grid.image_column]
        blank = [None] * len(names)
        values = _less_unlabelled_splits(grid, labels, splits) if labels else blank
        rows = zip(grid.numbers, names, values, splits.values or blank)
        for line, name, label, split in rows:
            images = ids.get(name) or self._index.find(name, path, split or named, label)
            report.rows.append(LabelRow(images, label, split or named, line, name))
        if labels:
            images_in = grid.name_of(grid.image_column)
            what = labels.task.cells_title
            report.columns = f"images in column {images_in}, {what} in {labels.source}"
            report.task = labels.task
            report.is_sure = labels.is_sure or not (any(grid.titles) and grid.is_header_sure)
            # Beside class folders, a column that is merely the last one left may name subjects.
            if labels.is_sure or self._needs_classes or is_given:
                taken += labels.columns
        elif numbering:
            report.ids = {x: row.images for x, row in zip(grid.columns[0], report.rows)}
        report.categories = _categories(grid)
        report.splits_by_column = splits.values is not None
        is_guessed = file.is_guessed and not _confirm_encoding(report.rows)
        self._add_metadata(report, grid, subjects, taken, is_guessed)
        self._add_faults(report, grid, splits, is_guessed)
        return report

    def _labels(self, grid: Grid, subjects: list[int], taken: list[int]) -> LabelColumns | None:
        if grid.fault:
            raise UserError(grid.fault)
        chosen = self._settings.label_column if len(grid.columns) > 1 else None
        separator = self._settings.tag_separator
        finder = LabelFinder(grid, chosen, separator, self._index.folder_names, self._expected)
        labels = finder.labels([*subjects, *taken])
        if labels or not self._needs_classes:
            return labels
        # A table of nothing else may give the classes by a column such as `whale_id`.
        return finder.labels(taken)

    def _add_faults(
        self, report: Report, grid: Grid, splits: SplitColumns, is_guessed: bool
    ) -> None:
        """Notes what is wrong with the images' names, the classes' names and the splits."""
        lost = [None if x.images else x.cell for x in report.rows]
        in_images = grid.error_in([grid.image_column])
        in_images = in_images or garbled_text(lost, grid.numbers, is_guessed)
        labels = [x.label for x in report.rows]
        in_labels = in_images or garbled_text(labels, grid.numbers, is_guessed, self._confirmed)
        if in_labels and report.columns:
            report.label_fault = located(report.path, in_labels)
        in_splits = UserError(grid.fault) if splits.values and grid.fault else splits.fault
        if any(x.split for x in report.rows):
            in_splits = in_splits or in_images
        report.split_fault = in_splits and located(report.path, in_splits)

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
        marks = [n for n, cells in enumerate(grid.columns) if any(cells) and are_marks(cells)]
        # Among columns of 0 and 1, `person` is a tag.
        taken = [*taken, *marks] if len(marks) > 2 else taken
        return [
            column
            for column, title in enumerate(grid.titles)
            if column == chosen
            or (
                column not in (grid.image_column, *taken)
                and not names_classes(title)
                and suggests_subjects(title)
            )
        ]

    def _add_metadata(
        self, report: Report, grid: Grid, subjects: list[int], taken: list[int], is_guessed: bool
    ) -> None:
        """Adds the columns that give neither the image nor its class, and are not `taken`."""
        chosen = self._group_column(grid)
        skipped = {grid.image_column, *taken}
        if not self._settings.label_column:
            skipped.update(n for n, title in enumerate(grid.titles) if names_classes(title))
        columns = []
        for column, cells in enumerate(grid.columns):
            if column in skipped and column != chosen:
                continue
            fault = None
            if column in subjects:
                fault = grid.error_in([column])
                fault = fault or garbled_text(cells, grid.numbers, is_guessed, self._confirmed)
            fault = fault and located(report.path, fault)
            columns.append(Column(grid.name_of(column), cells, column == chosen, fault))
        images = [x.images for x in report.rows]
        report.metadata = Metadata(images, columns, grid.titles[grid.image_column])
        has_chosen = chosen is not None
        report.names_subjects = has_chosen if self._settings.group_column else bool(subjects)


def _less_unlabelled_splits(
    grid: Grid, labels: LabelColumns, splits: SplitColumns
) -> Sequence[str | None]:
    """Drops the labels of a split whose cells are all empty, which does not say "no tag"."""
    row_splits = splits.values or [None] * len(grid.numbers)
    rows = zip(row_splits, *(grid.columns[x] for x in labels.columns))
    labelled = {split for split, *cells in rows if any(cells)}
    return [x if split in labelled else None for x, split in zip(labels.values, row_splits)]


def _categories(grid: Grid) -> set[str] | None:
    if grid.class_columns is None:
        return None
    cells = {cell for column in grid.class_columns for cell in grid.columns[column]}
    return {tag for cell in cells for tag in list_items(cell) or [cell] if tag and cell != "[]"}


def _confirm_encoding(rows: Sequence[LabelRow]) -> bool:
    """Whether some images' names are not ASCII, and all of those are found as they were decoded."""
    telling = [x for x in rows if not stem(x.cell.replace("\\", "/")).isascii()]
    return bool(telling) and all(x.images for x in telling)


def _has_garbled_names(file: TableFile) -> bool:
    """Whether a table of a guessed encoding names image files in other letters than ASCII's."""
    if not file.is_guessed:
        return False
    names = re.split(r"""[\s,;"']+""", file.text(only_head=True))
    return any(has_image_suffix(x) and not x.isascii() for x in names)


def _numbering(grid: Grid) -> list[int]:
    """The first column, if it only numbers the images in the second."""
    first = grid.columns[0]
    if grid.image_column != 1 or len(grid.columns) != 2 or names_classes(grid.titles[0]):
        return []
    return [0] if "".join(first).isdecimal() and len(set(first)) == len(first) > 2 else []
