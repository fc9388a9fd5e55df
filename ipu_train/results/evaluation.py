"""Scoring weights on the validation images, each exactly once over all workers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np

from ipu_train.data.pipeline import plain_batches
from ipu_train.data.splits import Split
from ipu_train.model.architecture import Architecture
from ipu_train.model.weights import Weights
from ipu_train.runtime.base import Runtime

NO_SCORES = {"validation_accuracy": None, "validation_examples": 0}


@dataclass(frozen=True)
class Evaluation:
    """One entry per image. `rank` is the true class's place among the logits, from 0."""

    labels: np.ndarray
    predicted: np.ndarray
    rank: np.ndarray
    confidence: np.ndarray
    loss: np.ndarray

    @property
    def accuracy(self) -> float:
        return float(np.mean(self.rank == 0))

    def scores(self) -> dict[str, Any]:
        return {
            "validation_accuracy": self.accuracy,
            "validation_top5_accuracy": float(np.mean(self.rank < 5)),
            "validation_examples": len(self.labels),
        }

    def per_class(self, classes: Sequence[str]) -> dict[str, dict[str, Any]]:
        examples = np.bincount(self.labels, minlength=len(classes)).tolist()
        right = np.bincount(self.labels[self.rank == 0], minlength=len(classes)).tolist()
        return {
            name: {"examples": count, "accuracy": hits / count if count else None}
            for name, count, hits in zip(classes, examples, right)
        }

    def worst_mistakes(self, count: int) -> np.ndarray:
        wrong = np.flatnonzero(self.rank > 0)
        return wrong[np.argsort(-self.loss[wrong], kind="stable")[:count]]


def softmax(logits: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        exponentials = np.exp(logits.astype(np.float64) - logits.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


def evaluate(
    runtime: Runtime, architecture: Architecture, weights: Weights, split: Split
) -> Evaluation | None:
    """None if the runtime's results do not reach the host."""
    cluster, preprocessing = runtime.cluster, architecture.preprocessing
    # Workers take equal shares, since IPU instances run in step. Repeats are dropped below.
    share = -(-split.size // cluster.size)
    start = cluster.index * share
    indices = np.arange(start, start + share) % split.size
    results = runtime.infer(
        architecture,
        weights,
        lambda size, multiple: plain_batches(split, preprocessing, indices, size, multiple),
    )
    table = np.zeros((share * cluster.size, 5), np.float32)
    table[start : start + share] = np.concatenate([_score(*batch) for batch in results])[:share]
    if not runtime.returns_results:
        return None
    columns = cluster.add(table.ravel()).reshape(-1, 5)[: split.size].T
    labels, predicted, rank = columns[:3].astype(int)
    return Evaluation(labels, predicted, rank, confidence=columns[3], loss=columns[4])


def _score(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    probabilities, rows = np.nan_to_num(softmax(logits)), np.arange(len(labels))
    # A stable sort breaks ties as argmax does.
    order = np.argsort(-logits.astype(np.float32), axis=1, kind="stable")
    rank = np.argmax(order == labels[:, None], axis=1)
    loss = -np.log(np.maximum(probabilities[rows, labels], 1e-300))
    return np.stack([labels, order[:, 0], rank, probabilities[rows, order[:, 0]], loss], axis=1)
