"""Cutting a table, as a spreadsheet or a script saved it, into a header and rows of cells."""

from __future__ import annotations

import csv
import io
import itertools
import os
import unicodedata
from dataclasses import dataclass
from typing import Callable, Iterator, List, NamedTuple

from ipu_train.data.folders import columns
from ipu_train.data.folders.index import has_image_suffix
from ipu_train.errors import UserError
from ipu_train.files import decode_text

MAX_ROWS = 20_000_000
MAX_BYTES = 2 << 30

_SEPARATORS = ",;\t| "
_SAMPLED_ROWS = 300
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")

Find = Callable[[str], List[str]]


class Line(NamedTuple):
    number: int
    cells: list[str]


@dataclass(frozen=True)
class Grid:
    """Each line has a cell for each name in `header`. Without a header, the names are empty."""

    header: list[str]
    lines: list[Line]
    image_column: int


def read_grid(path: str, find: Find) -> Grid | None:
    """None if no column names any image. `find` gives the images that a cell may mean."""
    text = _read_text(path)
    readings = []
    for separator in _SEPARATORS:
        sample = list(itertools.islice(_lines(text, separator, None), _SAMPLED_ROWS))
        found = _images_by_column([x for x in sample if len(x.cells) > 1], find)
        readings.append((max(found, default=0), separator, sample, found))
    most, separator, sample, found = max(readings, key=lambda reading: reading[0])
    if not most:
        return None
    candidates = [column for column, count in enumerate(found) if count > most / 2]
    header = _header(sample, candidates, find)
    first = header.number if header else 0
    titles = header.cells if header else []
    lines = [
        line
        for line in _lines(text, separator, path)
        if line.number > first and line.cells != titles
    ]
    column = _image_column(path, titles, lines[:_SAMPLED_ROWS], candidates)
    lines = [line for line in lines if not _is_note(line, find)]
    if not lines:
        return None
    width = max(len(titles) or len(max(lines[:1], key=len).cells), 2)
    if not titles and separator != " ":
        width = max(len(line.cells) for line in lines[:3])
    for number, cells in lines:
        if len(cells) > width:
            raise UserError(
                f"{path}, line {number}: it has {len(cells)} cells, but the table has {width} "
                f"columns. Put quotation marks around a value that holds {separator!r}."
            )
        cells += [""] * (width - len(cells))
    return Grid(titles or [""] * width, lines, column)


def _read_text(path: str) -> str:
    if not os.path.isfile(path) or os.path.getsize(path) > MAX_BYTES:
        raise UserError(
            f"{path} is not a file of at most {MAX_BYTES >> 30} GiB, as a table must be."
        )
    with open(path, "rb") as file:
        data = file.read()
    if data.startswith(_WORKBOOKS):
        raise UserError(f"{path} is a workbook. Save its sheet as CSV.")
    if max(data.count(b"\n"), data.count(b"\r")) > MAX_ROWS:
        raise UserError(f"{path} has over {MAX_ROWS:,} rows, which is the most for a label table.")
    text = decode_text(data, marks=_SEPARATORS).replace("\ufeff", "").replace("\0", "")
    return unicodedata.normalize("NFC", text.rstrip("\x1a"))


def _lines(text: str, separator: str, path: str | None) -> Iterator[Line]:
    """Those that are not empty, less their empty last cells. Given `path`, it reports errors."""
    reader = csv.reader(io.StringIO(text, None), delimiter=separator, skipinitialspace=True)
    number = 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Line(number, cells)
            number = reader.line_num + 1
    except csv.Error as error:
        if path:
            raise UserError(
                f"{path}, line {number}: {error}. Is a quotation mark missing?"
            ) from None


def _images_by_column(lines: list[Line], find: Find) -> list[int]:
    by_column = itertools.zip_longest(*(line.cells for line in lines), fillvalue="")
    return [sum(bool(find(cell)) for cell in set(cells)) for cells in by_column]


def _header(sample: list[Line], candidates: list[int], find: Find) -> Line | None:
    """It is above the first image. A title may be above it, or missing images below it."""

    def names_image(line: Line) -> bool:
        cells = (line.cells[x] for x in candidates if x < len(line.cells))
        return any(find(cell) or has_image_suffix(cell) for cell in cells)

    above = list(itertools.takewhile(lambda x: len(x.cells) < 2 or not names_image(x), sample))
    below = sample[len(above) :]
    values = {cell for line in below for cell in line.cells}
    possible = [line for line in above if len(line.cells) > max(1, candidates[0])]
    for line in reversed(possible):
        if any(columns.names_images(line.cells[x]) for x in candidates if x < len(line.cells)):
            return line
    titles = (x for x in reversed(possible) if not values & (set(x.cells) - {""}))
    return next(titles, None)


def _image_column(path: str, titles: list[str], lines: list[Line], candidates: list[int]) -> int:
    """Numbers in any column may happen to be the names of images."""

    def cells(column: int) -> list[str]:
        return [line.cells[column] for line in lines if column < len(line.cells)]

    def merit(column: int) -> tuple[object, ...]:
        title = titles[column] if column < len(titles) else ""
        values = cells(column)
        return (
            sum(map(has_image_suffix, values)) > len(values) / 2,
            columns.names_images(title),
            not columns.names_classes(title),
            bool(title),
            len(set(values)) > 0.9 * len(values),
        )

    best, *others = sorted(candidates, key=merit, reverse=True)
    for other in others:
        stems = [
            [os.path.splitext(os.path.basename(x))[0] for x in cells(y)] for y in (best, other)
        ]
        if merit(other) == merit(best) and stems[0] != stems[1]:
            raise UserError(
                f"{path}, line {lines[0].number}: columns {best + 1} and {other + 1} both name "
                "images. Give the right one the header filename, and the other another header."
            )
    return best


def _is_note(line: Line, find: Find) -> bool:
    """Such as a title or a comment: one cell that names no image."""
    first = line.cells[0]
    if len(line.cells) > 1 and not first.startswith("#"):
        return False
    return not find(first) and not any(suffix in first.lower() for suffix in (".jp", ".png"))
