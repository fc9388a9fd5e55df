"""A linear head for frozen features, with everything about it chosen by cross-validation.

Each part of the features gets a linear discriminant with a shrunk covariance (Friedman, 1989). It
is as accurate here as a logistic regression, and one decomposition solves it for every shrinkage.
The head is the sum of these discriminants, at the factors that calibrate it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator, Sequence

from ipu_train.heads.base import (
    CrossValidation,
    Head,
    centre_and_spread,
    column_slices,
    is_scorable,
    scaled_axes,
)
from ipu_train.heads.calibration import calibrate, calibrate_despite_mislabelling
from ipu_train.lazy import np, scipy

# What is added to the covariance's diagonal, in units of that diagonal's mean.
_SHRINKAGES = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)
# The logit of a class that has no training image.
_ABSENT = -30.0
# The scored images' logits may be this many, or this share of the features if that is more.
_MOST_LOGITS = 2**21
_LOGITS_PER_FEATURE = 1 / 8
# Where nothing can calibrate the head, a logit is a correlation of features, times this and the
# squared logarithm of the number of classes. That is fitted to six real sets of one image a class.
_UNCALIBRATED_SCALE = 0.7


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
    is_scored = _sampled(is_scorable(labels, folds), classes, features.size)
    own_labels = labels[is_scored]
    own_folds = folds[is_scored]
    if len(np.unique(own_labels)) < 2:
        solver = _uncalibrated(features, parts, labels, classes, is_balanced)
        logits = np.zeros((len(own_labels), classes), np.float32)
        for fold in np.unique(own_folds):
            kernel, bias = solver.fit(features[folds != fold], labels[folds != fold])
            logits[own_folds == fold] = features[is_scored & (folds == fold)] @ kernel + bias
        return CrossValidation(solver, logits, is_scored)
    # How many images of each class there are outside each scored image's fold.
    counts = np.zeros((len(own_labels), classes), np.float32)
    for fold in np.unique(own_folds):
        counts[own_folds == fold] = np.bincount(labels[folds != fold], minlength=classes)
    priors = _log_prior(counts, is_balanced)
    scored = own_labels, class_weights(own_labels, is_balanced), priors
    rarities = 1 / np.maximum(counts, 1)
    shrinkages = []
    chosen = []
    for part in parts:
        candidates = _held_out_logits(features[:, part], labels, folds, is_scored, classes)
        losses = [calibrate(np.stack([x, rarities]), *scored).loss for x in candidates]
        shrinkages.append(_SHRINKAGES[np.argmin(losses)])
        chosen.append(candidates[np.argmin(losses)].copy())
    sets = np.stack([*chosen, rarities])
    factors = calibrate_despite_mislabelling(sets, *scored).factors
    solver = DiscriminantSolver(parts, shrinkages, factors[:-1], factors[-1], classes, is_balanced)
    return CrossValidation(solver, np.tensordot(factors, sets, 1) + priors, is_scored)


def class_weights(labels: np.ndarray, is_balanced: bool) -> np.ndarray:
    """How much each image counts."""
    return 1 / np.bincount(labels)[labels] if is_balanced else np.ones(len(labels))


def discriminants(
    features: np.ndarray, labels: np.ndarray, classes: int, shrinkages: Sequence[float]
) -> Iterator[Head]:
    """For each shrinkage, the logits of equally likely Gaussian classes with one covariance."""
    centre, spread = centre_and_spread(features)
    residuals = (features - centre) / spread
    means = _class_means(residuals, labels, classes)
    residuals -= means[labels]
    # Where each class has one image, there is no covariance to measure.
    residuals /= np.sqrt(max(np.vdot(residuals, residuals) / features.shape[1], 1e-9))
    variances, axes = scaled_axes(residuals)
    along = axes.T @ means.T
    for shrinkage in shrinkages:
        # Woodbury's identity gives the inverse of the shrunk covariance, times the shrinkage.
        solved = means.T - axes @ (along / (variances + shrinkage)[:, None])
        kernel = solved / spread[:, None]
        yield Head(kernel, -centre @ kernel - np.sum(means.T * solved, axis=0) / 2)


def _class_means(rows: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    shares = 1 / np.bincount(labels)[labels]
    places = labels, np.arange(len(labels))
    return scipy.sparse.csr_matrix((shares, places), (classes, len(labels))) @ rows


def _sampled(is_eligible: np.ndarray, classes: int, feature_count: int) -> np.ndarray:
    """Marks as many of the eligible images as have logits that take less room than the features."""
    eligible = np.flatnonzero(is_eligible)
    most = max(_MOST_LOGITS, int(feature_count * _LOGITS_PER_FEATURE)) // classes
    is_sampled = np.zeros_like(is_eligible)
    is_sampled[np.random.default_rng(0).permutation(eligible)[:most]] = True
    return is_sampled


def _uncalibrated(
    features: np.ndarray,
    parts: Sequence[slice],
    labels: np.ndarray,
    classes: int,
    is_balanced: bool,
) -> DiscriminantSolver:
    """The nearest class mean, for data in which no two classes can be cross-validated."""
    centre, spread = centre_and_spread(features)
    rows = (features - centre) / spread
    residuals = rows - _class_means(rows, labels, classes)[labels]
    freedom = max(len(labels) - len(np.unique(labels)), 1)
    variance = np.vdot(residuals, residuals) / freedom / features.shape[1]
    scale = _UNCALIBRATED_SCALE * np.log(max(classes, 2)) ** 2
    factors = np.full(len(parts), scale / features.shape[1])
    rarity = scale * variance / 2
    shrinkages = [_SHRINKAGES[-1]] * len(parts)
    return DiscriminantSolver(parts, shrinkages, factors, rarity, classes, is_balanced)


def _held_out_logits(
    features: np.ndarray, labels: np.ndarray, folds: np.ndarray, is_scored: np.ndarray, classes: int
) -> np.ndarray:
    """The scored images' logits from the other folds, as `[shrinkages, images, classes]`."""
    logits = np.zeros((len(_SHRINKAGES), is_scored.sum(), classes), np.float32)
    for fold in np.unique(folds[is_scored]):
        is_held = folds == fold
        held = np.float64(features[is_held & is_scored])
        heads = discriminants(features[~is_held], labels[~is_held], classes, _SHRINKAGES)
        for own, (kernel, bias) in zip(logits, heads):
            own[is_held[is_scored]] = held @ kernel + bias
    return logits


def _log_prior(counts: np.ndarray, is_balanced: bool) -> np.ndarray:
    return np.where(counts > 0, 0.0 if is_balanced else np.log(np.maximum(counts, 1)), _ABSENT)
