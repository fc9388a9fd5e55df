"""A run from start to finish: begin or resume it, train, and write its results."""

from __future__ import annotations

import contextlib
import json
import logging
import secrets
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Iterator

import tensorflow as tf

from ipu_train.config.settings import Settings
from ipu_train.errors import RunError, UserError
from ipu_train.files import write_text
from ipu_train.optimizers.loss_scale import NEVER_FINITE
from ipu_train.runtime.base import Runtime
from ipu_train.runtime.cluster import Cluster
from ipu_train.runtime.devices import open_runtime
from ipu_train.training import checkpoints, results
from ipu_train.training.checkpoints import Checkpoint
from ipu_train.training.job import assemble, on_every_worker
from ipu_train.training.journal import Journal, check_extras
from ipu_train.training.profile import profile
from ipu_train.training.run_directory import Manifest, RunDirectory
from ipu_train.training.trainer import Trainer, kept_checkpoints_folder
from ipu_train.training.validation_run import validate_only

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Opening:
    """What the chief finds in the run directory, and tells the other workers."""

    path: str
    seed: int
    training_examples: int | None = None
    finished: dict[str, Any] | None = None


def run(settings: Settings, recipe_name: str) -> tuple[dict[str, Any], Path]:
    """The run's summary and its directory."""
    check_extras(settings)
    runtime = open_runtime(settings)
    cluster = runtime.cluster
    with contextlib.ExitStack() as stack:
        stack.enter_context(explained_failures(cluster))
        claimed = on_every_worker(
            cluster, lambda: _open(settings, recipe_name, stack) if cluster.is_chief else None
        )
        told = json.dumps(asdict(claimed[1])).encode() if claimed else b""
        opening = _Opening(**json.loads(cluster.broadcast(told)))
        directory = claimed[0] if claimed else RunDirectory(Path(opening.path))
        settings = replace(settings, seed=opening.seed)
        if settings.profile and (opening.finished is not None or not settings.training):
            log.warning("--profile has no effect, since there is no update to take.")
        if opening.finished is not None:
            log.info("%s is finished already.", directory.path)
            return opening.finished, directory.path
        if not settings.training:
            return validate_only(settings, runtime, directory), directory.path
        resumed = _share(cluster, claimed[2] if claimed else None)
        return _train(settings, runtime, directory, opening, resumed), directory.path


@contextlib.contextmanager
def explained_failures(cluster: Cluster) -> Iterator[None]:
    """Gives TensorFlow's errors at run time a message that a user can act on."""
    try:
        yield
        # A worker that left early would look dead to the chief, which is still writing.
        with contextlib.suppress(tf.errors.OpError):
            cluster.any(False)
    except tf.errors.OpError as error:
        if NEVER_FINITE in error.message:
            raise RunError(NEVER_FINITE) from None
        if isinstance(error, tf.errors.ResourceExhaustedError):
            raise RunError(
                "Out of memory. Lower micro-batch-size, or use pipeline-splits with recomputation."
            ) from None
        if isinstance(error, tf.errors.InvalidArgumentError) and "IteratorGetNext" in error.message:
            reason = error.message.rpartition("[[{{node")[0].strip().splitlines() or [error.message]
            raise UserError(f"The data holds a record that cannot be read: {reason[-1]}") from None
        if cluster.size > 1:
            raise RunError(
                f"Lost contact with another worker ({type(error).__name__}). Start all workers "
                "again to resume from the last checkpoint."
            ) from None
        raise


def _open(
    settings: Settings, recipe_name: str, stack: contextlib.ExitStack
) -> tuple[RunDirectory, _Opening, Checkpoint | None]:
    directory = RunDirectory.claim(settings, recipe_name)
    stack.callback(directory.release)
    if not directory.holds_run:
        _check_output_folder_is_free(settings)
        seed = secrets.randbelow(2**31) if settings.seed is None else settings.seed
        return directory, _Opening(str(directory.path), seed), None
    stored, manifest = directory.stored_settings(), directory.read_manifest()
    opening = _Opening(str(directory.path), stored.seed or 0, manifest.training_examples)
    summary = directory.read_summary()
    if not settings.training:
        return directory, opening, None
    if summary is not None and stored.num_epochs == settings.num_epochs:
        return directory, replace(opening, finished=summary), None
    resumed = checkpoints.newest_whole(directory.checkpoints)
    if resumed is None and summary is not None:
        raise UserError(
            f"{directory.path} kept no checkpoint to go on from. Use another --run-dir, with "
            f"--init-from {directory.path}."
        )
    if resumed is None:
        log.info("%s has no checkpoint yet, so the run starts over.", directory.path)
    return directory, opening, resumed


def _check_output_folder_is_free(settings: Settings) -> None:
    if settings.training and settings.checkpoint_output_dir:
        folder = kept_checkpoints_folder(settings.checkpoint_output_dir, worker=0)
        if checkpoints.list_checkpoints(folder) or folder.is_file():
            raise UserError(
                f"checkpoint-output-dir {folder} is taken by another run's files. Use another."
            )


def _share(cluster: Cluster, checkpoint: Checkpoint | None) -> Checkpoint | None:
    """The workers need not see the same file system."""
    if cluster.size == 1:
        return checkpoint
    data = cluster.broadcast(checkpoint.to_bytes() if checkpoint else b"")
    return Checkpoint.from_bytes(data, "The chief's checkpoint") if data else None


def _train(
    settings: Settings,
    runtime: Runtime,
    directory: RunDirectory,
    opening: _Opening,
    resumed: Checkpoint | None,
) -> dict[str, Any]:
    cluster = runtime.cluster
    manifest = Manifest(resumed.architecture, opening.training_examples or 0) if resumed else None
    job = assemble(settings, runtime, manifest)
    if settings.compile_only:
        return results.compile_programs(job)
    trainer = Trainer(job, directory, resumed)
    timings = profile(job, trainer.update) if settings.profile else None
    on_every_worker(
        cluster, lambda: directory.start(settings, job.manifest) if cluster.is_chief else None
    )
    if timings and cluster.is_chief:
        log.info("\n%s", timings)
        write_text(directory.profile, timings)
    log.info(
        "%s %s on %s in %s: %d updates of %d images, seed %d.",
        f"Resuming from update {trainer.update}:" if resumed else "Training",
        settings.model_name,
        f"synthetic {settings.dataset}" if settings.synthetic_data else settings.dataset,
        directory.path,
        job.plan.total_updates,
        settings.global_batch_size,
        opening.seed,
    )
    with contextlib.ExitStack() as stack:
        if cluster.is_chief:
            trainer.journal = stack.enter_context(Journal(directory, settings, trainer.update))
        trainer.train()
        return results.conclude(job, trainer, directory)
