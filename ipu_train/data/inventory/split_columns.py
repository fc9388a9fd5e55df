"""Which of a table's columns give each image's split."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Collection, NamedTuple, Sequence

from ipu_train.data.inventory.columns import (
    MARKS,
    are_marks,
    cells_of,
    is_number,
    names_classes,
    title_of,
)
from ipu_train.data.inventory.names import TEST, TRAIN, VALIDATION, loosely, plain_split, words
from ipu_train.errors import UserError

if TYPE_CHECKING:
    from ipu_train.data.inventory.table_text import Grid

_SPLIT_TITLES = frozenset(("split", "subset", "partition", "set", "usage", "fold", "kfold"))
_SPELLINGS = {
    **dict.fromkeys(("tr", "unassigned"), TRAIN),
    **dict.fromkeys(("va", "vl", "publictest"), VALIDATION),
    **dict.fromkeys(("te", "ts", "tst", "privatetest"), TEST),
}


class Splits(NamedTuple):
    """A split or None for each line. `doubt` tells of a column that was not understood."""

    columns: Collection[int]
    values: Sequence[str | None]
    doubt: str | None = None


def read_splits(grid: Grid) -> Splits:
    free = {
        column: cells_of(grid, column)
        for column, title in enumerate(grid.header)
        if column != grid.image_column and not names_classes(title)
    }
    doubt, doubted = None, []
    for column, cells in free.items():
        splits = {x: plain_split(x) or _SPELLINGS.get(loosely(x)) for x in set(cells) - {""}}
        found = set(splits.values()) - {None}
        # Alone, `TS` or `unassigned` may mean anything.
        if all(splits.values()) and (len(found) > 1 or any(map(plain_split, splits))):
            return Splits([column], [splits.get(cell) for cell in cells])
        is_titled = bool(_SPLIT_TITLES.intersection(words(grid.header[column])))
        odd = sorted(cell for cell, split in splits.items() if not split)
        if is_titled and odd and any(map(plain_split, splits)):
            line = grid.lines[cells.index(odd[0])]
            raise UserError(f"line {line.number}: {odd[0]!r} is not train, val or test.")
        if odd and (is_titled or len(found) > 1):
            doubt = f"its column {title_of(grid, column)} has values such as {odd[0]!r}"
            doubted += [column] * (is_titled and all(map(is_number, odd)))
    flags = {x: _flagged_split(grid.header[x]) for x in free if are_marks(free[x])}
    flags = {column: split for column, split in flags.items() if split}
    if not flags:
        return Splits(doubted, [None] * len(grid.lines), doubt)
    rest = next((x for x in (TRAIN, VALIDATION, TEST) if x not in flags.values()), None)
    values = [
        next((split for x, split in flags.items() if MARKS[free[x][row].lower()]), rest)
        for row in range(len(grid.lines))
    ]
    return Splits([*flags, *doubted], values)


def _flagged_split(title: str) -> str | None:
    """Of a title such as `is_valid` or `isTest`."""
    match = re.fullmatch(r"(?:is|in|for)[\s_-]*(.+)", title.lower())
    return plain_split(match[1]) if match else None
