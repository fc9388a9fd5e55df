"""`report.html`: one page that needs no network and runs no script."""

from __future__ import annotations

import json
from typing import Any, Sequence

import jinja2
import numpy as np

from ipu_train.data.pipeline import plain_batches
from ipu_train.files import write_text
from ipu_train.training.evaluation import Evaluation, framing_of
from ipu_train.training.job import Job
from ipu_train.training.journal import Event, read_events
from ipu_train.training.report import charts
from ipu_train.training.run_directory import RunDirectory

_MISTAKES_SHOWN = 24
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__, "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_report(
    directory: RunDirectory,
    job: Job,
    summary: dict[str, Any],
    validations: Sequence[Event],
    evaluation: Evaluation | None,
) -> None:
    settings = job.settings
    data = f"synthetic {settings.dataset}" if settings.synthetic_data else settings.dataset
    rates = summary.get("firing_rates")
    page = _TEMPLATES.get_template("report.html.jinja").render(
        title=f"{settings.model_name} on {data}",
        summary=summary,
        curves=_curves(read_events(directory.metrics), validations),
        firing_chart=charts.bars(rates) if rates else None,
        validation=_validation(evaluation, job) if evaluation else None,
        options={name: json.dumps(value) for name, value in settings.as_mapping().items()},
    )
    write_text(directory.report, page)


def _curves(events: Sequence[Event], validations: Sequence[Event]) -> dict[str, str]:
    if not events:
        return {}

    def single(key: str, log_scale: bool = False) -> str:
        return charts.curves({key: (events, key)}, log_scale)

    accuracies = {"training": (events, "accuracy"), "validation": (validations, "accuracy")}
    return {
        "Loss": single("loss"),
        "Accuracy": charts.curves(accuracies),
        "Confidence": single("confidence"),
        "Learning rate": single("learning_rate"),
        "Throughput, images a second": single("images_per_second"),
        "Loss scale": single("loss_scale", log_scale=True),
        "Skipped updates so far": single("skipped_updates"),
    }


def _validation(evaluation: Evaluation, job: Job) -> dict[str, Any]:
    classes = job.architecture.classes
    counts = np.zeros((len(classes), len(classes)), int)
    np.add.at(counts, (evaluation.labels, evaluation.predicted), 1)
    return {
        "confusion_matrix": charts.confusion_matrix(counts, classes),
        "per_class": evaluation.per_class(classes),
        "mistakes": _mistakes(evaluation, job),
    }


def _mistakes(evaluation: Evaluation, job: Job) -> list[dict[str, Any]]:
    worst, classes = evaluation.worst_mistakes(_MISTAKES_SHOWN), job.architecture.classes
    if not len(worst):
        return []
    batches = plain_batches(job.data.validation, framing_of(job.architecture), worst, len(worst))
    images, _ = next(iter(batches))
    return [
        {
            "image": charts.picture(pixels),
            "label": classes[evaluation.labels[index]],
            "predicted": classes[evaluation.predicted[index]],
            "confidence": evaluation.confidence[index],
        }
        for index, pixels in zip(worst, images.numpy())
    ]
