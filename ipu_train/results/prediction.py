"""Answering for images, as a run and an export both do. This loads no TensorFlow."""

from __future__ import annotations

import abc
import collections
import csv
from typing import Iterable, Iterator, NamedTuple, Sequence, TextIO, Union

import numpy as np

from ipu_train.data.preprocessing import Preprocessing
from ipu_train.files import as_cell
from ipu_train.results.familiarity import UNFAMILIAR
from ipu_train.results.inputs import Inputs, Name
from ipu_train.tasks import Task

Cell = Union[str, float, bool]


class Answers(NamedTuple):
    """A row for each image. A margin of familiarity is NaN where the model has no such measure."""

    names: list[Name]
    values: np.ndarray
    margins: np.ndarray


class Predictor(abc.ABC):
    """A model with its preprocessing.

    Attributes:
        width: The number of values that it gives for an image.
        flags_unfamiliar: Whether it can tell images that are unlike its training images.
    """

    task: Task
    classes: Sequence[str]
    preprocessing: Preprocessing
    width: int
    flags_unfamiliar: bool

    @abc.abstractmethod
    def over(self, batches: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the values and the margins of each batch of prepared images, in order."""

    def stream(self, images: object, skip_unreadable: bool = False) -> Iterator[Answers]:
        """Finds the images, then yields answers as they come. Unreadable files are named last."""
        inputs = Inputs(images, self.preprocessing)
        waiting: collections.deque[list[Name]] = collections.deque()

        def batches() -> Iterator[np.ndarray]:
            for names, pixels in inputs.batches():
                waiting.append(names)
                yield pixels

        def answers() -> Iterator[Answers]:
            for values, margins in self.over(batches()):
                yield Answers(waiting.popleft(), values, margins)
            inputs.report(skip_unreadable)

        return answers()

    def predict(self, images: object, skip_unreadable: bool = False) -> Answers:
        nothing = Answers([], np.zeros((0, self.width), np.float32), np.zeros(0))
        names, values, margins = zip(nothing, *self.stream(images, skip_unreadable))
        every = [name for batch in names for name in batch]
        return Answers(every, np.concatenate(values), np.concatenate(margins))

    def rows(self, answers: Answers, task: Task, top_k: int = 1) -> list[dict[str, Cell]]:
        """Gives the rows of `ipu-train predict`, with numbers that are not yet text."""
        header = task.csv_header(self.classes)
        rows = []
        for name, values, margin in zip(*answers):
            flag = {UNFAMILIAR: not margin > 0} if self.flags_unfamiliar else {}
            for cells in task.csv_rows(values, self.classes, top_k):
                rows.append({"path": name, **dict(zip(header, cells)), **flag})
        return rows

    def write_csv(self, output: TextIO, batches: Iterable[Answers], task: Task, top_k: int) -> None:
        """Writes each batch's rows as soon as it has them."""
        writer = csv.writer(output)
        last = [UNFAMILIAR] if self.flags_unfamiliar else []
        writer.writerow(["path", *task.csv_header(self.classes), *last])
        for answers in batches:
            rows = self.rows(answers, task, top_k)
            writer.writerows([_as_text(cell, task) for cell in row.values()] for row in rows)
            output.flush()


def _as_text(cell: Cell, task: Task) -> str:
    if isinstance(cell, bool):
        return str(cell).lower()
    return as_cell(cell) if isinstance(cell, str) else task.format_number(cell)
