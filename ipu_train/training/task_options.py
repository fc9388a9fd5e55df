"""Refusing or passing over the options that have no meaning for a run's task."""

from __future__ import annotations

import logging
from typing import Collection

from ipu_train.config.option import reset, values_of
from ipu_train.errors import UserError
from ipu_train.tasks import Task
from ipu_train.training.settings import Settings

log = logging.getLogger(__name__)


def suited_to_task(settings: Settings, task: Task, flags: Collection[str]) -> Settings:
    """Refuses the unused options that are among the user's `flags`, and resets a recipe's.

    So one recipe serves every task.
    """
    suited = reset(settings, task.unused_options)
    defaults = values_of(suited)
    unused = [name for name, value in values_of(settings).items() if value != defaults[name]]
    refused = [name for name in unused if name in flags]
    if refused:
        raise UserError(f"For {task.name}, leave out what has no meaning: {', '.join(refused)}.")
    if unused:
        log.info("Options of the recipe not applied to %s: %s.", task.name, ", ".join(unused))
    return suited
