"""Finding the header, the rows and the column of images among a sheet's lines."""

from __future__ import annotations

import collections
import itertools
import os
import re
from dataclasses import dataclass
from typing import Iterable, Sequence

from ipu_train.data.discovery.matching import has_image_suffix
from ipu_train.data.discovery.names import names_files, names_images, plain_split
from ipu_train.data.discovery.reports import UnclearError
from ipu_train.data.discovery.tables.damage import is_error, spreadsheet_error
from ipu_train.data.discovery.tables.sheets import SAMPLED_ROWS, Find, Line, Sheet
from ipu_train.errors import UserError
from ipu_train.tasks.reading.spelling import is_number, loosely, names_classes

_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,](0+)")
# `inspect` and `predict` put it there, so that a spreadsheet sees no formula.
_TEXT_MARK = re.compile(r"^'(?=\s*[=+@-])")


@dataclass(frozen=True)
class Grid:
    """A table by its columns. Each has a title, which is empty without a header.

    `numbers` are those of the rows' lines. `is_header_sure` is false if the header may be a title
    that happens to have as many words. `fault` tells of a row that has other columns. `written`
    has the columns before their numbers were spelled plainly. An export has `class_columns`.
    """

    titles: list[str]
    columns: list[list[str]]
    numbers: list[int]
    image_column: int
    is_header_sure: bool
    fault: str | None
    written: Sequence[Sequence[str]]
    class_columns: Sequence[int] | None = None

    def name_of(self, column: int) -> str:
        return self.titles[column] or str(column + 1)

    def column_named(self, name: str) -> int | None:
        """Finds a column by its title, or by its number from 1."""
        names = [*map(loosely, self.titles), *map(str, range(1, len(self.titles) + 1))]
        return names.index(loosely(name)) % len(self.titles) if loosely(name) in names else None

    def error_in(self, columns: Iterable[int]) -> UserError | None:
        """Gives the error for the first of these columns' cells that a spreadsheet left broken."""
        errors = (
            spreadsheet_error(self.columns[x], self.numbers, self.name_of(x)) for x in columns
        )
        return next(filter(None, errors), None)


def read_grid(sheet: Sheet, find: Find) -> Grid | None:
    """Cuts a sheet into titled columns. Gives None if no column names any image."""
    if sheet.class_columns is not None:
        return _export_grid(sheet, find)
    rest = iter(sheet.lines)
    by_spaces = sheet.separator == " "
    sample = list(itertools.islice(rest, SAMPLED_ROWS))
    found = [sum(bool(find(cell)) for cell in set(cells)) for cells in _by_column(sample)]
    if not any(found):
        return None
    candidates = [column for column, count in enumerate(found) if count > max(found) / 2]
    last, titles = _header(sample, candidates, find, by_spaces) if len(found) > 1 else (-1, [])
    repeated = [line.cells for line in sample if line.number == last]
    lines = [x for x in itertools.chain(sample, rest) if x.number > last]
    lines = [x for x in lines if x.cells not in repeated and not _is_note(x, find)]
    if not lines:
        return None
    if by_spaces and candidates == [0] and len(titles) < 3 and _have_spaced_classes(lines):
        lines = [Line(number, [cells[0], " ".join(cells[1:])]) for number, cells in lines]
    width = max(len(titles) or max(len(x.cells) for x in lines[:3]), min(len(found), 2))
    # Between spaces, nothing shows which cell is the missing one.
    odd = (x for x in lines if len(x.cells) > width or (by_spaces and 1 < len(x.cells) < width))
    faults = (
        f"line {x.number}: it has {len(x.cells)} cells, but the table has {width} columns. Put "
        f"quotation marks around a value that holds {sheet.separator!r}."
        for x in odd
    )
    written = _padded(lines, width)
    columns = list(map(_plain, written))
    titles = [*titles, *[""] * width][:width]
    column = _image_column(titles, columns, [x for x in candidates if x < width] or [0])
    is_sure = not by_spaces or not any(titles) or names_images(titles[column])
    numbers = [x.number for x in lines]
    return Grid(titles, columns, numbers, column, is_sure, next(faults, None), written)


def _export_grid(sheet: Sheet, find: Find) -> Grid | None:
    header, *lines = sheet.lines
    if not any(find(x.cells[0]) for x in lines):
        return None
    columns = list(map(list, _padded(lines, len(header.cells))))
    numbers = [x.number for x in lines]
    return Grid(header.cells, columns, numbers, 0, True, None, columns, sheet.class_columns)


def _padded(lines: list[Line], width: int) -> list[tuple[str, ...]]:
    """Gives exactly `width` columns."""
    return [*_by_column(lines), *[("",) * len(lines)] * width][:width]


def _have_spaced_classes(lines: list[Line]) -> bool:
    """Whether the rows differ in their number of words, and no number or split is among those."""
    ends = [[x.cells[end] for x in lines if len(x.cells) > 1] for end in (1, -1)]
    is_column = any(all(map(test, cells)) for test in (is_number, plain_split) for cells in ends)
    return len({len(x.cells) for x in lines} - {1}) > 1 and not is_column


