"""`report.html`: one page that needs no network and runs no script."""

from __future__ import annotations

import collections
import itertools
import json
from dataclasses import dataclass
from typing import Any, Mapping, Sequence

import jinja2
import numpy as np

from ipu_train.data.pipeline import plain_batches
from ipu_train.data.splits import ImageData, Split
from ipu_train.files import write_text
from ipu_train.model.architecture import Architecture
from ipu_train.results.report import charts
from ipu_train.results.scores import Evaluation
from ipu_train.results.suspects import Suspects
from ipu_train.runs.choice import Validation
from ipu_train.runs.directory import RunDirectory
from ipu_train.runs.journal import Event, read_events

_MISTAKES_SHOWN = 24
_MISTAKES_NAMED = 10_000
_MOST_CLASSES_TABULATED = 20
_MOST_CLASSES_CHARTED = 200
_CURVES = {
    "loss": "Loss, as training computes it",
    "accuracy": "Accuracy",
    "confidence": "Confidence",
    "learning_rate": "Learning rate",
    "images_per_second": "Throughput, images a second",
    "loss_scale": "Loss scale",
    "skipped_updates": "Skipped updates so far",
}
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__, "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


@dataclass(frozen=True)
class ReportedRun:
    """What was trained, on what, and with which options."""

    architecture: Architecture
    data_name: str
    data: ImageData
    options: Mapping[str, object]
    overview: Sequence[str]
    warnings: Sequence[str]
    suspects: Suspects | None = None


def write_report(
    directory: RunDirectory,
    run: ReportedRun,
    summary: dict[str, Any],
    validations: Sequence[Validation],
    evaluation: Evaluation | None,
) -> None:
    statistic = run.architecture.spec.statistic
    suspects = [column[:_MISTAKES_SHOWN] for column in run.suspects or ()]
    page = _TEMPLATES.get_template("report.html.jinja").render(
        title=f"{run.architecture.name} on {run.data_name}",
        summary=summary,
        chosen_by_validation=directory.read_manifest().chosen_by == "validation",
        overview=run.overview,
        warnings=run.warnings,
        curves=_curves(read_events(directory.metrics), validations),
        statistic=statistic,
        statistic_chart=statistic and charts.bars(summary[statistic.key]),
        validation=_validation(evaluation, run) if evaluation else None,
        suspects=suspects and _mistakes(run, run.data.train, *suspects),
        options={name: json.dumps(value) for name, value in run.options.items()},
    )
    write_text(directory.report, page)


def _curves(events: Sequence[Event], validations: Sequence[Validation]) -> dict[str, str]:
    """Charts each measure that changes during the run, by its title."""
    training: dict[str, dict[str, tuple[Sequence[Mapping[str, object]], str]]]
    training = {key: {"training": (events, key)} for key in _CURVES}
    training["loss"]["validation"] = (validations, "objective")
    training["accuracy"]["validation"] = (validations, "accuracy")
    gaps = (abs(x.get("balanced_accuracy", x["accuracy"]) - x["accuracy"]) for x in validations)
    if max(gaps, default=0) > 0.01:
        training["accuracy"]["balanced"] = (validations, "balanced_accuracy")
    return {
        _CURVES[key]: charts.curves(lines, key == "loss_scale")
        for key, lines in training.items()
        if any(len({x.get(name) for x in points} - {None}) > 1 for points, name in lines.values())
    }


def _validation(evaluation: Evaluation, run: ReportedRun) -> dict[str, object]:
    classes = run.architecture.classes
    pairs = collections.Counter(zip(evaluation.labels.tolist(), evaluation.predicted.tolist()))
    table = chart = None
    if len(classes) <= _MOST_CLASSES_CHARTED:
        counts = np.zeros((len(classes), len(classes)), int)
        np.add.at(counts, (evaluation.labels, evaluation.predicted), 1)
        shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        if len(classes) <= _MOST_CLASSES_TABULATED:  # The browser has a font for any name.
            table = [(name, list(zip(*row))) for name, *row in zip(classes, counts, shares)]
        else:
            chart = charts.confusion_matrix(shares)
    confused = [(classes[x], classes[y], n) for (x, y), n in pairs.most_common() if x != y]
    order = evaluation.mistakes()[:_MISTAKES_NAMED]
    wrong = (x[order] for x in (evaluation.labels, evaluation.predicted, evaluation.confidence))
    return {
        "confusion_table": table,
        "confusion_chart": chart,
        "confusions": confused[:_MISTAKES_SHOWN],
        "mistakes": _mistakes(run, run.data.validation, order, *wrong),
        "mistake_count": len(evaluation.mistakes()),
    }


def _mistakes(
    run: ReportedRun, split: Split, indices: np.ndarray, *columns: np.ndarray
) -> list[dict[str, object]]:
    """Describes mistakes from columns of labels, predictions and confidence. Some get pictures."""
    if not len(indices):
        return []
    worst, architecture = indices[:_MISTAKES_SHOWN], run.architecture
    images, _ = next(iter(plain_batches(split, architecture.preprocessing, worst, len(worst))))
    rows = itertools.zip_longest(map(charts.picture, images.numpy()), indices, *columns)
    return [
        {
            "image": picture,
            "name": split.name(index),
            "label": architecture.classes[label],
            "predicted": architecture.classes[predicted],
            "confidence": confidence,
        }
        for picture, index, label, predicted, confidence in rows
    ]
