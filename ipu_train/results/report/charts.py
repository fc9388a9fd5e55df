"""The report's charts and photos, as data URIs."""

from __future__ import annotations

import base64
import io
import re
import warnings
from typing import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from ipu_train.tasks.base import Task
from ipu_train.tasks.evaluation import PerImage, Scatter

_COLOURS = ("#1f6fb2", "#d1590a", "#2e8b57")
_MOST_CURVES = 10
_LONGEST_NAME = 24
_PLAIN_NAME = re.compile(r"[A-Za-z0-9][ -#%-~]*")


def curves(
    lines: Mapping[str, tuple[Sequence[Mapping[str, object]], str]], log_scale: bool = False
) -> str:
    """Plots named lines against the epoch, each given by its events and their key."""
    figure = Figure(figsize=(4.4, 2.7))
    figure.subplots_adjust(0.17, 0.18, 0.97, 0.88)
    axes = figure.subplots()
    for colour, (label, (events, key)) in zip(_COLOURS, lines.items()):
        points = [(event["epoch"], event[key]) for event in events if event.get(key) is not None]
        if points:
            axes.plot(*zip(*points), ".-" if len(points) < 40 else "-", color=colour, label=label)
    if log_scale:
        axes.set_yscale("log", base=2)
    if len(axes.lines) > 1:
        # Above the axes, it covers no curve.
        axes.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 0.97), ncols=3, fontsize=8)
    axes.set_xlabel("epoch")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return _figure_uri(figure)


def bars(values: Mapping[str, float]) -> str:
    figure = Figure(figsize=(6.4, 0.8 + 0.25 * len(values)), layout="tight")
    axes = figure.subplots()
    axes.barh(list(values), list(values.values()), color=_COLOURS[0])
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    return _figure_uri(figure)


def confusion_matrix(shares: np.ndarray) -> str:
    figure = Figure(figsize=(6.4, 6), layout="tight")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
    axes.set(xlabel="predicted class, by its number", ylabel="true class")
    return _figure_uri(figure)


def predicted_against_true(scatter: Scatter) -> str:
    figure = Figure(figsize=(4.8, 4.8), layout="tight")
    axes = figure.subplots()
    kinds = {"within its interval": scatter.is_covered, "outside it": ~scatter.is_covered}
    for colour, (label, chosen) in zip(_COLOURS, kinds.items()):
        points = scatter.true[chosen], scatter.predicted[chosen]
        axes.scatter(*points, s=14, color=colour, alpha=0.6, linewidths=0, label=label)
    values = np.r_[scatter.true, scatter.predicted]
    ends = values.min(), values.max()
    axes.plot(ends, ends, color="grey", linewidth=1)
    scale = "log" if scatter.is_logarithmic else "linear"
    axes.set(xlabel="true", ylabel="predicted", xscale=scale, yscale=scale)
    if not scatter.is_covered.all():
        axes.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 0.99), ncols=2, fontsize=8)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return _figure_uri(figure)


def operating_curves(results: PerImage, task: Task, classes: Sequence[str]) -> dict[str, str]:
    """Plots the ROC and precision-recall curves of the commonest classes or tags."""
    positives = [task.has_output(results.targets, x) for x in range(results.log_odds.shape[1])]
    outputs = [x for x, own in enumerate(positives) if 0 < own.sum() < len(own)]
    outputs = sorted(outputs, key=lambda x: -positives[x].sum())[:_MOST_CURVES]
    if not outputs or not np.isfinite(results.log_odds).all():
        return {}
    figures = [Figure(figsize=(4.8, 4), layout="tight") for _ in range(2)]
    roc, precision = (figure.subplots() for figure in figures)
    for output in sorted(outputs):
        hits, false_alarms = _counts_by_threshold(results.log_odds[:, output], positives[output])
        recalls = hits / hits[-1]
        # A user's name could be taken for mathematics, or lack a font. The table has the numbers.
        name = classes[output]
        label = name[:_LONGEST_NAME] if _PLAIN_NAME.fullmatch(name) else f"{task.noun} {output}"
        roc.plot(np.r_[0, false_alarms / false_alarms[-1]], np.r_[0, recalls], label=label)
        precisions = hits / (hits + false_alarms)
        precision.step(np.r_[0, recalls], np.r_[precisions[0], precisions], label=label)
    roc.set(xlabel="false-alarm rate", ylabel="recall")
    precision.set(xlabel="recall", ylabel="precision")
    for axes in (roc, precision):
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
        axes.legend(fontsize=8, framealpha=0.7)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    return dict(zip(("ROC curve", "Precision against recall"), map(_figure_uri, figures)))


def photo(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=80)
    return _uri(buffer, "jpeg")


def _counts_by_threshold(
    scores: np.ndarray, is_positive: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Counts the hits and the false alarms at each distinct score, from the highest down."""
    order = np.argsort(-scores, kind="stable")
    is_last = np.r_[np.diff(scores[order]) != 0, True]
    return np.cumsum(is_positive[order])[is_last], np.cumsum(~is_positive[order])[is_last]


def _figure_uri(figure: Figure) -> str:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The font lacks some scripts; the table has every name.
        figure.savefig(buffer, format="png", dpi=130)
    return _uri(buffer)


def _uri(file: io.BytesIO, kind: str = "png") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
