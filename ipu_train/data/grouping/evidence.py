"""The test for a subject: whether an image's nearest neighbours share it far more than by chance.

Neighbours are sought outside the image's own group, so what is grouped already is no evidence for
anything else. Chance is reckoned among the images of the neighbour's class, stratum and split, so
those are no evidence either.
"""

from __future__ import annotations

import math
from typing import Iterator, NamedTuple

import numpy as np
from scipy.special import rel_entr

from ipu_train.data.discovery.names import TRAIN
from ipu_train.data.examples import Examples
from ipu_train.data.grouping import looks
from ipu_train.data.grouping.components import Partition, crossed

#: In an order, images up to this many places apart count as near.
NEAR_PLACES = 3

# The sample bounds the cost. It takes images in stretches, since subjects often lie together.
_MOST_IMAGES = 6_000
_STRETCH = 50
_MOST_QUERIES = 600
# In nats. Luck gives this to under one in a thousand sets of independent images.
_SIGNIFICANT = 9.5
_LEAST_ODDS_RATIO = 2.0
# A faint likeness in a small set shows only among several neighbours of each image.
_NEIGHBOURS_IN_SMALL_SET = 4
_SMALL_SET = 2_000
_MOST_USES = 2
_TIE = 1e-6


class Evidence(NamedTuple):
    """The `share` of neighbours that agree, and that which `chance` gives, in some `respect`.

    `surprise` bounds the negative log-probability of so many by chance (Hoeffding, 1963).
    """

    surprise: float = 0.0
    share: float = 0.0
    chance: float = 0.0
    respect: str = ""

    @property
    def is_significant(self) -> bool:
        odds_needed = _LEAST_ODDS_RATIO * self.chance * (1 - self.share)
        return self.surprise > _SIGNIFICANT and self.share * (1 - self.chance) > odds_needed

    def among(self, candidates: int) -> Evidence:
        """Discounts it for being the luckiest of several candidates (Bonferroni)."""
        return self._replace(surprise=self.surprise - math.log(candidates))

    def explained(self, relation: str) -> str:
        """A sentence to add to a note, on the pairs of neighbours that have this `relation`."""
        if not self.is_significant:
            return ""
        return (
            f" Of the pairs of images that look most alike, {self.share:.0%} {relation}, "
            f"where chance gives {self.chance:.1%}."
        )


class _Pairs(NamedTuple):
    """Images and their neighbours in one respect, with how many each neighbour was one of."""

    respect: str
    images: np.ndarray
    neighbours: np.ndarray
    choices: np.ndarray
    in_other_classes: bool


