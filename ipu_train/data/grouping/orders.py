"""Finding an order in which images are like their neighbours, and grouping its runs."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple, Sequence

import numpy as np

from ipu_train.data.discovery.names import TRAIN
from ipu_train.data.examples import Examples
from ipu_train.data.grouping import candidates, looks, sequences
from ipu_train.data.grouping.candidates import CandidateKey
from ipu_train.data.grouping.components import Partition, by_key, crossed, set_sizes, without
from ipu_train.data.grouping.evidence import Evidence, NearestNeighbours, sample_of
from ipu_train.data.grouping.sets import (
    FIFTH,
    answer_scopes,
    class_shares,
    paths_of,
    with_cameras,
    with_subjects,
)

# Runs that span the classes are uneven in each, so it takes more of them to give each its share.
_RUNS_OF_CLASS = 10
_RUNS_OF_ALL = 30
_NEAR = "are close in that order"
_ORDERS_TESTED = 8


class _Order(NamedTuple):
    """An order that has passed the test. One that `spans_classes` is cut as a whole."""

    candidate: CandidateKey
    spans_classes: bool
    evidence: Evidence

    @property
    def name(self) -> str:
        return f"the order of {self.candidate.name}"


class _Sample(NamedTuple):
    indices: np.ndarray
    examples: Examples
    neighbours: NearestNeighbours

    @classmethod
    def of(cls, examples: Examples, across_splits: bool = False) -> _Sample:
        indices = sample_of(examples)
        sample = examples.subset(indices)
        return cls(indices, sample, NearestNeighbours(sample, across_splits))


def with_runs(examples: Examples, previous: Examples | None) -> Examples:
    """Groups the runs of the order with the best evidence, if any has enough."""
    if examples.is_split and len(examples.train):
        examples = _across_given_split(examples)
    order = _best_order(_Sample.of(examples))
    if order is None:
        return examples
    runs = _runs(examples, order, previous)
    is_large = class_shares(examples, runs) > FIFTH
    if is_large.mean() > 0.5 and not examples.strata.any():
        cameras = looks.matched_across_classes(examples, without(runs, ~is_large))
        if cameras is not None:
            return with_runs(with_cameras(examples, cameras), previous)
    # A group goes whole into the run of one of its images, since joining would chain the runs.
    _, firsts, groups = np.unique(examples.groups, return_index=True, return_inverse=True)
    runs = runs[firsts[groups]]
    if len(examples.train):
        runs = without(runs, np.isin(groups, groups[examples.splits != TRAIN]))
    return with_subjects(examples, runs, order.name, order.evidence.explained(_NEAR))


def take_turns(examples: Examples, sets: Partition) -> bool:
    """Whether the sets alternate in an order of subjects, as the exposures of each part do."""
    sample = _Sample.of(replace(examples, strata=crossed(examples.strata, sets)))
    order = _best_order(sample)
    if order is None:
        return False
    paths = paths_of(sample.examples)
    # Numbers that start again in each set are no order in which the images were taken.
    keys = by_key(map(order.candidate.key_of, paths))
    is_running = np.mean(set_sizes(crossed(keys, sample.examples.labels)) == 1) > 0.5
    indices = _class_by_class(_sorted(order.candidate, paths), sample.examples)
    return bool(is_running and np.mean(np.diff(sets[sample.indices[indices]]) != 0) > 0.5)


def _passed_orders(sample: _Sample) -> list[_Order]:
    paths = paths_of(sample.examples)
    orders = []
    for candidate in candidates.orders(sample.examples, paths):
        indices = _sorted(candidate, paths)
        by_class = _class_by_class(indices, sample.examples)
        for spans_classes, order in ((True, indices), (False, by_class)):
            evidence = sample.neighbours.of_order(order, spans_classes).among(_ORDERS_TESTED)
            orders.append(_Order(candidate, spans_classes, evidence))
    return [order for order in orders if order.evidence.is_significant]


def _best_order(sample: _Sample) -> _Order | None:
    return _strongest(_passed_orders(sample))


def _strongest(passed: Sequence[_Order]) -> _Order | None:
    if not passed:
        return None
    strongest = max(passed, key=lambda order: order.evidence.surprise).candidate
    return max((x for x in passed if x.candidate is strongest), key=lambda x: x.spans_classes)


def _sorted(candidate: CandidateKey, paths: Sequence[str]) -> np.ndarray:
    """The indices of the images that have a place in an order, in that order."""
    keys = [candidate.key_of(path) or "" for path in paths]
    return np.array(sorted((x for x, key in enumerate(keys) if key), key=keys.__getitem__), int)


def _class_by_class(indices: np.ndarray, examples: Examples) -> np.ndarray:
    """Puts one class after another, and keeps the order within each."""
    return indices[np.argsort(examples.labels[indices], kind="stable")]


def _sequences(examples: Examples, order: _Order) -> list[np.ndarray]:
    """Gives the indices of each class, or of all, in order."""
    indices = _sorted(order.candidate, paths_of(examples))
    if order.spans_classes:
        return [indices]
    indices = _class_by_class(indices, examples)
    return np.split(indices, np.flatnonzero(np.diff(examples.labels[indices])) + 1)


def _runs(examples: Examples, order: _Order, previous: Examples | None) -> Partition:
    sides, groups = _as_before(examples, previous)
    runs = np.arange(len(examples))
    cells = crossed(examples.strata, examples.labels)
    views = [looks.centred(looks.points(examples, respect), cells) for respect in looks.RESPECTS]
    for indices in _sequences(examples, order):
        gaps = sequences.gaps([points[indices] for points in views])
        starts = sequences.coarse_cuts(
            gaps, _RUNS_OF_ALL if order.spans_classes else _RUNS_OF_CLASS
        )
        starts |= sequences.inherited_cuts(gaps, sides[indices], groups[indices])
        runs[indices] = indices[np.cumsum(starts)]
    return runs


def _as_before(examples: Examples, previous: Examples | None) -> np.ndarray:
    """Each image's side and group in the previous run, as two rows, with -1 for a new image."""
    if previous is None:
        return np.full((2, len(examples)), -1)
    places = {digest: index for index, digest in enumerate(previous.digests.tolist())}
    known = np.c_[[previous.splits != TRAIN, previous.groups], [-1, -1]]
    return known[:, [places.get(digest, -1) for digest in examples.digests.tolist()]]


