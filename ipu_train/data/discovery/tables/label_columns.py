"""Which of a table's columns give the labels, and for which task."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Collection, NamedTuple, Sequence

from ipu_train.data.discovery.names import names_images
from ipu_train.data.discovery.reports import Expected, UnclearError
from ipu_train.data.discovery.tables.grid import Grid
from ipu_train.errors import UserError, listed, suggestion
from ipu_train.tasks import TASKS, Task
from ipu_train.tasks.reading.base import Cells
from ipu_train.tasks.reading.cells import are_marks, is_marked, list_items
from ipu_train.tasks.reading.choice import likely_tasks, suited_task
from ipu_train.tasks.reading.spelling import is_number, names_classes, words

_MEASURE_TITLE = re.compile(r"(?:roi|bbox|box|image|img)?(?:[xy](?:min|max|\d)|width|height)")
_MOST_COLUMNS_SHOWN = 8


class LabelColumns(NamedTuple):
    """Each row's label or None. `is_sure` is false if the column was only the last one left."""

    values: Sequence[str | None]
    task: Task
    source: str
    is_sure: bool
    columns: Sequence[int]


def chosen_columns(grid: Grid, option: str | None) -> list[int]:
    """The columns that the option `label-column` names, or else those whose headers name a task.

    Gives none unless the table has all that the option names.
    """
    if option is None:
        return [n for n, title in enumerate(grid.titles) if _stated(title)[0]]
    for names in ([option], _names(option)):
        columns = [x for x in map(grid.column_named, names) if x is not None]
        if len(columns) == len(names):
            return list(dict.fromkeys(columns))
    return []


def stating_title(task: Task, name: str) -> str:
    """A header that says for which task its column is, such as `regression:price`."""
    return f"{task.name}:{name}"


def are_one_hot(grid: Grid, columns: Sequence[int]) -> bool:
    rows = set(zip(*(grid.columns[column] for column in columns)))
    return all(are_marks(row) and sum(map(is_marked, row)) <= 1 for row in rows)


@dataclass(frozen=True)
class LabelFinder:
    """Finds and reads the labels of one table.

    `chosen` is the option `label-column`. `folders` are the names of those in the data.
    """

    grid: Grid
    chosen: str | None
    tag_separator: str | None
    folders: Collection[str]
    expected: Expected

    def labels(self, taken: Collection[int]) -> LabelColumns | None:
        """Looks in the columns that are not `taken`. Gives None if none could hold labels."""
        grid = self.grid
        if columns := chosen_columns(grid, self.chosen) or self._expected_columns():
            return self._read(columns)
        if self.chosen is not None:
            raise _not_found(grid, self.chosen)
        if grid.class_columns is not None:
            return self._from_export(grid.class_columns)
        titles = grid.titles if grid.is_header_sure else [""] * len(grid.titles)
        free = [x for x in _possible_columns(grid, titles) if x not in taken]
        named = [column for column in free if names_classes(titles[column])]
        others = (x for n, x in enumerate(titles) if n != grid.image_column)
        if not named and any(map(names_classes, others)):
            return None  # The column of classes is empty, and no other stands in for it.
        marks = [x for x in free if titles[x] and are_marks(grid.columns[x])]
        # Among many one-hot columns, `target` may be the name of a class.
        if len(marks) > (2 if named else 1) and (not named or are_one_hot(grid, free)):
            return self._from_marks(marks, [x for x in free if x not in marks])
        if not any(titles) and _worded(grid, free) == free[:1]:
            free = free[:1]  # The numbers after it are such as a box.
        return self._from_one_of(free, named) if free else None

    def _expected_columns(self) -> list[int]:
        """The columns that have the names of the training images' outputs, if all are there.

        Columns of marks are not picked, since one that was passed over would hide a class.
        """
        columns = [self.grid.column_named(x) for x in self.expected.names if not x.isdecimal()]
        found = [x for x in columns if x is not None and not are_marks(self.grid.columns[x])]
        return found if self.expected.task and len(found) == len(self.expected.names) else []

    def _from_one_of(self, free: list[int], named: list[int]) -> LabelColumns:
        choices = _without_synonyms(self.grid, named) or free
        if len(choices) > 1 and self.expected.task:
            suited = [x for x in choices if self.expected.task in self._tasks_of(x)]
            choices = suited or choices
        if len(choices) > 1 or not (named or self.expected.task or self._tasks_of(choices[0])):
            raise self._unclear(choices)
        try:
            return self._read(choices, free)._replace(is_sure=bool(named))
        except UserError as error:
            tasks = [] if named else self._tasks_of(choices[0])
            if named or (len(tasks) == 1 and tasks[0].has_class_targets):
                raise
            raise UnclearError(str(error)) from None  # It may be no column of labels at all.

    def _tasks_of(self, column: int) -> list[Task]:
        return likely_tasks(self._cells([column]))

    def _from_export(self, columns: Sequence[int]) -> LabelColumns | None:
        filled = [x for x in columns if any(self.grid.columns[x])]
        choices = [x for x in filled if names_classes(self.grid.titles[x])] or filled
        if len(choices) > 1:
            raise self._unclear(choices)
        return self._read(choices, filled) if choices else None

    def _from_marks(self, marks: list[int], others: list[int]) -> LabelColumns:
        """Reads columns of marks, which beside `others` may be mere attributes."""
        grid = self.grid
        synonyms = [x for x in others if _spells_marks(grid, x, marks)]
        others = [x for x in others if x not in synonyms]
        rows = zip(grid.numbers, *(grid.columns[x] for x in marks))
        line = next((line for line, *row in rows if sum(map(is_marked, row)) != 1), None)
        if others and line is not None:
            if error := grid.error_in(others) or _odd_mark(grid, others):
                raise error
            if not self.expected.task:
                raise UnclearError(
                    f"line {line}: no class is marked, or several are, and "
                    f"{_listed(grid, others)} could hold the label too. Give --task multi-label if "
                    f"{_listed(grid, marks)} are tags, or name the columns with --label-column."
                )
        return self._read(marks)._replace(columns=[*marks, *synonyms])

    def _cells(self, columns: Sequence[int]) -> Cells:
        grid = self.grid
        titles = [_stated(grid.titles[x])[1] for x in columns]
        cells = Cells(
            titles,
            columns=[grid.columns[x] for x in columns],
            written=[grid.written[x] for x in columns],
            lines=grid.numbers,
            folders=self.folders,
            known=self.expected.names,
            tag_separator=self.tag_separator,
            is_export=columns[0] in (grid.class_columns or ()),
        )
        return _with_zeros(_with_vectors_unpacked(cells))

    def _read(self, columns: Sequence[int], candidates: Sequence[int] = ()) -> LabelColumns:
        grid = self.grid
        if error := grid.error_in(columns):
            raise error
        cells = self._cells(columns)
        task = self.expected.task or _stated(grid.titles[columns[0]])[0] or suited_task(cells)
        rows, remark = task.reader.read(cells)
        source = f"column{'s' * (len(columns) > 1)} {_listed(grid, columns)}"
        source += remark and f", {remark}"
        if others := [x for x in candidates if x not in columns]:
            source += f"; --label-column may pick {_listed(grid, others)}"
        return LabelColumns(rows, task, source, True, columns)

    def _unclear(self, choices: Sequence[int]) -> UnclearError:
        grid = self.grid
        which = "any of the columns" if len(choices) > 1 else "it is unclear whether column"
        tasks = [task.name for column in choices for task in self._tasks_of(column)]
        telling = [x for x in tasks if tasks.count(x) == 1 and not self.expected.task]
        other = f", or give --task {' or '.join(telling)}" if telling else ""
        return UnclearError(
            f"line {grid.numbers[0]}: {which} {_listed(grid, choices)} could be the label. Name "
            f"the column with --label-column{other}."
        )


