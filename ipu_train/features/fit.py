"""Fitting a network's head to its frozen features, with outputs for images that it has not seen."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ipu_train.data import splitting
from ipu_train.data.examples import Examples
from ipu_train.features.classifier import Classifier
from ipu_train.features.extraction import Extractor
from ipu_train.heads.base import Solver, is_scorable
from ipu_train.tasks.base import Score, Task
from ipu_train.tasks.evaluation import Mistakes

log = logging.getLogger(__name__)

#: A head that training goes on from needs fewer images than one that may be final.
IMAGES_FOR_A_START = 1_000
IMAGES_FOR_A_RESULT = 50_000

_FOLDS = 5
_FEWEST_PER_CLASS = 5
# This many float32 features take a gibibyte.
_MOST_VALUES = 2**28
# The images that test further training are lost to it, so large data gives up less than a fold.
_ABOUT_MOST_SPARED = 1_000


class Outputs(NamedTuple):
    """A model's logits for training images that it has not seen, by their rising indices."""

    images: np.ndarray
    logits: np.ndarray
    targets: np.ndarray

    def at(self, images: np.ndarray) -> Outputs:
        is_kept = np.isin(self.images, images)
        return Outputs(*(column[is_kept] for column in self))

    def times(self, factor: float) -> Outputs:
        return self._replace(logits=self.logits * np.float32(factor))

    def score(self, task: Task, is_balanced: bool) -> Score:
        if not (len(self.images) and np.isfinite(self.logits).all()):
            return Score(0.0, np.inf)
        return task.score(self.logits, self.targets, is_balanced)

    def merit(self, task: Task, is_balanced: bool) -> float | None:
        return self.score(task, is_balanced).merit if len(self.images) else None

    def calibrated(self, task: Task) -> Task:
        return task.calibrated(self.logits, self.targets) if len(self.images) else task

    def suspects(self, task: Task) -> Mistakes:
        found = task.suspects(self.logits, self.targets)
        return found._replace(images=self.images[found.images])


@dataclass(frozen=True)
class HeadFit:
    """A cross-validated solver for the head of `frozen`, and the sample of images that it took.

    `images` are the sample's indices, and `folds` are finer than those of the `outputs`.
    """

    frozen: Classifier
    solver: Solver
    outputs: Outputs
    warnings: list[str]
    images: np.ndarray
    features: np.ndarray
    targets: np.ndarray
    folds: np.ndarray

    @property
    def first_fold(self) -> np.ndarray:
        """The indices of a fold's images, as far as the others can teach their targets."""
        return np.intersect1d(self.images[self.folds == 0], self.outputs.images)

    def classifier(self, without: np.ndarray | None = None) -> Classifier:
        """Fits the head to the whole sample, or to all but the images at some indices."""
        is_used = ~np.isin(self.images, () if without is None else without)
        features = self.features[is_used]
        kernel, bias = self.solver.fit(features, self.targets[is_used])
        own = self.frozen.head.weights
        if len(own) == 1:  # Without a bias, the kernel has to give the same logits alone.
            kernel = np.linalg.lstsq(features, features @ kernel + bias, rcond=1e-3)[0]
        pairs = zip(own.items(), (kernel, bias))
        return self.frozen.with_weights({name: x.reshape(old.shape) for (name, old), x in pairs})

    def outputs_of(self, classifier: Classifier, images: np.ndarray) -> Outputs:
        """What another head on the same features gives for some of the sample's images."""
        logits = classifier.head.logits(self.features[np.isin(self.images, images)])
        return Outputs(images, logits, self.targets[np.isin(self.images, images)])


def fit_head(
    frozen: Classifier | None,
    examples: Examples,
    extractor: Extractor,
    is_balanced: bool,
    most_images: int = IMAGES_FOR_A_RESULT,
) -> HeadFit | None:
    """Cross-validates a head on up to `most_images`. Returns None if there is none to fit."""
    fewest = min(_FEWEST_PER_CLASS * len(examples.classes), len(examples))
    if frozen is None or fewest * sum(frozen.head.widths) > _MOST_VALUES:
        log.info("fit-head is not applied: it needs a plain linear head of moderate size.")
        return None
    task = frozen.task
    count = min(max(most_images, fewest), _MOST_VALUES // sum(frozen.head.widths))
    images = _sample(examples, count, is_balanced)
    features, targets = extractor.features(frozen, examples.subset(images))
    if not np.isfinite(features).all():
        log.warning("fit-head is not applied: the starting weights' outputs are not finite.")
        return None
    sample = replace(examples.subset(images), labels=task.strata(targets))
    folds = splitting.folds(sample, _FOLDS * -(-len(images) // (_FOLDS * _ABOUT_MOST_SPARED)))
    solver, logits, is_scored = task.cross_validate_head(
        features, frozen.head.widths, targets, folds % _FOLDS, len(examples.classes), is_balanced
    )
    is_left_out = ~is_scored & ~is_scorable(sample.labels, folds % _FOLDS)
    return HeadFit(
        frozen=frozen,
        solver=solver,
        outputs=Outputs(images[is_scored], logits, targets[is_scored]),
        warnings=_warnings(task, sample.subset(is_left_out)),
        images=images,
        features=features,
        targets=targets,
        folds=folds,
    )


def _warnings(task: Task, left_out: Examples) -> list[str]:
    """Names the strata of which the cross-validation says nothing."""
    if not len(left_out):
        return []
    names = task.name_strata(np.unique(left_out.labels).tolist(), left_out.classes)
    return [
        f"The cross-validation leaves out {names}, whose training images are one image or one "
        "group, so the head cannot be fitted to some and tested on others. Add images of other "
        "subjects."
    ]


def _sample(examples: Examples, count: int, is_balanced: bool) -> np.ndarray:
    """Up to `count` images, chosen by content. Each class has some, and if balanced, as many."""
    if len(examples) <= count or examples.labels.min() < 0:
        return np.linspace(0, len(examples) - 1, min(len(examples), count)).round().astype(int)
    order = np.lexsort((examples.digests, examples.labels))
    labels = examples.labels[order]
    places = np.arange(len(order)) - np.searchsorted(labels, labels)
    priorities = places if is_balanced else places / np.bincount(labels)[labels]
    return np.sort(order[np.argsort(priorities, kind="stable")[:count]])
