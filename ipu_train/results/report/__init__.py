"""`report.html`: one page that needs no network and runs no script."""

from __future__ import annotations

import collections
import json
from dataclasses import dataclass
from typing import Any, Mapping, Sequence

import jinja2
import numpy as np

from ipu_train.data.pipeline import plain_batches
from ipu_train.data.splits import Split
from ipu_train.files import write_text
from ipu_train.model.architecture import Architecture
from ipu_train.results.evaluation import Evaluation
from ipu_train.results.report import charts
from ipu_train.runs.directory import RunDirectory
from ipu_train.runs.journal import Event, read_events

_MISTAKES_SHOWN = 24
_MOST_CLASSES_CHARTED = 200
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__, "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


@dataclass(frozen=True)
class Subject:
    """What was trained, on what, and with which options."""

    architecture: Architecture
    data_name: str
    validation: Split
    options: Mapping[str, Any]
    overview: Sequence[str]
    warnings: Sequence[str]


def write_report(
    directory: RunDirectory,
    subject: Subject,
    summary: dict[str, Any],
    validations: Sequence[Event],
    evaluation: Evaluation | None,
) -> None:
    statistic = subject.architecture.spec.statistic
    page = _TEMPLATES.get_template("report.html.jinja").render(
        title=f"{subject.architecture.name} on {subject.data_name}",
        summary=summary,
        overview=subject.overview,
        warnings=subject.warnings,
        curves=_curves(read_events(directory.metrics), validations),
        statistic=statistic,
        statistic_chart=statistic and charts.bars(summary[statistic.key]),
        validation=_validation(evaluation, subject) if evaluation else None,
        options={name: json.dumps(value) for name, value in subject.options.items()},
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


def _validation(evaluation: Evaluation, subject: Subject) -> dict[str, Any]:
    classes = subject.architecture.classes
    pairs = collections.Counter(zip(evaluation.labels.tolist(), evaluation.predicted.tolist()))
    matrix = None
    if len(classes) <= _MOST_CLASSES_CHARTED:
        counts = np.zeros((len(classes), len(classes)), int)
        np.add.at(counts, (evaluation.labels, evaluation.predicted), 1)
        matrix = charts.confusion_matrix(counts, classes)
    confused = [(classes[x], classes[y], n) for (x, y), n in pairs.most_common() if x != y]
    return {
        "confusion_matrix": matrix,
        "confusions": confused[:_MISTAKES_SHOWN],
        "per_class": evaluation.per_class(classes),
        "mistakes": _mistakes(evaluation, subject),
    }


def _mistakes(evaluation: Evaluation, subject: Subject) -> list[dict[str, Any]]:
    worst, classes = evaluation.worst_mistakes(_MISTAKES_SHOWN), subject.architecture.classes
    if not len(worst):
        return []
    batches = plain_batches(
        subject.validation, subject.architecture.preprocessing, worst, len(worst)
    )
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
