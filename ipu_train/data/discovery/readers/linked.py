"""Reading tables that name no image, but share a column with one that does, as `studies.csv`."""

from __future__ import annotations

import contextlib
import itertools
import os
from typing import Collection, Iterator, Sequence

from ipu_train.data.discovery.names import header_key, names_images, names_splits, suggests_subjects
from ipu_train.data.discovery.reports import Column, Metadata, Report
from ipu_train.data.discovery.settings import FolderSettings
from ipu_train.data.discovery.tables import read_sheets
from ipu_train.data.discovery.tables.damage import garbled_text, located, spreadsheet_error
from ipu_train.data.discovery.tables.sheets import MAX_BYTES, Sheet, TableFile
from ipu_train.errors import UserError
from ipu_train.tasks.reading.spelling import is_number, names_classes

_MOST_JOINS = 3
_MOST_LINES_ABOVE_HEADER = 10


def read_linked(
    paths: Sequence[str], reports: Sequence[Report], settings: FolderSettings
) -> list[Report]:
    """Reports on those of `paths` that the `reports`' columns lead to, in the order of joining."""
    linked: list[Report] = []
    for _ in range(_MOST_JOINS):
        headers = _linking_headers(reports)
        if not headers:
            break
        reports = [x for path in paths for x in _read(path, headers, settings)]
        joined = {x.path for x in reports}
        paths = [x for x in paths if x not in joined]
        linked += reports
    return linked


def without_chance_matches(reports: Sequence[Report], others: Sequence[Report]) -> list[Report]:
    """Drops each report whose images are, say, numbers of studies that `1.png` fits by chance."""
    tables = [x.metadata for x in (*reports, *others) if x.metadata]
    return [x for x in reports if not _fits_by_chance(x, tables)]


def _fits_by_chance(report: Report, tables: Sequence[Metadata]) -> bool:
    """Whether another table has the column of its images, and gives those numbers to others."""
    title = report.metadata.image_title if report.metadata else ""
    if not title or names_images(title) or not all(is_number(x.cell) for x in report.rows):
        return False
    named = {x.cell: x.images for x in report.rows}
    return any(
        images and named.get(cell, images) != images
        for table in tables
        for column in table.columns
        if header_key(column.title) == header_key(title)
        for images, cell in zip(table.images or (), column.cells)
    )


def _linking_headers(reports: Sequence[Report]) -> set[str]:
    titles = (column.title for x in reports if x.metadata for column in x.metadata.columns)
    # Each table has its own `id` or `name`, and a number stands for a missing header.
    return {header_key(x) for x in titles if not names_images(x) and not x.isdecimal()}


def _read(path: str, headers: Collection[str], settings: FolderSettings) -> Iterator[Report]:
    def find(cell: str) -> list[str]:
        return [path] if header_key(cell) in headers else []

    if os.path.getsize(path) > MAX_BYTES:
        return
    file = TableFile(path, settings.encoding, find)
    # Nothing says that the file is about the images, so a fault in it stops nothing.
    with contextlib.suppress(UserError):
        for sheet in read_sheets(file):
            columns = _columns(sheet, file, headers, settings.group_column)
            if len(columns) > 1:
                has_subjects = any(suggests_subjects(x.title) for x in columns)
                yield Report(path, metadata=Metadata(None, columns), names_subjects=has_subjects)


def _columns(
    sheet: Sheet, file: TableFile, headers: Collection[str], chosen: str | None
) -> list[Column]:
    """Cuts a sheet into columns below the first line that has one of the `headers`."""
    lines = iter(sheet.lines)
    for _, titles in itertools.islice(lines, _MOST_LINES_ABOVE_HEADER):
        if len(titles) > 1 and any(header_key(x) in headers for x in titles):
            break
    else:
        return []
    rows = list(lines)
    numbers = [x.number for x in rows]
    columns = []
    for title, cells in zip(titles, itertools.zip_longest(*(x.cells for x in rows), fillvalue="")):
        if not title or names_classes(title) or names_splits(title):
            continue
        is_chosen = chosen is not None and header_key(title) == header_key(chosen)
        fault = None
        if is_chosen or suggests_subjects(title):
            fault = spreadsheet_error(cells, numbers, title)
            fault = fault or garbled_text(cells, numbers, file.is_guessed)
        columns.append(Column(title, cells, is_chosen, fault and located(file.path, fault)))
    return columns
