"""A network with a linear head, whose logits follow from its features."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ipu_train.model.architecture import Architecture
from ipu_train.model.starting.fitting import StartingWeights
from ipu_train.model.weights import Weights, named_variables, read
from ipu_train.rewrites.backbone import LinearHead
from ipu_train.rewrites.classifier import flat_classifier
from ipu_train.tasks.base import Task


@dataclass(frozen=True)
class Classifier:
    """An architecture with all its weights. Those of the `head` are among them."""

    architecture: Architecture
    weights: Weights
    head: LinearHead

    @classmethod
    def starting_from(
        cls, architecture: Architecture, start: StartingWeights | None, seed: int
    ) -> Classifier | None:
        """Gives the model as a run would begin with it, or None if its head is not linear."""
        model = flat_classifier(architecture, seed=seed, is_blank=start is not None)
        given = start.fitted_to(model, architecture, may_replace_head=True) if start else {}
        others = {name: x for name, x in named_variables(model).items() if name not in given}
        weights = {**read(others), **given}
        head = LinearHead.of(model, architecture.spec.head)
        return cls(architecture, weights, head.within(weights)) if head else None

    @property
    def task(self) -> Task:
        return self.architecture.task

    @property
    def megabytes(self) -> float:
        """The size of its weights in float32."""
        return 4 * sum(values.size for values in self.weights.values()) / 1e6

    def with_weights(self, changed: Weights) -> Classifier:
        weights = {**self.weights, **changed}
        return Classifier(self.architecture, weights, self.head.within(weights))

    def with_task(self, task: Task) -> Classifier:
        return replace(self, architecture=self.architecture.with_task(task))

    def times(self, factor: float) -> Classifier:
        """Multiplies its logits by `factor`."""
        return self.with_weights(self.head.times(factor).weights)
