"""What a run remembers of its updates. A checkpoint holds it beside the variables."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from ipu_train.runs.choice import Validation, best_validation
from ipu_train.runtime.base import Progress

_RECENT_REPORTS = 5
_TOTALS = ("whole_run", "since_log")


@dataclass
class Totals:
    """Running totals over some updates. Those that also compiled the program are not timed."""

    updates: int = 0
    loss: float = 0.0
    metrics: dict[str, float] = field(default_factory=dict)
    timed_updates: int = 0
    timed_seconds: float = 0.0

    @classmethod
    def from_mapping(cls, stored: dict[str, Any]) -> Totals:
        own = {name: x for name, x in stored.items() if name in cls.__dataclass_fields__}
        return cls(**own, metrics={name: x for name, x in stored.items() if name not in own})

    def to_mapping(self) -> dict[str, Any]:
        """Gives the stored form, in which the task's metrics stand beside the loss."""
        stored = asdict(self)
        metrics = stored.pop("metrics")
        return {**stored, **metrics}


@dataclass
class History:
    """A run's sums, validations and recent losses. The first and the peak loss are finite.

    `is_trial` is as in `Plan`.
    """

    whole_run: Totals = field(default_factory=Totals)
    since_log: Totals = field(default_factory=Totals)
    training_seconds: float = 0.0
    validations: list[Validation] = field(default_factory=list)
    first_loss: float | None = None
    peak_loss: float = 0.0
    recent_losses: list[float] = field(default_factory=list)
    is_trial: bool = False

    @classmethod
    def from_mapping(cls, stored: dict[str, Any]) -> History:
        return cls(**{**stored, **{name: Totals.from_mapping(stored[name]) for name in _TOTALS}})

    def to_mapping(self) -> dict[str, Any]:
        return {**asdict(self), **{name: getattr(self, name).to_mapping() for name in _TOTALS}}

    def add(self, progress: Progress, updates: int, seconds: float, timed: bool) -> None:
        self.training_seconds += seconds
        for totals in (self.whole_run, self.since_log):
            totals.updates += updates
            totals.loss += progress.loss * updates
            for name, mean in progress.metrics.items():
                totals.metrics[name] = totals.metrics.get(name, 0.0) + mean * updates
            if timed:
                totals.timed_updates += updates
                totals.timed_seconds += seconds
        loss = float(progress.loss)
        self.recent_losses = [*self.recent_losses, loss][-_RECENT_REPORTS:]
        if math.isfinite(loss):
            self.first_loss = loss if self.first_loss is None else self.first_loss
            self.peak_loss = max(self.peak_loss, loss)

    def validation_at(self, update: int) -> Validation | None:
        return next((x for x in self.validations if x["update"] == update), None)

    @property
    def best_update(self) -> int | None:
        best = best_validation(self.validations)
        return best["update"] if best else None

    @property
    def validations_without_gain(self) -> int:
        best = self.best_update or 0
        return sum(x["update"] > best for x in self.validations)
