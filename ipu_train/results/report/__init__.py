"""`report.html`: one page that needs no network and runs no script."""

from __future__ import annotations

import collections
import itertools
import json
import math
from dataclasses import dataclass
from typing import Any, Mapping, Sequence

import jinja2
import numpy as np

from ipu_train.data.examples import Examples
from ipu_train.data.pipeline import plain_batches
from ipu_train.files import write_text
from ipu_train.model.architecture import Architecture
from ipu_train.results.outcome import baseline_line
from ipu_train.results.report import charts
from ipu_train.runs.choice import Validation
from ipu_train.runs.directory import RunDirectory
from ipu_train.runs.journal import Event, read_events
from ipu_train.tasks.base import Evaluation, Mistakes, Task

_MISTAKES_SHOWN = 24
_MISTAKES_NAMED = 10_000
_MOST_CLASSES_TABULATED = 20
_MOST_CLASSES_CHARTED = 200
_MOST_COLUMNS_PLOTTED = 12
_CURVES = {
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
    data: Examples
    options: Mapping[str, object]
    overview: Sequence[str]
    warnings: Sequence[str]
    suspects: Mistakes | None = None


def write_report(
    directory: RunDirectory,
    run: ReportedRun,
    summary: dict[str, Any],
    validations: Sequence[Validation],
    evaluation: Evaluation | None,
) -> None:
    statistic = run.architecture.spec.statistic
    task = run.architecture.task
    suspects = run.suspects and run.suspects.take(slice(_MISTAKES_SHOWN))
    page = _TEMPLATES.get_template("report.html.jinja").render(
        title=f"{run.architecture.name} on {run.data_name}",
        task=task,
        summary=summary,
        baseline=summary.get("validation_baseline") is not None and baseline_line(summary, task),
        chosen_by_validation=directory.read_manifest().chosen_by == "validation",
        overview=run.overview,
        warnings=run.warnings,
        curves=_curves(task, read_events(directory.metrics), validations),
        statistic=statistic,
        statistic_chart=statistic and charts.bars(summary[statistic.key]),
        validation=_validation(evaluation, run) if evaluation else None,
        suspects=suspects and _mistakes(run, run.data.train, suspects),
        options={name: json.dumps(value) for name, value in run.options.items()},
    )
    write_text(directory.report, page)


def _curves(
    task: Task, events: Sequence[Event], validations: Sequence[Validation]
) -> dict[str, str]:
    """Charts each measure that changes during the run, by its title."""
    main = task.main_metric
    titles = {
        "loss": "Loss, as training computes it",
        **{key: task.metrics[key].heading for key in (main, *task.training_metric_names)},
        **_CURVES,
    }
    lines: dict[str, dict[str, tuple[Sequence[Mapping[str, object]], str]]]
    lines = {key: {"training": (events, key)} for key in titles}
    lines["loss"]["validation"] = (validations, "objective")
    lines[main]["validation"] = (validations, main)
    balanced = f"balanced_{main}"
    if any(abs(x[balanced] - x[main]) > 0.01 for x in validations if balanced in x):
        lines[main]["balanced"] = (validations, balanced)
    return {
        titles[key]: charts.curves(own, key == "loss_scale")
        for key, own in lines.items()
        if any(len({x.get(name) for x in points} - {None}) > 1 for points, name in own.values())
    }


def _validation(evaluation: Evaluation, run: ReportedRun) -> dict[str, object]:
    classes = run.architecture.classes
    confusions = evaluation.confusions()
    mistakes = evaluation.mistakes()
    scatters = zip(classes[:_MOST_COLUMNS_PLOTTED], evaluation.scatters())
    return {
        "confusions": confusions and _confusions(classes, *confusions),
        "scatters": {name: charts.predicted_against_true(x) for name, x in scatters},
        "mistakes": _mistakes(run, run.data.validation, mistakes.take(slice(_MISTAKES_NAMED))),
        "mistake_count": len(mistakes.images),
    }


def _confusions(
    classes: Sequence[str], labels: np.ndarray, predicted: np.ndarray
) -> dict[str, object]:
    pairs = collections.Counter(zip(labels.tolist(), predicted.tolist()))
    table = chart = None
    if len(classes) <= _MOST_CLASSES_CHARTED:
        counts = np.zeros((len(classes), len(classes)), int)
        np.add.at(counts, (labels, predicted), 1)
        shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        if len(classes) <= _MOST_CLASSES_TABULATED:  # The browser has a font for any name.
            table = [(name, list(zip(*row))) for name, *row in zip(classes, counts, shares)]
        else:
            chart = charts.confusion_matrix(shares)
    confused = [(classes[x], classes[y], n) for (x, y), n in pairs.most_common() if x != y]
    return {"table": table, "chart": chart, "commonest": confused[:_MISTAKES_SHOWN]}


def _mistakes(run: ReportedRun, examples: Examples, mistakes: Mistakes) -> list[dict[str, object]]:
    """Describes mistakes. The worst get their images."""
    if not len(mistakes.images):
        return []
    architecture = run.architecture
    worst = mistakes.images[:_MISTAKES_SHOWN]
    images, _ = next(iter(plain_batches(examples, architecture.preprocessing, worst, len(worst))))
    rows = itertools.zip_longest(map(charts.picture, images.numpy()), *mistakes)
    return [
        {
            "image": picture,
            "name": examples.name(index),
            "label": architecture.task.describe(label, architecture.classes) or "none",
            "predicted": architecture.task.describe(predicted, architecture.classes) or "none",
            "confidence": "" if math.isnan(confidence) else f"{confidence:.0%}",
        }
        for picture, index, label, predicted, confidence in rows
    ]
