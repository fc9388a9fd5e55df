"""Which of a table's columns give each image's split."""

from __future__ import annotations

import collections
import re
import shlex
from typing import Collection, NamedTuple, Sequence

from ipu_train.data.discovery.claims import UnclearError
from ipu_train.data.discovery.names import (
    TEST,
    TRAIN,
    VALIDATION,
    loosely,
    names_classes,
    names_splits,
    plain_split,
)
from ipu_train.data.discovery.tables.cells import MARKS, NO_VALUE, are_marks
from ipu_train.data.discovery.tables.grid import Grid
from ipu_train.data.discovery.tables.label_columns import are_one_hot
from ipu_train.errors import UserError

OR_NONE = "--split-column none ignores the split, and holds out a share."

_SPELLINGS = {
    **dict.fromkeys(("tr", "unassigned"), TRAIN),
    **dict.fromkeys(("va", "vl", "publictest"), VALIDATION),
    **dict.fromkeys(("te", "ts", "tst", "privatetest"), TEST),
}
_MOST_FOLDS = 50


class SplitColumns(NamedTuple):
    """The `columns` about splits, and if they are understood, a split or None for each row."""

    columns: Collection[int] = ()
    values: Sequence[str | None] | None = None
    fault: UserError | None = None


def read_splits(grid: Grid, taken: Collection[int | None], chosen: str | None) -> SplitColumns:
    """Finds the splits in the columns that are not `taken`. `chosen` is `split-column`."""
    free = {
        column: cells
        for column, (title, cells) in enumerate(zip(grid.titles, grid.columns))
        if column not in (grid.image_column, *taken) and not names_classes(title)
    }
    name, has_value, value = (chosen or "").partition("=")
    named = grid.column_named(name) if name else None
    titled = [x for x in free if names_splits(grid.titles[x])]
    if named is not None and has_value:
        return SplitColumns([named, *titled], _by_value(grid, named, value))
    fault: UserError | None = None
    for column in free if named is None else [named]:
        cells, title = grid.columns[column], grid.name_of(column)
        counts = collections.Counter(x for x in cells if x not in NO_VALUE)
        splits = {x: _split_of(x) for x in counts}
        found, odd = set(splits.values()) - {None}, [x for x in counts if not splits[x]]
        # Alone, `TS` or `unassigned` may mean anything.
        if not odd and (len(found) > 1 or any(map(plain_split, counts))):
            return SplitColumns([column, *titled], [splits.get(cell) for cell in cells])
        if odd and any(map(plain_split, counts)) and (len(found) > 1 or column in titled):
            line = grid.numbers[cells.index(odd[0])]
            fault = UserError(f"line {line}: {odd[0]!r} is not train, val or test. {OR_NONE}")
            titled.append(column)
        elif (column in titled or column == named) and 1 < len(counts) <= _MOST_FOLDS:
            rarest = min(sorted(counts), key=counts.__getitem__)
            listed = ", ".join(f"{x} ({counts[x]:,} images)" for x in sorted(counts)[:5])
            fault = fault or UnclearError(
                f"column {title} gives splits or folds: {listed}. Say which validates, as in "
                f"--split-column {shlex.quote(f'{title}={rarest}')}. The rest train. {OR_NONE}"
            )
    flags = _flags(grid, [x for x in free if grid.titles[x] and are_marks(free[x])])
    if not flags:
        return SplitColumns(titled, None, fault)
    rest = next((x for x in (TRAIN, VALIDATION, TEST) if x not in flags.values()), None)
    values = [
        next((split for x, split in flags.items() if MARKS[free[x][row].lower()]), rest)
        for row in range(len(grid.numbers))
    ]
    return SplitColumns([*flags, *titled], values)


def _split_of(cell: str) -> str | None:
    return plain_split(cell) or _SPELLINGS.get(loosely(cell))


def _by_value(grid: Grid, column: int, value: str) -> list[str]:
    cells, wanted = [loosely(cell) for cell in grid.columns[column]], loosely(value)
    if wanted not in cells:
        known = ", ".join(sorted(set(grid.columns[column]))[:10])
        raise UserError(f"no row has {value!r} in column {grid.name_of(column)}. It has {known}.")
    others = {x: TEST if _split_of(x) == TEST else TRAIN for x in set(cells)}
    return [VALIDATION if cell == wanted else others[cell] for cell in cells]


def _flags(grid: Grid, marks: list[int]) -> dict[int, str]:
    """The split of each yes-or-no column with a title such as `test` or `is_valid`."""
    bare = {x: plain_split(loosely(grid.titles[x])) for x in marks}
    # `train` may be a class, beside `bus`.
    if None in bare.values() and are_one_hot(grid, marks):
        bare = {}
    prefixed = {
        x: re.fullmatch(r"(?:is|in|(?:used?[\s_-]*)?for)[\s_-]*(.+)", grid.titles[x].lower())
        for x in marks
    }
    splits = {x: bare.get(x) or (found and plain_split(found[1])) for x, found in prefixed.items()}
    # An image that is marked for training and for scoring is scored.
    return {x: name for name in (VALIDATION, TEST, TRAIN) for x in splits if splits[x] == name}
