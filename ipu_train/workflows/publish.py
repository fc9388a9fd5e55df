"""The end of a run: the saved model, the report and the summary."""

from __future__ import annotations

import functools
import logging
import textwrap
from dataclasses import dataclass, replace
from typing import Any, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from ipu_train.compat import keras, keras_api
from ipu_train.data.examples import Examples
from ipu_train.data.overview import overview
from ipu_train.data.pipeline import plain_batches
from ipu_train.errors import RunError, UserError
from ipu_train.features.classifier import Classifier
from ipu_train.features.extraction import Extractor
from ipu_train.features.fit import Outputs
from ipu_train.files import replacing, write_bytes
from ipu_train.model.architecture import Architecture
from ipu_train.model.weights import Weights
from ipu_train.results.evaluation import evaluate, evaluate_logits
from ipu_train.results.familiarity import Familiarity
from ipu_train.results.heatmaps import Explainer
from ipu_train.results.predictions import Predictions
from ipu_train.results.suspects import write_suspects
from ipu_train.results.trained_model import TrainedModel
from ipu_train.rewrites.classifier import stock_classifier, with_final_layers
from ipu_train.runs import checkpoints
from ipu_train.runs.checkpoints import Checkpoint
from ipu_train.runs.choice import Validation, best_validation
from ipu_train.runtime.cluster import Cluster
from ipu_train.tasks.base import Task
from ipu_train.tasks.evaluation import Evaluation, Mistakes, PerImage
from ipu_train.training.plan import Plan
from ipu_train.training.trainer import Trainer
from ipu_train.workflows import surveying

log = logging.getLogger(__name__)

_MOST_SAMPLED_IMAGES = 256
_WITHOUT_TRAINING = {
    "weight_updates": 0,
    "skipped_updates": 0,
    "images_per_second": 0.0,
    "training_seconds": 0.0,
}


@dataclass(frozen=True)
class Decision:
    """Which of its candidates a run delivers, and why.

    `merit` is from `outputs` on training images that were not seen, which `task` calibrates. Those
    for `own_images` stand for the delivered model's.
    """

    chosen: str
    reason: str
    merit: float | None
    outputs: Outputs
    task: Task
    own_images: np.ndarray
    candidates: Sequence[Mapping[str, object]]
    warnings: Sequence[str]

    @functools.cached_property
    def suspects(self) -> Mistakes:
        return self.outputs.suspects(self.task)

    @property
    def is_trained(self) -> bool:
        """Whether any backbone of the delivered model has been trained on the run's images."""
        has_network = any(x["weight"] and x.get("trained") == "network" for x in self.candidates)
        return has_network or self.chosen == "student"

    def for_another_model(self, chosen: str, reason: str) -> Decision:
        return replace(self, chosen=chosen, reason=reason, own_images=self.own_images[:0])

    def distilled_into(self, name: str) -> Decision:
        reason = f"{self.reason} It is the teacher of the {name} that this run delivers."
        return self.for_another_model("student", reason)


@dataclass(frozen=True)
class Result:
    """The model that a run delivers, and its validation.

    `trainer` is that of a gradient stage in the run's own folder, if there was one. Without a
    `familiarity`, that is measured as the model is published.
    """

    architecture: Architecture
    weights: Weights
    evaluation: Evaluation | None
    trainer: Trainer | None = None
    decision: Decision | None = None
    familiarity: Familiarity | None = None

    @classmethod
    def of(
        cls,
        plan: Plan,
        model: Classifier,
        extractor: Extractor,
        decision: Decision,
        trainer: Trainer | None = None,
    ) -> Result:
        """Finishes a model whose features may be cached. Every worker must call this."""
        evaluation = _evaluation_of(plan, model, extractor)
        familiarity = surveying.cached_familiarity(plan, model, extractor, decision.is_trained)
        extractor.runtime.release_inference()
        return cls(model.architecture, model.weights, evaluation, trainer, decision, familiarity)


def _evaluation_of(plan: Plan, model: Classifier, extractor: Extractor) -> Evaluation | None:
    """Validates a model, from its cached features if no augmented views are asked for."""
    examples = plan.examples.validation
    if not plan.scoring.validation:
        return None
    if plan.views:
        return evaluate(extractor.runtime, model.architecture, model.weights, examples, plan.views)
    # The score is that of the model that the user gets, which computes in float32.
    exact = Extractor(extractor.runtime, exact=True)
    logits, targets = exact.logits(model, examples)
    return evaluate_logits(model.task, logits, targets, examples.groups)


def publish(plan: Plan, cluster: Cluster, result: Result) -> dict[str, object]:
    """Writes a run's results, and returns its summary."""
    architecture = result.architecture
    decision = result.decision
    summary = _summary(plan, result)
    warnings = [*plan.warnings, *(decision.warnings if decision else ())]
    for warning in _model_warnings(architecture, result.evaluation):
        log.warning("%s", warning)
        warnings.append(warning)
    summary["warnings"] = warnings
    if not cluster.is_chief:
        return summary
    model = stock_classifier(architecture, result.weights, for_user=True)
    update = result.trainer.update if result.trainer else 0
    _save_model(plan, architecture, update, model, result.weights)
    statistic = architecture.spec.statistic
    if statistic:
        summary[statistic.key] = statistic.measure(model, _sample_batches(plan))
    if decision:
        path = plan.directory.suspect_labels
        write_suspects(path, decision.suspects, plan.stream.examples, architecture)
    head = architecture.spec.head
    familiarity = result.familiarity or surveying.measured_familiarity(plan, model, head)
    if familiarity:
        write_bytes(plan.directory.familiarity, familiarity.to_bytes())
    _write_predictions(plan, result)
    _write_report(plan, replace(result, familiarity=familiarity), model, summary)
    plan.directory.write_summary(summary)  # This marks the run as finished, so it comes last.
    return summary


