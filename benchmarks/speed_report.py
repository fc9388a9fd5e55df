"""The speed benchmark's results, as tables and as a chart."""

from __future__ import annotations

from pathlib import Path
from statistics import median
from typing import Dict, List, Mapping

import matplotlib
from matplotlib.figure import Figure

from benchmarks.measuring import spread

# Each contender's images a second, round by round.
Rounds = Dict[str, List[float]]

LABELS = {
    "stock": "Stock Keras `fit`",
    "wrapped": "`fit` with `wrap_optimizer`",
    "threads": "PyTorch, one process",
    "processes": "PyTorch, a process per core",
    "ours": "`train.py`",
    "ceiling": "Ceiling",
}


def table(title: str, rounds: Rounds) -> str:
    """A ratio is the median of those within each round, in which the machine changes least."""
    peers = (rounds["stock"], _best_pytorch(rounds), rounds["ceiling"])
    lines = [
        f"| {title} | Images/s | Over Keras | Over PyTorch's best | Of the ceiling |",
        "|---|---|---|---|---|",
    ]
    for name, speeds in rounds.items():
        cells = [LABELS[name], spread(speeds, ",.0f" if min(speeds) >= 100 else ".1f")]
        for peer in peers:
            ratios = [speed / other for speed, other in zip(speeds, peer)]
            cells.append(spread(ratios, ".2f") if name == "ours" else f"{median(ratios):.2f}")
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def draw(results: Mapping[str, Rounds], hardware: str, path: Path) -> None:
    figure = Figure(figsize=(8, 0.5 + 1.25 * len(results)), layout="constrained")
    panels = figure.subplots(len(results), squeeze=False)[:, 0]
    for axes, (title, rounds) in zip(panels, results.items()):
        bars = {
            "ipu-train": rounds["ours"],
            "PyTorch's best": _best_pytorch(rounds),
            "Stock Keras": rounds["stock"],
        }
        medians = [median(speeds) for speeds in bars.values()]
        axes.barh(list(bars), medians, color=["#1f6fb2", "#9aa5b1", "#9aa5b1"])
        for row, (speeds, middle) in enumerate(zip(bars.values(), medians)):
            axes.plot([min(speeds), max(speeds)], [row, row], color="black", linewidth=1)
            label = f"  {middle:,.0f}" if middle >= 100 else f"  {middle:.1f}"
            axes.text(max(speeds), row, label, va="center")
        axes.set_title(title, loc="left", size=10, weight="bold")
        axes.set(xticks=[], xlim=(0, 1.1 * max(map(max, bars.values()))))
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(f"Images a second in training: median and range. {hardware}.", size=9)
    # Text stays text and names stay the same, which keeps the file small and its diffs short.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def _best_pytorch(rounds: Rounds) -> list[float]:
    return max(rounds["threads"], rounds["processes"], key=median)
