"""The stages of `finetune`, each of which gives a candidate, and which of them an effort has."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Mapping, Sequence, Union

import numpy as np

from ipu_train.data import splitting
from ipu_train.data.examples import Examples
from ipu_train.features.classifier import Classifier
from ipu_train.features.fit import Outputs, fit_head
from ipu_train.workflows.inner_runs import train_within
from ipu_train.workflows.select import Candidate
from ipu_train.workflows.train import frozen_network
from ipu_train.workflows.workbench import Workbench

log = logging.getLogger(__name__)

_RECIPE = {"learning-rate": 4e-3}
_FOLDS = 4
_FEWEST_TESTED = 20
_ABOUT_MOST_TESTED = 1_000


@dataclass(frozen=True)
class FrozenHead:
    """A head on a frozen network. Without a `name`, that is the plan's own.

    Images are enlarged for it to about `least_side`.
    """

    name: str | None = None
    least_side: int = 224

    def candidate(self, bench: Workbench) -> Candidate | None:
        plan = bench.plan
        frozen: Classifier | None
        if self.name:
            frozen, start = bench.published(self.name, least_side=self.least_side)
            source = start.version
        else:
            frozen = frozen_network(plan, bench.devices)
            source = plan.start.version if plan.start else None
        fit = fit_head(frozen, plan.stream.examples, bench.extractor, bench.is_balanced)
        if fit is None:
            return None
        return Candidate(fit.classifier(), fit.outputs, source=source, warnings=fit.warnings)

    def final_model(self, bench: Workbench, candidate: Candidate) -> Classifier:
        return candidate.classifier


@dataclass(frozen=True)
class TrainedNetwork:
    """A network that is trained whole: without each of some folds, and if chosen, on all images.

    It sees the images at `scale` times their size, but no smaller than `least_side`.
    """

    name: str
    scale: float
    least_side: int
    tested_folds: int

    def candidate(self, bench: Workbench) -> Candidate | None:
        examples = bench.plan.stream.examples
        folds = _folds_by_fitness(examples)
        tested = [self._testable(bench, folds == fold) for fold in range(self.tested_folds)]
        if sum(map(len, tested)) < _FEWEST_TESTED:
            log.info("%s is not tried: too few images could be spared to test it.", self.name)
            return None
        frozen, start = bench.published(self.name, self.scale, self.least_side)
        parts = []
        for fold, images in enumerate(tested):
            if not len(images):
                continue
            others = examples.subset(folds != fold)
            log.info(
                "Fine-tuning %s on %d images, and keeping %d to test it.",
                self.name,
                len(others),
                len(images),
            )
            trained = train_within(
                bench, f"{self.name}-fold-{fold + 1}", frozen, start, others, _RECIPE
            )
            parts.append(Outputs(images, *bench.extractor.logits(trained, examples.subset(images))))
        order = np.argsort(np.concatenate([part.images for part in parts]))
        outputs = Outputs(*(np.concatenate(column)[order] for column in zip(*parts)))
        factor = outputs.score(frozen.task, bench.is_balanced).factor
        return Candidate(trained, outputs.times(factor), True, start.version, factor=factor)

    def final_model(self, bench: Workbench, candidate: Candidate) -> Classifier:
        frozen, start = bench.published(self.name, self.scale, self.least_side)
        log.info("Fine-tuning %s again, on all training images.", self.name)
        trained = train_within(bench, self.name, frozen, start, bench.plan.stream.examples, _RECIPE)
        return trained.times(candidate.factor)

    @staticmethod
    def _testable(bench: Workbench, is_in_fold: np.ndarray) -> np.ndarray:
        """The indices of a fold's images whose classes or strata the other folds have too."""
        labels = bench.plan.stream.examples.labels
        return np.flatnonzero(is_in_fold & np.isin(labels, labels[~is_in_fold]))


def _folds_by_fitness(examples: Examples) -> np.ndarray:
    """Gives each image a fold. A large group makes its fold large, so the evenest come first."""
    count = max(_FOLDS, len(examples) // _ABOUT_MOST_TESTED)
    folds = splitting.folds(examples, count)
    misfits = np.abs(np.bincount(folds, minlength=count) - len(examples) / count)
    return np.argsort(np.argsort(misfits, kind="stable"))[folds]


Step = Union[FrozenHead, TrainedNetwork]

#: The stages of each effort that has several, in the order in which they are tried.
EFFORTS: Mapping[str, Sequence[Step]] = {
    "normal": (
        FrozenHead(),
        FrozenHead("siglip2_base_multipool"),
        TrainedNetwork("resnet18", scale=4 / 7, least_side=128, tested_folds=1),
    ),
    "best": (
        FrozenHead(),
        FrozenHead("siglip2_base_multipool"),
        FrozenHead("convnext_tiny"),
        TrainedNetwork("resnet18", scale=1, least_side=224, tested_folds=_FOLDS),
    ),
}
