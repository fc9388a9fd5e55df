"""Cutting images that are in order, as the frames of clips or bursts are, into runs."""

from __future__ import annotations

from typing import Iterator, Sequence

import numpy as np

from ipu_train.data.grouping import looks
from ipu_train.data.grouping.evidence import NEAR_PLACES, nearest_columns

# A run with over this share of the images is cut even without a break: no split could spare it.
_LARGEST_SHARE = 0.4
# A gap is a break if the images around it are as unlike as this share of far-apart ones are.
_BREAK_QUANTILE = 0.4
_LEAST_DISTANCE = 0.01
# Comparing images only within a stretch keeps the cost in step with their number.
_STRETCH = 1_000
_OVERLAP = 200
_LINKS_OF_IMAGE = 2
# As a share of a stretch.
_LARGEST_BURST = 0.25
_NEARLY_ALL = 0.9


def gaps(views: Sequence[np.ndarray]) -> np.ndarray:
    """Measures the gap before each image, so that 1 or more is a break in the likeness.

    `views` have the images as points, in several respects. A likeness in any narrows a gap.
    """
    count = len(views[0])
    places = np.arange(count)

    def to_images_further_by(shift: int) -> np.ndarray:
        distances = [_least_distances(points, places, places + shift) for points in views]
        return np.prod(np.add(distances, _LEAST_DISTANCE), axis=0)

    far = [to_images_further_by(round(count * share)) for share in (0.35, 0.5, 0.65)]
    return to_images_further_by(0) / np.quantile(far, _BREAK_QUANTILE)


def coarse_cuts(gap_before: np.ndarray, wanted: int) -> np.ndarray:
    """Marks the images that start a run, for `wanted` or more, where neighbours differ most.

    It cuts only at breaks in the likeness, and few, since each cut may fall inside a subject.
    """
    count = len(gap_before)
    starts = np.zeros(count, bool)
    runs = [(0, count)]
    while runs:
        start, end = runs.pop()
        if end - start <= max(count / wanted, 1):
            continue
        cut = _widest(gap_before, start, end, count / wanted / 2)
        if gap_before[cut] < 1:
            if end - start <= _LARGEST_SHARE * count:
                continue
            cut = _widest(gap_before, start, end, _LARGEST_SHARE / 3 * count)
        starts[cut] = True
        runs += [(start, cut), (cut, end)]
    return starts


def inherited_cuts(gap_before: np.ndarray, sides: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Marks a cut wherever the previous run's side changes, if that run kept to this order too.

    `sides` and `groups` are that run's, and -1 for an image that it did not know.
    """
    starts = np.zeros(len(sides), bool)
    known = np.flatnonzero(sides >= 0)
    before = known[:-1]
    after = known[1:]
    if 4 * (groups[before] == groups[after]).sum() <= len(before):
        return starts
    changes = sides[before] != sides[after]
    for last, first in zip(before[changes], after[changes]):
        starts[_widest(gap_before, last, first + 1, 1)] = True
    return starts


def burst_starts(points: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Marks the images that nothing links to an earlier one. Each begins a burst, or is alone."""
    starts = np.ones(len(points), bool)
    for offset in range(0, len(points), _STRETCH):
        own = slice(offset, offset + _STRETCH + _OVERLAP)
        for first, last in _links(points[own], labels[own]):
            starts[offset + first + 1 : offset + last + 1] = False
    return starts


def _links(points: np.ndarray, labels: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yields the places of two images of one burst, the earlier first.

    They have one label, one is among the other's very nearest, and those between are near it too.
    """
    nearness = looks.nearness(points, points)
    np.fill_diagonal(nearness, -np.inf)
    others = nearest_columns(nearness.copy(), _LINKS_OF_IMAGE)
    for rank, image in np.argwhere((others >= 0) & (labels[others] == labels)):
        first, last = sorted((image, others[rank, image]))
        # A burst's images would be the nearest of all. Twice as many allow for its outliers.
        count = min(2 * (last - first), int(_LARGEST_BURST * len(points)) + 1)
        least = np.partition(nearness[image], -count)[-count]
        between = nearness[image, first + 1 : last]
        if np.sum(between >= least) >= _NEARLY_ALL * len(between):
            yield first, last


def _widest(gap_before: np.ndarray, start: int, end: int, margin: float) -> int:
    """The place of the widest gap in a run that leaves `margin` images on either side."""
    whole = max(int(margin), 1)
    return start + whole + int(gap_before[start + whole : end - whole + 1].argmax())


def _least_distances(points: np.ndarray, ends: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """The least distance from the few images before each end to the few from each start on."""
    least = np.full(len(ends), np.inf, np.float32)
    for back in range(1, NEAR_PLACES + 1):
        before = points[(ends - back) % len(points)]
        for ahead in range(NEAR_PLACES + 1 - back):
            after = points[(starts + ahead) % len(points)]
            least = np.minimum(least, np.linalg.norm(before - after, axis=1))
    return least
