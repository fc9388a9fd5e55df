"""The end of a run: final statistics, the saved model, the report and the summary."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any, Iterator

import numpy as np
import tensorflow as tf

from ipu_train.compat import all_layers, keras, keras_api
from ipu_train.data.pipeline import plain_batches
from ipu_train.errors import RunError
from ipu_train.files import replacing
from ipu_train.model import weights as model_weights
from ipu_train.normalization.batch_norm import BatchNormIPU
from ipu_train.normalization.pooling import stale_statistics_notice
from ipu_train.results.evaluation import NO_SCORES, Evaluation
from ipu_train.rewrites.classifier import deferred_classifier, stock_classifier
from ipu_train.runs import checkpoints
from ipu_train.runs.directory import RunDirectory
from ipu_train.training.divergence import diverged
from ipu_train.training.job import Job
from ipu_train.training.recalibration import recalibrate
from ipu_train.training.signals import Interrupted
from ipu_train.training.trainer import Trainer

log = logging.getLogger(__name__)

_MOST_AUTOMATIC_BATCHES = 100
_MOST_SAMPLED_IMAGES = 256


def conclude(job: Job, trainer: Trainer, directory: RunDirectory) -> dict[str, Any]:
    history = trainer.history
    with trainer.saving_if_stopped():
        with trainer.abandoning():
            weights = _recalibrated(job, trainer.counter("iterations"))
            evaluation = trainer.score_final(weights)
        _check_finite(job, weights, evaluation)
        trainer.finish(weights)
    summary: dict[str, Any] = {
        **(evaluation.scores() if evaluation else NO_SCORES),
        "validation_overlap": job.data.overlap,
        "weight_updates": trainer.counter("iterations"),
        "skipped_updates": trainer.counter("skipped_updates"),
        "images_per_second": trainer.images_per_second(history.whole_run),
        "training_seconds": history.training_seconds,
        "device": job.runtime.settings.device,
        "precision": job.runtime.settings.precision,
        "classes": list(job.architecture.classes),
    }
    if job.scoring.reports_target:
        summary.update(time_to_target(history.validations, job.scoring.target_accuracy))
    if job.runtime.cluster.is_chief:
        model, statistic = (
            stock_classifier(job.architecture, weights),
            job.architecture.spec.statistic,
        )
        _save_model(job, model, weights, directory)
        if statistic:
            summary[statistic.key] = statistic.measure(model, _sample_batches(job))
        directory.write_summary(summary)  # This marks the run as finished.
        _write_report(job, directory, summary, history.validations, evaluation)
    if job.logs.clean_dir:
        _delete_checkpoints(job, directory)
    if trainer.stop.signal is not None and job.runtime.cluster.size == 1:
        raise Interrupted(trainer.stop.signal, trainer.update)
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
    if job.scoring.validation:
        job.evaluate(job.weights())
    return {"compiled_to": job.runtime.settings.poplar.executable_cache_path}


def _check_finite(job: Job, weights: model_weights.Weights, evaluation: Evaluation | None) -> None:
    for name, values in weights.items() if job.runtime.returns_results else ():
        if not np.isfinite(values).all():
            raise diverged(f"{name} is not finite")
    if evaluation and evaluation.not_finite:
        raise diverged(f"the outputs for {evaluation.not_finite} validation images are not finite")


def _write_report(job: Job, directory: RunDirectory, *results: Any) -> None:
    try:
        from ipu_train.results.report import Subject, write_report

        data = job.data
        described = data.images.validation, job.options, data.overview, data.warnings
        write_report(directory, Subject(job.architecture, job.data_name, *described), *results)
    except Exception as error:  # The model and the summary are worth more than any page.
        log.warning(
            "%s could not be written (%s: %s). The model and the summary are whole.",
            *(directory.report, type(error).__name__, error),
        )


def _save_model(
    job: Job, model: keras.Model, weights: model_weights.Weights, directory: RunDirectory
) -> None:
    architecture, updates = job.architecture, job.plan.total_updates
    if architecture.spec.brings_own_layers:
        state = {f"weights/{name}": values for name, values in weights.items()}
        final = checkpoints.Checkpoint(
            architecture.to_mapping(),
            updates,
            job.plan.epoch(updates),
            {},
            state,
            job.manifest.run_id,
        )
        with replacing(directory.final_weights) as partial:
            partial.write_bytes(final.to_bytes())
    try:
        with replacing(directory.path / keras_api.MODEL_FILE) as partial:
            keras_api.save_model(model, partial)
    except Exception as error:  # A layer of the user's may have no config, or one that is not JSON.
        if isinstance(error, RunError) or not architecture.spec.is_users_code:
            raise
        log.warning(
            "Keras cannot save this model as %s (%s). Its weights are kept: use the run with "
            "--model-name %s.",
            keras_api.MODEL_FILE,
            " ".join(str(error).split())[:160] or type(error).__name__,
            architecture.name,
        )


def _sample_batches(job: Job) -> Iterator[tf.Tensor]:
    """An even sample of the validation images, or without any, of the training images."""
    data = job.data.images
    split = data.validation if data.validation.size else data.train
    count = min(split.size, _MOST_SAMPLED_IMAGES)
    size = min(count, job.runtime.settings.batch.micro_batch_size)
    indices = np.linspace(0, split.size - 1, count // size * size)
    for images, _ in plain_batches(split, job.architecture.preprocessing, indices, size):
        yield tf.cast(images, tf.float32)


def _recalibrated(job: Job, applied_updates: int) -> model_weights.Weights:
    weights, batches = job.weights(), job.recalibrate_batches
    size = job.runtime.settings.batch.normalized_together
    slots = range(job.stream.global_batch_size // size)
    norms = [
        x for x in all_layers(job.runtime.model) if isinstance(x, BatchNormIPU) and x.trainable
    ]
    if not norms:
        if batches:
            log.warning("recalibrate-batches has no effect: no batch-norm layer is trained.")
        return weights
    notice = stale_statistics_notice(max(norm.momentum for norm in norms), applied_updates)
    if notice and batches == 0:
        log.warning("%s Train for longer, lower the momentum, or set recalibrate-batches.", notice)
    elif notice and batches is None:
        log.warning("%s Recalibrating them; a lower momentum avoids that.", notice)
        batches = min(job.plan.total_updates * len(slots), _MOST_AUTOMATIC_BATCHES)
    if not batches:
        return weights
    log.info("Recalibrating the statistics over %d micro-batch(es).", batches)
    model = deferred_classifier(job.architecture, seed=job.stream.seed)
    model_weights.load(model, weights)
    dataset = job.stream.micro_batches(size, slots).take(batches)
    with keras_api.building_afresh(job.stream.seed):  # The seed fixes any dropout.
        try:
            recalibrate(model, (tf.cast(images, tf.float32) for images, _ in dataset))
        except ValueError as error:
            if "not finite" not in str(error):
                raise
            raise diverged("the final weights give activations that are not finite") from None
    return model_weights.read(model_weights.named_variables(model))


def _delete_checkpoints(job: Job, directory: RunDirectory) -> None:
    cluster, output_dir = job.runtime.cluster, job.logs.checkpoint_output_dir
    folders: list[Path] = [directory.checkpoints] if cluster.is_chief else []
    if output_dir:
        folders.append(checkpoints.kept_folder(output_dir, cluster.index))
    for folder in folders:
        checkpoints.delete(folder, job.manifest.run_id)
