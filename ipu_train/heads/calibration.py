"""Scaling logits so that their probabilities come true as often as they say (Guo et al., 2017)."""

from __future__ import annotations

import weakref
from typing import NamedTuple

from ipu_train.lazy import np, scipy

# A pull towards zero, which keeps a few images from choosing among the sets of logits by luck.
_PENALTY = 0.3
_ROUNDS = 8
_MOST_MISLABELLED = 0.15
# One over the variance of the logarithms of the tags' scales, before any labels are seen.
_SCALE_PULL = 2.0
_LOG_SCALES = (-4.0, 4.0)


class Calibration(NamedTuple):
    """A factor for each set of logits, and the mean cross-entropy of their sum."""

    factors: np.ndarray
    loss: float


def calibrate(
    logits: np.ndarray, labels: np.ndarray, weights: np.ndarray, offsets: np.ndarray | float = 0.0
) -> Calibration:
    """The factors, none below 0, with which the sum of several sets of logits fits labels best.

    With one set, its factor is the inverse of a temperature.

    Args:
        logits: `[sets, images, classes]`, for images that no set was fitted to.
        labels: Each image's class.
        weights: How much each image counts.
        offsets: What is added to each class's logit, unscaled.
    """
    count = len(labels)
    logits = logits - logits.mean(axis=2, keepdims=True, dtype=np.float64)
    spreads = logits.std(axis=(1, 2))
    spreads[spreads < 1e-9] = np.inf  # A set that is the same for every class gets the factor 0.
    logits /= spreads[:, None, None]
    shares = weights / weights.sum()
    penalty = _PENALTY / count
    # As in Platt's method, no label is certain. Otherwise no mistake would mean no doubt at all.
    doubt = 1 / (count + 2)
    targets = np.full(logits.shape[1:], doubt / logits.shape[2])
    targets[np.arange(count), labels] += 1 - doubt

    def loss_and_gradient(factors: np.ndarray) -> tuple[float, np.ndarray]:
        log_shares = scipy.special.log_softmax(np.tensordot(factors, logits, 1) + offsets, axis=1)
        loss = penalty * factors @ factors / 2 - shares @ np.sum(targets * log_shares, axis=1)
        errors = (np.exp(log_shares) - targets) * shares[:, None]
        return loss, penalty * factors + np.tensordot(logits, errors, 2)

    start = np.ones(len(logits)) / len(logits)
    bounds = [(0, None)] * len(logits)
    # SciPy 1.10 keeps the function in a cycle, and with it the arrays, until a collection.
    best = scipy.optimize.minimize(weakref.proxy(loss_and_gradient), start, jac=True, bounds=bounds)
    return Calibration(best.x / spreads, float(best.fun))


def calibrate_despite_mislabelling(
    logits: np.ndarray, labels: np.ndarray, weights: np.ndarray, offsets: np.ndarray
) -> Calibration:
    """As `calibrate`, if an unknown share of the labels is wrong at random.

    A few wrong labels would make every probability timid. Expectation-maximization finds their
    share, and counts each image by the chance that its label is right.
    """
    trust = np.ones(len(labels))
    wrong_share = _MOST_MISLABELLED / 3
    for _ in range(_ROUNDS):
        calibration = calibrate(logits, labels, weights * trust, offsets)
        mixed = np.tensordot(calibration.factors, logits, 1) + offsets
        own = np.exp(scipy.special.log_softmax(mixed, axis=1)[np.arange(len(labels)), labels])
        right = (1 - wrong_share) * own
        wrong = wrong_share * (1 - own) / (mixed.shape[1] - 1)
        trust = right / (right + wrong + 1e-30)
        wrong_share = min(1 - trust.mean(), _MOST_MISLABELLED)
    return calibration


def calibrate_sigmoids(logits: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A positive scale and an offset for each tag's logits, by Platt's method.

    A tag may have only a few images, so its own scale is pulled towards one that all tags share.

    Args:
        logits: `[images, tags]`, for images that the model was not fitted to.
        targets: 0 or 1 for each of those.
    """
    centres = logits.mean(axis=0, dtype=np.float64)
    spreads = logits.std(axis=0, dtype=np.float64)
    spreads[spreads < 1e-9] = 1
    standardized = (logits - centres) / spreads
    # As in Platt's method, no label is certain.
    doubt = 1 / (len(targets) + 2)
    softened = targets * (1 - doubt) + doubt / 2

    def loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        log_scales, offsets = parameters.reshape(2, -1)
        scaled = standardized * np.exp(log_scales)
        calibrated = scaled + offsets
        deviations = log_scales - log_scales.mean()
        loss = np.sum(np.logaddexp(0, calibrated) - softened * calibrated)
        errors = scipy.special.expit(calibrated) - softened
        scale_gradient = np.sum(errors * scaled, axis=0) + _SCALE_PULL * deviations
        gradient = np.r_[scale_gradient, errors.sum(axis=0)]
        return loss + _SCALE_PULL * deviations @ deviations / 2, gradient

    tags = logits.shape[1]
    start = np.r_[np.zeros(tags), scipy.special.logit(softened.mean(axis=0, dtype=np.float64))]
    bounds = [_LOG_SCALES] * tags + [(None, None)] * tags
    best = scipy.optimize.minimize(loss_and_gradient, start, jac=True, bounds=bounds)
    log_scales, offsets = best.x.reshape(2, -1)
    scales = np.exp(log_scales) / spreads
    return scales, offsets - scales * centres