def _by_column(lines: list[Line]) -> list[tuple[str, ...]]:
    return list(itertools.zip_longest(*(line.cells for line in lines), fillvalue=""))


def _plain(cells: tuple[str, ...]) -> list[str]:
    """Undoes a spreadsheet's spellings: 3.0 for 3 (but not 3,000), and a `'` before a sign."""
    numbers = list(filter(None, map(_WHOLE_NUMBER.fullmatch, set(cells))))
    has_decimals = any(x[1] == "0" for x in numbers)
    plain = {x[0]: x[1] for x in numbers if has_decimals or x[2] != "000"}
    return [plain.get(cell) or _TEXT_MARK.sub("", cell) for cell in cells]


def _header(
    sample: list[Line], candidates: list[int], find: Find, by_spaces: bool
) -> tuple[int, list[str]]:
    """The number of the last line above the rows, and the columns' titles if there are any.

    The header is above the first image. A title may be above it, or missing images below it.
    """

    def names_image(line: Line) -> bool:
        cells = (line.cells[x] for x in candidates if x < len(line.cells))
        return any(find(cell) or has_image_suffix(cell) for cell in cells)

    def titles_images(titles: list[str]) -> bool:
        return any(names_images(titles[x]) for x in candidates if x < len(titles))

    def fits(titles: list[str]) -> bool:
        return len(titles) > max(1, candidates[0]) and (len(titles) in widths or not by_spaces)

    above = list(itertools.takewhile(lambda x: len(x.cells) < 2 or not names_image(x), sample))
    below = [x for x in sample[len(above) :] if not _is_note(x, find)]
    values = {cell for line in below for cell in line.cells} - {""}
    widths = collections.Counter(len(line.cells) for line in below)
    possible = []
    for number, cells in reversed(above):
        is_comment = cells[0].startswith("#") and (by_spaces or cells[0] != "#")
        if is_comment and (number != above[-1].number or (by_spaces and ":" in "".join(cells))):
            continue
        titles = [cells[0].lstrip("# "), *cells[1:]] if is_comment else cells
        titles = titles[1:] if by_spaces and not titles[0] else titles
        # R gives the column of row names no title.
        if set(widths) == {len(titles) + 1} and (max(candidates) or not titles_images(titles)):
            titles = ["", *titles]
        if titles_images(titles) and (fits(titles) or (len(titles) == 2 and not is_comment)):
            return number, titles
        if fits(titles) and not is_comment and not values.intersection(cells):
            possible.append((number, titles))
    if possible:
        return possible[0]
    titles_above = itertools.takewhile(lambda x: len(x.cells) not in widths, above)
    return max((line.number for line in titles_above), default=-1), []


def _image_column(titles: list[str], columns: list[list[str]], candidates: list[int]) -> int:
    """Picks among columns whose cells fit images, as any numbers may by chance."""
    samples = [[x for x in cells[:SAMPLED_ROWS] if "://" not in x] for cells in columns]

    def merit(column: int) -> tuple[bool, ...]:
        title = titles[column]
        cells = samples[column]
        are_distinct = len(set(cells)) > 0.9 * len(cells) > 0
        has_suffixes = sum(map(has_image_suffix, cells)) > len(cells) / 2
        are_files = has_suffixes or (names_files(title) and are_distinct)
        return are_files, names_images(title), not names_classes(title), bool(title), are_distinct

    def stems(column: int) -> list[str]:
        return [os.path.splitext(os.path.basename(x))[0] for x in samples[column]]

    best, *others = sorted(candidates, key=merit, reverse=True)
    rivals = [x for x in others if merit(x) == merit(best) and stems(x) != stems(best)]
    are_numbers = [all(map(is_number, filter(None, cells))) for cells in samples]
    if rivals:
        is_by_chance = are_numbers[best] and titles[best] and not names_images(titles[best])
        raise (UnclearError if is_by_chance else UserError)(
            f"columns {best + 1} and {rivals[0] + 1} both name images. Give the right one the "
            "header filename, and the other another header."
        )
    for other in range(len(columns)):
        if are_numbers[best] and merit(other)[0] and not are_numbers[other]:
            raise UnclearError(
                f"column {titles[other] or other + 1} has names such as {samples[other][0]!r}, but "
                f"those images are not there. If the numbers in column {titles[best] or best + 1} "
                "name the images, remove the other column."
            )
    return best


def _is_note(line: Line, find: Find) -> bool:
    """Tells whether a line is a title or a comment: one cell that names no image."""
    first = line.cells[0]
    if len(line.cells) > 1 and (is_error(first) or not first.startswith("#")):
        return False
    if first.startswith("#") and not os.path.dirname(first.replace("\\", "/")):
        return not find(first)
    return not find(first) and not any(suffix in first.lower() for suffix in (".jp", ".png"))
