"""The last lines of a run, from its summary."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Any, Mapping

from ipu_train.errors import counted
from ipu_train.runs.directory import RunDirectory
from ipu_train.tasks import Task, task_named


def last_lines(summary: Mapping[str, Any], path: Path) -> list[str]:
    """Gives the scores with their intervals, the baseline, and the next command."""
    if "compiled_to" in summary:
        return [
            f"Compiled. The programs are in {summary['compiled_to']}.",
            "Next, to train, give the same command without --compile-only.",
        ]
    task = task_named(summary.get("task"))
    if summary["validation_examples"]:
        lines = _score_lines(summary, task)
    else:
        updates = summary["weight_updates"]
        length = f" for {counted(updates, 'update')}" if updates else ""
        lines = [f"Trained{length}, with no validation score."]
    directory = RunDirectory(path)
    if summary.get("warnings"):
        warnings = counted(len(summary["warnings"]), "warning")
        lines.append(f"This run has {warnings}: see above, or {directory.summary}.")
    report = f" (open {directory.report.name} in a browser)" if directory.report.is_file() else ""
    lines.append(f"Results: {path}{report}")
    if "checkpoints" in summary:  # The run only scored other weights, and has no model.
        return lines
    return [*lines, _next_step(summary, task, shlex.quote(str(path)))]


def baseline_line(scores: Mapping[str, Any], task: Task) -> str:
    """Gives the baseline's score, and says so if the model's is not clearly better."""
    baseline = task.metrics[task.main_metric].format(scores["validation_baseline"])
    line = f"Baseline: {baseline}, by {task.baseline_title}."
    if scores["validation_beats_baseline"]:
        return line
    return f"{line} The model does not clearly beat that."


def _next_step(summary: Mapping[str, Any], task: Task, run: str) -> str:
    if summary.get("validation_beats_baseline") is False:
        return f"Next, to see the scores of each {task.noun}: ipu-train evaluate {run}"
    return f"Next, to use the model: ipu-train predict {run} IMAGE_OR_FOLDER"


def _score_lines(summary: Mapping[str, Any], task: Task) -> list[str]:
    main, *others = task.headline_metrics
    metric = task.metrics[main]
    score = summary[f"validation_{main}"]
    lines = []
    if summary.get("best_checkpoint") and summary[f"best_validation_{main}"] != score:
        best = metric.format(summary[f"best_validation_{main}"])
        epoch = summary["best_epoch"]
        lines.append(f"Best checkpoint: {best} at epoch {epoch:g}. --checkpoint best uses it.")
    for key in others:
        value = summary.get(f"validation_{key}")
        if value is not None:
            other = task.metrics[key]
            lines.append(f"{other.heading}: {other.format(value)}{_interval(summary, task, key)}.")
    overlap = summary.get("validation_overlap")
    caveat = f", of which {overlap} were trained on" if overlap else ""
    lines.append(
        f"Validation {metric.title} {metric.format(score)} on {summary['validation_examples']} "
        f"images{caveat}{_interval(summary, task, main)}."
    )
    if summary.get("validation_baseline") is not None:
        lines.append(baseline_line(summary, task))
    return lines


def _interval(summary: Mapping[str, Any], task: Task, key: str) -> str:
    ends = summary.get(f"validation_{key}_interval")
    return f" (95% interval {' to '.join(map(task.metrics[key].format, ends))})" if ends else ""
