"""`--distill`: training a small network on the outputs of the selected model."""

from __future__ import annotations

import logging
from dataclasses import replace

import numpy as np

from ipu_train.data.discovery.names import TRAIN
from ipu_train.data.examples import Examples
from ipu_train.data.grouping.copies import have_copies
from ipu_train.data.images.store import FolderImages
from ipu_train.data.variants import with_variants
from ipu_train.features.classifier import Classifier
from ipu_train.features.fit import Outputs
from ipu_train.heads.discriminant import class_weights
from ipu_train.training.plan import Plan
from ipu_train.workflows.inner_runs import train_within
from ipu_train.workflows.workbench import Workbench

log = logging.getLogger(__name__)

_MOST_UNLABELLED = 20_000
# On its own training images a teacher says little more than their labels do. So variants of them
# make up this many (Beyer et al., 2022).
_LEAST_IMAGES = 2_400
# A higher rate undoes MobileNetV3's pretraining. The variants' statistics are not those of photos.
_RECIPE = {"learning-rate": 5e-4, "recalibrate-batches": 40}


def distilled(bench: Workbench, teacher: Classifier, name: str) -> Classifier:
    """Trains the built-in network `name` to answer as `teacher` does (Hinton et al., 2015)."""
    plan = bench.plan
    labelled = plan.stream.without(plan.spared).examples
    examples = _with_unlabelled(plan, labelled)
    unlabelled = len(examples) - len(labelled)
    count = max(_LEAST_IMAGES - len(examples), 0)
    odds = np.ones(len(examples))
    if bench.is_balanced:
        weights = class_weights(labelled.labels, is_balanced=True)
        odds[: len(labelled)] = weights / weights.mean()
    examples = with_variants(examples, count, odds, plan.stream.seed)
    log.info(
        "Distilling into %s, on %d training images, %d unlabelled ones and %d crops and mixtures.",
        *(name, len(labelled), unlabelled, count),
    )
    logits, _ = bench.extractor.logits(teacher, examples)
    taught = replace(examples, targets=teacher.task.answers(logits).astype(np.float32))
    frozen, start = bench.published(name)
    # The teacher's answers are balanced and calibrated already.
    plain = bench.with_loss(replace(plan.runtime.loss, class_balance="none", label_smoothing=0.0))
    student = train_within(plain, f"{name}-distilled", frozen, start, taught, _RECIPE)
    if not len(plan.spared):
        return student
    spared = plan.stream.examples.subset(plan.spared)
    outputs = Outputs(plan.spared, *bench.extractor.logits(student, spared))
    return student.with_task(outputs.calibrated(student.task))


def _with_unlabelled(plan: Plan, labelled: Examples) -> Examples:
    """Adds the folder's images that have no label, but for copies of any that the run knows."""
    paths = sorted(plan.examples.provenance.unlabelled)
    if not (paths and isinstance(labelled.images, FolderImages)):
        return labelled
    paths = paths[:: -(-len(paths) // _MOST_UNLABELLED)]
    count = len(labelled)
    paths = [*map(labelled.name, range(count)), *paths]
    preprocessing = plan.architecture.preprocessing
    images = FolderImages(labelled.images.root, paths, preprocessing, labelled.images.resizes)
    placeholders = labelled.targets[np.arange(len(paths)) % count]
    splits = [TRAIN] * len(paths)
    examples = Examples.of(labelled.classes, images, placeholders, splits, task=labelled.task)
    is_new = ~examples.are_among(plan.examples.all_digests)
    others = plan.examples.subset(plan.examples.splits != TRAIN)
    thumbnails = labelled.images.facts["thumbnail"][others.rows]
    is_new &= ~have_copies(images.facts["thumbnail"], thumbnails)
    is_readable = np.array([path not in images.problems for path in paths])
    return examples.subset((np.arange(len(paths)) < count) | (is_new & is_readable))
