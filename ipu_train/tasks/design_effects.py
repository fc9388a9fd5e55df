"""How much less a score's images tell because they come in groups, such as those of one patient.

A design effect (Kish, 1965) is the variance of a mean over its variance for independent images. So
`count` images count as `count / effect`. Without groups, it is exactly 1.
"""

from __future__ import annotations

from ipu_train.lazy import np, scipy


def of_share(
    values: np.ndarray, groups: np.ndarray | None, weights: np.ndarray | None = None
) -> float:
    """The design effect of the values' mean: from 1, up to that of groups of identical images.

    A few groups may agree by luck, and perfect answers show nothing of how mistakes cluster. So the
    estimate includes one more group, whose images are identical.
    """
    if groups is None or _are_single(groups):
        return 1.0
    weights = np.ones(len(values)) if weights is None else weights
    _, numbers = np.unique(groups, return_inverse=True)
    totals = np.bincount(numbers, weights)
    most = float(np.sum(totals**2) / np.sum(weights**2))
    count = effective_groups(groups, weights)
    if count < 2 or not np.ptp(values[weights > 0].astype(np.float64)) > 0:
        return most
    residuals = weights * (values - np.average(values, weights=weights))
    between = np.sum(np.bincount(numbers, residuals) ** 2) * count / (count - 1)
    measured = between / np.sum(residuals**2)
    # The measurement rests on few groups if one is much the largest, or a few have all mistakes.
    evidence = min(effective_groups(groups, x) for x in (weights * totals[numbers], residuals**2))
    return float(np.clip((evidence * measured + most) / (evidence + 1), 1, most))


def of_mean(values: np.ndarray, groups: np.ndarray | None) -> float:
    """As `of_share`, for values whose spread is itself estimated from the groups, by Student."""
    if groups is None or _are_single(groups):
        return 1.0
    freedom = np.maximum([effective_groups(groups) - 1, len(values) - 1], 1)
    of_groups, of_images = scipy.special.stdtrit(freedom, 0.975)
    return of_share(values, groups) * float(of_groups / of_images) ** 2


def effective_groups(groups: np.ndarray, weights: np.ndarray | None = None) -> float:
    """The number of equally large groups that would tell as much as these."""
    totals = np.bincount(np.unique(groups, return_inverse=True)[1], weights)
    return float(np.sum(totals) ** 2 / np.sum(totals**2))


def _are_single(groups: np.ndarray) -> bool:
    return len(np.unique(groups)) == len(groups)
