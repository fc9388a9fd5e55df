"""What a run remembers of its updates. A checkpoint holds it beside the variables."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from ipu_train.runs.choice import Validation, best_validation
from ipu_train.runtime.base import Progress

_RECENT_REPORTS = 5
_TALLIES = ("whole_run", "since_log")


@dataclass
class Tally:
    """Sums over some updates. Those that also compiled the program are not timed."""

    updates: int = 0
    loss: float = 0.0
    metrics: dict[str, float] = field(default_factory=dict)
    timed_updates: int = 0
    timed_seconds: float = 0.0

    @classmethod
    def from_mapping(cls, stored: dict[str, Any]) -> Tally:
        own = {name: x for name, x in stored.items() if name in cls.__dataclass_fields__}
        return cls(**own, metrics={name: x for name, x in stored.items() if name not in own})

    def to_mapping(self) -> dict[str, Any]:
        """The task's metrics are stored beside the loss."""
        stored = asdict(self)
        metrics = stored.pop("metrics")
        return {**stored, **metrics}


@dataclass
class History:
    """A run's sums, validations and recent losses. The first and the peak loss are finite.

    `is_trial` is as in `Plan`.
    """

    whole_run: Tally = field(default_factory=Tally)
    since_log: Tally = field(default_factory=Tally)
    training_seconds: float = 0.0
    validations: list[Validation] = field(default_factory=list)
    first_loss: float | None = None
    peak_loss: float = 0.0
    recent_losses: list[float] = field(default_factory=list)
    is_trial: bool = False

    @classmethod
    def from_mapping(cls, stored: dict[str, Any]) -> History:
        return cls(**{**stored, **{name: Tally.from_mapping(stored[name]) for name in _TALLIES}})

    def to_mapping(self) -> dict[str, Any]:
        return {**asdict(self), **{name: getattr(self, name).to_mapping() for name in _TALLIES}}

    def add(self, progress: Progress, updates: int, seconds: float, timed: bool) -> None:
        self.training_seconds += seconds
        for tally in (self.whole_run, self.since_log):
            tally.updates += updates
            tally.loss += progress.loss * updates
            for name, mean in progress.metrics.items():
                tally.metrics[name] = tally.metrics.get(name, 0.0) + mean * updates
            if timed:
                tally.timed_updates += updates
                tally.timed_seconds += seconds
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
