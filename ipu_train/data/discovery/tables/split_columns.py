"""Which of a table's columns give each image's split."""

from __future__ import annotations

import collections
import re
import shlex
from typing import Collection, NamedTuple, Sequence

from ipu_train.data.discovery.names import TEST, TRAIN, VALIDATION, names_splits, plain_split
from ipu_train.data.discovery.reports import UnclearError
from ipu_train.data.discovery.tables.damage import is_error
from ipu_train.data.discovery.tables.grid import Grid
from ipu_train.data.discovery.tables.label_columns import are_one_hot
from ipu_train.errors import UserError
from ipu_train.tasks.reading.cells import MARKS, NO_VALUE, are_marks, is_marked
from ipu_train.tasks.reading.spelling import loosely, names_classes

OR_NONE = "--split-column none ignores the split, and holds out a share."

_SPELLINGS = {
    **dict.fromkeys(("tr", "unassigned"), TRAIN),
    **dict.fromkeys(("va", "vl", "publictest"), VALIDATION),
    **dict.fromkeys(("te", "ts", "tst", "privatetest"), TEST),
}
_MOST_FOLDS = 50
_FLAG_TITLE = re.compile(r"(?:is|in|(?:used?[\s_-]*)?for)[\s_-]*(.+)")
_WITH_TEST = re.compile(r"(.*),\s*test=(.*)")


class SplitColumns(NamedTuple):
    """The `columns` about splits, and if they are understood, a split or None for each row."""

    columns: Collection[int] = ()
    values: Sequence[str | None] | None = None
    fault: UserError | None = None


def read_splits(grid: Grid, taken: Collection[int | None], chosen: str | None) -> SplitColumns:
    """Finds the splits in the columns that are not `taken`. `chosen` is `split-column`."""
    skipped = (grid.image_column, *taken, *(grid.class_columns or ()))
    free = [n for n, x in enumerate(grid.titles) if n not in skipped and not names_classes(x)]
    name, has_value, value = (chosen or "").partition("=")
    named = grid.column_named(name) if name else None
    titled = [x for x in free if names_splits(grid.titles[x])]
    if named is not None and has_value:
        if error := grid.error_in([named]):
            return SplitColumns([named, *titled], None, error)
        return SplitColumns([named, *titled], _by_value(grid, named, value))
    found = _by_names(grid, free, titled) if named is None else _by_names(grid, [named], [named])
    columns = [*found.columns, *titled]
    flags = {} if found.values else _flags(grid, free)
    if not flags:
        return found._replace(columns=columns)
    if error := grid.error_in(flags) or _odd_flag(grid, flags):
        return SplitColumns([*flags, *columns], None, error)
    return SplitColumns([*flags, *columns], _by_flags(grid, flags))


def _by_names(grid: Grid, columns: Sequence[int], titled: Collection[int]) -> SplitColumns:
    """Finds a column of `train`, `val` and `test`. Those that are `titled` should give splits."""
    fault: UserError | None = None
    faulty: list[int] = []
    for column in columns:
        cells = grid.columns[column]
        counts = collections.Counter(x for x in cells if x not in NO_VALUE)
        splits = {x: _split_of(x) for x in counts}
        found = set(splits.values()) - {None}
        odd = [x for x in counts if not splits[x]]
        # Alone, `TS` or `unassigned` may mean anything.
        if not odd and (len(found) > 1 or any(map(plain_split, counts))):
            return SplitColumns([column, *faulty], [splits.get(cell) for cell in cells])
        if odd and any(map(plain_split, counts)) and (len(found) > 1 or column in titled):
            line = grid.numbers[cells.index(odd[0])]
            fault = grid.error_in([column]) or UserError(
                f"line {line}: {odd[0]!r} is not train, val or test. {OR_NONE}"
            )
            faulty.append(column)
        elif column in titled:
            fault = fault or grid.error_in([column]) or _folds_error(grid.name_of(column), counts)
    return SplitColumns(faulty, None, fault)


