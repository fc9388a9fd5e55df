"""The end of a run: the final score, the saved model, the report and the summary."""

from __future__ import annotations

import logging
import textwrap
from typing import Any, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from ipu_train.compat import keras, keras_api
from ipu_train.data.overview import overview
from ipu_train.data.pipeline import plain_batches
from ipu_train.errors import RunError
from ipu_train.files import replacing, write_bytes
from ipu_train.model.architecture import Architecture
from ipu_train.model.weights import Weights
from ipu_train.results.suspects import write_suspects
from ipu_train.rewrites.classifier import stock_classifier, with_final_layers
from ipu_train.runs import checkpoints
from ipu_train.runs.checkpoints import Checkpoint
from ipu_train.runs.choice import Validation, best_validation
from ipu_train.tasks.base import Evaluation, Mistakes, Task
from ipu_train.training.build import Job
from ipu_train.training.calibration import calibration_images
from ipu_train.training.divergence import diverged
from ipu_train.training.head_fit import Tuning
from ipu_train.training.plan import Plan
from ipu_train.training.signals import Interrupted
from ipu_train.training.trainer import Trainer

log = logging.getLogger(__name__)

_MOST_SAMPLED_IMAGES = 256


def finish(job: Job, trainer: Trainer, tuning: Tuning | None) -> dict[str, object]:
    """Scores the final weights, writes the results, and gives the summary."""
    plan, cluster = job.plan, job.runtime.cluster
    with trainer.saving_if_stopped():
        with trainer.abandoning():
            weights, task, evaluation, tuning = _final_model(job, trainer, tuning)
        _check_finite(job, weights, evaluation)
        trainer.finish(weights, task)
    if tuning and trainer.update:
        log.info("%s", tuning.reason)
    architecture = plan.architecture.with_task(task)
    summary = _summary(plan, trainer, evaluation, tuning)
    warnings = [*plan.warnings, *(tuning.warnings if tuning else ())]
    for warning in _model_warnings(architecture, evaluation):
        log.warning("%s", warning)
        warnings.append(warning)
    summary["warnings"] = warnings
    if cluster.is_chief:
        model = stock_classifier(architecture, weights)
        _save_model(plan, architecture, trainer.update, model, weights)
        statistic = architecture.spec.statistic
        if statistic:
            summary[statistic.key] = statistic.measure(model, _sample_batches(plan))
        suspects = tuning.suspects if tuning else None
        if suspects:
            write_suspects(
                plan.directory.suspect_labels, suspects, plan.stream.examples, architecture
            )
            plan.directory.features.unlink(missing_ok=True)
        _write_report(plan, warnings, suspects, summary, trainer.history.validations, evaluation)
        trainer.prune(is_over=True, keeps_best=tuning is None)
        plan.directory.write_summary(summary)  # This marks the run as finished, so it comes last.
    for folder in trainer.checkpoint_folders if plan.logs.clean_dir else ():
        checkpoints.delete(folder, plan.manifest.run_id)
    if trainer.stop.signal is not None and cluster.size == 1:
        raise Interrupted(trainer.stop.signal, trainer.update)
    return summary


def _final_model(
    job: Job, trainer: Trainer, tuning: Tuning | None
) -> tuple[Weights, Task, Evaluation | None, Tuning | None]:
    """The final weights, their calibrated task and their scores, and how any trial has ended."""
    if tuning and not trainer.update:
        return tuning.weights, tuning.task, trainer.score_final(tuning.weights, tuning.task), tuning
    weights = trainer.final_weights()
    task = trainer.calibrate(weights)
    evaluation = trainer.score_final(weights, task)
    if tuning is None:
        return weights, task, evaluation, None
    # The log's scores are all the trial's. The summary's are the chosen model's.
    tuning = tuning.judged(job.plan, weights, task, job.runtime.cluster)
    evaluation = evaluation and job.evaluate(tuning.weights, tuning.task)
    return tuning.weights, tuning.task, evaluation, tuning


def _model_warnings(architecture: Architecture, evaluation: Evaluation | None) -> list[str]:
    task = architecture.task
    warnings = evaluation.warnings(architecture.classes) if evaluation else []
    if task.lacks_calibration:
        warnings.append(
            f"Too few images could be spared to calibrate the model, so {task.without_calibration}."
        )
    return warnings


def _summary(
    plan: Plan, trainer: Trainer, evaluation: Evaluation | None, tuning: Tuning | None
) -> dict[str, object]:
    history, classes = trainer.history, plan.architecture.classes
    task = plan.architecture.task
    summary = {
        "task": task.name,
        **(evaluation.scores() if evaluation else task.unscored()),
        "validation_overlap": plan.overlap,
        "weight_updates": trainer.counter("iterations"),
        "skipped_updates": trainer.counter("skipped_updates"),
        "images_per_second": trainer.images_per_second(history.whole_run),
        "training_seconds": history.training_seconds,
        "device": plan.runtime.device,
        "precision": plan.runtime.precision,
        "classes": list(classes),
    }
    if tuning:
        summary["tuning"] = tuning.summary
    if evaluation:
        # Of a trial's checkpoints, only the last holds a model that is tested and calibrated.
        final = {**history.validations[-1], **evaluation.tracked()}
        summary.update(
            _best(plan, [final] if tuning else history.validations),
            per_class=evaluation.per_class(classes),
        )
    if 0 < trainer.update < plan.timetable.total_updates:
        summary["stopped_at_epoch"] = plan.timetable.epoch(trainer.update)
    if plan.scoring.reports_target:
        summary.update(time_to_target(history.validations, plan.scoring.target_accuracy))
    return summary


