"""Fitting a network's head to its frozen features, and testing whether more training beats that."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ipu_train.data import splitting
from ipu_train.data.examples import Examples
from ipu_train.frozen.features import Extractor
from ipu_train.heads.base import Head
from ipu_train.model.architecture import Architecture
from ipu_train.model.weights import Weights
from ipu_train.rewrites.backbone import Backbone
from ipu_train.rewrites.classifier import stock_classifier
from ipu_train.tasks.base import Mistakes, Score, Task

log = logging.getLogger(__name__)

_FOLDS = 5
_FEWEST_PER_CLASS = 5
# This many float32 features take a gibibyte.
_MOST_VALUES = 2**28
# The images that judge further training are lost to it, so large data gives up less than a fold.
_ABOUT_MOST_JUDGES = 1_000


@dataclass(frozen=True)
class FrozenFit:
    """A head that is fitted to all images, with its cross-validated `merit`, if it has one.

    `task` is calibrated on the cross-validation's outputs.
    `judges` are the images that further training must not see. It starts from `trial_head`, which
    has not seen them either, and has to beat that head's score on them, `to_beat`.
    """

    head: Weights
    task: Task
    merit: float | None
    warnings: list[str]
    suspects: Mistakes
    judges: np.ndarray
    trial_head: Weights
    to_beat: Score


class HeadFitter:
    """Fits and scores a network's head on the host, with the other weights as they are given."""

    def __init__(
        self, architecture: Architecture, weights: Weights, is_balanced: bool, cpu_kernels: str
    ) -> None:
        self._task = architecture.task
        self._names = architecture.classes
        self._is_balanced = is_balanced
        self._classes = len(self._names)
        backbone = Backbone.of(stock_classifier(architecture, weights), architecture.spec.head)
        self._head = backbone.head if backbone and backbone.head else {}
        self._widths = backbone.widths if backbone else ()
        if backbone and self._head:
            self._extract = Extractor(backbone, architecture.preprocessing, cpu_kernels)

    def fit(
        self, examples: Examples, most_images: int, cache: Path | None = None
    ) -> FrozenFit | None:
        """Fits the head to up to `most_images`. Returns None if it is not linear, or too large."""
        fewest = min(_FEWEST_PER_CLASS * self._classes, len(examples))
        if not self._head or fewest * sum(self._widths) > _MOST_VALUES:
            log.info("fit-head is not applied: it needs a plain linear head of moderate size.")
            return None
        count = min(max(most_images, fewest), _MOST_VALUES // sum(self._widths))
        images = _sample(examples, count, self._is_balanced)
        features, targets = self._extract(examples, images, cache)
        if not np.isfinite(features).all():
            log.warning("fit-head is not applied: the starting weights' outputs are not finite.")
            return None
        groups = examples.groups
        shares = _FOLDS * -(-len(images) // (_FOLDS * _ABOUT_MOST_JUDGES))
        # The labels of records are known only now that they are read.
        sample = replace(examples.subset(images), labels=self._task.strata(targets))
        folds = splitting.folds(sample, shares)
        solver, logits, is_scored = self._task.cross_validate_head(
            features, self._widths, targets, folds % _FOLDS, self._classes, self._is_balanced
        )
        is_judge = (folds == 0) & is_scored
        trial = solver.fit(features[~is_judge], targets[~is_judge])
        # The sample may lack some images of the judges' groups.
        others = np.setdiff1d(np.flatnonzero(np.isin(groups, groups[images[is_judge]])), images)
        held_out = logits[is_scored], targets[is_scored]
        task = self._task.calibrated(*held_out) if is_scored.any() else self._task
        suspects = task.suspects(*held_out)
        return FrozenFit(
            head=self._as_weights(solver.fit(features, targets), features),
            task=task,
            merit=self._score(*held_out).merit if is_scored.any() else None,
            warnings=self._warnings(sample.labels, is_scored),
            suspects=suspects._replace(images=images[is_scored][suspects.images]),
            judges=np.union1d(images[is_judge], others),
            trial_head=self._as_weights(trial, features),
            to_beat=self._score(features[is_judge] @ trial.kernel + trial.bias, targets[is_judge]),
        )

    def score(self, examples: Examples, images: np.ndarray) -> Score:
        """Scores the head that the weights have on these images."""
        features, targets = self._extract(examples, images)
        kernel, *bias = self._head.values()
        return self._score(features @ kernel.reshape(-1, self._classes) + sum(bias), targets)

    def calibrated_head(self, score: Score) -> Weights:
        return {name: x * np.float32(score.factor) for name, x in self._head.items()}

    def _warnings(self, strata: np.ndarray, is_scored: np.ndarray) -> list[str]:
        """Names the strata of which the cross-validation says nothing."""
        unscored = np.unique(strata[~is_scored]).tolist()
        if not unscored:
            return []
        return [
            f"The cross-validation leaves out {self._task.name_strata(unscored, self._names)}, "
            "whose training images are one image or one group, so the head cannot be fitted to "
            "some and tested on others. Add images of other subjects."
        ]

    def _score(self, logits: np.ndarray, targets: np.ndarray) -> Score:
        if not (len(targets) and np.isfinite(logits).all()):
            return Score(0.0, np.inf)
        return self._task.score(logits, targets, self._is_balanced)

    def _as_weights(self, head: Head, features: np.ndarray) -> Weights:
        kernel = head.kernel
        if len(self._head) == 1:  # Without a bias, the kernel has to give the same logits alone.
            kernel = np.linalg.lstsq(features, features @ kernel + head.bias, rcond=1e-3)[0]
        pairs = zip(self._head.items(), (kernel, head.bias))
        return {name: values.reshape(old.shape) for (name, old), values in pairs}


def _sample(examples: Examples, count: int, is_balanced: bool) -> np.ndarray:
    """Up to `count` images, chosen by content. Each class has some, and if balanced, as many."""
    if len(examples) <= count or examples.labels.min() < 0:
        return np.linspace(0, len(examples) - 1, min(len(examples), count)).round().astype(int)
    order = np.lexsort((examples.digests, examples.labels))
    labels = examples.labels[order]
    places = np.arange(len(order)) - np.searchsorted(labels, labels)
    priorities = places if is_balanced else places / np.bincount(labels)[labels]
    return np.sort(order[np.argsort(priorities, kind="stable")[:count]])
