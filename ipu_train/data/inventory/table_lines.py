"""Cutting a table's file into lines of cells."""

from __future__ import annotations

import csv
import io
import json
import os
import unicodedata
from typing import Callable, Iterator, NamedTuple, Sequence

from ipu_train.errors import UserError
from ipu_train.files import decode_text

MAX_ROWS = 20_000_000
MAX_BYTES = 2 << 30
SEPARATORS = ",;\t| "

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


class Line(NamedTuple):
    number: int
    cells: list[str]


def read_texts(path: str) -> list[str]:
    """The file's lines, with their ends."""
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
    text = decode_text(data, marks=SEPARATORS + "\n").replace("\ufeff", "").replace("\0", "")
    return list(io.StringIO(unicodedata.normalize("NFC", text.rstrip("\x1a")) + "\n", None))


def separated_lines(
    texts: Sequence[str], separator: str, are_images: Callable[[str, str], bool]
) -> Iterator[Line]:
    """Those that are not empty, less their empty last cells. `are_images` tests two cells."""
    start = 0
    while start < len(texts):
        row, length = _record(texts, start, separator, are_images)
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Line(start + 1, cells)
        start += length


def json_lines(texts: Sequence[str], path: str) -> list[Line]:
    """An object on each line. Their keys come first, as a header."""
    objects = {}
    for number, text in enumerate(texts, 1):
        try:
            if text.strip():
                objects[number] = dict(json.loads(text))
        except (ValueError, TypeError, RecursionError):
            raise UserError(f"{path}, line {number}: it is not a JSON object.") from None
    keys = list({key: None for each in objects.values() for key in each})
    rows = ((n, [each.get(key) for key in keys]) for n, each in objects.items())
    lines = [Line(n, ["" if x is None else str(x).strip() for x in row]) for n, row in rows]
    return [Line(0, list(map(str, keys))), *lines] if keys else []


def _record(
    texts: Sequence[str], start: int, separator: str, are_images: Callable[[str, str], bool]
) -> tuple[list[str], int]:
    """The cells that begin on a line, and how many lines they take.

    A quoted cell may hold line ends, but one that would take in other rows began with a stray mark.
    """

    def read(stop: int) -> tuple[list[str], int]:
        lines = map(texts.__getitem__, range(start, stop))
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        try:
            return next(reader), reader.line_num
        except csv.Error:  # The cell is too long.
            return texts[start].rstrip().split(separator), 1

    row, _ = read(start + 1)
    if not row or not row[-1].endswith("\n"):
        return row, 1
    alone = row[:-1] + f'"{row[-1]}'.split(separator)
    whole, length = read(len(texts))
    taken = (text.split(separator) for text in texts[start + 1 : start + length])
    pairs = (pair for cells in taken for pair in zip(alone, cells))
    is_stray = any(are_images(*(cell.strip('" \n') for cell in pair)) for pair in pairs)
    return (alone, 1) if is_stray or length == 1 or whole[-1].endswith("\n\n") else (whole, length)
