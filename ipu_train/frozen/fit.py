"""Fitting a network's head to its frozen features, and testing whether more training beats that."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Collection, NamedTuple

import numpy as np

from ipu_train.data.discovery import holdout
from ipu_train.data.splits import Split
from ipu_train.errors import listed
from ipu_train.frozen.calibration import calibrate
from ipu_train.frozen.discriminant import Head, class_weights, cross_validate
from ipu_train.frozen.features import Extractor
from ipu_train.model.architecture import Architecture
from ipu_train.model.weights import Weights
from ipu_train.results.suspects import Suspects
from ipu_train.rewrites.backbone import Backbone
from ipu_train.rewrites.classifier import stock_classifier

log = logging.getLogger(__name__)

_FOLDS = 5
_FEWEST_PER_CLASS = 5
# This many float32 features take a gibibyte.
_MOST_VALUES = 2**28
# The images that judge further training are lost to it, so large data gives up less than a fold.
_ABOUT_MOST_JUDGES = 1_000
_MOST_CLASSES_NAMED = 5
# At the same accuracy, a loss has to be below this share of another to count as better.
_CLEARLY_LOWER = 0.9


class Score(NamedTuple):
    """The accuracy, and the loss after multiplying the logits by the best `factor`."""

    accuracy: float
    loss: float
    factor: float

    def beats(self, other: Score) -> bool:
        """Whether this is more accurate at a lower loss, or as accurate at a clearly lower one."""
        if math.isclose(self.accuracy, other.accuracy):
            return self.loss < _CLEARLY_LOWER * other.loss
        return self.accuracy > other.accuracy and self.loss < other.loss


@dataclass(frozen=True)
class FrozenFit:
    """A head that is fitted to all images, with its cross-validated `accuracy`, if it has one.

    `judges` are the images that further training must not see. It starts from `trial_head`, which
    has not seen them either, and has to beat that head's score on them, `to_beat`.
    """

    head: Weights
    accuracy: float | None
    warnings: list[str]
    suspects: Suspects
    judges: np.ndarray
    trial_head: Weights
    to_beat: Score


class HeadFitter:
    """Fits and scores a network's head on the host, with the other weights as they are given."""

    def __init__(
        self, architecture: Architecture, weights: Weights, is_balanced: bool, cpu_kernels: str
    ) -> None:
        self._names, self._is_balanced = architecture.classes, is_balanced
        self._classes = len(self._names)
        backbone = Backbone.of(stock_classifier(architecture, weights), architecture.spec.head)
        self._head = backbone.head if backbone and backbone.head else {}
        self._widths = backbone.widths if backbone else ()
        if backbone and self._head:
            self._extract = Extractor(backbone, architecture.preprocessing, cpu_kernels)

    def fit(self, split: Split, most_images: int, cache: Path | None = None) -> FrozenFit | None:
        """Fits the head to up to `most_images`. Returns None if it is not linear, or too large."""
        fewest = min(_FEWEST_PER_CLASS * self._classes, split.size)
        if not self._head or fewest * sum(self._widths) > _MOST_VALUES:
            log.info("fit-head is not applied: it needs a plain linear head of moderate size.")
            return None
        count = min(max(most_images, fewest), _MOST_VALUES // sum(self._widths))
        images = _sample(split, count, self._is_balanced)
        features, labels = self._extract(split, images, cache)
        if not np.isfinite(features).all():
            log.warning("fit-head is not applied: the starting weights' outputs are not finite.")
            return None
        groups = np.arange(split.size) if split.groups is None else split.groups
        shares = _FOLDS * -(-len(images) // (_FOLDS * _ABOUT_MOST_JUDGES))
        folds = holdout.folds(labels, groups[images], shares)
        recipe, logits, is_scored = cross_validate(
            features, self._widths, labels, folds % _FOLDS, self._classes, self._is_balanced
        )
        is_judge = (folds == 0) & is_scored
        head = recipe.fit(features, labels)
        trial = recipe.fit(features[~is_judge], labels[~is_judge])
        judged = features[is_judge] @ trial.kernel + trial.bias, labels[is_judge]
        # The sample may lack some images of the judges' groups.
        others = np.setdiff1d(np.flatnonzero(np.isin(groups, groups[images[is_judge]])), images)
        return FrozenFit(
            self._as_weights(head, features),
            self._score(logits[is_scored], labels[is_scored]).accuracy if is_scored.any() else None,
            self._warnings(labels, groups[images], is_scored),
            Suspects.among(images[is_scored], labels[is_scored], logits[is_scored]),
            np.union1d(images[is_judge], others),
            self._as_weights(trial, features),
            self._score(*judged),
        )

    def score(self, split: Split, images: np.ndarray) -> Score:
        """Scores the head that the weights have on these images."""
        features, labels = self._extract(split, images)
        kernel, *bias = self._head.values()
        return self._score(features @ kernel.reshape(-1, self._classes) + sum(bias), labels)

    def calibrated_head(self, score: Score) -> Weights:
        return {name: x * np.float32(score.factor) for name, x in self._head.items()}

    def _warnings(self, labels: np.ndarray, groups: np.ndarray, is_scored: np.ndarray) -> list[str]:
        """Names the classes for which the cross-validation says too much, or nothing."""
        one_group = [x for x in np.unique(labels[is_scored]) if np.ptp(groups[labels == x]) == 0]
        unscored, warnings = np.unique(labels[~is_scored]), []
        if one_group:
            warnings.append(
                f"All training images of {self._named(one_group)} are in one group, so the "
                "cross-validation splits that group, and its accuracy may be too high. Add images "
                "of other subjects."
            )
        if len(unscored):
            warnings.append(
                f"The cross-validation leaves out {self._named(unscored)}, which has too few "
                "training images to fit the head to some and test it on others. Add more."
            )
        return warnings

    def _named(self, labels: Collection[int]) -> str:
        names = listed([self._names[x] for x in labels], _MOST_CLASSES_NAMED)
        return f"the class {names}" if len(labels) == 1 else f"each of the classes {names}"

    def _score(self, logits: np.ndarray, labels: np.ndarray) -> Score:
        if not (len(labels) and np.isfinite(logits).all()):
            return Score(0.0, np.inf, 1.0)
        weights = class_weights(labels, self._is_balanced)
        (factor,), loss = calibrate(logits[None], labels, weights)
        return Score(float(np.average(logits.argmax(1) == labels, weights=weights)), loss, factor)

    def _as_weights(self, head: Head, features: np.ndarray) -> Weights:
        kernel = head.kernel
        if len(self._head) == 1:  # Without a bias, the kernel has to give the same logits alone.
            kernel = np.linalg.lstsq(features, features @ kernel + head.bias, rcond=1e-3)[0]
        pairs = zip(self._head.items(), (kernel, head.bias))
        return {name: values.reshape(old.shape) for (name, old), values in pairs}


def _sample(split: Split, count: int, is_balanced: bool) -> np.ndarray:
    """Up to `count` images, chosen by content. Each class has some, and if balanced, as many."""
    contents = holdout.contents_of(split)
    if split.size <= count or not len(contents.labels) or contents.labels.min() < 0:
        return np.linspace(0, split.size - 1, min(split.size, count)).round().astype(int)
    order = np.lexsort((contents.digests, contents.labels))
    labels = contents.labels[order]
    places = np.arange(len(order)) - np.searchsorted(labels, labels)
    priorities = places if is_balanced else places / np.bincount(labels)[labels]
    return np.sort(order[np.argsort(priorities, kind="stable")[:count]])
