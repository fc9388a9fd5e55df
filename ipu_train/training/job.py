"""Everything that a run needs, assembled and checked before anything is written."""

from __future__ import annotations

import io
import logging
from dataclasses import dataclass, replace
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np

from ipu_train.config.option import values_of
from ipu_train.data.images.pixel_range import PixelRange
from ipu_train.data.loading import absolute_paths, chosen_transforms, data_folder
from ipu_train.data.overview import class_counts
from ipu_train.data.pipeline import TrainingStream, plain_batches
from ipu_train.data.settings import DataSettings
from ipu_train.data.transforms.flip import Flip
from ipu_train.errors import UserError
from ipu_train.model import weights as model_weights
from ipu_train.model.architecture import Architecture
from ipu_train.model.settings import ModelSettings
from ipu_train.model.spec import DEFERRED_MOMENTUM
from ipu_train.model.starting.fitting import StartingWeights
from ipu_train.model.starting.reading import read_starting_weights
from ipu_train.optimizers.schedules import RecipeSchedule
from ipu_train.results.evaluation import evaluate
from ipu_train.results.scores import Evaluation
from ipu_train.results.views import Views
from ipu_train.rewrites.fingerprint import fingerprint
from ipu_train.runs.data_record import DataRecord, digest
from ipu_train.runs.directory import Manifest
from ipu_train.runtime.base import Runtime
from ipu_train.runtime.cluster import on_every_worker
from ipu_train.training.head_fit import fitted_head
from ipu_train.training.model_checks import check_forward_pass
from ipu_train.training.origin import Origin
from ipu_train.training.plan import Plan, learning_rate_schedule
from ipu_train.training.run_data import DataFinder, RunData
from ipu_train.training.settings import LogSettings, Settings, ValidationSettings

log = logging.getLogger(__name__)

_STOCK_MOMENTUM = 0.99
_MOST_SAMPLED_PIXELS = 2**21


@dataclass(frozen=True)
class Job:
    """`options` are the user's, for the record. The device and the batch are the runtime's."""

    runtime: Runtime
    data: RunData
    data_name: str
    architecture: Architecture
    plan: Plan
    schedule: RecipeSchedule
    stream: TrainingStream
    scoring: ValidationSettings
    logs: LogSettings
    recalibrate_batches: int | None
    weight_ema: float
    manifest: Manifest
    options: Mapping[str, Any]
    views: Views | None

    def weights(self) -> model_weights.Weights:
        return model_weights.read(model_weights.named_variables(self.runtime.model))

    def evaluate(self, weights: model_weights.Weights) -> Evaluation | None:
        split = self.data.images.validation
        return evaluate(self.runtime, self.architecture, weights, split, self.views)


class Resumed(NamedTuple):
    """`architecture` is the checkpoint's. A run that is still in format 1 has no `record`."""

    manifest: Manifest
    architecture: dict[str, Any]
    record: DataRecord | None


def assemble(
    settings: Settings,
    runtime: Runtime,
    finder: DataFinder,
    run_id: str | None,
    resumed: Resumed | None,
) -> Job:
    """Loads the data and builds the model. A `resumed` run's weights come from its checkpoint."""
    cluster = runtime.cluster
    # Making a variable is an exchange between workers, so all must agree to go on before that.
    job, start = on_every_worker(
        cluster, lambda: _read_inputs(settings, runtime, finder, run_id, resumed)
    )
    own = digest([job.data.record.train.digests.tobytes()]).to_bytes(8, "big")
    if cluster.any(cluster.broadcast(own) != own):
        raise UserError(
            "The workers have different training images. Give each a copy of the same data."
        )
    if on_every_worker(cluster, lambda: _build(job, settings, start)) and settings.model.fit_head:
        _load_the_chiefs(job, _fitted_head)
    if job.architecture.spec.first_weights and not (start or resumed):
        _load_the_chiefs(job, _first_weights)
    return job


def architecture_for(
    settings: Settings, classes: Sequence[str], pixel_range: PixelRange | None = None
) -> Architecture:
    model, source = settings.model, settings.data.source
    pixel_norm = model.pixel_norm or source.pixel_norm
    if pixel_norm == "imagenet" and source.shape[-1] == 1:
        pixel_norm = "unit"
    if model.spec.preprocess and model.pixel_norm:
        log.info("pixel-norm is not applied: %s has its own preprocessing.", model.model_name)
    return Architecture(
        model.model_name,
        settings.data.input_shape,
        tuple(classes),
        _deferred_norm(model.norm_layer, settings.runtime.batch.gradient_accumulation_count),
        "none" if model.spec.preprocess else pixel_norm,
        centre_share=settings.data.centre_share,
        parameters=model.parameters,
        pixel_range=pixel_range,
    )


