"""The speed benchmark's results, as a table and as a chart."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Sequence

import matplotlib
from matplotlib.figure import Figure

from benchmarks.measuring import spread

HEADER = (
    "| Case | ipu-train | PyTorch, eager | PyTorch, compiled | Ratio | Peak MiB |\n"
    "|---|---|---|---|---|---|"
)


@dataclass
class Result:
    """Each contender's images a second, round by round."""

    title: str
    ours: list[float] = field(default_factory=list)
    # By way, such as `float32, eager`.
    pytorch: list[dict[str, float]] = field(default_factory=list)
    keras: list[float] = field(default_factory=list)
    peak_mib: float = 0

    def best_pytorch(self, mode: str = "") -> list[float]:
        """The speeds of the way with the highest median, among those that end in `mode`."""
        ways = [way for way in self.pytorch[0] if way.endswith(mode)]
        return max(([speeds[way] for speeds in self.pytorch] for way in ways), key=median)

    def ratios(self, peer: Sequence[float]) -> list[float]:
        """Within each round, in which the machine changes least."""
        return [speed / other for speed, other in zip(self.ours, peer)]

    def row(self) -> str:
        speeds = (self.ours, self.best_pytorch("eager"), self.best_pytorch("compiled"))
        ratio = spread(self.ratios(self.best_pytorch()))
        cells = [self.title, *(_speed(median(x)) for x in speeds), ratio, f"{self.peak_mib:,.0f}"]
        return f"| {' | '.join(cells)} |"

    def against_keras(self) -> str:
        speed, ratio = _speed(median(self.keras)), spread(self.ratios(self.keras))
        return f"{self.title}: stock Keras takes {speed} images/s, a ratio of {ratio}."


def draw(results: Sequence[Result], hardware: str, path: Path) -> None:
    figure = Figure(figsize=(8, 0.9 + 0.4 * len(results)), layout="constrained")
    axes = figure.subplots()
    ratios = [result.ratios(result.best_pytorch()) for result in results]
    titles = [result.title.replace("`", "") for result in results]
    axes.barh(titles, list(map(median, ratios)), height=0.6, color="#6fa8dc")
    for row, own in enumerate(ratios):
        axes.plot([min(own), max(own)], [row, row], color="black", linewidth=1)
        axes.text(max(own), row, f"  {median(own):.2f}", va="center")
    axes.axvline(1, color="#566273", linestyle="--", linewidth=1)
    axes.set_xticks([1], ["PyTorch"])
    axes.set_xlim(0, 1.15 * max(1, *map(max, ratios)))
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(f"Speed over PyTorch's best: median and range. {hardware}.", size=9)
    # Text stays text and names stay the same, which keeps the file small and its diffs short.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def _speed(images_per_second: float) -> str:
    return format(images_per_second, ",.0f" if images_per_second >= 100 else ".1f")
