"""Selecting or blending candidates, by their outputs on images that they have not seen."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from ipu_train.features.classifier import Classifier
from ipu_train.features.fit import Outputs
from ipu_train.rewrites.backbone import LinearHead
from ipu_train.rewrites.blending import blend_of
from ipu_train.tasks.base import Task

# A few coarse shares leave little to fit to luck.
_SHARES = (0.2, 0.35, 0.5, 0.65, 0.8)
# Each time that its size doubles, a model has to gain this share of what has been learned.
_PRICE_OF_DOUBLING = 0.02
# Below this share of a guess's loss, no model is much better than another.
_NEGLIGIBLE_LOSS = 0.03
_LEAST_LEARNED = 0.1
# Candidates whose merit is this much lower than the model's cannot speak for it.
_WIDEST_GAP = 0.1


@dataclass(frozen=True)
class Candidate:
    """A model that `finetune` may deliver, with its calibrated outputs on unseen images.

    It `is_trained` if more than its head was fitted. `source` names the weights that it began with.
    Its `outputs` are the classifier's logits times `factor`, or those of models made like it.
    """

    classifier: Classifier
    outputs: Outputs
    is_trained: bool = False
    source: Mapping[str, Any] | None = None
    warnings: Sequence[str] = ()
    factor: float = 1.0

    @property
    def name(self) -> str:
        return self.classifier.architecture.name

    @property
    def title(self) -> str:
        return (
            f"the fine-tuned {self.name}" if self.is_trained else f"a new last layer on {self.name}"
        )

    def summary(self, weight: float, is_balanced: bool) -> dict[str, object]:
        """Its entry of `candidates` in the summary."""
        return {
            "name": self.name,
            "trained": "network" if self.is_trained else "head",
            "score": self.outputs.merit(self.classifier.task, is_balanced),
            "examples": len(self.outputs.images),
            "megabytes": round(self.classifier.megabytes, 1),
            "weight": weight,
            "published_weights": self.source,
        }


@dataclass(frozen=True)
class Selection:
    """The candidates that have been tried, and the share of each in a weighted sum of logits.

    `factor` calibrates that sum.
    """

    task: Task
    is_balanced: bool
    candidates: Sequence[Candidate] = ()
    shares: Sequence[float] = ()
    factor: float = 1.0

    @property
    def chosen(self) -> list[tuple[Candidate, float]]:
        return [(x, share) for x, share in zip(self.candidates, self.shares) if share]

    @property
    def outputs(self) -> Outputs:
        """The calibrated outputs for the images that no chosen candidate has seen."""
        images = _common([candidate for candidate, _ in self.chosen])
        return self._sum(self.shares, images).times(self.factor)

    @property
    def widest_outputs(self) -> Outputs:
        """Outputs for as many unseen images as there are, as near to the model's as can be.

        An image that a chosen candidate has seen gets those of the best blend of the others, unless
        that is far worse. Its mistakes would then pass for wrong labels.
        """
        own = self.outputs
        before = Selection(self.task, self.is_balanced)
        for candidate in self.candidates:
            if len(candidate.outputs.images) > len(own.images):
                before = before.trying(candidate)
        if not before.candidates:
            return own
        wide = before.outputs
        own_merit = own.score(self.task, self.is_balanced).merit
        if wide.at(own.images).score(self.task, self.is_balanced).merit < own_merit - _WIDEST_GAP:
            return own
        is_known = np.isin(wide.images, own.images)
        wide.logits[is_known] = own.at(wide.images).logits
        return wide

    @property
    def merit(self) -> float | None:
        return self.outputs.merit(self.task, self.is_balanced)

    @property
    def can_improve(self) -> bool:
        """Whether a further candidate could prove better: there are mistakes to learn that from."""
        return not self.candidates or (self.merit is not None and self.merit < 1 - 1e-9)

    def trying(self, candidate: Candidate) -> Selection:
        """Keeps this selection, takes the candidate alone, or blends the two, as serves best."""
        if not self.candidates:
            return Selection(self.task, self.is_balanced, [candidate], [1.0])
        tried = Selection(self.task, self.is_balanced, [*self.candidates, candidate])
        images = _common([candidate, *(x for x, _ in self.chosen)])
        least_loss = min(tried._loss(self._mixed(x), images) for x in (0, 1))
        share = min(
            (0, 1, *_SHARES),
            key=lambda x: tried._cost(self._mixed(x), images, 0 < x < 1, least_loss),
        )
        return tried.with_shares(self._mixed(share))

    def compared_with(self, candidate: Candidate) -> tuple[int, float, float]:
        """Gives how many images neither has seen, with this selection's loss on them and its."""
        images = _common([candidate, *(x for x, _ in self.chosen)])
        other = candidate.outputs.at(images).score(self.task, self.is_balanced).loss
        return len(images), self._loss(self.shares, images), other

    def classifier(self, members: Sequence[Classifier]) -> Classifier:
        """Joins the final models of the chosen candidates, and calibrates the task for that."""
        task = self.outputs.calibrated(self.task)
        factors = [self.factor * share for _, share in self.chosen]
        if len(members) == 1:
            return members[0].times(factors[0]).with_task(task)
        architecture, weights = blend_of([(x.architecture, x.weights) for x in members], factors)
        names = [f"{architecture.spec.head}/{kind}" for kind in ("kernel", "bias")]
        widths = [width for member in members for width in member.head.widths]
        head = LinearHead({name: weights[name] for name in names}, widths)
        return Classifier(architecture.with_task(task), weights, head)

    def summaries(self) -> Iterator[dict[str, object]]:
        for candidate, share in zip(self.candidates, self.shares):
            yield candidate.summary(round(share, 4), self.is_balanced)

    def _mixed(self, share: float) -> list[float]:
        return [*(own * (1 - share) for own in self.shares), float(share)]

    def with_shares(self, shares: Sequence[float]) -> Selection:
        selection = Selection(self.task, self.is_balanced, self.candidates, shares)
        if len(selection.chosen) == 1:  # A candidate is calibrated already.
            return selection
        factor = selection.outputs.score(self.task, self.is_balanced).factor
        return Selection(self.task, self.is_balanced, self.candidates, shares, factor)

    def _sum(self, shares: Sequence[float], images: np.ndarray) -> Outputs:
        parts = [x.outputs.at(images).times(y) for x, y in zip(self.candidates, shares) if y]
        return parts[0]._replace(logits=np.sum([part.logits for part in parts], axis=0))

    def _loss(self, shares: Sequence[float], images: np.ndarray) -> float:
        return self._sum(shares, images).score(self.task, self.is_balanced).loss

    def _cost(
        self, shares: Sequence[float], images: np.ndarray, is_fitted: bool, least_loss: float
    ) -> float:
        """The logarithm of a blend's loss, with a price for its size and for a fitted share."""
        loss = self._loss(shares, images)
        guess = self.task.guessing_loss(self.candidates[0].outputs.logits.shape[1])
        luck = is_fitted * min(guess, 1) / max(len(images), 1)  # As in Akaike's criterion.
        size = sum(x.classifier.megabytes for x, share in zip(self.candidates, shares) if share)
        # Where the loss is near a guess's, a small gain is much of what there is to learn.
        price = _PRICE_OF_DOUBLING * max(1 - least_loss / guess, _LEAST_LEARNED) * math.log2(size)
        return math.log(loss + luck + _NEGLIGIBLE_LOSS * guess) + price


def _common(candidates: Sequence[Candidate]) -> np.ndarray:
    images = candidates[0].outputs.images
    for candidate in candidates[1:]:
        images = np.intersect1d(images, candidate.outputs.images)
    return images
