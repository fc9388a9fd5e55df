"""A run from start to finish: begin or resume it, train, and write its results."""

from __future__ import annotations

import contextlib
import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ipu_train.compat import releasing_gradients
from ipu_train.files import write_text
from ipu_train.runs.checkpoints import Checkpoint
from ipu_train.runs.data_record import DataRecord
from ipu_train.runs.directory import Manifest, RunDirectory
from ipu_train.runs.journal import Journal, check_extras
from ipu_train.runtime.base import Runtime
from ipu_train.runtime.cluster import Cluster, on_every_worker
from ipu_train.runtime.devices import open_devices
from ipu_train.runtime.failures import explained_failures
from ipu_train.training import conclusion
from ipu_train.training.job import Resumed, assemble
from ipu_train.training.opening import RunState, claim_directory, read_state
from ipu_train.training.origin import Origin
from ipu_train.training.profile import profile
from ipu_train.training.run_data import DataFinder
from ipu_train.training.settings import Settings
from ipu_train.training.sizing import sized, sized_options
from ipu_train.training.trainer import Trainer
from ipu_train.training.validation_run import validate_only

log = logging.getLogger(__name__)


def run(settings: Settings, recipe_name: str) -> tuple[dict[str, Any], Path]:
    """The run's summary and its directory."""
    check_extras(settings.logs.mirrors)
    devices = open_devices(settings.runtime)
    cluster, finder = devices.cluster, DataFinder(settings.data, settings.scoring.validation)
    with contextlib.ExitStack() as stack:
        stack.enter_context(explained_failures(cluster))
        stack.enter_context(releasing_gradients())

        from_data = sized_options(settings)
        if from_data:
            origin = on_every_worker(cluster, lambda: Origin.of(settings.model.init_from))
            settings = sized(
                settings, on_every_worker(cluster, lambda: finder.training_images(origin))
            )
        runtime = devices.runtime(settings.runtime.batch)

        def open_as_chief() -> tuple[RunDirectory, RunState, Checkpoint | None]:
            directory = claim_directory(settings, recipe_name, finder, from_data)
            stack.callback(directory.release)
            return (directory, *read_state(directory, settings))

        opened = on_every_worker(cluster, lambda: open_as_chief() if cluster.is_chief else None)
        told = json.dumps(asdict(opened[1])).encode() if opened else b""
        state = RunState(**json.loads(cluster.broadcast(told)))
        directory = opened[0] if opened else RunDirectory(Path(state.path))
        settings = settings.with_seed(state.seed)
        trains = settings.run.training and state.finished_summary is None
        if settings.logs.profile and not trains:
            log.warning("--profile has no effect, since there is no update to take.")
        if state.finished_summary is not None:
            log.info("%s is finished already.", directory.path)
            if settings.scoring.tta and "validation_tta_accuracy" not in state.finished_summary:
                log.warning("It was scored without --tta. ipu-train evaluate takes that flag too.")
            return state.finished_summary, directory.path
        if not trains:
            return validate_only(settings, runtime, finder, directory, state.run_id), directory.path
        resumed = _share(cluster, opened[2] if opened else None)
        return _train(settings, runtime, finder, directory, state, resumed), directory.path


def _share(cluster: Cluster, checkpoint: Checkpoint | None) -> Checkpoint | None:
    """The workers need not see the same file system."""
    if cluster.size == 1:
        return checkpoint
    data = cluster.broadcast(checkpoint.to_bytes() if checkpoint else b"")
    return Checkpoint.from_bytes(data, "The chief's checkpoint") if data else None


def _share_record(cluster: Cluster, directory: RunDirectory) -> DataRecord:
    path = directory.data_record
    record = on_every_worker(cluster, lambda: DataRecord.read(path) if cluster.is_chief else None)
    return DataRecord.from_bytes(cluster.broadcast(record.to_bytes() if record else b""))


def _train(
    settings: Settings,
    runtime: Runtime,
    finder: DataFinder,
    directory: RunDirectory,
    state: RunState,
    resumed: Checkpoint | None,
) -> dict[str, Any]:
    cluster = runtime.cluster
    earlier = None
    if resumed and state.manifest:
        manifest = Manifest(**state.manifest)
        record = _share_record(cluster, directory) if manifest.format_version > 1 else None
        earlier = Resumed(manifest, resumed.architecture, record)
    job = assemble(settings, runtime, finder, state.run_id, earlier)
    if runtime.settings.poplar.compile_only:
        return conclusion.compile_programs(job)
    trainer = Trainer(job, directory, resumed)
    timings = profile(job, trainer.update) if job.logs.profile else None
    stored = job.options, job.manifest, job.data.record
    on_every_worker(cluster, lambda: directory.start(*stored) if cluster.is_chief else None)
    if timings and cluster.is_chief:
        log.info("\n%s", timings)
        directory.set_aside(directory.profile)
        write_text(directory.profile, timings)
    log.info(
        "%s %s on %s in %s: %d updates of %d images, seed %d.",
        f"Resuming from update {trainer.update}:" if resumed else "Training",
        job.architecture.name,
        job.data_name,
        directory.path,
        job.plan.total_updates,
        job.stream.global_batch_size,
        state.seed,
    )
    with contextlib.ExitStack() as stack:
        if cluster.is_chief:
            journal = Journal(directory, job.logs.mirrors, job.options, trainer.last_logged)
            trainer.journal = stack.enter_context(journal)
        stack.enter_context(trainer.stop)
        trainer.train()
        return conclusion.conclude(job, trainer, directory)
