"""The last lines of a run, from its summary."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Mapping

from ipu_train.tasks import DEFAULT_TASK, TASKS, Task


def last_lines(summary: Mapping[str, Any], path: Path) -> list[str]:
    """Each score with its interval, and the baseline. The main score and the path come last."""
    if "compiled_to" in summary:
        return [f"Compiled. The programs are in {summary['compiled_to']}."]
    if not summary["validation_examples"]:
        updates = summary["weight_updates"]
        return [f"Trained{f' for {updates} updates' if updates else ''}. Results: {path}"]
    task = TASKS[summary.get("task", DEFAULT_TASK.name)]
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
    if summary.get("validation_baseline") is not None:
        lines.append(baseline_line(summary, task))
    overlap = summary.get("validation_overlap")
    caveat = f", of which {overlap} were trained on" if overlap else ""
    lines.append(
        f"Validation {metric.title} {metric.format(score)} on {summary['validation_examples']} "
        f"images{caveat}{_interval(summary, task, main)}. Results: {path}"
    )
    return lines


def baseline_line(scores: Mapping[str, Any], task: Task) -> str:
    """Gives the baseline's score, and says so if the model's is not clearly better."""
    baseline = task.metrics[task.main_metric].format(scores["validation_baseline"])
    line = f"Baseline: {baseline}, by {task.baseline_title}."
    if scores["validation_beats_baseline"]:
        return line
    return f"{line} The model does not clearly beat that."


def _interval(summary: Mapping[str, Any], task: Task, key: str) -> str:
    ends = summary.get(f"validation_{key}_interval")
    return f" (95% interval {' to '.join(map(task.metrics[key].format, ends))})" if ends else ""
