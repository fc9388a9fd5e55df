"""Scoring weights on the validation images, each exactly once over all workers."""

from __future__ import annotations

import itertools
import logging
from typing import Callable, Iterable, Iterator, Tuple

import numpy as np
import tensorflow as tf

from ipu_train.data.pipeline import plain_batches
from ipu_train.data.splits import Split
from ipu_train.model.architecture import Architecture
from ipu_train.model.weights import Weights
from ipu_train.results.scores import Evaluation
from ipu_train.results.views import Views
from ipu_train.runtime.base import Runtime

log = logging.getLogger(__name__)

_SCORED_AT_ONCE = 256
# The AUC needs a number for every image and class.
_MOST_CLASSES_FOR_AUC = 200
# Logits and labels.
_Batch = Tuple[np.ndarray, np.ndarray]


def softmax(logits: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        exponentials = np.exp(logits.astype(np.float64) - logits.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


def evaluate(
    runtime: Runtime,
    architecture: Architecture,
    weights: Weights,
    split: Split,
    views: Views | None = None,
    objective: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None,
) -> Evaluation | None:
    """Scores each image, or gives None if the runtime's results do not reach the host.

    `objective(labels, logits)` gives each image's loss as training has it.
    """
    cluster, preprocessing = runtime.cluster, architecture.preprocessing
    # Workers take equal shares, since IPU instances run in step. Repeats are dropped below.
    share = -(-split.size // cluster.size)
    start = cluster.index * share
    indices = np.arange(start, start + share) % split.size

    def batches(size: int, multiple: int) -> tf.data.Dataset:
        size = size if runtime.settings.on_ipu else min(size, share)
        plain = plain_batches(split, preprocessing, indices, size, multiple)
        return views.of(plain) if views else plain

    def scored(logits: np.ndarray, mean: np.ndarray, labels: np.ndarray) -> np.ndarray:
        trained = objective(labels, logits) if objective else np.zeros(len(labels))
        return np.c_[_score(logits, labels), _ranks(mean, labels), trained, _log_odds(logits)]

    results = _regrouped(runtime.infer(architecture, weights, batches))
    gathered = views.gathered(results) if views else ((x, x, labels) for x, labels in results)
    rows = [scored(*batch) for batch in gathered]
    table = np.zeros((share * cluster.size, rows[0].shape[1]), np.float32)
    table[start : start + share] = np.concatenate(rows)[:share]
    if not runtime.returns_results:
        return None
    columns = cluster.add(table.ravel()).reshape(table.shape)[: split.size].T
    labels, predicted, rank = columns[:3].astype(int)
    tta_rank = columns[5].astype(int) if views else None
    optional = tta_rank, columns[6] if objective else None, columns[7:]
    evaluation = Evaluation(labels, predicted, rank, columns[3], columns[4], *optional)
    if evaluation.not_finite:
        log.warning(
            "%d image(s) count as mistakes: their outputs are not finite.", evaluation.not_finite
        )
    return evaluation


def _regrouped(batches: Iterable[_Batch]) -> Iterator[_Batch]:
    """Joins small batches, since scoring one costs about as much as scoring hundreds of images."""
    remaining = iter(batches)
    for first in remaining:
        logits, labels = zip(first, *itertools.islice(remaining, _SCORED_AT_ONCE // len(first[1])))
        yield np.concatenate(logits), np.concatenate(labels)


def _score(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    probabilities, rows = softmax(logits), np.arange(len(labels))
    is_finite = np.isfinite(probabilities).all(axis=1)
    predicted = logits.argmax(axis=1)
    loss = np.where(is_finite, -np.log(np.maximum(probabilities[rows, labels], 1e-300)), np.nan)
    confidence = np.nan_to_num(probabilities[rows, predicted])
    return np.stack([labels, predicted, _ranks(logits, labels), confidence, loss], axis=1)


def _log_odds(logits: np.ndarray) -> np.ndarray:
    """Gives each class's log odds against the rest, since probabilities may all round to 1."""
    if logits.shape[1] > _MOST_CLASSES_FOR_AUC:
        return logits[:, :0]
    own = np.maximum(softmax(logits), 1e-300)
    # Subtracting from 1 would lose what is left beside a class that is all but certain.
    small = np.where(own > 0.6, 0, own).sum(axis=1, keepdims=True)
    return np.log(own) - np.log(np.where(own > 0.6, small, 1 - own))


def _ranks(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    own = logits[np.arange(len(labels)), labels][:, None]
    # Of equal logits, the first wins, as in argmax.
    ahead = (logits > own) | ((logits == own) & (np.arange(logits.shape[1]) < labels[:, None]))
    return np.where(np.isfinite(logits.max(axis=1)), ahead.sum(axis=1), logits.shape[1] - 1)
