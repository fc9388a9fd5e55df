"""What a task's reader is given, and what it has to do.

A row's *label* is text: the name of a class, or `Values`. Labels are merged from all tables and
folders before they become targets.
"""

from __future__ import annotations

import abc
import enum
from dataclasses import dataclass
from typing import Collection, Iterable, Iterator, Mapping, NamedTuple, Sequence

from ipu_train.errors import UserError
from ipu_train.lazy import np
from ipu_train.tasks.reading.spelling import loosely

_WIDEST_NAME = 60


class Fit(enum.Enum):
    """Whether some cells are a task's labels, if the user has not said which task it is."""

    NO = enum.auto()
    MAYBE = enum.auto()
    YES = enum.auto()


@dataclass(frozen=True)
class Cells:
    """The columns of a table that hold the labels.

    Attributes:
        titles: Each column's header, which is empty if the table has none.
        columns: The cells, with whole numbers spelled plainly.
        written: The cells as they were written.
        lines: The number of each row's line.
        folders: The names of the data's folders.
        known: The classes, tags or columns of the training images, if these are others.
        tag_separator: The value of that option.
        is_export: Whether a labelling tool wrote them, in which an empty cell is work left undone.
    """

    titles: Sequence[str]
    columns: Sequence[Sequence[str]]
    written: Sequence[Sequence[str]]
    lines: Sequence[int]
    folders: Collection[str] = ()
    known: Sequence[str] = ()
    tag_separator: str | None = None
    is_export: bool = False

    @classmethod
    def of(cls, columns: Mapping[str, Sequence[str]], known: Sequence[str] = ()) -> Cells:
        """Makes them of columns that come from no file."""
        cells = list(columns.values())
        return cls(list(columns), cells, cells, range(1, len(cells[0]) + 1), known=known)

    def first_lines(self, cells: Sequence[str]) -> dict[str, int]:
        """The line on which each of a column's distinct cells first stands, in that order."""
        lines: dict[str, int] = {}
        for cell, line in zip(cells, self.lines):
            lines.setdefault(cell, line)
        return lines


class Values(str):
    """A label with a number for each of some names. Its text serves to compare and to show it.

    `has_columns` tells whether it has a number for every column of its table. `units` has the
    currency or unit of those columns that state one.
    """

    numbers: Mapping[str, float]
    has_columns: bool
    units: Mapping[str, str]

    @classmethod
    def of(
        cls,
        text: str,
        numbers: Mapping[str, float],
        has_columns: bool = True,
        units: Mapping[str, str] | None = None,
    ) -> Values:
        label = cls(text)
        label.numbers = numbers
        label.has_columns = has_columns
        label.units = units or {}
        return label


class Labels(NamedTuple):
    """Each row's label or None, and a `remark` on how they were read, for the log."""

    rows: Sequence[str | None]
    remark: str = ""


class TargetReader(abc.ABC):
    """Reads one task's targets from tables, writes them back, and sums them up."""

    #: What an image lacks if it is skipped as unlabelled.
    one_label = "a label"

    @abc.abstractmethod
    def fit(self, cells: Cells) -> Fit: ...

    @abc.abstractmethod
    def read(self, cells: Cells) -> Labels:
        """Reads each row's label, or refuses a cell by its line."""

    def combined(self, first: str, second: str) -> str | None:
        """The label of an image that has two rows, or None if they contradict each other."""
        return first if first == second else None

    @abc.abstractmethod
    def names(self, labels: Collection[str], source: str) -> list[str]:
        """The names of a model's outputs, for these distinct labels of the training images."""

    @abc.abstractmethod
    def targets(self, origins: Mapping[str, str], names: Sequence[str]) -> np.ndarray:
        """The target of each distinct label. `origins` tells where each stands, for a refusal."""

    def units(self, origins: Iterable[tuple[str, str]], names: Sequence[str]) -> tuple[str, ...]:
        """Gives each output's unit, if any has one. `origins` pairs labels with their places."""
        return ()

    def unscored(self, labels: Collection[str], names: Sequence[str]) -> list[str]:
        """What these labels name that is no output, and that `targets` passes over."""
        return []

    @abc.abstractmethod
    def columns(self, targets: np.ndarray, names: Sequence[str]) -> dict[str, list[str]]:
        """The columns, by their titles, that `read` makes these targets of."""

    @abc.abstractmethod
    def counts(self, targets: np.ndarray, outputs: int) -> np.ndarray:
        """How many of the images are examples of each output."""

    @abc.abstractmethod
    def summary(self, targets: np.ndarray, outputs: int) -> str:
        """A few words on a split's targets, or none."""

    @abc.abstractmethod
    def table(
        self, train: np.ndarray, validation: np.ndarray, names: Sequence[str]
    ) -> Iterator[str]:
        """The lines in which `inspect` shows both splits' targets."""


class OutputNames:
    """Finds outputs by name. `Golden_Retriever` in one split is `golden retriever` in another."""

    def __init__(self, names: Sequence[str], noun: str, plural: str) -> None:
        self._names = names
        self._noun = noun
        self._plural = plural
        self._exact = {name: index for index, name in enumerate(names)}
        self._alike: dict[str, list[int]] = {}
        for index, name in enumerate(names):
            self._alike.setdefault(loosely(name), []).append(index)

    def __contains__(self, name: str) -> bool:
        return loosely(name) in self._alike

    def index(self, name: str, origin: str) -> int:
        found = [self._exact[name]] if name in self._exact else self._alike.get(loosely(name), [])
        if len(found) != 1:
            raise UserError(
                f"{origin}: there is no {self._noun} {name} among the training images, whose "
                f"{self._plural} are such as {', '.join(self._names[:3])}. Correct the name, or "
                "add such images."
            )
        return found[0]

    def rows(self, origins: Mapping[str, str], less: Collection[str] = ()) -> np.ndarray:
        """A float32 row for each of these `Values`, with 0 for an output that it does not name."""
        rows = np.zeros((len(origins), len(self._names)), np.float32)
        for row, (label, origin) in zip(rows, origins.items()):
            assert isinstance(label, Values)
            numbers = {name: x for name, x in label.numbers.items() if name not in less}
            indices = [self.index(name, origin) for name in numbers]
            row[indices] = list(numbers.values())
            if label.has_columns and len(set(indices)) < len(row):
                missing = self._names[min(set(range(len(row))) - set(indices))]
                raise UserError(
                    f"{origin}: the table has no column {missing}, which the training images "
                    "have. Add it, or name all their columns with --label-column."
                )
        return rows


def names_in(labels: Collection[str]) -> list[str]:
    """The names that some `Values` have, in the order in which they come."""
    return list({name: None for x in labels if isinstance(x, Values) for name in x.numbers})


def count_range(counts: np.ndarray, noun: str) -> str:
    if not counts.any():
        return ""
    if counts.min() == counts.max():
        return f"{counts[0]:,} a {noun}"
    return f"{counts.min():,} to {counts.max():,} a {noun}"


def count_table(
    heading: str, names: Sequence[str], train: np.ndarray, validation: np.ndarray
) -> Iterator[str]:
    """A line for each name, with its number of images in both splits."""
    width = name_width([heading, *names])
    yield f"{heading:{width}}  Training  Validation"
    for name, trained, scored in zip(names, train, validation):
        yield f"{name:{width}}  {trained:8,}  {scored:10,}"


def name_width(names: Sequence[str]) -> int:
    return min(max(map(len, names)), _WIDEST_NAME)
