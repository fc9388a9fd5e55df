"""A linear head for any real-valued targets, by ridge regression.

Each part of the features gets its own regression, and one decomposition solves that for every
penalty and every output. The head is their sum, at the factors that fit the held-out folds best.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, Sequence

from ipu_train.heads.base import (
    CrossValidation,
    Head,
    centre_and_spread,
    column_slices,
    scaled_axes,
)
from ipu_train.lazy import np, scipy

# What is added to the diagonal of the standardized features' covariance.
_PENALTIES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0)
# As many images' worth of error pull each part's factor towards an even share.
_PULL = 30.0


@dataclass(frozen=True)
class RidgeSolver:
    """The columns of each part of the features, its penalty, and its factor in the sum.

    `encode` turns targets into the outputs that the head should give for them.
    """

    parts: Sequence[slice]
    penalties: Sequence[float]
    factors: np.ndarray
    encode: Callable[[np.ndarray], np.ndarray]

    def fit(self, features: np.ndarray, targets: np.ndarray) -> Head:
        wanted = self.encode(targets)
        kernel = np.zeros((features.shape[1], wanted.shape[1]))
        for part, penalty, factor in zip(self.parts, self.penalties, self.factors):
            (own,) = ridge_kernels(features[:, part], wanted, [penalty])
            kernel[part] = factor * own
        bias = wanted.mean(axis=0) - features.mean(axis=0, dtype=np.float64) @ kernel
        return Head(kernel.astype(np.float32), bias.astype(np.float32))


def cross_validate(
    features: np.ndarray,
    widths: Sequence[int],
    targets: np.ndarray,
    folds: np.ndarray,
    encode: Callable[[np.ndarray], np.ndarray],
) -> CrossValidation:
    """Chooses the penalties and the factors by the squared error on held-out folds.

    `widths` are those of the features' parts, and `folds` has a number for each image. Each output
    counts by its error relative to its own variance.
    """
    parts = column_slices(widths)
    wanted = encode(targets)
    if len(np.unique(folds)) < 2:
        solver = RidgeSolver(parts, [1.0] * len(parts), np.ones(len(parts)) / len(parts), encode)
        return CrossValidation(solver, wanted[:0], np.zeros(len(targets), bool))
    centre = wanted.mean(axis=0)
    spread = np.where(np.ptp(wanted, axis=0) > 0, wanted.std(axis=0), 1)
    standardized = (wanted - centre) / spread
    # A head starts from the mean of the images that it is fitted to, whatever its factors are.
    intercepts = np.zeros_like(standardized)
    for fold in np.unique(folds):
        intercepts[folds == fold] = standardized[folds != fold].mean(axis=0)
    centred = standardized - intercepts
    penalties = []
    chosen = []
    for part in parts:
        candidates = _held_out_outputs(features[:, part], standardized, folds)
        best = int(np.argmin([np.sum((x - centred) ** 2) for x in candidates]))
        penalties.append(_PENALTIES[best])
        chosen.append(candidates[best].copy())
    factors = _blend(np.stack(chosen), centred)
    logits = (np.tensordot(factors, chosen, 1) + intercepts) * spread + centre
    solver = RidgeSolver(parts, penalties, factors, encode)
    return CrossValidation(solver, logits, np.ones(len(targets), bool))


def ridge_kernels(
    features: np.ndarray, wanted: np.ndarray, penalties: Sequence[float]
) -> list[np.ndarray]:
    """For each penalty, the kernel from centred features to centred outputs."""
    centre, spread = centre_and_spread(features)
    rows = (features - centre) / (spread * np.sqrt(len(features)))
    covariances = rows.T @ (wanted - wanted.mean(axis=0)) / np.sqrt(len(features))
    variances, axes = scaled_axes(rows)
    along = axes.T @ covariances
    # Woodbury's identity gives the inverse of the penalized covariance.
    return [
        (covariances - axes @ (along / (variances + penalty)[:, None])) / penalty / spread[:, None]
        for penalty in penalties
    ]


def _held_out_outputs(features: np.ndarray, wanted: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Each image's centred outputs from the other folds, as `[penalties, images, outputs]`."""
    outputs = np.zeros((len(_PENALTIES), *wanted.shape), np.float32)
    for fold in np.unique(folds):
        is_held = folds == fold
        others = features[~is_held]
        held = features[is_held] - others.mean(axis=0, dtype=np.float64)
        kernels = ridge_kernels(others, wanted[~is_held], _PENALTIES)
        outputs[:, is_held] = [held @ kernel for kernel in kernels]
    return outputs


def _blend(outputs: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The factors, none below 0, at which several sets of outputs sum nearest to `wanted`."""
    pull = np.sqrt(_PULL) * np.eye(len(outputs))
    columns = np.r_[outputs.reshape(len(outputs), -1).T, pull]
    factors, _ = scipy.optimize.nnls(columns, np.r_[wanted.ravel(), pull.mean(axis=1)])
    return factors