def time_to_target(validations: Sequence[Mapping[str, Any]], target: float) -> dict[str, object]:
    reached = next((x for x in validations if (x["accuracy"] or 0) >= target), {})
    if reached:
        log.info("The target accuracy %g was reached at epoch %s.", target, reached["epoch"])
    else:
        log.info("The target accuracy %g was not reached.", target)
    return {"epochs_to_target": reached.get("epoch"), "seconds_to_target": reached.get("seconds")}


def compile_programs(job: Job) -> dict[str, object]:
    """Runs each program once on a device that only compiles, and whose results are all zeros."""
    period = job.plan.timetable.report_period(0)
    job.runtime.train(job.plan.stream, range(period), period, lambda _: True)
    job.calibrate(job.weights(), calibration_images(job.plan))
    if job.plan.scoring.validation:
        job.evaluate(job.weights(), job.plan.architecture.task)
    return {"compiled_to": job.plan.runtime.poplar.executable_cache_path}


def _best(plan: Plan, validations: list[Validation]) -> dict[str, object]:
    """Returns the summary's entries for the best of the checkpoints that are kept."""
    kept = {} if plan.logs.clean_dir else checkpoints.list_checkpoints(plan.directory.checkpoints)
    best = best_validation([x for x in validations if x["update"] in kept])
    if best is None:
        return {"best_checkpoint": None}
    tracked = (x for x in plan.architecture.task.headline_metrics if x in best)
    return {
        "best_checkpoint": str(kept[best["update"]].relative_to(plan.directory.path)),
        "best_epoch": best["epoch"],
        **{f"best_validation_{x}": best[x] for x in tracked if not x.startswith("tta_")},
    }


def _check_finite(job: Job, weights: Weights, evaluation: Evaluation | None) -> None:
    for name, values in weights.items() if job.runtime.returns_results else ():
        if not np.isfinite(values).all():
            raise diverged(f"{name} is not finite")
    if evaluation and evaluation.not_finite:
        raise diverged(f"the outputs for {evaluation.not_finite} validation images are not finite")


def _write_report(
    plan: Plan, warnings: list[str], suspects: Mistakes | None, *results: Any
) -> None:
    try:
        from ipu_train.results.report import ReportedRun, write_report

        examples = plan.examples
        lines = (
            []
            if examples.images.is_synthetic
            else overview(examples, plan.architecture.pixel_range)
        )
        shown = examples, plan.options, lines, warnings, suspects
        write_report(
            plan.directory, ReportedRun(plan.architecture, plan.data_name, *shown), *results
        )
    except Exception as error:  # The model and the summary are worth more than any page.
        log.warning(
            "%s could not be written (%s: %s). The model and the summary are whole.",
            *(plan.directory.report, type(error).__name__, error),
        )


def _save_model(
    plan: Plan, architecture: Architecture, update: int, model: keras.Model, weights: Weights
) -> None:
    directory = plan.directory
    if architecture != plan.architecture:
        directory.write_architecture(architecture.to_mapping())
    if architecture.spec.brings_own_layers or not update:
        state = {f"weights/{name}": values for name, values in weights.items()}
        position = update, plan.timetable.epoch(update)
        final = Checkpoint(architecture.to_mapping(), *position, {}, state, plan.manifest.run_id)
        write_bytes(directory.final_weights, final.to_bytes())
    try:
        with replacing(directory.path / keras_api.MODEL_FILE) as partial:
            keras_api.save_model(with_final_layers(model, architecture.task), partial)
    except Exception as error:  # A layer of the user's may have no config, or one that is not JSON.
        if isinstance(error, RunError) or not architecture.spec.is_users_code:
            raise
        log.warning(
            "Keras cannot save this model as %s (%s). Its weights are kept. To use the run, name "
            "the code again with --model-name, or with load_run(path, model_name=...).",
            keras_api.MODEL_FILE,
            textwrap.shorten(str(error), 160, placeholder=" ...") or type(error).__name__,
        )


def _sample_batches(plan: Plan) -> Iterator[tf.Tensor]:
    """An even sample of the validation images, or without any, of the training images."""
    data = plan.examples
    examples = data.validation if len(data.validation) else data.train
    count = min(len(examples), _MOST_SAMPLED_IMAGES)
    size = min(count, plan.runtime.batch.micro_batch_size)
    indices = np.linspace(0, len(examples) - 1, count // size * size)
    for images, _ in plain_batches(examples, plan.architecture.preprocessing, indices, size):
        yield tf.cast(images, tf.float32)
