"""Scores with their 95% intervals, which allow for the number of scored images and their groups.

An `effect` is one of `design_effects`: the factor by which groups make the images count for fewer.
"""

from __future__ import annotations

import math
from typing import Callable, NamedTuple, Sequence

from ipu_train.lazy import np
from ipu_train.tasks import design_effects

_Z_FOR_95_PERCENT = 1.959964
_BINS = 10
_RESAMPLES = 200


class Estimate(NamedTuple):
    value: float | None
    interval: list[float] | None


UNKNOWN = Estimate(None, None)


def mean_share(shares: Sequence[float], counts: Sequence[int], effect: float = 1.0) -> Estimate:
    """Averages shares of `counts` images."""
    return mean_of_shares([share(x, count, effect) for x, count in zip(shares, counts)])


def mean_of_shares(parts: Sequence[Estimate]) -> Estimate:
    """Averages estimates from 0 to 1, with the interval of Zou and Donner (2008)."""
    if not parts:
        return UNKNOWN
    shares = np.array([x.value for x in parts])
    bounds = np.array([x.interval for x in parts])
    below, above = np.linalg.norm(bounds - np.c_[shares], axis=0) / len(shares)
    centre = float(np.mean(shares))
    return Estimate(centre, [max(float(centre - below), 0.0), min(float(centre + above), 1.0)])


def share(value: float, count: int, effect: float = 1.0) -> Estimate:
    return Estimate(value, wilson_interval(value, _independent(count, effect)))


def share_of(flags: np.ndarray, groups: np.ndarray | None) -> Estimate:
    """The share of the images whose flag is set."""
    if not len(flags):
        return UNKNOWN
    return share(float(flags.mean()), len(flags), design_effects.of_share(flags, groups))


def mean(values: np.ndarray, groups: np.ndarray | None = None) -> Estimate:
    """Averages values of at least 0, with the normal interval of that mean."""
    centre = float(np.mean(values, dtype=np.float64))
    count = len(values) / design_effects.of_mean(values, groups)
    margin = _Z_FOR_95_PERCENT * float(np.std(values, dtype=np.float64)) / math.sqrt(count)
    return Estimate(centre, [max(centre - margin, 0.0), centre + margin])


def f1(hits: int, errors: int, effect: float = 1.0) -> Estimate:
    """The F1 score, a function of the hits' share among hits, misses and false alarms."""
    overlap = hits / (hits + errors)
    bounds = wilson_interval(overlap, _independent(hits + errors, effect))
    return Estimate(2 * hits / (2 * hits + errors), [2 * x / (1 + x) for x in bounds])


def bootstrap(
    statistic: Callable[[np.ndarray], float], count: int, effect: float = 1.0
) -> Estimate:
    """A statistic of the images' indices, with the percentile interval of resampling them."""
    resampled = _resampled(statistic, count, effect)
    return Estimate(statistic(np.arange(count)), np.quantile(resampled, [0.025, 0.975]).tolist())


def is_clearly_positive(values: np.ndarray, groups: np.ndarray | None = None) -> bool:
    """Whether the normal interval of the values' mean lies above 0."""
    count = len(values) / design_effects.of_mean(values, groups)
    return bool(values.mean() > _Z_FOR_95_PERCENT * values.std() / math.sqrt(count))


def auc(
    scores: np.ndarray | None, labels: np.ndarray, groups: np.ndarray | None = None
) -> Estimate:
    """The area under the ROC curve of each class against the rest, averaged over the classes.

    `scores` has a row for each class. The interval takes the largest variance that an area can
    have, which is that of a share of the smaller side's images.
    """
    present = np.unique(labels)
    if scores is None or not len(scores) or len(present) < 2:
        return UNKNOWN
    areas = []
    counts = []
    placements = np.zeros(len(labels))
    for label in present:
        own = scores[label, labels == label]
        others = np.sort(scores[label, labels != label])
        beaten = (np.searchsorted(others, own, "left") + np.searchsorted(others, own, "right")) / 2
        placements[labels == label] = beaten / len(others)
        areas.append(beaten.mean() / len(others))
        counts.append(min(len(own), len(others)))
    effect = design_effects.of_share(placements, groups, 1 / np.bincount(labels)[labels])
    first = 1 if len(scores) == 2 else 0  # Two classes have the same curve.
    return mean_share(areas[first:], counts[first:], effect)


def calibration_error(
    confidence: np.ndarray, is_right: np.ndarray, effect: float = 1.0
) -> Estimate:
    """The mean gap between confidence and accuracy, in bins of confidence (Naeini et al., 2015).

    Luck adds to the gap of every bin, so the margin is the sum of the bins' own errors.
    """
    count = len(confidence)
    # Agresti and Coull's two hits and two misses keep a margin where there is no mistake.
    confidence = np.r_[confidence, np.full(4, confidence.mean())]
    gaps = confidence - np.r_[is_right, 0, 0, 1, 1]
    bins = np.minimum(confidence * _BINS, _BINS - 1).astype(int)

    def by_bin(chosen: np.ndarray) -> np.ndarray:
        return np.bincount(bins[chosen], gaps[chosen], _BINS) / len(chosen)

    value = float(np.abs(by_bin(np.arange(count))).sum())
    whole = by_bin(np.arange(len(gaps)))
    errors = _resampled(lambda chosen: np.abs(by_bin(chosen) - whole).sum(), len(gaps), effect)
    margin = float(np.quantile(errors, 0.95))
    return Estimate(value, [max(value - margin, 0.0), min(value + margin, 1.0)])


def wilson_interval(share: float, count: float) -> list[float]:
    """The 95% interval of Wilson (1927), which holds for few images and near 100% too."""
    spread = _Z_FOR_95_PERCENT**2 / count
    half_width = math.sqrt(spread * share * (1 - share) + spread**2 / 4)
    low, high = ((share + spread / 2 + x) / (1 + spread) for x in (-half_width, half_width))
    return [max(min(low, share), 0.0), min(max(high, share), 1.0)]


def ratio(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _independent(count: int, effect: float) -> float:
    return max(count / effect, 1)


def _resampled(statistic: Callable[[np.ndarray], float], count: int, effect: float) -> list[float]:
    """Computes a statistic on samples of as many images as `count` of them are worth."""
    generator = np.random.default_rng(0)
    size = min(max(round(count / effect), 2), count)
    return [statistic(generator.integers(0, count, size)) for _ in range(_RESAMPLES)]
