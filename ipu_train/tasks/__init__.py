"""What a model learns to answer. Each task is one file, and no other code asks which one it has."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Mapping

from ipu_train.tasks import multi_label, regression, single_label
from ipu_train.tasks.base import Task

__all__ = ["DEFAULT_TASK", "TASKS", "Task", "task_from_mapping", "task_named", "task_of"]

#: The task of a folder for each class, and of a stored run that names none.
DEFAULT_TASK: Task = single_label.SingleLabel()

#: Each task by its name, before it is fitted to any targets.
TASKS: dict[str, Task] = {
    task.name: task
    for task in (
        DEFAULT_TASK,
        multi_label.MultiLabel(),
        regression.Regression(),
    )
}


def task_named(name: str | None) -> Task:
    """Finds a task by the name that a run stored, if it stored any."""
    return TASKS[name] if name else DEFAULT_TASK


def task_from_mapping(stored: Mapping[str, Any] | None) -> Task:
    """Reads what `Task.to_mapping` stored. Where nothing is stored, the task is the default."""
    if not stored:
        return DEFAULT_TASK
    fields = {key: tuple(values) for key, values in stored.items() if key != "name"}
    return replace(TASKS[stored["name"]], **fields)


def task_of(architecture: Mapping[str, Any]) -> Task:
    """Reads the task of a stored architecture."""
    return task_from_mapping(architecture.get("task"))
