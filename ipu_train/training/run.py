"""A run from start to end: resolve its plan, build it, train it and finish it."""

from __future__ import annotations

import contextlib
import logging
from pathlib import Path
from typing import Collection

from ipu_train.compat import releasing_gradients
from ipu_train.files import write_text
from ipu_train.model import weights as model_weights
from ipu_train.runs.journal import Journal, check_extras
from ipu_train.runtime.cluster import on_every_worker
from ipu_train.runtime.devices import open_devices
from ipu_train.runtime.failures import explained_failures
from ipu_train.training.build import Job, build
from ipu_train.training.calibration import calibration_images
from ipu_train.training.finish import compile_programs, finish
from ipu_train.training.head_fit import Tuning
from ipu_train.training.plan import Finished, Plan
from ipu_train.training.profile import profile
from ipu_train.training.resolve import resolve
from ipu_train.training.settings import Settings
from ipu_train.training.trainer import Trainer
from ipu_train.training.validation_run import validate_only

log = logging.getLogger(__name__)


def run(
    asked: Settings, recipe_name: str, flags: Collection[str]
) -> tuple[dict[str, object], Path]:
    """Trains, resumes or validates a run, and returns its summary and its directory.

    `flags` names the options that the user gave, beside those of a recipe.
    """
    check_extras(asked.logs.mirrors)
    devices = open_devices(asked.runtime, asked.run.training)
    with contextlib.ExitStack() as stack:
        stack.enter_context(explained_failures(devices.cluster))
        stack.enter_context(releasing_gradients())
        plan = stack.enter_context(resolve(asked, recipe_name, flags, devices))
        if asked.logs.profile and (isinstance(plan, Finished) or not plan.trains):
            log.warning("--profile has no effect, since there is no update to take.")
        if isinstance(plan, Finished):
            log.info("%s is finished already.", plan.directory.path)
            if asked.scoring.tta and not any("_tta_" in key for key in plan.summary):
                log.warning("It was scored without --tta. ipu-train evaluate takes that flag too.")
            summary = plan.summary
        elif not plan.trains:
            summary = validate_only(plan, devices.runtime(plan.runtime.batch))
        elif plan.runtime.poplar.compile_only:
            summary = compile_programs(build(plan, devices))
        else:
            summary = _train(build(plan, devices))
        return summary, plan.directory.path


def _train(job: Job) -> dict[str, object]:
    plan, cluster, directory = job.plan, job.runtime.cluster, job.plan.directory
    trainer = Trainer(job)
    timings = profile(job, trainer.update) if plan.logs.profile else None
    on_every_worker(cluster, lambda: plan.store() if cluster.is_chief else None)
    if timings and cluster.is_chief:
        log.info("\n%s", timings)
        directory.set_aside(directory.profile)
        write_text(directory.profile, timings)
    tuning = Tuning.begin(plan, job.weights(), cluster) if plan.model.tunes else None
    if tuning and not plan.resumed:
        model_weights.load(job.runtime.model, tuning.trial_head)
        trainer.history.is_trial = True
    with contextlib.ExitStack() as stack:
        if cluster.is_chief:
            journal = Journal(directory, plan.logs.mirrors, plan.options, trainer.last_logged)
            trainer.journal = stack.enter_context(journal)
        stack.enter_context(trainer.stop)
        if tuning is None or tuning.has_trial:
            _announce(plan, trainer.update)
            unseen = tuning.judges if tuning else calibration_images(plan)
            if len(unseen) and not tuning:
                log.info("%d of the training images only calibrate the model.", len(unseen))
            trainer.train(without=unseen)
        return finish(job, trainer, tuning)


def _announce(plan: Plan, update: int) -> None:
    log.info(
        "%s %s on %s in %s: %d updates of %d images, seed %d.",
        f"Resuming from update {update}:" if plan.resumed else "Training",
        plan.architecture.name,
        plan.data_name,
        plan.directory.path,
        plan.timetable.total_updates,
        plan.stream.global_batch_size,
        plan.stream.seed,
    )
