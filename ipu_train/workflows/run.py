"""A run from start to end: resolve its plan, and hand that to the workflow that it asks for."""

from __future__ import annotations

import contextlib
import functools
import logging
from pathlib import Path
from typing import Collection

from ipu_train.compat import releasing_gradients
from ipu_train.runs.metrics_log import check_extras
from ipu_train.runtime.base import Devices
from ipu_train.runtime.devices import open_devices
from ipu_train.runtime.failures import explained_failures
from ipu_train.training.plan import Finished, Plan
from ipu_train.training.resolve import resolve
from ipu_train.training.settings import Settings
from ipu_train.training.stage import compile_programs
from ipu_train.workflows.finetune import finetune
from ipu_train.workflows.shaping import chosen_shape
from ipu_train.workflows.train import train
from ipu_train.workflows.trial import head_or_network
from ipu_train.workflows.validate import validate_only

log = logging.getLogger(__name__)


def run(
    asked: Settings, recipe_name: str, flags: Collection[str]
) -> tuple[dict[str, object], Path]:
    """Trains, resumes or validates a run, and returns its summary and its directory.

    `flags` names the options that the user gave, beside those of a recipe.
    """
    check_extras(asked.logs.sinks)
    devices = open_devices(asked.runtime, asked.run.training)
    choose_shape = functools.partial(chosen_shape, devices)
    with contextlib.ExitStack() as stack:
        stack.enter_context(explained_failures(devices.cluster))
        stack.enter_context(releasing_gradients())
        plan = stack.enter_context(resolve(asked, recipe_name, flags, devices, choose_shape))
        if asked.logs.profile and (isinstance(plan, Finished) or not plan.trains):
            log.warning("--profile has no effect, since there is no update to take.")
        if isinstance(plan, Plan):
            return _carry_out(plan, devices), plan.directory.path
        log.info("%s is finished already.", plan.directory.path)
        if asked.scoring.tta and not any("_tta_" in key for key in plan.summary):
            log.warning("It was scored without --tta. ipu-train evaluate takes that flag too.")
        return plan.summary, plan.directory.path


def _carry_out(plan: Plan, devices: Devices) -> dict[str, object]:
    if not plan.trains:
        return validate_only(plan, devices.runtime(plan.runtime.batch))
    if plan.runtime.poplar.compile_only:
        return compile_programs(plan, devices)
    # A checkpoint in the run's own folder is that of one network.
    if (plan.model.searches or plan.model.distill) and not plan.resumed:
        return finetune(plan, devices)
    if plan.model.tunes:
        return head_or_network(plan, devices)
    return train(plan, devices)
