"""The report's pictures, as data URIs."""

from __future__ import annotations

import base64
import io
import warnings
from typing import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from ipu_train.tasks.base import Scatter

_COLOURS = ("#1f6fb2", "#d1590a", "#2e8b57")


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


def picture(pixels: np.ndarray) -> str:
    buffer = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).save(buffer, "PNG")
    return _uri(buffer)


def _figure_uri(figure: Figure) -> str:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The font lacks some scripts; the table has every name.
        figure.savefig(buffer, format="png", dpi=130)
    return _uri(buffer)


def _uri(png: io.BytesIO) -> str:
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
