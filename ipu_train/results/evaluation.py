"""Running weights on held-out images, each exactly once over all workers."""

from __future__ import annotations

import itertools
import logging
from typing import Callable, Iterable, Iterator, Tuple

import numpy as np
import tensorflow as tf

from ipu_train.data.examples import Examples
from ipu_train.data.pipeline import plain_batches
from ipu_train.errors import counted
from ipu_train.model.architecture import Architecture
from ipu_train.model.weights import Weights
from ipu_train.results.views import Views
from ipu_train.runtime.base import Runtime
from ipu_train.runtime.objective import Objective
from ipu_train.tasks.base import Task
from ipu_train.tasks.evaluation import Evaluation

log = logging.getLogger(__name__)

_SCORED_AT_ONCE = 256
# Logits and targets.
_Batch = Tuple[np.ndarray, np.ndarray]
# From a batch's logits, targets and logits with test-time augmentation, to a row for each image.
_ToRows = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def evaluate(
    runtime: Runtime,
    architecture: Architecture,
    weights: Weights,
    examples: Examples,
    views: Views | None = None,
    objective: Objective | None = None,
    fastest: bool = False,
) -> Evaluation | None:
    """Scores each image, or gives None if the runtime's results do not reach the host."""
    task = architecture.task

    def to_rows(logits: np.ndarray, targets: np.ndarray, tta_logits: np.ndarray) -> np.ndarray:
        losses = np.zeros(len(targets))
        if objective:
            losses = np.asarray(objective.losses(task.encoded(tf.constant(targets)), logits))
        return np.c_[losses, task.result_rows(logits, targets, tta_logits)]

    table = _table(runtime, architecture, weights, examples, views, to_rows, fastest)
    if table is None:
        return None
    evaluation = task.evaluation(table[:, 1:], has_tta=views is not None)
    evaluation.objective = table[:, 0] if objective else None
    evaluation.groups = examples.groups
    if evaluation.not_finite:
        images = counted(evaluation.not_finite, "image")
        log.warning("The outputs for %s are not finite, and count as mistakes.", images)
    return evaluation


def evaluate_logits(
    task: Task, logits: np.ndarray, targets: np.ndarray, groups: np.ndarray | None = None
) -> Evaluation:
    """Scores logits that are at hand."""
    pieces = (slice(x, x + _SCORED_AT_ONCE) for x in range(0, len(logits), _SCORED_AT_ONCE))
    rows = [task.result_rows(logits[x], targets[x], logits[x]) for x in pieces]
    evaluation = task.evaluation(np.concatenate(rows).astype(np.float32))
    evaluation.groups = groups
    return evaluation


def calibrate(
    runtime: Runtime, architecture: Architecture, weights: Weights, examples: Examples
) -> Task:
    """The architecture's task, calibrated on images that the weights have not seen."""
    task = architecture.task
    table = _table(runtime, architecture, weights, examples, None, lambda x, y, _: np.c_[x, y])
    if table is None or not np.isfinite(table).all():
        return task
    return task.calibrated(*np.hsplit(table, [len(architecture.classes)]))


def _table(
    runtime: Runtime,
    architecture: Architecture,
    weights: Weights,
    examples: Examples,
    views: Views | None,
    to_rows: _ToRows,
    fastest: bool = False,
) -> np.ndarray | None:
    """Gathers a float32 row for each image from all workers, if results reach the host."""
    cluster = runtime.cluster
    # Workers take equal shares, since IPU instances run in step. Repeats are dropped below.
    share = -(-len(examples) // cluster.size)
    start = cluster.index * share
    indices = np.arange(start, start + share) % len(examples)

    def batches(size: int, multiple: int) -> tf.data.Dataset:
        size = size if runtime.settings.on_ipu else min(size, share)
        plain = plain_batches(examples, architecture.preprocessing, indices, size, multiple)
        return views.of(plain) if views else plain

    results = _regrouped(runtime.infer(architecture, weights, batches, fastest))
    gathered = views.gathered(results) if views else ((x, y, x) for x, y in results)
    rows = [to_rows(*batch) for batch in gathered]
    table = np.zeros((share * cluster.size, rows[0].shape[1]), np.float32)
    table[start : start + share] = np.concatenate(rows)[:share]
    if not runtime.returns_results:
        return None
    return cluster.add(table.ravel()).reshape(table.shape)[: len(examples)]


def _regrouped(batches: Iterable[_Batch]) -> Iterator[_Batch]:
    """Joins small batches, since scoring one costs about as much as scoring hundreds of images."""
    remaining = iter(batches)
    for first in remaining:
        logits, targets = zip(first, *itertools.islice(remaining, _SCORED_AT_ONCE // len(first[1])))
        yield np.concatenate(logits), np.concatenate(targets)