def _folds_error(title: str, counts: collections.Counter[str]) -> UnclearError | None:
    """Asks which of a column's values are scored, if they could be folds."""
    if not 1 < len(counts) <= _MOST_FOLDS:
        return None
    values = sorted(counts)
    if len(values) == 3:  # Most often these are training, validation and test.
        largest = max(values, key=counts.__getitem__)
        validation, test = (x for x in values if x != largest)
        which = "validates and which tests"
        example = f"{title}={validation},test={test}"
    else:
        which = "validates"
        example = f"{title}={min(values, key=counts.__getitem__)}"
    rest = ", except for one that you add as ,test=VALUE" if len(values) > 3 else ""
    listed = ", ".join(f"{x} ({counts[x]:,} images)" for x in values[:5])
    return UnclearError(
        f"column {title} gives splits or folds: {listed}. Say which {which}, as in "
        f"--split-column {shlex.quote(example)}. The rest train{rest}. {OR_NONE}"
    )


def _split_of(cell: str) -> str | None:
    return plain_split(cell) or _SPELLINGS.get(loosely(cell))


def _by_value(grid: Grid, column: int, chosen: str) -> list[str]:
    """Splits by the value that validates, which may be followed by `,test=` and another."""
    both = _WITH_TEST.fullmatch(chosen)
    values = both.groups() if both else (chosen,)
    cells = [loosely(cell) for cell in grid.columns[column]]
    splits = {x: TEST if _split_of(x) == TEST else TRAIN for x in set(cells)}
    if len(set(map(loosely, values))) < len(values):
        raise UserError(f"{values[0]!r} cannot both validate and test. Name two values.")
    for value, split in zip(values, (VALIDATION, TEST)):
        if loosely(value) not in splits:
            known = ", ".join(sorted(set(grid.columns[column]))[:10])
            title = grid.name_of(column)
            raise UserError(f"no row has {value!r} in column {title}. It has {known}.")
        splits[loosely(value)] = split
    return [splits[cell] for cell in cells]


def _by_flags(grid: Grid, flags: dict[int, str]) -> list[str | None]:
    rest = next((x for x in (TRAIN, VALIDATION, TEST) if x not in flags.values()), None)
    return [
        next((split for cell, split in zip(row, flags.values()) if MARKS[cell.lower()]), rest)
        for row in zip(*(grid.columns[column] for column in flags))
    ]


def _flags(grid: Grid, columns: Sequence[int]) -> dict[int, str]:
    """The split of each yes-or-no column with a title such as `test` or `is_valid`."""
    marks = [x for x in columns if grid.titles[x] and are_marks(grid.columns[x])]
    bare = {x: plain_split(loosely(grid.titles[x])) for x in columns}
    # `train` may be a class, beside `bus`.
    if not all(bare[x] for x in marks) and (are_one_hot(grid, marks) or _are_tags(grid, marks)):
        bare = {x: split for x, split in bare.items() if x not in marks}
    prefixed = {x: _FLAG_TITLE.fullmatch(grid.titles[x].lower()) for x in columns}
    splits = {x: bare.get(x) or (found and plain_split(found[1])) for x, found in prefixed.items()}
    flags = [x for x in columns if splits[x] and _are_mostly_marks(grid.columns[x])]
    # An image that is marked for training and for scoring is scored.
    return {x: name for name in (VALIDATION, TEST, TRAIN) for x in flags if splits[x] == name}


def _are_tags(grid: Grid, marks: Sequence[int]) -> bool:
    """Whether `train` is the only name of a split among several columns, and marks a minority."""
    titled = [x for x in marks if plain_split(loosely(grid.titles[x]))]
    if len(marks) < 3 or [loosely(grid.titles[x]) for x in titled] != ["train"]:
        return False
    return 2 * sum(map(is_marked, grid.columns[titled[0]])) <= len(grid.numbers)


def _are_mostly_marks(cells: Sequence[str]) -> bool:
    filled = [x for x in cells if x and not is_error(x)]
    return sum(x.lower() in MARKS for x in filled) >= len(filled) / 2


def _odd_flag(grid: Grid, flags: Collection[int]) -> UserError | None:
    for column in flags:
        for line, cell in zip(grid.numbers, grid.columns[column]):
            if cell.lower() not in MARKS:
                title = grid.name_of(column)
                return UserError(
                    f"line {line}: {cell!r} in column {title} is neither yes nor no. Correct or "
                    f"remove that row. {OR_NONE}"
                )
    return None
