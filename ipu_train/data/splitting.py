"""Choosing held-out images and folds: whole groups, in one choice for all classes and strata.

The images' content decides between equal choices, so names, order and the seed have no say.
"""

from __future__ import annotations

import collections
from typing import Counter, Iterable, List

import numpy as np

from ipu_train.data.examples import Examples

# However coarse its groups are, a class keeps this much of its images to train on.
_LEAST_TRAINED = 0.25
# With less than this of its quota, a class takes even a group that is too large.
_LEAST_SCORED = 0.25

#: The indices of one group's images.
_Group = List[int]


def held_out(
    examples: Examples,
    share: float,
    barred: np.ndarray | None = None,
    due: np.ndarray | None = None,
) -> np.ndarray:
    """Marks whole groups to hold out: about `share` of each class, and of each stratum in it.

    No group with a `barred` image is among them, and otherwise each with one that is `due`.
    """
    chosen = np.zeros(len(examples), bool)
    if not (share and len(examples)):
        return chosen
    is_free = ~_in_groups_of(examples, barred)
    is_due = _in_groups_of(examples, due) & is_free
    quotas = _Quotas(examples, share)
    for group in _groups(examples, is_due):
        if quotas.leaves_every_class(group):
            chosen[quotas.take(group)] = True
    passed_over = []
    for group in _groups(examples, is_free & ~is_due):
        if quotas.has_room_for(group):
            chosen[quotas.take(group)] = True
        else:
            passed_over.append(group)
    # Large groups seldom fit exactly, and some strata may have had none to give.
    for group in sorted(passed_over, key=len):
        if quotas.is_better_with(group):
            chosen[quotas.take(group)] = True
    return chosen


def folds(examples: Examples, count: int) -> np.ndarray:
    """Gives each image a fold, so that groups stay whole and classes and strata spread evenly."""
    cells = _cells(examples)
    in_class = np.zeros((examples.labels.max() + 1, count), int)
    in_cell = np.zeros((cells.max() + 1, count), int)
    sizes = np.zeros(count, int)
    chosen = np.zeros(len(examples), int)
    everything = np.ones(len(examples), bool)
    for group in sorted(_groups(examples, everything), key=len, reverse=True):
        labels = examples.labels[group]
        fold = np.lexsort((sizes, in_class[labels].sum(0), in_cell[cells[group]].sum(0)))[0]
        np.add.at(in_class[:, fold], labels, 1)
        np.add.at(in_cell[:, fold], cells[group], 1)
        sizes[fold] += len(group)
        chosen[group] = fold
    return chosen


class _Quotas:
    """How many images each class, and each of its strata, has still to give."""

    def __init__(self, examples: Examples, share: float) -> None:
        cells = _cells(examples)
        self._labels: list[int] = examples.labels.tolist()
        self._cells: list[int] = cells.tolist()
        self._sizes = collections.Counter(self._labels)
        self._taken: Counter[int] = collections.Counter()
        self._of_class = {label: max(round(share * n), 1) for label, n in self._sizes.items()}
        # Rounding up lets a class's strata fill its quota between them.
        self._of_cell: list[int] = np.ceil(share * np.bincount(cells) - 1e-9).astype(int).tolist()

    def take(self, group: _Group) -> _Group:
        for index in group:
            self._taken[self._labels[index]] += 1
            self._of_class[self._labels[index]] -= 1
            self._of_cell[self._cells[index]] -= 1
        return group

    def leaves_every_class(self, group: _Group, least_share: float = 0) -> bool:
        """Whether each class would keep an image to train on, and at least this share."""
        return all(
            self._sizes[label] - self._taken[label] - count
            >= max(least_share * self._sizes[label], 1)
            for label, count in _counts(self._labels, group).items()
        )

    def has_room_for(self, group: _Group) -> bool:
        if self._of_class[self._labels[group[0]]] <= 0:
            return False
        return (
            all(n <= self._of_class[x] for x, n in _counts(self._labels, group).items())
            and all(n <= self._of_cell[x] for x, n in _counts(self._cells, group).items())
            and self.leaves_every_class(group)
        )

    def is_better_with(self, group: _Group) -> bool:
        """Whether a group gives a class a fair score, or brings classes nearer their share."""
        if len(group) == 1:
            return self._of_class[self._labels[group[0]]] > 0 and self.leaves_every_class(group)
        counts = _counts(self._labels, group)
        gain = sum(
            (abs(self._of_class[label]) - abs(self._of_class[label] - count)) / self._sizes[label]
            for label, count in counts.items()
        )
        is_needed = any(
            self._taken[label] < _LEAST_SCORED * (self._taken[label] + self._of_class[label])
            for label in counts
        )
        return (gain > 0 or is_needed) and self.leaves_every_class(group, _LEAST_TRAINED)


def _counts(values: list[int], group: Iterable[int]) -> Counter[int]:
    return collections.Counter(values[index] for index in group)


def _cells(examples: Examples) -> np.ndarray:
    """Numbers each combination of a class and a stratum."""
    combined = examples.strata.astype(np.int64) * (examples.labels.max() + 2) + examples.labels
    return np.unique(combined, return_inverse=True)[1]


def _in_groups_of(examples: Examples, is_marked: np.ndarray | None) -> np.ndarray:
    marked = () if is_marked is None else examples.groups[is_marked]
    return np.isin(examples.groups, marked)


def _groups(examples: Examples, is_included: np.ndarray) -> list[_Group]:
    """Lists the groups of the included images, in the order of their least digests."""
    order = np.argsort(examples.digests, kind="stable")
    order = order[is_included[order]]
    members = collections.defaultdict(list)
    for index, group in zip(order.tolist(), examples.groups[order].tolist()):
        members[group].append(index)
    return list(members.values())
