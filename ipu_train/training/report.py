"""`report.html`: one page that needs no network and runs no script."""

from __future__ import annotations

import json
from html import escape
from typing import Any, Iterable, Sequence

import numpy as np

from ipu_train.data.pipeline import plain_batches
from ipu_train.files import write_text
from ipu_train.training import charts
from ipu_train.training.evaluation import Evaluation, framing_of
from ipu_train.training.job import Job
from ipu_train.training.journal import Event, read_events
from ipu_train.training.run_directory import RunDirectory

_MISTAKES_SHOWN = 24
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; max-width: 70rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: anywhere }
h2 { margin-top: 2.2rem; border-bottom: 1px solid #dde2e8 }
figure { margin: 0 } img { width: 100% } figcaption { font-weight: 600 }
section { display: grid; gap: 1.2rem; align-items: start;
  grid-template-columns: repeat(auto-fill, minmax(min(var(--cell), 100%), 1fr)) }
.figures { --cell: 10rem } .figures b { display: block; font-size: 1.5rem }
.curves { --cell: 19rem } .classes { --cell: 28rem } .mistakes { --cell: 7.5rem }
.mistakes img { image-rendering: pixelated } .mistakes figcaption { font: 13px/1.3 system-ui }
td, th { padding: .15rem 1.2rem .15rem 0; text-align: left }
"""


def write_report(
    directory: RunDirectory,
    job: Job,
    summary: dict[str, Any],
    validations: Sequence[Event],
    evaluation: Evaluation | None,
) -> None:
    settings = job.settings
    data = f"synthetic {settings.dataset}" if settings.synthetic_data else settings.dataset
    title = escape(f"{settings.model_name} on {data}")
    options = [(name, json.dumps(value)) for name, value in settings.as_mapping().items()]
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>",
        _headline(summary),
        _curves(read_events(directory.metrics), validations),
        _firing_rates(summary["firing_rates"]) if "firing_rates" in summary else "",
        _classes(evaluation, job.architecture.classes) if evaluation else "",
        _mistakes(evaluation, job) if evaluation else "",
        f"<h2>Options</h2><details><summary>All options</summary>{_table(options)}</details>",
        "</html>",
    ]
    write_text(directory.report, "\n".join(parts))


def _headline(summary: dict[str, Any]) -> str:
    accuracy = summary["validation_accuracy"]
    figures = {
        f"accuracy on {summary['validation_examples']:,} images": _percent(accuracy),
        "weight updates": f"{summary['weight_updates']:,}",
        "skipped updates": f"{summary['skipped_updates']:,}",
        "images a second": f"{summary['images_per_second']:,.0f}",
        "device, precision": f"{summary['device']}, {summary['precision']}",
    }
    return _section(
        "figures", (f"<div><b>{value}</b>{name}</div>" for name, value in figures.items())
    )


def _curves(events: Sequence[Event], validations: Sequence[Event]) -> str:
    if not events:
        return ""

    def single(key: str, log_scale: bool = False) -> str:
        return charts.curves({key: (events, key)}, log_scale)

    accuracies = {"training": (events, "accuracy"), "validation": (validations, "accuracy")}
    plots = {
        "Loss": single("loss"),
        "Accuracy": charts.curves(accuracies),
        "Confidence": single("confidence"),
        "Learning rate": single("learning_rate"),
        "Throughput, images a second": single("images_per_second"),
        "Loss scale": single("loss_scale", log_scale=True),
        "Skipped updates so far": single("skipped_updates"),
    }
    return "<h2>Training</h2>" + _section("curves", (_chart(*plot) for plot in plots.items()))


def _firing_rates(rates: dict[str, float]) -> str:
    chart = _chart("Spikes per neuron and time step", charts.bars(rates))
    table = _table([(name, _percent(rate)) for name, rate in rates.items()], ("Layer", "Rate"))
    return "<h2>Firing rates</h2>" + _section("classes", (chart, table))


def _classes(evaluation: Evaluation, classes: Sequence[str]) -> str:
    counts = np.zeros((len(classes), len(classes)), int)
    np.add.at(counts, (evaluation.labels, evaluation.predicted), 1)
    rows = [
        (name, f"{score['examples']:,}", _percent(score["accuracy"]))
        for name, score in evaluation.per_class(classes).items()
    ]
    matrix = _chart("Confusion matrix", charts.confusion_matrix(counts, classes))
    table = _table(rows, ("Class", "Images", "Accuracy"))
    return "<h2>Classes</h2>" + _section("classes", (matrix, table))


def _mistakes(evaluation: Evaluation, job: Job) -> str:
    worst, classes = evaluation.worst_mistakes(_MISTAKES_SHOWN), job.architecture.classes
    if not len(worst):
        return "<h2>Worst mistakes</h2><p>There are none.</p>"
    batches = plain_batches(job.data.validation, framing_of(job.architecture), worst, len(worst))
    images, _ = next(iter(batches))
    figures = []
    for index, pixels in zip(worst, images.numpy()):
        truth, guess = (
            escape(classes[x[index]]) for x in (evaluation.labels, evaluation.predicted)
        )
        caption = f"<b>{truth}</b>, taken for {guess} ({evaluation.confidence[index]:.0%})"
        image = f'<img src="{charts.picture(pixels)}" alt="{truth}">'
        figures.append(f"<figure>{image}<figcaption>{caption}</figcaption></figure>")
    return "<h2>Worst mistakes</h2>" + _section("mistakes", figures)


def _chart(title: str, uri: str) -> str:
    return f'<figure><figcaption>{title}</figcaption><img src="{uri}" alt="{title}"></figure>'


def _section(kind: str, cells: Iterable[str]) -> str:
    return f'<section class="{kind}">{"".join(cells)}</section>'


def _table(rows: Iterable[Sequence[str]], header: Sequence[str] = ()) -> str:
    def line(cells: Sequence[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    return f"<table>{line(header, 'th')}{''.join(line(row, 'td') for row in rows)}</table>"


def _percent(share: float | None) -> str:
    return "none" if share is None else f"{share:.2%}"
