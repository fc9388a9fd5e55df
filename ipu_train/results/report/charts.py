"""The report's pictures, as data URIs."""

from __future__ import annotations

import base64
import io
import warnings
from typing import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from ipu_train.runs.journal import Event

_COLOURS = ("#1f6fb2", "#d1590a", "#2e8b57")
_LONGEST_LABEL = 18


def curves(lines: Mapping[str, tuple[Sequence[Event], str]], log_scale: bool = False) -> str:
    """Each line is named, and given by its events and the key to plot against the epoch."""
    figure = Figure(figsize=(4.4, 2.7))
    figure.subplots_adjust(0.15, 0.18, 0.97, 0.96)
    axes = figure.subplots()
    for colour, (label, (events, key)) in zip(_COLOURS, lines.items()):
        points = [(event["epoch"], event[key]) for event in events if event.get(key) is not None]
        if points:
            axes.plot(*zip(*points), ".-" if len(points) < 40 else "-", color=colour, label=label)
    if log_scale:
        axes.set_yscale("log", base=2)
    if len(axes.lines) > 1:
        axes.legend(frameon=False)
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


def confusion_matrix(counts: np.ndarray, classes: Sequence[str]) -> str:
    figure = Figure(figsize=(6.4, 6), layout="tight")
    axes = figure.subplots()
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
    if len(classes) <= 30:
        labels = [name[:_LONGEST_LABEL].encode("utf-8", "replace").decode() for name in classes]
        # A class name may hold dollar signs, which would start a formula.
        axes.set_xticks(range(len(labels)), labels, rotation=60, ha="right", parse_math=False)
        axes.set_yticks(range(len(labels)), labels, parse_math=False)
    if len(classes) <= 15:
        for row, column in zip(*np.nonzero(counts)):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, counts[row, column], ha="center", va="center", size=8, c=colour)
    axes.set(xlabel="predicted", ylabel="true")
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
