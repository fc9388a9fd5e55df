"""The end of a run: final statistics, the saved model, the report and the summary."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

import tensorflow as tf

from ipu_train.compat import generation
from ipu_train.files import replacing
from ipu_train.model import weights as model_weights
from ipu_train.normalization.batch_norm import BatchNormIPU
from ipu_train.normalization.pooling import stale_statistics_notice
from ipu_train.normalization.recalibration import recalibrate
from ipu_train.training import checkpoints
from ipu_train.training.evaluation import NO_SCORES
from ipu_train.training.firing_rates import firing_rates
from ipu_train.training.job import Job
from ipu_train.training.report import write_report
from ipu_train.training.run_directory import RunDirectory
from ipu_train.training.trainer import Trainer, kept_checkpoints_folder

log = logging.getLogger(__name__)

_MOST_AUTOMATIC_BATCHES = 100


def conclude(job: Job, trainer: Trainer, directory: RunDirectory) -> dict[str, Any]:
    settings, history = job.settings, trainer.history
    weights = _recalibrated(job, trainer.counter("iterations"))
    evaluation = trainer.finish(weights)
    summary: dict[str, Any] = {
        **(evaluation.scores() if evaluation else NO_SCORES),
        "weight_updates": trainer.counter("iterations"),
        "skipped_updates": trainer.counter("skipped_updates"),
        "images_per_second": trainer.images_per_second(history.whole_run),
        "training_seconds": history.training_seconds,
        "device": job.runtime.settings.device,
        "precision": job.runtime.settings.precision,
        "classes": list(job.architecture.classes),
    }
    if settings.sweep or settings.mlperf_logging:
        summary.update(time_to_target(history.validations, settings.target_accuracy))
    if job.runtime.cluster.is_chief:
        model = job.architecture.build(stock=True)
        model_weights.write(model_weights.named_variables(model), weights)
        with replacing(directory.path / generation.MODEL_FILE) as partial:
            generation.save_model(model, partial)
        if rates := firing_rates(model, job):
            summary["firing_rates"] = rates
        write_report(directory, job, summary, history.validations, evaluation)
        # Last, since it marks the run as finished.
        directory.write_summary(summary)
    if settings.clean_dir:
        _delete_checkpoints(job, directory)
    return summary


def time_to_target(validations: list[dict[str, Any]], target: float) -> dict[str, Any]:
    reached = next((x for x in validations if (x["accuracy"] or 0) >= target), {})
    if reached:
        log.info("The target accuracy %g was reached at epoch %s.", target, reached["epoch"])
    else:
        log.info("The target accuracy %g was not reached.", target)
    return {"epochs_to_target": reached.get("epoch"), "seconds_to_target": reached.get("seconds")}


def compile_programs(job: Job) -> dict[str, Any]:
    """Runs each program once on a device that only compiles, and whose results are all zeros."""
    period = job.plan.report_period(0)
    job.runtime.train(job.stream, range(period), period, lambda _: True)
    if job.settings.validation:
        job.evaluate(job.weights())
    return {"compiled_to": job.settings.executable_cache_path}


def _recalibrated(job: Job, applied_updates: int) -> model_weights.Weights:
    settings, weights = job.settings, job.weights()
    size = settings.micro_batch_size * settings.dbn_replica_group_size
    slots = range(settings.global_batch_size // size)
    batches = settings.recalibrate_batches
    if not any(isinstance(x, BatchNormIPU) and x.trainable for x in job.runtime.model.layers):
        if batches:
            log.warning("recalibrate-batches has no effect: no batch-norm layer is trained.")
        return weights
    notice = stale_statistics_notice(job.architecture.norm_layer["momentum"], applied_updates)
    if notice and batches == 0:
        log.warning("%s Train for longer, lower the momentum, or set recalibrate-batches.", notice)
    elif notice and batches is None:
        log.warning("%s Recalibrating them; a lower momentum avoids that.", notice)
        batches = min(job.plan.total_updates * len(slots), _MOST_AUTOMATIC_BATCHES)
    if not batches:
        return weights
    log.info("Recalibrating the statistics over %d micro-batch(es).", batches)
    model = job.architecture.build()
    variables = model_weights.named_variables(model)
    model_weights.write(variables, weights)
    dataset = job.stream.micro_batches(size, slots).take(batches)
    recalibrate(model, (tf.cast(images, tf.float32) for images, _ in dataset))
    return model_weights.read(variables)


def _delete_checkpoints(job: Job, directory: RunDirectory) -> None:
    cluster, output_dir = job.runtime.cluster, job.settings.checkpoint_output_dir
    folders: list[Path] = [directory.checkpoints] if cluster.is_chief else []
    if output_dir:
        folders.append(kept_checkpoints_folder(output_dir, cluster.index))
    for folder in folders:
        for path in checkpoints.list_checkpoints(folder).values():
            path.unlink()
