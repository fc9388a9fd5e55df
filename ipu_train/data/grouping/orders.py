"""Finding an order in which images are like their neighbours, and grouping its runs."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterator, NamedTuple, Sequence

import numpy as np

from ipu_train.data.discovery.names import TRAIN
from ipu_train.data.examples import Examples
from ipu_train.data.grouping import candidates, looks, sequences
from ipu_train.data.grouping.candidates import CandidateKey
from ipu_train.data.grouping.components import (
    ImagePairs,
    Partition,
    by_key,
    components,
    crossed,
    joined,
    set_sizes,
    without,
)
from ipu_train.data.grouping.evidence import Evidence, NearestNeighbours, sample_of
from ipu_train.data.grouping.sets import FIFTH, class_shares, paths_of, with_cameras, with_subjects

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


def _best_order(sample: _Sample) -> _Order | None:
    paths = paths_of(sample.examples)
    orders = []
    for candidate in candidates.orders(sample.examples, paths):
        indices = _sorted(candidate, paths)
        by_class = _class_by_class(indices, sample.examples)
        for spans_classes, order in ((True, indices), (False, by_class)):
            evidence = sample.neighbours.of_order(order, spans_classes).among(_ORDERS_TESTED)
            orders.append(_Order(candidate, spans_classes, evidence))
    passed = [order for order in orders if order.evidence.is_significant]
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


def _with_gaps(examples: Examples, order: _Order) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields each of the order's sequences, with the gap in likeness before each image."""
    cells = crossed(examples.strata, examples.labels)
    views = [looks.centred(looks.points(examples, respect), cells) for respect in looks.RESPECTS]
    for indices in _sequences(examples, order):
        yield indices, sequences.gaps([points[indices] for points in views])


def _runs(examples: Examples, order: _Order, previous: Examples | None) -> Partition:
    sides, groups = _as_before(examples, previous)
    runs = np.arange(len(examples))
    for indices, gaps in _with_gaps(examples, order):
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
    """Groups the bursts that a given split cuts, if an order shows that there are some.

    Each scored image takes its own look-alikes, which costs the fewest training images. If most
    still have others of their burst in training, the order is cut at its breaks too.
    """
    order = _best_order(_Sample.of(examples, across_splits=True))
    if order is None:
        return examples
    bursts = components(len(examples), _look_alikes(examples, order))
    stretches = _between_breaks(examples, order)
    if _still_cuts_most(examples, bursts, stretches):
        bursts = joined(bursts, stretches)
    return with_subjects(examples, bursts, order.name, order.evidence.explained(_NEAR))


def _between_breaks(examples: Examples, order: _Order) -> Partition:
    """Cuts an order at every break in the likeness."""
    stretches = np.arange(len(examples))
    for indices, gaps in _with_gaps(examples, order):
        stretches[indices] = indices[np.cumsum(np.r_[False, gaps[1:] >= 1])]
    return stretches


def _still_cuts_most(examples: Examples, bursts: Partition, stretches: Partition) -> bool:
    """Whether, without these bursts, most scored images are nearest to one of their stretch."""
    is_trained = examples.splits == TRAIN
    stays = ~(is_trained & np.isin(bursts, bursts[~is_trained]))
    rest = _Sample.of(examples.subset(stays), across_splits=True)
    share = rest.neighbours.share_within(stretches[stays][rest.indices])
    return share > 0.5 and _best_order(rest) is not None


def _look_alikes(examples: Examples, order: _Order) -> ImagePairs:
    """Pairs the scored images with those of their bursts that would give their labels away."""
    points = looks.points(examples, order.evidence.respect)
    is_trained = examples.splits == TRAIN
    pairs = np.hstack(
        [x[sequences.look_alikes(points[x], is_trained[x])] for x in _sequences(examples, order)]
    )
    if not examples.has_classes:  # A number that is only close still tells much.
        return pairs
    first, second = examples.labels[pairs]
    return pairs[:, first == second]
