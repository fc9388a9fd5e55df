"""What a table's format is given, and what it gives."""

from __future__ import annotations

import unicodedata
from dataclasses import dataclass
from typing import Callable, Iterable, Iterator, NamedTuple, Sequence

from ipu_train.errors import UserError
from ipu_train.files import decode

MAX_ROWS = 20_000_000
MAX_BYTES = 2 << 30
SAMPLED_ROWS = 300

_HEAD_BYTES = 1 << 18

#: From a cell to the images that it may mean.
Find = Callable[[str], Sequence[str]]


class Line(NamedTuple):
    number: int
    cells: list[str]


class Sheet(NamedTuple):
    """One table of a file. `separator` is the one between its cells, if it is text.

    A labelling tool's export has `class_columns`. Its first line is then the header, and its
    first column has the images.
    """

    lines: Iterable[Line]
    name: str = ""
    separator: str = ""
    class_columns: Sequence[int] | None = None


@dataclass
class TableFile:
    """A table at `path`, or with `given_text`, one that a program gave.

    `is_guessed` tells whether the encoding of the text that was last read is only a guess.
    """

    path: str
    encoding: str | None
    find: Find
    given_text: str | None = None
    is_guessed: bool = False

    def text(self, only_head: bool = False) -> str:
        """Decodes the file, or only its head, which shows whether it is about the images."""
        text = self.given_text
        if text is None:
            with open(self.path, "rb") as file:
                data = file.read(_HEAD_BYTES if only_head else -1)
            text, guess = decode(data, self.encoding)
            self.is_guessed = guess is not None
        return text.replace("\ufeff", "").replace("\0", "").rstrip("\x1a")


def numbered(rows: Iterable[tuple[int, Iterable[object]]]) -> Iterator[Line]:
    """Turns values into trimmed text, and drops empty rows and each row's empty last cells."""
    for number, row in rows:
        if number > MAX_ROWS:
            raise UserError(f"it has over {MAX_ROWS:,} rows, which is the most for a table.")
        cells = ["" if x is None else unicodedata.normalize("NFC", str(x)).strip() for x in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Line(number, cells)