def views_for(settings: Settings) -> Views | None:
    """A model that never trains on mirror images, as of digits, is not scored on them."""
    flips = any(isinstance(x, Flip) for x in chosen_transforms(settings.data))
    return Views(flips) if settings.scoring.tta else None


def _read_inputs(
    settings: Settings,
    runtime: Runtime,
    finder: DataFinder,
    run_id: str | None,
    resumed: Resumed | None,
) -> tuple[Job, StartingWeights | None]:
    seed, model, batch_size = (
        settings.run.seed,
        settings.model,
        runtime.settings.batch.global_batch_size,
    )
    assert seed is not None
    if settings.data.synthetic_data == "ipu" and not runtime.settings.on_ipu:
        log.info("Without an IPU, synthetic data is made on the host.")
    stored = resumed and Architecture.from_mapping(resumed.architecture, "The checkpoint")
    if resumed and stored:
        data = finder.for_resumed_run(seed, resumed.manifest, resumed.record, stored.pixel_range)
    else:
        data = finder.for_new_run(seed, Origin.of(model.init_from))
    plan = Plan.of(settings.run, settings.logs, batch_size, data.images.train.size)
    architecture, start = architecture_for(settings, data.images.classes, data.pixel_range), None
    if stored:
        architecture = replace(stored, name=architecture.name, norm_layer=architecture.norm_layer)
    elif model.init_from:
        start = read_starting_weights(model.init_from, architecture)
        architecture = start.adapt(architecture, model.pixel_norm)
    stream = TrainingStream(
        data.images.train,
        len(data.images.classes),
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
        settings.optimizer.weight_ema,
        manifest_of(architecture, data, settings.data, run_id),
        values_of(settings),
        views_for(settings),
    )
    if architecture.spec.is_users_code:
        check_forward_pass(architecture)
    return job, start


def manifest_of(
    architecture: Architecture, data: RunData, settings: DataSettings, run_id: str | None
) -> Manifest:
    identity = fingerprint(architecture) if architecture.spec.is_users_code else None
    return Manifest(
        architecture.to_mapping(),
        data.images.train.size,
        data_folder(settings),
        identity,
        data.fingerprint,
        absolute_paths(settings),
        run_id,
    )


def _build(job: Job, settings: Settings, start: StartingWeights | None) -> bool:
    """Tells whether the starting weights have left the head new."""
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
    if runtime.settings.on_ipu and job.scoring.patience:
        raise UserError("patience needs validation during training, which IPUs have only after it.")
    runtime.class_sizes = class_counts(job.data.images.train, architecture.classes).tolist()
    runtime.build(architecture, job.stream.seed, rule, arguments, model)
    if start:
        weights = start.fitted_to(runtime.model, architecture, may_replace_head=True)
        model_weights.load(runtime.model, weights)
        is_whole = len(weights) == len(model_weights.named_variables(runtime.model))
        head = "its own head" if is_whole else "a new head"
        log.info("Starting from %s, with %s.", start.source, head)
        return not is_whole
    return False


def _fitted_head(job: Job) -> Mapping[str, Any]:
    is_balanced = job.runtime.settings.loss.class_balance != "none"
    return fitted_head(job.architecture, job.weights(), job.data.images.train, is_balanced)


def _first_weights(job: Job) -> Mapping[str, Any]:
    architecture, split = job.architecture, job.data.images.train
    height, width, _ = architecture.input_shape
    count = min(split.size, max(_MOST_SAMPLED_PIXELS // (height * width), 1))
    indices = np.linspace(0, split.size - 1, count)
    ((images, _),) = plain_batches(split, architecture.preprocessing, indices, count)
    normalized = architecture.normalizer()(np.float32(images)).numpy()
    assert architecture.spec.first_weights is not None
    return architecture.spec.first_weights(job.weights(), normalized)


def _load_the_chiefs(job: Job, compute: Callable[[Job], Mapping[str, Any]]) -> None:
    """The chief's weights go to every worker, since their copies of the model must be equal."""
    cluster, buffer = job.runtime.cluster, io.BytesIO()
    if cluster.is_chief:
        np.savez(buffer, **compute(job))
    model_weights.load(job.runtime.model, np.load(io.BytesIO(cluster.broadcast(buffer.getvalue()))))


def _deferred_norm(norm: Mapping[str, Any], accumulation_count: int) -> Mapping[str, Any]:
    if norm["name"] == "group_norm":
        return norm
    if norm["name"] == "batch_norm":
        # The stock layer takes a momentum step on each micro-batch.
        momentum = norm.get("momentum", _STOCK_MOMENTUM) ** accumulation_count
    else:
        momentum = norm.get("momentum", DEFERRED_MOMENTUM)
    return {"name": "custom_batch_norm", "momentum": momentum}
