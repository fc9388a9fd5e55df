"""Reading tables that name no image, but share a column with one that does, as `studies.csv`."""

from __future__ import annotations

import contextlib
import itertools
import os
from typing import Collection, Iterator, Sequence

from ipu_train.data.discovery.claims import Column, Metadata, Report
from ipu_train.data.discovery.names import (
    header_key,
    names_classes,
    names_ids,
    names_images,
    names_splits,
    names_subjects,
)
from ipu_train.data.discovery.settings import FolderSettings
from ipu_train.data.discovery.tables import read_sheets
from ipu_train.data.discovery.tables.sheets import MAX_BYTES, Sheet, TableFile
from ipu_train.errors import UserError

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


def _linking_headers(reports: Sequence[Report]) -> set[str]:
    titles = (column.title for x in reports if x.metadata for column in x.metadata.columns)
    # Each table has its own `id` or `name`, and a number stands for a missing header.
    return {header_key(x) for x in titles if not names_images(x) and not x.isdecimal()}


def _read(path: str, headers: Collection[str], settings: FolderSettings) -> Iterator[Report]:
    def find(cell: str) -> list[str]:
        return [path] if header_key(cell) in headers else []

    if os.path.getsize(path) > MAX_BYTES:
        return
    # Nothing says that the file is about the images, so a fault in it stops nothing.
    with contextlib.suppress(UserError):
        for sheet in read_sheets(TableFile(path, settings.encoding, find)):
            columns = _columns(sheet, headers, settings.group_column)
            if len(columns) > 1:
                are_ids = (names_subjects(x.title) or names_ids(x.title) for x in columns)
                yield Report(path, metadata=Metadata(None, columns), names_subjects=any(are_ids))


def _columns(sheet: Sheet, headers: Collection[str], chosen: str | None) -> list[Column]:
    """Cuts a sheet into columns below the first line that has one of the `headers`."""
    lines = iter(sheet.lines)
    for _, titles in itertools.islice(lines, _MOST_LINES_ABOVE_HEADER):
        if len(titles) > 1 and any(header_key(x) in headers for x in titles):
            break
    else:
        return []
    by_column = itertools.zip_longest(*(line.cells for line in lines), fillvalue="")
    return [
        Column(title, cells, bool(chosen) and header_key(title) == header_key(chosen or ""))
        for title, cells in zip(titles, by_column)
        if title and not names_classes(title) and not names_splits(title)
    ]