def sample_of(examples: Examples) -> np.ndarray:
    """The indices of the images that the evidence is taken from, in the order of their content."""
    starts = np.arange(0, len(examples), _STRETCH)
    chosen = starts[np.argsort(examples.digests[starts], kind="stable")][: _MOST_IMAGES // _STRETCH]
    indices = (chosen[:, None] + np.arange(_STRETCH)).ravel()
    indices = indices[indices < len(examples)]
    return indices[np.argsort(examples.digests[indices], kind="stable")]


class NearestNeighbours:
    """The nearest neighbours of a sample's images, against which candidates are tested.

    They are sought in the image's own class and stratum, in its class's other strata, and in other
    classes. With `across_splits`, they are those of the scored images among the training images.
    """

    def __init__(self, sample: Examples, across_splits: bool = False) -> None:
        self._labels = sample.labels
        self._counts = (1, _NEIGHBOURS_IN_SMALL_SET) if len(sample) <= _SMALL_SET else (1,)
        self._groups = crossed(sample.groups)
        self._is_trained = sample.splits == TRAIN
        self._cells = crossed(sample.labels, sample.strata, self._is_trained.astype(int))
        queries = np.flatnonzero(~self._is_trained) if across_splits else np.arange(len(sample))
        queries = queries[:_MOST_QUERIES]
        scopes = list(self._scopes(queries, across_splits))
        self._pairs = [
            pairs
            for respect in looks.RESPECTS
            for pairs in self._paired(respect, looks.points(sample, respect), queries, scopes)
        ]

    def of_partition(self, sets: Partition) -> Evidence:
        """The evidence that the images of each set look alike."""
        in_cell = _Counter(sets, self._cells)
        in_group = _Counter(crossed(sets, self._groups), self._cells)

        def of(pairs: _Pairs) -> Evidence:
            cells = self._cells[pairs.neighbours]
            mates = in_cell(pairs.images, cells) - in_group(pairs.images, cells)
            return _evidence(pairs, sets[pairs.images] == sets[pairs.neighbours], mates)

        return max(map(of, self._pairs), default=Evidence())

    def of_order(self, order: np.ndarray, across_classes: bool) -> Evidence:
        """The evidence that images look like those near them in `order`, a list of some indices."""
        padded = np.r_[np.full(NEAR_PLACES, -1), order, np.full(3 * NEAR_PLACES, -1)]
        places = np.full(len(self._cells), len(order) + 2 * NEAR_PLACES)
        places[order] = np.arange(len(order)) + NEAR_PLACES

        def of(pairs: _Pairs, reach: int) -> Evidence:
            near = padded[places[pairs.images] + np.c_[-reach : reach + 1]]
            could_be = (near >= 0) & (self._cells[near] == self._cells[pairs.neighbours])
            could_be &= self._groups[near] != self._groups[pairs.images]
            return _evidence(pairs, (near == pairs.neighbours).any(0), could_be.sum(0))

        wanted = (x for x in self._pairs if x.in_other_classes == across_classes)
        # Subjects of two images show best in the very next place.
        tests = (of(pairs, reach) for pairs in wanted for reach in (1, NEAR_PLACES))
        return max(tests, default=Evidence())

    def _scopes(
        self, queries: np.ndarray, across_splits: bool
    ) -> Iterator[tuple[np.ndarray, bool]]:
        """Yields masks of where each query's neighbours may be, and if that is in other classes."""

        def shared(column: np.ndarray) -> np.ndarray:
            column = column.astype(np.int32)
            return column[queries, None] == column

        is_allowed = ~shared(self._groups)
        if across_splits:
            is_allowed &= self._is_trained
        in_class = shared(self._labels)
        in_cell = shared(self._cells)
        yield is_allowed & in_cell, False
        yield is_allowed & in_class & ~in_cell, False
        yield is_allowed & ~in_class, True

    def _paired(
        self,
        respect: str,
        points: np.ndarray,
        queries: np.ndarray,
        scopes: list[tuple[np.ndarray, bool]],
    ) -> Iterator[_Pairs]:
        nearness = looks.nearness(points[queries], points)
        # Flat images tie. If all then chose the same few neighbours, luck would pass for evidence.
        nearness += _TIE * np.random.default_rng(0).random(nearness.shape, np.float32)
        own = _Counter(self._groups, self._cells)
        for is_allowed, in_other_classes in (x for x in scopes if x[0].any()):
            nearest = nearest_columns(np.where(is_allowed, nearness, -np.inf), max(self._counts))
            for count in self._counts:
                images, neighbours = self._independent(queries, nearest[:count])
                cells = self._cells[neighbours]
                choices = np.bincount(self._cells)[cells] - own(images, cells)
                yield _Pairs(respect, images, neighbours, choices, in_other_classes)

    def _independent(self, queries: np.ndarray, nearest: np.ndarray) -> np.ndarray:
        """Pairs the queries with their neighbours, less the pairs that would repeat evidence."""
        pairs = np.array([np.tile(queries, len(nearest)), nearest.ravel()])
        pairs = pairs[:, pairs[1] >= 0]
        # Two groups that resemble each other count once, however large they are.
        between = crossed(*np.sort(self._groups[pairs], axis=0))
        pairs = pairs[:, np.sort(np.unique(between, return_index=True)[1])]
        # Among blank images, say, one is the nearest to all.
        pairs = pairs[:, np.argsort(pairs[1], kind="stable")]
        uses = np.arange(pairs.shape[1]) - np.searchsorted(pairs[1], pairs[1])
        return pairs[:, uses < _MOST_USES * len(nearest)]


def nearest_columns(nearness: np.ndarray, count: int) -> np.ndarray:
    """A row for each of the `count` nearest columns of every row, with -1 where none is left."""
    rows = np.arange(len(nearness))
    found = []
    for _ in range(count):
        best = nearness.argmax(1)
        found.append(np.where(np.isfinite(nearness[rows, best]), best, -1))
        nearness[rows, best] = -np.inf
    return np.array(found)


class _Counter:
    """Counts the images that are in an image's set and in a given cell."""

    def __init__(self, sets: Partition, cells: Partition) -> None:
        self._starts = sets.astype(np.int64) * (cells.max() + 1)
        self._sorted = np.sort(self._starts + cells)

    def __call__(self, images: np.ndarray, cells: np.ndarray) -> np.ndarray:
        wanted = self._starts[images] + cells
        return np.searchsorted(self._sorted, wanted, "right") - np.searchsorted(
            self._sorted, wanted
        )


def _evidence(pairs: _Pairs, agrees: np.ndarray, mates: np.ndarray) -> Evidence:
    """Weighs the pairs that agree. Of the `choices` for each neighbour, `mates` would have."""
    tells = (mates > 0) & (mates < pairs.choices)
    if not tells.any():
        return Evidence()
    share = agrees[tells].mean()
    chance = np.mean(mates[tells] / pairs.choices[tells])
    divergence = rel_entr(share, chance) + rel_entr(1 - share, 1 - chance)
    surprise = tells.sum() * divergence if share > chance else 0.0
    return Evidence(float(surprise), float(share), float(chance), pairs.respect)
