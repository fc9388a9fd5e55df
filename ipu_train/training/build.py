"""Building what a plan describes: the runtime, and in it the model with its first weights."""

from __future__ import annotations

import io
import logging
from dataclasses import dataclass
from typing import Callable

import numpy as np

from ipu_train.data.examples import Examples
from ipu_train.data.pipeline import plain_batches
from ipu_train.errors import counted
from ipu_train.model import weights as model_weights
from ipu_train.model.settings import ModelSettings
from ipu_train.model.spec import PUBLISHED
from ipu_train.model.weights import Weights
from ipu_train.optimizers.schedules import RecipeSchedule
from ipu_train.results.evaluation import calibrate, evaluate
from ipu_train.runs.formats import as_archive
from ipu_train.runtime.base import Devices, Runtime
from ipu_train.runtime.cluster import on_every_worker
from ipu_train.tasks.base import Task
from ipu_train.tasks.evaluation import Evaluation
from ipu_train.training.plan import Plan
from ipu_train.training.timetable import learning_rate_schedule

log = logging.getLogger(__name__)

_MOST_SAMPLED_PIXELS = 2**21


@dataclass(frozen=True)
class Job:
    """A plan, with the runtime that carries it out."""

    plan: Plan
    runtime: Runtime
    schedule: RecipeSchedule

    def weights(self) -> Weights:
        return model_weights.read(model_weights.named_variables(self.runtime.model))

    def evaluate(
        self, weights: Weights, task: Task, examples: Examples | None = None
    ) -> Evaluation | None:
        """Scores weights and their calibrated task on the validation images, or on `examples`."""
        plan = self.plan
        runtime = self.runtime
        architecture = plan.architecture.with_task(task)
        examples = plan.examples.validation if examples is None else examples
        return evaluate(runtime, architecture, weights, examples, plan.views, runtime.objective)

    def calibrate(self, weights: Weights) -> Task:
        """Calibrates the task for weights that were trained without the `spared` images."""
        architecture = self.plan.architecture
        unseen = self.plan.spared
        if not (architecture.task.calibration_fields and len(unseen)):
            return architecture.task
        return calibrate(
            self.runtime, architecture, weights, self.plan.stream.examples.subset(unseen)
        )


def build(plan: Plan, devices: Devices) -> Job:
    """Opens the plan's runtime and builds its model. `Trainer` restores a resumed run's weights."""
    sizes = []
    if plan.runtime.loss.is_balanced:
        sizes = plan.examples.train.counts.tolist()
    schedule = learning_rate_schedule(plan.schedule, plan.timetable, plan.stream.global_batch_size)
    job = Job(plan, devices.runtime(plan.runtime.batch, sizes), schedule)
    on_every_worker(devices.cluster, lambda: _build_model(job))
    if plan.first_weights:
        _load_from_chief(job, lambda _: plan.first_weights)
    if plan.architecture.spec.first_weights and not (plan.start or plan.resumed):
        _load_from_chief(job, _first_weights)
    return job


def _build_model(job: Job) -> None:
    """Builds the model and the optimizer, and loads any starting weights."""
    plan = job.plan
    runtime = job.runtime
    architecture = plan.architecture
    model = plan.model
    if architecture.spec.brings_own_layers:
        if model.norm_layer != ModelSettings().norm_layer:
            log.info("norm-layer is not applied: each batch norm keeps its own momentum.")
    elif model.norm_layer["name"] == "batch_norm":
        log.info(
            "batch_norm's statistics move once an update, with momentum %.6g to stand for %s.",
            architecture.norm_layer["momentum"],
            counted(plan.runtime.batch.gradient_accumulation_count, "step"),
        )
    rule, arguments = plan.optimizer.rule(plan.stream.global_batch_size)
    arguments["learning_rate"] = job.schedule
    runtime.build(architecture, plan.stream.seed, rule, arguments, model)
    if plan.start is None:
        return
    weights = plan.start.fitted_to(runtime.model, architecture, may_replace_head=True)
    model_weights.load(runtime.model, weights)
    is_whole = len(weights) == len(model_weights.named_variables(runtime.model))
    head = "its own last layer" if is_whole else "a new last layer"
    source = plan.start.source
    weights_name = "the published weights" if source in PUBLISHED else f"the weights of {source}"
    log.info("Starting from %s, with %s.", weights_name, head)


def _first_weights(job: Job) -> Weights:
    """Returns the weights that the model's family computes from a sample of the images."""
    architecture = job.plan.architecture
    examples = job.plan.stream.examples
    height, width, _ = architecture.input_shape
    count = min(len(examples), max(_MOST_SAMPLED_PIXELS // (height * width), 1))
    indices = np.linspace(0, len(examples) - 1, count)
    ((images, _),) = plain_batches(examples, architecture.preprocessing, indices, count)
    normalized = architecture.normalizer()(np.float32(images)).numpy()
    assert architecture.spec.first_weights is not None
    return dict(architecture.spec.first_weights(job.weights(), normalized))


def _load_from_chief(job: Job, compute: Callable[[Job], Weights]) -> None:
    """Computes weights on the chief, and loads them on every worker, so that all are equal."""
    cluster = job.runtime.cluster
    archive = cluster.broadcast(as_archive(compute(job)) if cluster.is_chief else b"")
    model_weights.load(job.runtime.model, np.load(io.BytesIO(archive)))
