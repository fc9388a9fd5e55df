"""Everything that a run needs, assembled and checked before anything is written."""

from __future__ import annotations

import json
import logging
import os
from dataclasses import dataclass, replace
from typing import Any, Callable, Mapping, Sequence, TypeVar

from ipu_train.config.settings import Settings
from ipu_train.data.augmentation import Framing
from ipu_train.data.catalog import CATALOG
from ipu_train.data.loading import input_shape, load_data
from ipu_train.data.pipeline import TrainingStream
from ipu_train.data.splits import ImageData
from ipu_train.errors import UserError
from ipu_train.model import weights as model_weights
from ipu_train.model.catalog import Architecture
from ipu_train.runtime.base import Runtime
from ipu_train.runtime.cluster import Cluster
from ipu_train.training.evaluation import Evaluation, evaluate, framing_of
from ipu_train.training.plan import Plan, update_rule
from ipu_train.training.run_directory import Manifest
from ipu_train.training.starting_weights import read_starting_weights
from ipu_train.training.weight_fitting import StartingWeights

log = logging.getLogger(__name__)

T = TypeVar("T")
_STOCK_MOMENTUM = 0.99
_DEFERRED_MOMENTUM = 0.97


@dataclass(frozen=True)
class Job:
    """`settings` are the user's, with the seed drawn."""

    settings: Settings
    runtime: Runtime
    data: ImageData
    architecture: Architecture
    plan: Plan
    stream: TrainingStream

    @property
    def manifest(self) -> Manifest:
        return Manifest(self.architecture, self.data.train.size, data_folder(self.settings))

    def weights(self) -> model_weights.Weights:
        return model_weights.read(model_weights.named_variables(self.runtime.model))

    def evaluate(self, weights: model_weights.Weights) -> Evaluation | None:
        return evaluate(self.runtime, self.architecture, weights, self.data.validation)


def assemble(settings: Settings, runtime: Runtime, resumed: Manifest | None) -> Job:
    """Loads the data and builds the model. A `resumed` run's weights come from its checkpoint."""
    # Making a variable is an exchange between workers, so all must agree to go on before that.
    inputs = on_every_worker(runtime.cluster, lambda: _read_inputs(settings, resumed))
    return on_every_worker(runtime.cluster, lambda: _build(settings, runtime, *inputs))


def _read_inputs(
    settings: Settings, resumed: Manifest | None
) -> tuple[ImageData, Plan, Architecture, StartingWeights | None]:
    data = load_checked_data(settings)
    plan = Plan.of(settings, data.train.size)
    architecture, start = architecture_for(settings, data), None
    if resumed:
        _check_same_data(resumed, data)
        architecture = replace(resumed.architecture, norm_layer=architecture.norm_layer)
    elif settings.init_from:
        start = read_starting_weights(settings.init_from, settings.model_name)
        architecture = start.adapt(architecture, settings.pixel_norm)
    return data, plan, architecture, start


def _build(
    settings: Settings,
    runtime: Runtime,
    data: ImageData,
    plan: Plan,
    architecture: Architecture,
    start: StartingWeights | None,
) -> Job:
    assert settings.seed is not None
    if settings.norm_layer["name"] == "batch_norm":
        log.info(
            "batch_norm trains as the deferred layer with momentum %.6g, for %d step(s) an update.",
            architecture.norm_layer["momentum"],
            settings.gradient_accumulation_count,
        )
    runtime.build(architecture, settings.seed, *update_rule(settings, plan, settings.seed))
    if start:
        _start_from(start, runtime, architecture)
    stream = TrainingStream(
        data.train,
        training_framing(settings, architecture),
        settings.seed,
        settings.shuffle,
        plan.updates_per_epoch,
        settings.global_batch_size,
    )
    return Job(settings, runtime, data, architecture, plan, stream)


def data_folder(settings: Settings) -> str:
    return os.path.realpath(os.path.expanduser(settings.dataset_path))


def load_checked_data(
    settings: Settings, known_classes: Sequence[str] | None = None, holds_out: bool = True
) -> ImageData:
    data = load_data(settings, known_classes, holds_out)
    if settings.validation and not data.validation.size:
        raise UserError(
            f"There are no validation images in {settings.dataset_path}. Add some, raise "
            "validation-share, or pass --validation false."
        )
    return data


def architecture_for(settings: Settings, data: ImageData) -> Architecture:
    info = CATALOG[settings.dataset]
    pixel_norm = settings.pixel_norm or info.pixel_norm
    if pixel_norm == "imagenet" and info.shape[-1] == 1:
        pixel_norm = "unit"
    return Architecture(
        settings.model_name,
        input_shape(settings),
        tuple(data.classes),
        _norm_layer(settings),
        pixel_norm,
        centre_share=info.centre_share,
        spiking_params=settings.spiking_params or {},
    )


def on_every_worker(cluster: Cluster, action: Callable[[], T]) -> T:
    """Runs `action`. A user's mistake on any worker stops them all, with its message."""
    problem = ""
    try:
        result = action()
    except UserError as error:
        if cluster.size == 1:
            raise
        problem = str(error)
    if cluster.any(bool(problem)):
        for worker in range(cluster.size):
            reported = cluster.broadcast(json.dumps(problem).encode(), worker)
            if json.loads(reported):
                raise UserError(f"On worker {worker}: {json.loads(reported)}")
    return result


def _norm_layer(settings: Settings) -> Mapping[str, Any]:
    norm = settings.norm_layer
    if norm["name"] == "group_norm":
        return norm
    if norm["name"] == "batch_norm":
        # The stock layer takes a momentum step on each micro-batch.
        momentum = norm.get("momentum", _STOCK_MOMENTUM) ** settings.gradient_accumulation_count
    else:
        momentum = norm.get("momentum", _DEFERRED_MOMENTUM)
    return {"name": "custom_batch_norm", "momentum": momentum}


def training_framing(settings: Settings, architecture: Architecture) -> Framing:
    info = CATALOG[settings.dataset]
    if settings.crop_padding and info.centre_share:
        raise UserError(f"{settings.dataset} is cropped by min-crop-area, not by crop-padding.")
    return replace(
        framing_of(architecture),
        crop_padding=info.crop_padding if settings.crop_padding is None else settings.crop_padding,
        min_crop_area=settings.min_crop_area,
        flip=info.flip if settings.flip is None else settings.flip,
    )


def _check_same_data(resumed: Manifest, data: ImageData) -> None:
    before = resumed.training_examples, tuple(resumed.architecture.classes)
    if before != (data.train.size, tuple(data.classes)):
        raise UserError(
            f"The run began with {before[0]} training images of {len(before[1])} classes, but the "
            f"data has changed: it has {data.train.size} of {len(data.classes)}. Restore it, or "
            "use another --run-dir, with --init-from this one."
        )


def _start_from(start: StartingWeights, runtime: Runtime, architecture: Architecture) -> None:
    variables = model_weights.named_variables(runtime.model)
    weights = start.fitted_to(variables, architecture, may_replace_head=True)
    model_weights.write({name: variables[name] for name in weights}, weights)
    head = "its own head" if len(weights) == len(variables) else "a new head"
    log.info("Starting from %s, with %s.", start.source, head)
