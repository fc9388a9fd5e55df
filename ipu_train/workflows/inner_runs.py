"""The gradient stages of `finetune`: ordinary runs, in folders within the run's own."""

from __future__ import annotations

import contextlib
import json
import math
from dataclasses import replace
from typing import Mapping

import numpy as np

from ipu_train.config.option import instance_of, values_of
from ipu_train.data.examples import Examples
from ipu_train.data.loading import chosen_transforms
from ipu_train.digests import digest
from ipu_train.features.classifier import Classifier
from ipu_train.model.architecture import Architecture
from ipu_train.model.starting.fitting import StartingWeights
from ipu_train.runs import checkpoints
from ipu_train.runs.checkpoints import Checkpoint
from ipu_train.runs.directory import RunDirectory
from ipu_train.runtime.cluster import Cluster, on_every_worker
from ipu_train.training.plan import Plan
from ipu_train.training.settings import OPTIONS, Settings
from ipu_train.training.sizing import automatic_epochs
from ipu_train.training.stage import gradient_stage
from ipu_train.training.timetable import Timetable
from ipu_train.workflows.workbench import Workbench

# What a network with batch norms needs, in place of the recipe's values for a transformer.
_WITH_BATCH_NORMS = {"layer-decay": 1.0, "freeze-batch-norm": False}
# The outer run scores, selects and keeps what it needs.
_OF_AN_INNER_RUN = {
    **dict.fromkeys(("effort", "distill", "tune-below", "checkpoint-output-dir", "patience")),
    **dict.fromkeys(("validation", "tta", "sweep", "mlperf-logging", "clean-dir"), False),
    "checkpoint-input-dir": None,
    "fit-head": False,  # Training changes the features at once.
    "ckpt-all-instances": False,
    "first-ckpt-epoch": 0.0,
}
_SHIFT = 1 / 24
_IMAGES_PER_CHECKPOINT = 2_000


def train_within(
    bench: Workbench,
    name: str,
    frozen: Classifier,
    start: StartingWeights,
    examples: Examples,
    recipe: Mapping[str, object],
) -> Classifier:
    """Trains a network on `examples` in the folder `stages/NAME`, or resumes that.

    `recipe` has the options for a network with batch norms. Any other takes the run's own.
    """
    settings = _inner_settings(bench.plan, frozen, len(examples), recipe)
    plan = _inner_plan(bench.plan, name, settings, frozen.architecture, start, examples)
    with contextlib.ExitStack() as stack:
        stack.callback(plan.directory.release)
        resumed = _to_resume_from(plan, bench.plan.directory, bench.devices.cluster)
        if resumed:
            plan = replace(plan, resumed=resumed, start=None)
        trained = stack.enter_context(gradient_stage(plan, bench.devices))
        return frozen.with_weights(trained.weights)


def delete_checkpoints(directory: RunDirectory) -> None:
    """Frees the room of a finished run's stages. Their options and metrics stay."""
    for inner in map(RunDirectory, directory.stages.glob("*")):
        if inner.holds_run:
            checkpoints.delete(inner.checkpoints, inner.read_manifest().run_id)


def _inner_plan(
    outer: Plan,
    name: str,
    settings: Settings,
    architecture: Architecture,
    start: StartingWeights,
    examples: Examples,
) -> Plan:
    options = values_of(settings)
    batch = outer.stream.global_batch_size
    timetable = Timetable.of(settings.run, settings.logs, batch, max(len(examples), batch))
    stream = replace(
        outer.stream,
        examples=examples,
        transforms=chosen_transforms(settings.data),
        updates_per_epoch=timetable.updates_per_epoch,
    )
    fixed = {key: value for key, value in options.items() if not OPTIONS[key].may_change}
    what = json.dumps([outer.manifest.run_id, fixed, architecture.to_mapping(), start.version])
    run_id = digest([what.encode(), examples.digests.tobytes(), examples.targets.tobytes()])
    manifest = replace(
        outer.manifest,
        architecture=architecture.to_mapping(),
        training_examples=len(examples),
        model_fingerprint=None,
        run_id=f"{run_id:016x}",
        published_weights=start.version,
    )
    return replace(
        outer,
        directory=RunDirectory(outer.directory.stages / name),
        options=options,
        manifest=manifest,
        start=start,
        stream=stream,
        selection=None,
        views=None,
        spared=np.zeros(0, int),
        is_trial=True,
        architecture=architecture,
        timetable=timetable,
        model=settings.model,
        schedule=settings.schedule,
        scoring=settings.scoring,
        logs=settings.logs,
    )


def _inner_settings(
    outer: Plan, frozen: Classifier, count: int, recipe: Mapping[str, object]
) -> Settings:
    options = {**outer.options, **_OF_AN_INNER_RUN}
    if any(name.endswith("/moving_mean") for name in frozen.weights):
        options.update({**_WITH_BATCH_NORMS, **recipe})
    options["model-name"] = frozen.architecture.name
    options["init-from"] = "pretrained"
    options.update({"hf-params": None, "fit-shape": False})
    options["image-size"] = "{}x{}".format(*frozen.architecture.input_shape)
    options["num-epochs"] = automatic_epochs(count)
    options["ckpts-per-epoch"] = 1 / math.ceil(_IMAGES_PER_CHECKPOINT / count)
    if not (options["crop-padding"] or options["random-crop"]):
        side = math.sqrt(math.prod(frozen.architecture.input_shape[:2]))
        options["crop-padding"] = round(_SHIFT * side)
        options["crop-fill"] = "reflect"
    return instance_of(Settings, options)


def _to_resume_from(plan: Plan, outer: RunDirectory, cluster: Cluster) -> Checkpoint | None:
    """Finds the stage's newest checkpoint. A stage on other images or options is set aside."""
    directory = plan.directory

    def newest() -> bytes:
        if directory.holds_run and directory.read_manifest().run_id != plan.manifest.run_id:
            outer.set_aside(directory.path)
        if not directory.holds_run:
            return b""
        directory.lock()
        found = checkpoints.to_resume_from(directory.checkpoints, plan.manifest.run_id)
        return found.to_bytes() if found else b""

    stored = cluster.broadcast(on_every_worker(cluster, newest if cluster.is_chief else bytes))
    return Checkpoint.from_bytes(stored, directory.checkpoints) if stored else None