def _across_given_split(examples: Examples) -> Examples:
    """Groups the bursts that a given split cuts. Whole runs would cost far more training images."""
    # If only a few are cut, the order shows within each side alone.
    order = _best_order(_Sample.of(examples, across_splits=True)) or _most_mixed(examples)
    if order is None:
        return examples
    points = looks.points(examples, order.evidence.respect)
    is_trained = examples.splits == TRAIN
    labels = answer_scopes(examples)
    bursts = np.arange(len(examples))
    for indices in _sequences(examples, order):
        # In a class of a few images, look-alikes are next to each other by chance.
        chance = 2 / max(len(indices) - 1, 1)
        if order.evidence.share < 2 * chance:
            continue
        starts = sequences.burst_starts(points[indices], labels[indices])
        bursts[indices] = indices[np.cumsum(starts) - 1]
    bursts = crossed(bursts, labels)
    is_cut = set_sizes(crossed(bursts, is_trained.astype(int))) < set_sizes(bursts)
    name = f"bursts that the given split cuts, in {order.name}"
    return with_subjects(examples, without(bursts, ~is_cut), name)


def _most_mixed(examples: Examples) -> _Order | None:
    """Of the orders that pass, the one that most often goes from one side to the other."""
    paths = paths_of(examples)
    is_trained = examples.splits == TRAIN
    passed = _passed_orders(_Sample.of(examples))
    changes = [np.diff(is_trained[_sorted(x.candidate, paths)]).sum() for x in passed]
    return _strongest([x for x, count in zip(passed, changes) if count == max(changes)])
