"""A linear head for frozen features, with everything about it chosen by cross-validation.

Each part of the features gets a linear discriminant with a shrunk covariance (Friedman, 1989). It
is as accurate here as a logistic regression, and one decomposition solves it for every shrinkage.
The head is the sum of these discriminants, at the factors that calibrate it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

from ipu_train.heads.base import (
    CrossValidation,
    Head,
    centre_and_spread,
    column_slices,
    scaled_axes,
)
from ipu_train.heads.calibration import calibrate, calibrate_despite_mislabelling
from ipu_train.lazy import np

# What is added to the covariance's diagonal, in units of that diagonal's mean.
_SHRINKAGES = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)
# The logit of a class that has no training image.
_ABSENT = -30.0


@dataclass(frozen=True)
class DiscriminantSolver:
    """The columns of each part of the features, its shrinkage, and its factor in the sum.

    A mean of few images is noisy, which makes its class look far from every image. `rarity` over
    the number of a class's images is added to its logit, to make up for that.
    """

    parts: Sequence[slice]
    shrinkages: Sequence[float]
    factors: np.ndarray
    rarity: float
    classes: int
    is_balanced: bool

    def fit(self, features: np.ndarray, labels: np.ndarray) -> Head:
        counts = np.bincount(labels, minlength=self.classes)
        kernel = np.zeros((features.shape[1], self.classes))
        bias = self.rarity / np.maximum(counts, 1) + _log_prior(counts, self.is_balanced)
        for part, shrinkage, factor in zip(self.parts, self.shrinkages, self.factors):
            (own,) = discriminants(features[:, part], labels, self.classes, [shrinkage])
            kernel[part] = factor * own.kernel
            bias += factor * own.bias
        return Head(kernel.astype(np.float32), bias.astype(np.float32))


def cross_validate(
    features: np.ndarray,
    widths: Sequence[int],
    labels: np.ndarray,
    folds: np.ndarray,
    classes: int,
    is_balanced: bool,
) -> CrossValidation:
    """Chooses the shrinkages and the factors by the loss on held-out folds.

    `widths` are those of the features' parts, and `folds` has a number for each image.
    """
    parts = column_slices(widths)
    # How many images of each class there are outside each image's fold.
    counts = np.zeros((len(labels), classes), np.float32)
    for fold in np.unique(folds):
        counts[folds == fold] = np.bincount(labels[folds != fold], minlength=classes)
    is_scored = counts[np.arange(len(labels)), labels] > 0
    if not is_scored.any():
        even = np.full(len(parts), 1 / np.sqrt(features.shape[1]))
        solver = DiscriminantSolver(parts, [1.0] * len(parts), even, 0.0, classes, is_balanced)
        return CrossValidation(solver, np.zeros_like(counts), is_scored)
    priors = _log_prior(counts, is_balanced)
    scored = labels[is_scored], class_weights(labels[is_scored], is_balanced), priors[is_scored]
    rarities = 1 / np.maximum(counts, 1)
    shrinkages, chosen = [], []
    for part in parts:
        candidates = _held_out_logits(features[:, part], labels, folds, classes)
        losses = [
            calibrate(np.stack([x, rarities])[:, is_scored], *scored).loss for x in candidates
        ]
        shrinkages.append(_SHRINKAGES[np.argmin(losses)])
        chosen.append(candidates[np.argmin(losses)].copy())
    sets = np.stack([*chosen, rarities])
    factors = calibrate_despite_mislabelling(sets[:, is_scored], *scored).factors
    solver = DiscriminantSolver(parts, shrinkages, factors[:-1], factors[-1], classes, is_balanced)
    return CrossValidation(solver, np.tensordot(factors, sets, 1) + priors, is_scored)


def class_weights(labels: np.ndarray, is_balanced: bool) -> np.ndarray:
    """How much each image counts."""
    return 1 / np.bincount(labels)[labels] if is_balanced else np.ones(len(labels))


def discriminants(
    features: np.ndarray, labels: np.ndarray, classes: int, shrinkages: Sequence[float]
) -> list[Head]:
    """For each shrinkage, the logits of equally likely Gaussian classes with one covariance."""
    centre, spread = centre_and_spread(features)
    residuals = (features - centre) / spread
    means = np.zeros((classes, features.shape[1]))
    for label in np.unique(labels):
        means[label] = residuals[labels == label].mean(axis=0)
    residuals -= means[labels]
    # Where each class has one image, there is no covariance to measure.
    residuals /= np.sqrt(max(np.vdot(residuals, residuals) / features.shape[1], 1e-9))
    variances, axes = scaled_axes(residuals)
    along, heads = axes.T @ means.T, []
    for shrinkage in shrinkages:
        # Woodbury's identity gives the inverse of the shrunk covariance, times the shrinkage.
        solved = means.T - axes @ (along / (variances + shrinkage)[:, None])
        kernel = solved / spread[:, None]
        heads.append(Head(kernel, -centre @ kernel - np.sum(means.T * solved, axis=0) / 2))
    return heads


def _held_out_logits(
    features: np.ndarray, labels: np.ndarray, folds: np.ndarray, classes: int
) -> np.ndarray:
    """Returns each image's logits from the other folds, as `[shrinkages, images, classes]`."""
    logits = np.zeros((len(_SHRINKAGES), len(labels), classes), np.float32)
    for is_held in (folds == fold for fold in np.unique(folds)):
        heads = discriminants(features[~is_held], labels[~is_held], classes, _SHRINKAGES)
        held = np.float64(features[is_held])
        logits[:, is_held] = [held @ kernel + bias for kernel, bias in heads]
    return logits


def _log_prior(counts: np.ndarray, is_balanced: bool) -> np.ndarray:
    return np.where(counts > 0, 0.0 if is_balanced else np.log(np.maximum(counts, 1)), _ABSENT)