def _stated(title: str) -> tuple[Task | None, str]:
    """Reads what `stating_title` wrote. Any other header is all name."""
    task, _, name = title.partition(":")
    return (TASKS[task], name) if task in TASKS and name else (None, title)


def _names(option: str) -> list[str]:
    return [name.strip() for name in option.split(",") if name.strip()] or [option]


def _not_found(grid: Grid, option: str) -> UnclearError:
    name = next(x for x in _names(option) if grid.column_named(x) is None)
    titles = grid.titles
    known = f" It has {', '.join(titles[:12])}." if any(titles) else " Give its number, from 1."
    return UnclearError(f"no column is named {name}.{suggestion(name, titles) or known}")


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


def _listed(grid: Grid, columns: Sequence[int]) -> str:
    return listed([grid.name_of(column) for column in columns], _MOST_COLUMNS_SHOWN)


def _spells_marks(grid: Grid, column: int, marks: Sequence[int]) -> bool:
    """Whether a column says in words what the `marks` say, as a list of genres does."""
    cells = [x.casefold() for x in grid.columns[column]]
    return all(
        grid.titles[mark].casefold() in cell
        for mark in marks
        for cell, sign in zip(cells, grid.columns[mark])
        if is_marked(sign)
    )


def _odd_mark(grid: Grid, columns: Sequence[int]) -> UnclearError | None:
    """Tells of a cell that keeps a column of mostly 0 and 1 from being one of marks."""
    for column in columns:
        cells = grid.columns[column]
        odd = [n for n, cell in enumerate(cells) if not are_marks([cell])]
        if odd and cells.count("0") + cells.count("1") > 2 * len(odd):
            return UnclearError(
                f"line {grid.numbers[odd[0]]}: {cells[odd[0]]!r} in column {grid.name_of(column)} "
                "is neither 0 nor 1. Correct it, or name the columns with --label-column."
            )
    return None


def _with_zeros(cells: Cells) -> Cells:
    """Reads several columns of nothing but -1 and 1 as marks."""
    if len(cells.columns) == 1 or any(set(x) - {"-1", "1"} for x in cells.columns):
        return cells
    return replace(cells, columns=[[x.replace("-1", "0") for x in own] for own in cells.columns])


def _with_vectors_unpacked(cells: Cells) -> Cells:
    """Makes columns of a column whose cells are such as `[0, 1, 0]` or `[0.5, 1.2]`."""
    vectors = {}
    for cell in set(cells.written[0]) - {""}:
        vectors[cell] = items = list_items(cell) or []
        if len(items) < 2 or not all(is_number(x.rstrip(".")) for x in items):
            return cells
    if len(cells.columns) > 1 or len({len(x) for x in vectors.values()}) != 1:
        return cells
    vectors = {cell: [re.sub(r"\.0*$", "", x) for x in items] for cell, items in vectors.items()}
    numbers = {x for items in vectors.values() for x in items}
    if not are_marks(numbers) and _may_be_tag_ids(vectors.values(), len(cells.lines)):
        return cells
    width = len(next(iter(vectors.values())))
    columns = list(zip(*(vectors.get(x, [""] * width) for x in cells.written[0])))
    titles = [f"{cells.titles[0]} {n}".strip() for n in range(width)]
    return replace(cells, titles=titles, columns=columns, written=columns)


def _may_be_tag_ids(vectors: Collection[Sequence[str]], rows: int) -> bool:
    """Whether lists hold whole numbers that recur between rows, and never within one."""
    numbers = {x for items in vectors for x in items}
    has_repeats = any(len(set(items)) < len(items) for items in vectors)
    return all(map(str.isdecimal, numbers)) and len(numbers) <= rows and not has_repeats
