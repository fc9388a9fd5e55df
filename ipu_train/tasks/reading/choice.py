"""`--task auto`: which task a table's cells are for."""

from __future__ import annotations

from ipu_train.errors import UserError
from ipu_train.tasks import DEFAULT_TASK, TASKS, Task
from ipu_train.tasks.reading.base import Cells, Fit


def possible_tasks(cells: Cells) -> list[Task]:
    """The tasks that the cells could be for. Any cells could name classes, so that comes last."""
    fits = {x: x.reader.fit(cells) for x in TASKS.values() if x != DEFAULT_TASK}
    tasks = [task for task, fit in fits.items() if fit != Fit.NO]
    return tasks if Fit.YES in fits.values() else [*tasks, DEFAULT_TASK]


def likely_tasks(cells: Cells) -> list[Task]:
    """Lists the tasks that the cells fit, if nothing says that they are labels at all."""
    are_classes = DEFAULT_TASK.reader.fit(cells) == Fit.YES
    return [x for x in possible_tasks(cells) if x != DEFAULT_TASK or are_classes]


def suited_task(cells: Cells) -> Task:
    """The one task that the cells are for. Refuses those that could be for several."""
    tasks = possible_tasks(cells)
    if len(tasks) > 1:
        what = f"column {cells.titles[0]}" if cells.titles[0] else "the column of labels"
        what = what if len(cells.titles) == 1 else f"the columns from {cells.titles[0]} on"
        remedies = " or ".join(f"--task {x.name} for {x.label_title}" for x in tasks)
        raise UserError(f"{what} can be read in more than one way. Give {remedies}.")
    return tasks[0]
