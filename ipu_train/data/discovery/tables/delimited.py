"""Tables of text with a separator, and lists with an image on each line."""

from __future__ import annotations

import csv
import io
import itertools
from typing import Iterator

from ipu_train.data.discovery.matching import has_image_suffix
from ipu_train.data.discovery.tables.sheets import SAMPLED_ROWS, Find, Sheet, TableFile, numbered
from ipu_train.errors import UserError

SUFFIXES = (".csv", ".tsv", ".txt", ".lst")

_SEPARATORS = ",;\t| "


def read(file: TableFile) -> Iterator[Sheet]:
    """Cuts the text at the separator that makes the most cells of one column name images."""
    sample = list(itertools.islice(filter(str.strip, _lines(file, True)), SAMPLED_ROWS))
    # A path in a list may hold a separator.
    is_path = [any(_as_path(x) in image for image in file.find(x.strip())) for x in sample]
    rows = [text for text, alone in zip(sample, is_path) if not alone]
    counts = {x: _most_images(rows, x, file.find) for x in _SEPARATORS}
    separator = max(counts, key=counts.__getitem__)
    if counts[separator]:
        yield Sheet(numbered(_records(_lines(file), separator, file.find)), "", separator)
    elif any(file.find(_as_name(text)) for text in sample):
        yield Sheet(numbered((n, [_as_name(x)]) for n, x in enumerate(_lines(file), 1)))


def _lines(file: TableFile, only_head: bool = False) -> io.StringIO:
    return io.StringIO(file.text(only_head), newline=None)


def _as_name(text: str) -> str:
    return text.strip('",; \t\n')


def _as_path(text: str) -> str:
    return text.strip().replace("\\", "/").lstrip("./")


def _most_images(texts: list[str], separator: str, find: Find) -> int:
    rows = (next(csv.reader([x[:9999]], delimiter=separator, skipinitialspace=True)) for x in texts)
    filled = [line.cells for line in numbered(enumerate(rows)) if len(line.cells) > 1]
    by_column = itertools.zip_longest(*filled, fillvalue="")
    return max((sum(bool(find(x)) for x in set(cells)) for cells in by_column), default=0)


def _records(texts: io.StringIO, separator: str, find: Find) -> Iterator[tuple[int, list[str]]]:
    """Yields each row with its line. A quoted cell may hold line ends, but no other rows."""
    reader = csv.reader(texts, delimiter=separator, skipinitialspace=True)
    number = 1
    try:
        for row in reader:
            later = (x for cell in row if "\n" in cell for x in cell.split("\n")[1:])
            taken = (cell.strip() for text in later for cell in text.split(separator))
            if any(has_image_suffix(x) or (find(x) and not x.isdecimal()) for x in taken):
                raise csv.Error
            yield number, row
            number = reader.line_num + 1
    except csv.Error:
        raise UserError(f"line {number}: a quotation mark is not closed.") from None
