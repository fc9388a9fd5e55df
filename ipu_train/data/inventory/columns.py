"""Which of a table's columns give the class."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Collection, NamedTuple, Sequence

from ipu_train.data.inventory.names import loosely, means_no_class, words
from ipu_train.errors import UserError, suggestion

if TYPE_CHECKING:
    from ipu_train.data.inventory.table_text import Grid

_IMAGE_TITLE = re.compile(
    r"(?:image|img|picture|photo|file|pic)?s?(?:file)?(?:id|name|path|code)?s?|fname"
)
_CLASS_TITLE = re.compile(
    r"(?:true|image)?(?:label|class|classe|categor(?:y|ie)|target|species|breed|diagnosis|dx)"
    r"s?(?:id|name|index|idx)?s?"
)
_MEASURE_TITLE = re.compile(r"(?:roi|bbox|box|image|img)?(?:[xy](?:min|max|\d)|width|height)")
_NO_VALUE = frozenset(("", "#N/A", "N/A", "n/a", "NA", "NaN", "nan", "NULL", "null", "<NA>"))
MARKS = {
    **dict.fromkeys(("1", "true", "yes", "x"), True),
    **dict.fromkeys(("0", "false", "no", ""), False),
}
_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,](0+)")
_MOST_COLUMNS_SHOWN = 8
_NUMBER = re.compile(r"-?\d+(?:[.,]\d+)?(?:e-?\d+)?", re.IGNORECASE)


class UnclearColumnError(UserError):
    pass


class Labels(NamedTuple):
    """A class or None for each line. A column that was merely the last left is not `is_sure`."""

    values: Sequence[str | None]
    source: str
    is_sure: bool


def names_images(title: str) -> bool:
    return bool(title) and bool(_IMAGE_TITLE.fullmatch("".join(words(title))))


def names_classes(title: str) -> bool:
    return bool(_CLASS_TITLE.fullmatch("".join(words(title))))


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def title_of(grid: Grid, column: int) -> str:
    return grid.header[column] or str(column + 1)


def read_labels(grid: Grid, split_columns: Collection[int], chosen: str | None) -> Labels | None:
    """`chosen` is the option `label-column`. None if no column could hold classes."""
    if chosen is not None:
        return _one_column(grid, _chosen_column(grid.header, chosen), True)
    titles = grid.header if grid.is_header_sure else [""] * len(grid.header)
    free = [
        column
        for column, title in enumerate(titles)
        if column != grid.image_column
        and column not in split_columns
        and not (names_images(title) and len(set(cells_of(grid, column))) > 2)
        and (title or not any(titles))
        and any(cells_of(grid, column))
    ]
    named = [column for column in free if names_classes(titles[column])]
    if not named and any(names_classes(x) for n, x in enumerate(titles) if n != grid.image_column):
        return None  # The column of classes is empty, and no other stands in for it.
    marks = [x for x in free if titles[x] and are_marks(cells_of(grid, x))]
    # Among many one-hot columns, `target` may be the name of a class.
    if len(marks) > 1 and (not named or (marks == free and _are_one_hot(grid, marks))):
        _check_marks(grid, free)
        return _one_hot(grid, marks, marks == free)
    if not named and any(titles):
        _check_marks(grid, free)
    spelled = ["".join(words(title)) for title in titles]
    point = ("x", "y", "w", "h") if {"x", "y"} <= {spelled[x] for x in free} else ()
    free = [x for x in free if spelled[x] not in point and not _MEASURE_TITLE.fullmatch(spelled[x])]
    worded = [x for x in named or free if not all(map(is_number, set(cells_of(grid, x)) - {""}))]
    if len(named) > 1 and len(set(zip(*(cells_of(grid, x) for x in named)))) == min(
        len(set(cells_of(grid, x))) for x in named
    ):
        named = (worded or named)[:1]  # A name and a number for the same class.
    if not any(titles) and worded == free[:1]:
        free = worded  # The numbers after it are such as a box.
    choices = named or free
    if len(choices) > 1:
        raise UnclearColumnError(
            f"line {grid.lines[0].number}: any of the columns {_listed(grid, choices)} could be "
            "the class. Name one with --label-column."
        )
    if not choices:
        return None
    if not named:
        _check_like_classes(grid, choices[0])
    labels = _one_column(grid, choices[0], bool(named))
    others = _listed(grid, [x for x in free if x != choices[0]])
    return labels._replace(
        source=labels.source + (others and f"; --label-column may pick {others}")
    )


def _listed(grid: Grid, columns: Sequence[int]) -> str:
    shown = ", ".join(title_of(grid, x) for x in columns[:_MOST_COLUMNS_SHOWN])
    return shown + ", ..." * (len(columns) > _MOST_COLUMNS_SHOWN)


def _chosen_column(titles: Sequence[str], chosen: str) -> int:
    for column, title in enumerate(titles):
        if loosely(title) == loosely(chosen):
            return column
    if chosen.isdecimal() and 1 <= int(chosen) <= len(titles):
        return int(chosen) - 1
    known = f" It has {', '.join(titles[:12])}." if any(titles) else " Give its number, from 1."
    raise UnclearColumnError(f"no column is named {chosen}.{suggestion(chosen, titles) or known}")


def cells_of(grid: Grid, column: int) -> list[str]:
    """A spreadsheet may write the class 3 as 3.0. But 3,000 is a thousand times that."""
    cells = [line.cells[column] for line in grid.lines]
    numbers = list(filter(None, map(_WHOLE_NUMBER.fullmatch, set(cells))))
    has_decimals = any(x[1] == "0" for x in numbers)
    plain = {x[0]: x[1] for x in numbers if has_decimals or x[2] != "000"}
    return [plain.get(cell, cell) for cell in cells]


def are_marks(cells: Sequence[str]) -> bool:
    return all(cell.lower() in MARKS for cell in set(cells))


def _are_one_hot(grid: Grid, marks: Sequence[int]) -> bool:
    rows = zip(*(cells_of(grid, column) for column in marks))
    return len(marks) > 2 and all(sum(MARKS[x.lower()] for x in row) == 1 for row in rows)


def _check_marks(grid: Grid, free: Sequence[int]) -> None:
    """Names the cell that keeps the columns from being one-hot, if there are few such."""
    odd = [
        (line.number, title_of(grid, column), cell)
        for column in free
        for line, cell in zip(grid.lines, cells_of(grid, column))
        if cell.lower() not in MARKS
    ]
    if len(free) > 1 and 0 < len(odd) <= max(len(grid.lines) // 20, len(grid.lines) > 2):
        number, title, cell = min(odd)
        raise UnclearColumnError(
            f"line {number}: {cell!r} in column {title} is not 0 or 1. Correct it or, if the "
            "table is not one-hot, name the column of classes with --label-column."
        )


def _check_like_classes(grid: Grid, column: int) -> None:
    cells = cells_of(grid, column)
    distinct = set(cells)
    has_fractions = any(is_number(x) and not re.fullmatch(r"-?\d+(,000)?", x) for x in distinct)
    if has_fractions or len(distinct) > max(0.9 * len(cells), 10):
        raise UnclearColumnError(
            f"line {grid.lines[0].number}: the values of column {title_of(grid, column)} "
            "do not look like classes. If they are, name it with --label-column."
        )


def _one_column(grid: Grid, column: int, is_sure: bool) -> Labels:
    cells = [cell.replace("\xa0", " ") for cell in cells_of(grid, column)]
    blanks = _blanks(set(cells))
    signs = _signs(set(cells))
    spellings: dict[str, tuple[str, int]] = {}
    for line, cell in zip(grid.lines, cells):
        if "\n" in cell or (cell.startswith('"') and cell.count('"') == 1 and '"' not in signs):
            raise UserError(f"line {line.number}: a quotation mark is not closed.")
        # Single letters may be classes in both cases.
        key = " ".join(cell.casefold().split()) if len(cell) > 1 and cell not in blanks else cell
        first, number = spellings.setdefault(key, (cell, line.number))
        if first != cell:
            raise UserError(
                f"line {line.number}: the class {cell!r} is spelled {first!r} on line {number}. "
                "Spell it one way."
            )
    values = [None if cell in blanks else cell for cell in cells]
    words_for_none = " or ".join(sorted(blanks - {""}))
    source = f"column {title_of(grid, column)}"
    return Labels(values, source + (words_for_none and f", less {words_for_none}"), is_sure)


def _signs(cells: set[str]) -> set[str]:
    """Those that are classes, as in a set of characters. Alone, `?` or a ditto mark is none."""
    signs = {cell for cell in cells if len(cell) == 1 and not cell.isalnum()}
    return signs if signs - set('?-"') else set()


def _blanks(cells: set[str]) -> set[str]:
    """Those that stand for a missing class."""
    blanks = {x for x in cells if x in _NO_VALUE or x in ("?", "-") or means_no_class(x)}
    return blanks - _signs(cells)


def _one_hot(grid: Grid, marks: Sequence[int], is_alone: bool) -> Labels:
    """Unless the columns are alone in the table, they could be any yes-or-no attributes."""
    values: list[str | None] = []
    for line, cells in zip(grid.lines, zip(*(cells_of(grid, column) for column in marks))):
        marked = [grid.header[x] for x, cell in zip(marks, cells) if MARKS[cell.lower()]]
        if len(marked) > 1:
            raise (UserError if is_alone else UnclearColumnError)(
                f"line {line.number}: the image is marked as {marked[0]} and as {marked[1]}, but "
                "each needs one class. To learn one column, name it with --label-column."
            )
        values.append(marked[0] if marked else None)
    if not is_alone and None in values:
        raise UnclearColumnError(
            f"line {grid.lines[values.index(None)].number}: no class is marked, and other columns "
            "could hold it. Name one with --label-column, or remove the other columns."
        )
    values = [None if x and means_no_class(x) else x for x in values]
    return Labels(values, f"{len(marks)} one-hot columns", True)
