"""Cutting images that are in order, as the frames of clips or bursts are, into runs."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from ipu_train.data.grouping import looks
from ipu_train.data.grouping.evidence import NEAR_PLACES

# A run with over this share of the images is cut even without a break: no split could spare it.
_LARGEST_SHARE = 0.4
# A gap is a break if the images around it are as unlike as this share of far-apart ones are.
_BREAK_QUANTILE = 0.4
_LEAST_DISTANCE = 0.01
# Comparing images only within a stretch keeps the cost in step with their number.
_LONGEST_STRETCH = 4_000
_MOST_LOOK_ALIKES = 16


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


def look_alikes(points: np.ndarray, is_trained: np.ndarray) -> np.ndarray:
    """Pairs each scored image with the training images of its burst, as two rows of places.

    They are its nearest ones, as many as lie around it in the order with no gap among them.
    """
    pairs = [np.zeros((2, 0), int)]
    for stretch in np.array_split(np.arange(len(points)), 1 + len(points) // _LONGEST_STRETCH):
        scored = stretch[~is_trained[stretch]]
        trained = stretch[is_trained[stretch]]
        nearness = looks.nearness(points[scored], points[trained])
        nearest = trained[np.argsort(-nearness, kind="stable")[:, :_MOST_LOOK_ALIKES]]
        # Where a burst has most of the training images, lying together shows nothing.
        for count in range(1, min(nearest.shape[1], len(trained) // 4) + 1):
            places = np.sort(np.c_[scored, nearest[:, :count]])
            is_burst = np.diff(places).max(axis=1) <= NEAR_PLACES
            mates = nearest[is_burst, :count]
            pairs.append(np.array([np.repeat(scored[is_burst], count), mates.ravel()]))
    return np.concatenate(pairs, axis=1)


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
