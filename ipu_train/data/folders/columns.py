"""Which of a table's columns give the class, and which the split."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, NamedTuple, Sequence

from ipu_train.data.folders.names import TRAIN, VALIDATION, loosely, plain_split, words
from ipu_train.errors import UserError, suggestion

if TYPE_CHECKING:
    from ipu_train.data.folders.table_text import Grid

_IMAGE_TITLE = re.compile(
    r"(?:image|img|picture|photo|file|pic)?s?(?:file)?(?:id|name|path|code)?s?|fname"
)
_CLASS_TITLE = re.compile(
    r"(?:true|image)?(?:label|class|classe|categor(?:y|ie)|target|species|breed|diagnosis|dx|y)"
    r"s?(?:id|name|index|idx)?s?"
)
_NO_VALUE = frozenset(("", "#N/A", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>"))
_MARKS = {
    **dict.fromkeys(("1", "true", "yes", "x"), True),
    **dict.fromkeys(("0", "false", "no", ""), False),
}
_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,]0+")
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


def read_splits(grid: Grid) -> tuple[int | None, Sequence[str | None]]:
    """The column of splits, if there is one, and each line's split."""
    for column, title in enumerate(grid.header):
        if column == grid.image_column or names_classes(title):
            continue
        cells = _cells(grid, column)
        if loosely(title) in ("isvalid", "isval", "istrain", "istraining") and _are_marks(cells):
            marked = "val" in loosely(title)
            return column, [VALIDATION if _MARKS[x.lower()] == marked else TRAIN for x in cells]
        splits = {cell: plain_split(cell) for cell in set(cells) - {""}}
        if splits and all(splits.values()):
            return column, [splits.get(cell) for cell in cells]
        if loosely(title) in ("split", "subset", "partition") and any(splits.values()):
            line = next(x for x, cell in zip(grid.lines, cells) if cell and not splits[cell])
            raise UserError(
                f"line {line.number}: {line.cells[column]!r} is not train, val or test."
            )
    return None, [None] * len(grid.lines)


def read_labels(grid: Grid, split_column: int | None, chosen: str | None) -> Labels | None:
    """`chosen` is the option `label-column`. None if no column could hold classes."""
    titles = grid.header
    if chosen is not None:
        return _one_column(grid, _chosen_column(titles, chosen), True)
    free = [
        column
        for column, title in enumerate(titles)
        if column not in (grid.image_column, split_column)
        and not (names_images(title) and len(set(_cells(grid, column))) > 2)
        and (title or not any(titles))
        and any(_cells(grid, column))
    ]
    named = [column for column in free if names_classes(titles[column])]
    marks = [x for x in free if titles[x] and _are_marks(_cells(grid, x))]
    if len(marks) > 1 and set(named) <= set(marks) and (marks == free or not named):
        return _one_hot(grid, marks, marks == free)
    worded = [
        x for x in named or free if not all(map(_NUMBER.fullmatch, set(_cells(grid, x)) - {""}))
    ]
    if len(named) > 1 and len(set(zip(*(_cells(grid, x) for x in named)))) == min(
        len(set(_cells(grid, x))) for x in named
    ):
        named = (worded or named)[:1]  # A name and a number for the same class.
    if not any(titles) and worded == free[:1]:
        free = worded  # The numbers after it are such as a box.
    choices = named or free
    if len(choices) > 1:
        shown = ", ".join(titles[x] or str(x + 1) for x in choices[:8])
        raise UnclearColumnError(
            f"line {grid.lines[0].number}: any of the columns {shown} could be the class. Name one "
            "with --label-column."
        )
    if not choices:
        return None
    if not named:
        _check_like_classes(grid, choices[0])
    return _one_column(grid, choices[0], bool(named))


def _chosen_column(titles: Sequence[str], chosen: str) -> int:
    for column, title in enumerate(titles):
        if loosely(title) == loosely(chosen):
            return column
    if chosen.isdecimal() and 1 <= int(chosen) <= len(titles):
        return int(chosen) - 1
    known = f" It has {', '.join(titles[:12])}." if any(titles) else " Give its number, from 1."
    raise UnclearColumnError(f"no column is named {chosen}.{suggestion(chosen, titles) or known}")


def _cells(grid: Grid, column: int) -> list[str]:
    """A spreadsheet may write the class 3 as 3.0."""
    cells = [line.cells[column] for line in grid.lines]
    plain = {cell: (_WHOLE_NUMBER.fullmatch(cell) or (cell, cell))[1] for cell in set(cells)}
    return [plain[cell] for cell in cells]


def _are_marks(cells: Sequence[str]) -> bool:
    return all(cell.lower() in _MARKS for cell in set(cells))


def _check_like_classes(grid: Grid, column: int) -> None:
    cells = _cells(grid, column)
    distinct = set(cells)
    has_fractions = any(_NUMBER.fullmatch(x) and not x.lstrip("-").isdigit() for x in distinct)
    if has_fractions or len(distinct) > max(0.9 * len(cells), 10):
        title = grid.header[column] or column + 1
        raise UnclearColumnError(
            f"line {grid.lines[0].number}: the values of column {title} "
            "do not look like classes. If they are, name it with --label-column."
        )


def _one_column(grid: Grid, column: int, is_sure: bool) -> Labels:
    cells = [" ".join(cell.split(" ")).replace("\xa0", " ") for cell in _cells(grid, column)]
    spellings: dict[str, tuple[str, int]] = {}
    for line, cell in zip(grid.lines, cells):
        if "\n" in cell:
            raise UserError(f"line {line.number}: a quotation mark is not closed.")
        # Single letters may be classes in both cases.
        key = " ".join(cell.casefold().split()) if len(cell) > 1 and cell not in _NO_VALUE else cell
        first, number = spellings.setdefault(key, (cell, line.number))
        if first != cell:
            raise UserError(
                f"line {line.number}: the class {cell!r} is spelled {first!r} on line {number}. "
                "Spell it one way."
            )
    values = [None if cell in _NO_VALUE else cell for cell in cells]
    return Labels(values, f"column {grid.header[column] or column + 1}", is_sure)


def _one_hot(grid: Grid, marks: Sequence[int], is_alone: bool) -> Labels:
    """Unless the columns are alone in the table, they could be any yes-or-no attributes."""
    values: list[str | None] = []
    for line, cells in zip(grid.lines, zip(*(_cells(grid, column) for column in marks))):
        marked = [grid.header[x] for x, cell in zip(marks, cells) if _MARKS[cell.lower()]]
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
    return Labels(values, f"{len(marks)} one-hot columns", True)
