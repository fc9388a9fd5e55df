"""Everything that a run needs, assembled and checked before anything is written."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from typing import Any, Mapping

from ipu_train.config.option import values_of
from ipu_train.data.loading import chosen_transforms, data_folder, load_data
from ipu_train.data.pipeline import TrainingStream
from ipu_train.data.splits import ImageData
from ipu_train.errors import UserError
from ipu_train.model import weights as model_weights
from ipu_train.model.architecture import Architecture
from ipu_train.model.settings import ModelSettings
from ipu_train.model.spec import DEFERRED_MOMENTUM
from ipu_train.model.starting.fitting import StartingWeights
from ipu_train.model.starting.reading import read_starting_weights
from ipu_train.optimizers.schedules import RecipeSchedule
from ipu_train.results.evaluation import Evaluation, evaluate
from ipu_train.rewrites.fingerprint import fingerprint
from ipu_train.runs.directory import Manifest
from ipu_train.runtime.base import Runtime
from ipu_train.runtime.cluster import on_every_worker
from ipu_train.training.model_checks import check_forward_pass
from ipu_train.training.plan import Plan, learning_rate_schedule
from ipu_train.training.settings import LogSettings, Settings, ValidationSettings

log = logging.getLogger(__name__)

_STOCK_MOMENTUM = 0.99


@dataclass(frozen=True)
class Job:
    """`options` are the user's, for the record. The device and the batch are the runtime's."""

    runtime: Runtime
    data: ImageData
    data_name: str
    architecture: Architecture
    plan: Plan
    schedule: RecipeSchedule
    stream: TrainingStream
    scoring: ValidationSettings
    logs: LogSettings
    recalibrate_batches: int | None
    manifest: Manifest
    options: Mapping[str, Any]

    def weights(self) -> model_weights.Weights:
        return model_weights.read(model_weights.named_variables(self.runtime.model))

    def evaluate(self, weights: model_weights.Weights) -> Evaluation | None:
        return evaluate(self.runtime, self.architecture, weights, self.data.validation)


def assemble(settings: Settings, runtime: Runtime, resumed: Manifest | None) -> Job:
    """Loads the data and builds the model. A `resumed` run's weights come from its checkpoint."""
    # Making a variable is an exchange between workers, so all must agree to go on before that.
    job, start = on_every_worker(runtime.cluster, lambda: _read_inputs(settings, runtime, resumed))
    on_every_worker(runtime.cluster, lambda: _build(job, settings, start))
    return job


def architecture_for(settings: Settings, data: ImageData) -> Architecture:
    model, source = settings.model, settings.data.source
    pixel_norm = model.pixel_norm or source.pixel_norm
    if pixel_norm == "imagenet" and source.shape[-1] == 1:
        pixel_norm = "unit"
    if model.spec.preprocess and model.pixel_norm:
        log.info("pixel-norm is not applied: %s has its own preprocessing.", model.model_name)
    return Architecture(
        model.model_name,
        settings.data.input_shape,
        tuple(data.classes),
        _deferred_norm(model.norm_layer, settings.runtime.batch.gradient_accumulation_count),
        "none" if model.spec.preprocess else pixel_norm,
        centre_share=source.centre_share,
        parameters=model.parameters,
    )


def _read_inputs(
    settings: Settings, runtime: Runtime, resumed: Manifest | None
) -> tuple[Job, StartingWeights | None]:
    seed, model, batch_size = (
        settings.run.seed,
        settings.model,
        runtime.settings.batch.global_batch_size,
    )
    assert seed is not None
    if settings.data.synthetic_data == "ipu" and not runtime.settings.on_ipu:
        log.info("Without an IPU, synthetic data is made on the host.")
    data = load_data(settings.data, seed, settings.scoring.validation)
    plan = Plan.of(settings.run, settings.logs, batch_size, data.train.size)
    architecture, start = architecture_for(settings, data), None
    if resumed:
        stored = Architecture.from_mapping(resumed.architecture, "The checkpoint")
        _check_same_data(resumed.training_examples, stored, data)
        architecture = replace(stored, name=architecture.name, norm_layer=architecture.norm_layer)
    elif model.init_from:
        start = read_starting_weights(model.init_from, architecture)
        architecture = start.adapt(architecture, model.pixel_norm)
    stream = TrainingStream(
        data.train,
        len(data.classes),
        architecture.preprocessing,
        chosen_transforms(settings.data),
        seed,
        settings.data.shuffle,
        plan.updates_per_epoch,
        batch_size,
    )
    job = Job(
        runtime,
        data,
        settings.data.description,
        architecture,
        plan,
        learning_rate_schedule(settings.schedule, plan, batch_size),
        stream,
        settings.scoring,
        settings.logs,
        model.recalibrate_batches,
        manifest_of(architecture, data, data_folder(settings.data)),
        values_of(settings),
    )
    if architecture.spec.is_users_code:
        check_forward_pass(architecture)
    return job, start


def manifest_of(architecture: Architecture, data: ImageData, folder: str | None) -> Manifest:
    identity = fingerprint(architecture) if architecture.spec.is_users_code else None
    return Manifest(architecture.to_mapping(), data.train.size, folder, identity)


def _build(job: Job, settings: Settings, start: StartingWeights | None) -> None:
    runtime, architecture, model = job.runtime, job.architecture, settings.model
    if architecture.spec.brings_own_layers:
        if model.norm_layer != ModelSettings().norm_layer:
            log.info("norm-layer is not applied: each batch norm keeps its own momentum.")
    elif model.norm_layer["name"] == "batch_norm":
        log.info(
            "batch_norm trains as the deferred layer with momentum %.6g, for %d step(s) an update.",
            architecture.norm_layer["momentum"],
            runtime.settings.batch.gradient_accumulation_count,
        )
    rule, arguments = settings.optimizer.rule(job.stream.global_batch_size)
    arguments["learning_rate"] = job.schedule
    runtime.build(
        architecture, job.stream.seed, rule, arguments, model.noise, model.freeze_backbone
    )
    if start:
        weights = start.fitted_to(runtime.model, architecture, may_replace_head=True)
        model_weights.load(runtime.model, weights)
        is_whole = len(weights) == len(model_weights.named_variables(runtime.model))
        head = "its own head" if is_whole else "a new head"
        log.info("Starting from %s, with %s.", start.source, head)


def _deferred_norm(norm: Mapping[str, Any], accumulation_count: int) -> Mapping[str, Any]:
    if norm["name"] == "group_norm":
        return norm
    if norm["name"] == "batch_norm":
        # The stock layer takes a momentum step on each micro-batch.
        momentum = norm.get("momentum", _STOCK_MOMENTUM) ** accumulation_count
    else:
        momentum = norm.get("momentum", DEFERRED_MOMENTUM)
    return {"name": "custom_batch_norm", "momentum": momentum}


def _check_same_data(examples: int, stored: Architecture, data: ImageData) -> None:
    if (examples, tuple(stored.classes)) != (data.train.size, tuple(data.classes)):
        raise UserError(
            f"The run began with {examples} training images of {len(stored.classes)} classes, but "
            f"the data has changed: it has {data.train.size} of {len(data.classes)}. Restore it, "
            "or use another --run-dir, with --init-from this one."
        )
