"""One gradient stage: from a plan to trained weights."""

from __future__ import annotations

import contextlib
import logging
import math
from dataclasses import dataclass
from typing import Iterator

import numpy as np

from ipu_train.errors import counted
from ipu_train.files import write_text
from ipu_train.model.weights import Weights
from ipu_train.runs import checkpoints
from ipu_train.runs.metrics_log import MetricsLogger
from ipu_train.runtime.base import Devices
from ipu_train.tasks.base import Task
from ipu_train.tasks.evaluation import Evaluation
from ipu_train.training.build import Job, build
from ipu_train.training.divergence import diverged
from ipu_train.training.plan import Plan
from ipu_train.training.profile import profile
from ipu_train.training.signals import Interrupted
from ipu_train.training.trainer import Trainer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trained:
    """The final weights, their calibrated task and their validation, and what trained them."""

    weights: Weights
    task: Task
    evaluation: Evaluation | None
    trainer: Trainer


@contextlib.contextmanager
def gradient_stage(plan: Plan, devices: Devices) -> Iterator[Trained]:
    """Trains or resumes a plan in its directory.

    While this is open, a signal waits, so that results are not cut off as they are written.
    """
    cluster = devices.cluster
    job = build(plan, devices)
    trainer = Trainer(job)
    timings = profile(job, trainer.update) if plan.logs.profile else None
    plan.store(cluster)
    if timings and cluster.is_chief:
        log.info("\n%s", timings)
        plan.directory.set_aside(plan.directory.profile)
        write_text(plan.directory.profile, timings)
    with contextlib.ExitStack() as stack:
        if cluster.is_chief:
            metrics_logger = MetricsLogger(
                plan.directory, plan.logs.sinks, plan.options, trainer.last_logged
            )
            trainer.metrics_logger = stack.enter_context(metrics_logger)
        stack.enter_context(trainer.stop)
        _announce(plan, trainer.update)
        trainer.train()
        yield _finished(job, trainer)
    if plan.logs.clean_dir:
        for folder in trainer.checkpoint_folders:
            checkpoints.delete(folder, plan.manifest.run_id)
    if trainer.stop.signal is not None and cluster.size == 1:
        raise Interrupted(trainer.stop.signal, trainer.update)


def compile_programs(plan: Plan, devices: Devices) -> dict[str, object]:
    """Runs each program once on a device that only compiles, and whose results are all zeros."""
    job = build(plan, devices)
    period = plan.timetable.report_period(0)
    job.runtime.train(plan.stream, range(period), period, lambda _: True)
    job.calibrate(job.weights())
    if plan.scoring.validation:
        job.evaluate(job.weights(), plan.architecture.task)
    return {"compiled_to": plan.runtime.poplar.executable_cache_path}


def _announce(plan: Plan, update: int) -> None:
    log.info(
        "%s %s on %s for %s: %s of %s, seed %d. The run is in %s.",
        f"Resuming from update {update}:" if plan.resumed else "Training",
        plan.architecture.name,
        plan.data_name,
        counted(math.ceil(plan.timetable.epoch(plan.timetable.total_updates)), "epoch"),
        counted(plan.timetable.total_updates, "update"),
        counted(plan.stream.global_batch_size, "image"),
        plan.stream.seed,
        plan.directory.path,
    )
    if len(plan.spared) and not plan.is_trial:
        log.info(
            "%d training images are held out to calibrate the model's answers.", len(plan.spared)
        )


def _finished(job: Job, trainer: Trainer) -> Trained:
    """Scores the final weights, and saves them with the last checkpoint."""
    with trainer.saving_if_stopped():
        with trainer.abandoning():
            weights = trainer.final_weights()
            task = trainer.calibrate(weights)
            evaluation = trainer.score_final(weights, task)
        _check_finite(job, weights, evaluation)
        trainer.finish(weights, task)
    if job.runtime.cluster.is_chief:
        trainer.prune(is_over=True, keeps_best=not job.plan.is_trial)
    return Trained(weights, task, evaluation, trainer)


def _check_finite(job: Job, weights: Weights, evaluation: Evaluation | None) -> None:
    for name, values in weights.items():
        if job.runtime.returns_results and not np.isfinite(values).all():
            raise diverged(f"{name} is not finite")
    if evaluation and evaluation.not_finite:
        raise diverged(f"the outputs for {evaluation.not_finite} validation images are not finite")
