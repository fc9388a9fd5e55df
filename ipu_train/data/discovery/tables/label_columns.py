"""Which of a table's columns give the class."""

from __future__ import annotations

import re
from typing import Collection, NamedTuple, Sequence

from ipu_train.data.discovery.claims import UnclearError
from ipu_train.data.discovery.names import (
    is_number,
    means_no_class,
    names_classes,
    names_images,
    words,
)
from ipu_train.data.discovery.tables.cells import MARKS, are_marks, class_names
from ipu_train.data.discovery.tables.grid import Grid
from ipu_train.errors import UserError, listed, suggestion

_MEASURE_TITLE = re.compile(r"(?:roi|bbox|box|image|img)?(?:[xy](?:min|max|\d)|width|height)")
_MOST_COLUMNS_SHOWN = 8


class LabelColumn(NamedTuple):
    """A class or None for each row. A column that was merely the last one left is not `is_sure`."""

    values: Sequence[str | None]
    source: str
    is_sure: bool
    columns: Sequence[int]


def read_labels(
    grid: Grid, taken: Collection[int], chosen: str | None, folders: Collection[str]
) -> LabelColumn | None:
    """Finds the classes in the columns that are not `taken`. None if no column could hold them.

    `chosen` is the option `label-column`. `folders` are the names of those in the data.
    """
    if chosen is not None:
        return _from_column(grid, _chosen_column(grid, chosen), folders)
    if grid.class_columns is not None:
        return _from_export(grid, grid.class_columns, folders)
    titles = grid.titles if grid.is_header_sure else [""] * len(grid.titles)
    free = [x for x in _possible_columns(grid, titles) if x not in taken]
    named = [column for column in free if names_classes(titles[column])]
    if not named and any(names_classes(x) for n, x in enumerate(titles) if n != grid.image_column):
        return None  # The column of classes is empty, and no other stands in for it.
    marks = [x for x in free if titles[x] and are_marks(grid.columns[x])]
    # Among many one-hot columns, `target` may be the name of a class.
    if len(marks) > (2 if named else 1) and (not named or are_one_hot(grid, free)):
        return _one_hot(grid, marks, marks == free)
    if not any(titles) and _worded(grid, free) == free[:1]:
        free = free[:1]  # The numbers after it are such as a box.
    choices = _without_synonyms(grid, named) or free
    if not choices:
        return None
    if len(choices) > 1 or not (named or _look_like_classes(grid.columns[choices[0]])):
        raise _unclear(grid, choices)
    return _from_column(grid, choices[0], folders, free)._replace(is_sure=bool(named))


def _possible_columns(grid: Grid, titles: Sequence[str]) -> list[int]:
    return [
        column
        for column, (title, cells) in enumerate(zip(titles, grid.columns))
        if column != grid.image_column
        and not (names_images(title) and len(set(cells)) > 2)
        and not _MEASURE_TITLE.fullmatch("".join(words(title)))
        and (title or not any(titles))
        and any(cells)
    ]


def _worded(grid: Grid, columns: Sequence[int]) -> list[int]:
    return [x for x in columns if not all(map(is_number, set(grid.columns[x]) - {""}))]


def _without_synonyms(grid: Grid, named: list[int]) -> list[int]:
    """Keeps one of several columns that give the same classes, as a name and a number do."""
    kinds = [len(set(grid.columns[x])) for x in named]
    if named and len(set(zip(*(grid.columns[x] for x in named)))) == min(kinds):
        return (_worded(grid, named) or named)[:1]
    return named


def _from_export(
    grid: Grid, columns: Sequence[int], folders: Collection[str]
) -> LabelColumn | None:
    filled = [x for x in columns if any(grid.columns[x])]
    choices = [x for x in filled if names_classes(grid.titles[x])] or filled
    if len(choices) > 1:
        raise _unclear(grid, choices)
    return _from_column(grid, choices[0], folders, filled) if choices else None


def _from_column(
    grid: Grid, column: int, folders: Collection[str], candidates: Sequence[int] = ()
) -> LabelColumn:
    if error := grid.error_in([column]):
        raise error
    # The folders `1` and `1.0` are two classes.
    cells = [x if x in folders else y for x, y in zip(grid.written[column], grid.columns[column])]
    values, blanks = class_names(cells, grid.numbers, folders, "tags" in words(grid.titles[column]))
    source = f"column {grid.name_of(column)}" + (blanks and f", less {blanks}")
    if others := [x for x in candidates if x != column]:
        source += f"; --label-column may pick {_listed(grid, others)}"
    return LabelColumn(values, source, True, [column])


def _unclear(grid: Grid, choices: Sequence[int]) -> UnclearError:
    which = "any of the columns" if len(choices) > 1 else "it is unclear whether column"
    return UnclearError(
        f"line {grid.numbers[0]}: {which} {_listed(grid, choices)} could be the class. Name the "
        "column with --label-column."
    )


def are_one_hot(grid: Grid, columns: Sequence[int]) -> bool:
    rows = set(zip(*(grid.columns[column] for column in columns)))
    return all(are_marks(row) and sum(MARKS[x.lower()] for x in row) <= 1 for row in rows)


def _listed(grid: Grid, columns: Sequence[int]) -> str:
    return listed([grid.name_of(column) for column in columns], _MOST_COLUMNS_SHOWN)


def _chosen_column(grid: Grid, chosen: str) -> int:
    column, titles = grid.column_named(chosen), grid.titles
    if column is None:
        known = f" It has {', '.join(titles[:12])}." if any(titles) else " Give its number, from 1."
        raise UnclearError(f"no column is named {chosen}.{suggestion(chosen, titles) or known}")
    return column


def _look_like_classes(cells: Sequence[str]) -> bool:
    distinct = set(cells)
    has_fractions = any(is_number(x) and not re.fullmatch(r"-?\d+(,000)?", x) for x in distinct)
    return not has_fractions and len(distinct) <= max(0.9 * len(cells), 10)


def _one_hot(grid: Grid, marks: Sequence[int], is_alone: bool) -> LabelColumn:
    """Reads each row's class from columns of marks, which beside others may be mere attributes."""
    values = []
    for number, *cells in zip(grid.numbers, *(grid.columns[column] for column in marks)):
        marked = [grid.titles[x] for x, cell in zip(marks, cells) if MARKS[cell.lower()]]
        if len(marked) > 1:
            raise (UserError if is_alone else UnclearError)(
                f"line {number}: the image is marked as {marked[0]} and as {marked[1]}. That is "
                "multi-label, but each needs one class. To learn one column, name it with "
                "--label-column."
            )
        if not (marked or is_alone):
            raise grid.error_in(range(len(grid.columns))) or UnclearError(
                f"line {number}: no class is marked, and other columns could hold it. Name one "
                "with --label-column, or remove the other columns."
            )
        values.append(marked[0] if marked and not means_no_class(marked[0]) else None)
    return LabelColumn(values, f"{len(marks)} one-hot columns", True, marks)