def _model_warnings(architecture: Architecture, evaluation: Evaluation | None) -> list[str]:
    task = architecture.task
    warnings = evaluation.warnings(architecture.classes) if evaluation else []
    if task.lacks_calibration:
        warnings.append(
            f"Too few images could be spared to calibrate the model, so {task.without_calibration}."
        )
    return warnings


def _summary(plan: Plan, result: Result) -> dict[str, object]:
    task = result.architecture.task
    classes = result.architecture.classes
    evaluation = result.evaluation
    summary = {
        "task": task.name,
        **(evaluation.scores() if evaluation else task.unscored()),
        "validation_overlap": plan.overlap,
        **(_training(plan, result.trainer) if result.trainer else _WITHOUT_TRAINING),
        "device": plan.runtime.device,
        "precision": plan.runtime.precision,
        "classes": list(classes),
    }
    if result.decision:
        summary["tuning"] = {
            "chosen": result.decision.chosen,
            "reason": result.decision.reason,
            f"cross_validated_{task.merit_metric}": result.decision.merit,
            "suspects": len(result.decision.suspects.images),
        }
        summary["candidates"] = list(result.decision.candidates)
    validations = result.trainer.history.validations if result.trainer else []
    if evaluation and result.decision:
        # Of a trial's checkpoints, only the last holds a model that is tested and calibrated.
        summary.update(_best(plan, [{**x, **evaluation.tracked()} for x in validations[-1:]]))
    elif evaluation:
        summary.update(_best(plan, validations))
    if evaluation:
        summary["per_class"] = evaluation.per_class(classes)
    if plan.scoring.reports_target:
        final = [{"epoch": 0.0, "seconds": 0.0, **evaluation.tracked()}] if evaluation else []
        summary.update(time_to_target(validations or final, plan.scoring.target_accuracy))
    return summary


def _training(plan: Plan, trainer: Trainer) -> dict[str, object]:
    entries: dict[str, object] = {
        "weight_updates": trainer.counter("iterations"),
        "skipped_updates": trainer.counter("skipped_updates"),
        "images_per_second": trainer.images_per_second(trainer.history.whole_run),
        "training_seconds": trainer.history.training_seconds,
    }
    if trainer.update < plan.timetable.total_updates:
        entries["stopped_at_epoch"] = plan.timetable.epoch(trainer.update)
    return entries


def time_to_target(validations: Sequence[Mapping[str, Any]], target: float) -> dict[str, object]:
    reached = next((x for x in validations if (x["accuracy"] or 0) >= target), {})
    if reached:
        log.info("The target accuracy %g was reached at epoch %s.", target, reached["epoch"])
    else:
        log.info("The target accuracy %g was not reached.", target)
    return {"epochs_to_target": reached.get("epoch"), "seconds_to_target": reached.get("seconds")}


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


def _write_predictions(plan: Plan, result: Result) -> None:
    parts: list[tuple[PerImage, Examples, np.ndarray | bool]] = []
    if result.evaluation and not plan.examples.images.is_synthetic:
        parts.append((result.evaluation.per_image(), plan.examples.validation, True))
    decision = result.decision
    if decision and len(decision.outputs.images):
        images, logits, targets = decision.outputs
        results = evaluate_logits(decision.task, logits, targets).per_image()
        is_own = np.isin(images, decision.own_images)
        parts.append((results, plan.stream.examples.subset(images), is_own))
    if parts:
        predictions = Predictions.joined([Predictions.of(*part) for part in parts])
        task = result.architecture.task
        predictions.write(plan.directory, [examples for _, examples, _ in parts], task)


def _explainer(plan: Plan, model: keras.Model, task: Task) -> Explainer | None:
    try:
        return Explainer(model, task, plan.runtime.cpu_kernels)
    except UserError:
        return None


def _write_report(plan: Plan, result: Result, model: keras.Model, summary: dict[str, Any]) -> None:
    try:
        from ipu_train.results.report import ReportedRun, write_report

        examples = plan.examples
        is_synthetic = examples.images.is_synthetic
        trained = TrainedModel(result.architecture, result.weights, result.familiarity)
        run = ReportedRun(
            architecture=result.architecture,
            data_name=plan.data_name,
            data=examples,
            options=plan.options,
            overview=[] if is_synthetic else overview(examples, plan.architecture.pixel_range),
            warnings=summary["warnings"],
            suspects=result.decision.suspects if result.decision else None,
            explainer=None if is_synthetic else _explainer(plan, model, result.architecture.task),
            unlabelled=surveying.unlabelled_answers(plan, trained),
        )
        validations = result.trainer.history.validations if result.trainer else []
        write_report(plan.directory, run, summary, validations, result.evaluation)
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
