"""What every solver gives: a head, and the cross-validation that chose how to fit it."""

from __future__ import annotations

from typing import NamedTuple, Protocol, Sequence

from ipu_train.lazy import np


class Head(NamedTuple):
    kernel: np.ndarray
    bias: np.ndarray


class Solver(Protocol):
    """A way to fit a head, with all its hyperparameters chosen."""

    def fit(self, features: np.ndarray, targets: np.ndarray) -> Head: ...


class CrossValidation(NamedTuple):
    """The best solver, and for each image that `is_scored`, logits from a head without its fold.

    No image is scored whose target the other folds cannot teach. Of very many classes, only a
    sample is.
    """

    solver: Solver
    logits: np.ndarray
    is_scored: np.ndarray


def is_scorable(labels: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Whether each image's label is also in a fold other than its own."""
    pairs = np.unique(np.c_[labels, folds], axis=0)
    return np.bincount(pairs[:, 0])[labels] > 1


def column_slices(widths: Sequence[int]) -> list[slice]:
    """The columns of each part of the features."""
    return [slice(end - width, end) for end, width in zip(np.cumsum(widths), widths)]


def centre_and_spread(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What standardizes each feature. One that hardly ever varies is not magnified into noise."""
    variance = features.var(axis=0, dtype=np.float64)
    spread = np.sqrt(variance + 0.01 * variance.mean() + 1e-20)
    return features.mean(axis=0, dtype=np.float64), spread


def scaled_axes(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues of `rows.T @ rows`, and its eigenvectors times their roots."""
    if len(rows) < rows.shape[1]:
        values, vectors = np.linalg.eigh(rows @ rows.T)
        return values, rows.T @ vectors
    values, vectors = np.linalg.eigh(rows.T @ rows)
    return values, vectors * np.sqrt(np.maximum(values, 0))
