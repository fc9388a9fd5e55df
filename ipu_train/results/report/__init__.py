"""`report.html`: one page to read and to correct labels in, with no server and no network."""

from __future__ import annotations

import collections
import json
from dataclasses import dataclass
from typing import Any, Mapping, Sequence

import jinja2
import numpy as np

from ipu_train.data.examples import Examples
from ipu_train.files import as_cell, printable, write_text
from ipu_train.model.architecture import Architecture
from ipu_train.results.heatmaps import Explainer
from ipu_train.results.outcome import baseline_line
from ipu_train.results.prediction import Answers
from ipu_train.results.report import charts
from ipu_train.results.report.gallery import MOST_SHOWN, Card, Galleries
from ipu_train.runs.choice import Validation
from ipu_train.runs.directory import RunDirectory
from ipu_train.runs.metrics_log import Event, read_events
from ipu_train.tasks.base import Task
from ipu_train.tasks.evaluation import Evaluation, Mistakes

_CONFUSIONS_SHOWN = 24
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
    explainer: Explainer | None = None
    unlabelled: Answers | None = None


def write_report(
    directory: RunDirectory,
    run: ReportedRun,
    summary: dict[str, Any],
    validations: Sequence[Validation],
    evaluation: Evaluation | None,
) -> None:
    statistic = run.architecture.spec.statistic
    task = run.architecture.task
    galleries = Galleries(run.architecture, run.data, run.explainer)
    mistakes = []
    suspects = []
    offered = []
    if evaluation:
        named = evaluation.mistakes().take(slice(_MISTAKES_NAMED))
        mistakes = galleries.of_mistakes(run.data.validation, named, explained=True)
    if run.suspects:
        shown = run.suspects.take(slice(MOST_SHOWN))
        suspects = galleries.of_mistakes(run.data.train, shown, explained=False)
    if run.unlabelled:
        offered = galleries.of_unlabelled(run.unlabelled)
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
        mistakes=mistakes,
        suspects=suspects,
        offered=offered,
        data=_page_data(run, galleries, [*mistakes, *suspects, *offered]),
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
    scatters = zip(classes[:_MOST_COLUMNS_PLOTTED], evaluation.scatters())
    return {
        "confusions": confusions and _confusions(classes, *confusions),
        "scatters": {name: charts.predicted_against_true(x) for name, x in scatters},
        "curves": charts.operating_curves(evaluation.per_image(), run.architecture.task, classes),
        "mistake_count": len(evaluation.mistakes().images),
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
    return {"table": table, "chart": chart, "commonest": confused[:_CONFUSIONS_SHOWN]}


def _page_data(run: ReportedRun, galleries: Galleries, cards: Sequence[Card]) -> dict[str, object]:
    """Gives what the page's script needs. A card's image is in the page already."""
    task = run.architecture.task
    classes = run.architecture.classes
    table = galleries.table
    return {
        "cards": [{**vars(card), "image": None} for card in cards if card.image],
        "table": table and {"header": table.header, "rows": table.rows},
        "input": task.label_input,
        "classes": list(map(printable, classes)),
        "choices": list(map(as_cell, classes)),
    }
