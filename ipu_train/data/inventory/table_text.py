"""Finding the header, the rows and the column of images in a table, however it was saved."""

from __future__ import annotations

import collections
import itertools
import os
from dataclasses import dataclass
from typing import Callable, Iterator, List

from ipu_train.data.inventory import columns
from ipu_train.data.inventory.index import has_image_suffix
from ipu_train.data.inventory.names import loosely, plain_split
from ipu_train.data.inventory.table_lines import (
    SEPARATORS,
    Line,
    json_lines,
    read_texts,
    separated_lines,
)
from ipu_train.errors import UserError

_SAMPLED_ROWS = 300

Find = Callable[[str], List[str]]


@dataclass(frozen=True)
class Grid:
    """Each line has a cell for each name in `header`. Without a header, the names are empty.

    Unless it `is_header_sure`, the header may be a title that happens to have as many words.
    """

    header: list[str]
    lines: list[Line]
    image_column: int
    is_header_sure: bool = True


def read_grid(path: str, find: Find) -> Grid | None:
    """None if no column names any image. `find` gives the images that a cell may mean."""
    texts = read_texts(path)
    objects = json_lines(texts, path) if path.lower().endswith(".jsonl") else None

    def are_images(one: str, other: str) -> bool:
        suffixes = has_image_suffix(one) + has_image_suffix(other)
        return suffixes == 2 or (not suffixes and bool(find(one) and find(other)))

    def cut(separator: str) -> Iterator[Line]:
        if objects is not None:
            return iter(objects)
        return separated_lines(texts, separator, are_images)

    def is_path(line: Line) -> bool:
        """A path in a list of images may hold a separator."""
        text = texts[line.number - 1].strip().replace("\\", "/")
        return any(text.lstrip("./") in image for image in find(text))

    readings = []
    for separator in SEPARATORS:
        sample = list(itertools.islice(cut(separator), _SAMPLED_ROWS))
        found = _images_by_column([x for x in sample if len(x.cells) > 1 and not is_path(x)], find)
        readings.append((max(found, default=0), separator, sample, found))
    most, separator, sample, found = max(readings, key=lambda reading: reading[0])
    if not most:
        return _as_list(texts, find)
    candidates = [column for column, count in enumerate(found) if count > most / 2]
    last, titles = _header(sample, candidates, find, separator == " ")
    repeated = [line.cells for line in sample if line.number == last]
    lines = [x for x in cut(separator) if x.number > last and x.cells not in repeated]
    lines = [line for line in lines if not _is_note(line, find)]
    if not lines:
        return None
    column = _image_column(path, titles, lines[:_SAMPLED_ROWS], candidates)
    _check_no_row_numbers(path, titles, lines[:_SAMPLED_ROWS], column)
    if separator == " " and column == 0:
        lines = _with_spaced_classes(lines, titles)
    width = max(len(titles) or max(len(line.cells) for line in lines[:3]), 2)
    for number, cells in lines:
        # Between spaces, nothing shows which cell is the missing one.
        if len(cells) > width or (separator == " " and 1 < len(cells) < width):
            raise UserError(
                f"{path}, line {number}: it has {len(cells)} cells, but the table has {width} "
                f"columns. Put quotation marks around a value that holds {separator!r}."
            )
        cells += [""] * (width - len(cells))
    is_sure = separator != " " or not titles or columns.names_images(titles[column])
    return Grid(titles or [""] * width, lines, column, is_sure)


def _as_list(texts: list[str], find: Find) -> Grid | None:
    """One image on each line, and nothing else."""
    names = [text.strip('",; \t\n') for text in texts]
    if not any(map(find, names[:_SAMPLED_ROWS])):
        return None
    return Grid([""], [Line(n, [x]) for n, x in enumerate(names, 1) if find(x)], 0)


def _images_by_column(lines: list[Line], find: Find) -> list[int]:
    by_column = itertools.zip_longest(*(line.cells for line in lines), fillvalue="")
    return [sum(bool(find(cell)) for cell in set(cells)) for cells in by_column]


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
        return any(columns.names_images(titles[x]) for x in candidates if x < len(titles))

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
    return max((line.number for line in titles_above), default=0), []


def _with_spaced_classes(lines: list[Line], titles: list[str]) -> list[Line]:
    """If rows differ in their number of words, all the words after the image are its class."""
    rests = [line.cells[1:] for line in lines if len(line.cells) > 1]
    is_uneven = len({len(rest) for rest in rests} | ({1} if titles else set())) > 1
    ends_in_column = any(
        all(test(rest[end]) for rest in rests)
        for test in (columns.is_number, plain_split)
        for end in (0, -1)
    )
    if len(titles) > 2 or not is_uneven or ends_in_column:
        return lines
    return [Line(number, [cells[0], " ".join(cells[1:])]) for number, cells in lines]


def _check_no_row_numbers(path: str, titles: list[str], lines: list[Line], column: int) -> None:
    """Numbers fit images by chance. They do not stand in for a column of names that do not fit."""
    by_column = list(itertools.zip_longest(*(line.cells for line in lines), fillvalue=""))
    if not all(map(columns.is_number, filter(None, by_column[column]))):
        return
    titled = dict(enumerate(titles))
    for other, cells in enumerate(by_column):
        title = titled.get(other, "")
        names = [x for x in cells if x and "://" not in x and not columns.is_number(x)]
        is_titled = _names_files(title) and len(set(names)) > len(cells) / 2
        if is_titled or sum(map(has_image_suffix, names)) > len(cells) / 2:
            raise columns.UnclearColumnError(
                f"{path}, line {lines[0].number}: column {title or other + 1} has names such as "
                f"{names[0]!r}, but those images are not there. If the numbers in column "
                f"{titled.get(column) or column + 1} name the images, remove the other column."
            )


def _names_files(title: str) -> bool:
    """More surely than `id` or `name` does."""
    return columns.names_images(title) and loosely(title).rstrip("s") not in ("id", "name", "code")


def _image_column(path: str, titles: list[str], lines: list[Line], candidates: list[int]) -> int:
    """Numbers in any column may happen to be the names of images."""

    def cells(column: int) -> list[str]:
        return [line.cells[column] for line in lines if column < len(line.cells)]

    def merit(column: int) -> tuple[object, ...]:
        title = titles[column] if column < len(titles) else ""
        values = cells(column)
        return (
            sum(map(has_image_suffix, values)) > len(values) / 2,
            _names_files(title),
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
    if first.startswith("#") and not os.path.dirname(first.replace("\\", "/")):
        return not find(first)
    return not find(first) and not any(suffix in first.lower() for suffix in (".jp", ".png"))
