"""Finding subjects among the candidates: the best is taken, and the rest are tested again."""

from __future__ import annotations

import enum
from dataclasses import replace
from typing import NamedTuple, Sequence

import numpy as np

from ipu_train.data.discovery.names import TRAIN
from ipu_train.data.examples import Examples
from ipu_train.data.grouping import candidates, looks, orders
from ipu_train.data.grouping.candidates import CandidateKey
from ipu_train.data.grouping.components import (
    Partition,
    by_key,
    crossed,
    joined,
    set_sizes,
    without,
)
from ipu_train.data.grouping.evidence import Evidence, NearestNeighbours, sample_of
from ipu_train.data.grouping.sets import (
    FEWEST_IN_LARGE_SET,
    FIFTH,
    THIRD,
    class_shares,
    cuts_groups,
    fixes_targets,
    paths_of,
    tells_labels,
    with_copies,
    with_strata,
    with_subjects,
)
from ipu_train.tasks.reading.spelling import words

_MOST_ROUNDS = 10
# This many sets are subjects, even if a class has only two, or some are huge.
_MANY_SETS = 12
_HALF = 0.55
_TINY = 0.05
_MOST_OF_CLASS = 0.75
_SEVERAL_SETS = 5
_SHARED_LOOK = 0.5
# A large set is one subject's only if it has at most this share of its class's variance.
_TIGHT = 0.5
# Nats. A candidate that has passed already needs less to be believed across a given split too.
_SUGGESTIVE = 6.0


class _Role(enum.IntEnum):
    """What a candidate's sets are taken for. Of several that pass, the highest goes first."""

    #: A few that are only loosely alike, as the rooms of houses or the images of a day are.
    KINDS = 1
    #: A few to a class, each with a look of its own.
    FEW_SUBJECTS = 2
    SUBJECTS = 3
    #: A few that look the same in each class.
    CAMERAS = 4


class _Finding(NamedTuple):
    candidate: CandidateKey
    sets: Partition
    evidence: Evidence
    role: _Role


def with_found_subjects(examples: Examples) -> Examples:
    """Adds the groups and strata that the evidence shows, and small groups that are likely."""
    paths = paths_of(examples)
    if not examples.provenance.seeks_subjects:
        for copies in (x for x in examples.provenance.subjects if x.is_likely):
            examples = with_copies(examples, by_key(map(copies.keys.get, paths)), copies.name)
        return examples
    sample = sample_of(examples)
    untried = _distinct(examples.subset(sample))
    for _ in range(_MOST_ROUNDS if untried else 0):
        neighbours = NearestNeighbours(examples.subset(sample))
        tested = [(x, neighbours.of_partition(sets).among(len(untried))) for x, sets in untried]
        findings = [
            _finding(examples, paths, candidate, evidence)
            for candidate, evidence in tested
            if evidence.is_significant or candidate.is_likely
        ]
        findings = [x for x in findings if x.evidence.is_significant or x.role == _Role.SUBJECTS]
        if not findings:
            break
        best = max(findings, key=lambda finding: _rank(examples, finding))
        best = _widened(examples, best, findings)
        untried = [pair for pair in untried if pair[0] is not best.candidate]
        examples = _following(examples, best, sample)
    return examples


def _distinct(sample: Examples) -> list[tuple[CandidateKey, Partition]]:
    """The candidates that divide a sample's classes, in different ways, each with its sets."""
    paths = paths_of(sample)
    classes = len(np.unique(sample.labels))
    found: dict[bytes, tuple[CandidateKey, Partition]] = {}
    for candidate in candidates.partitions(sample, paths):
        sets = by_key(map(candidate.key_of, paths))
        divides_classes = crossed(sets, sample.labels).max() + 1 > classes
        # A likely one is followed even if so few images have it that the sample lacks them.
        is_shared = set_sizes(sets).max() > 1 or candidate.is_likely
        if fixes_targets(sample, sets) and not _spells_targets(sample, paths, candidate):
            candidate = candidate._replace(is_likely=True, reason=" Each has one label.")
        if divides_classes and is_shared:
            found.setdefault(sets.tobytes(), (candidate, sets))
    return list(found.values())


def _spells_targets(sample: Examples, paths: Sequence[str], candidate: CandidateKey) -> bool:
    """Whether a candidate merely repeats the label, as the 25 in `25_f.jpg` does an age."""
    labels = (sample.task.describe(target, sample.classes) for target in sample.targets)
    keys = (candidate.key_of(path) or "" for path in paths)
    spelled = sum(set(words(x)) <= set(words(key)) for x, key in zip(labels, keys))
    return spelled > _HALF * len(paths)


def _finding(
    examples: Examples, paths: Sequence[str], candidate: CandidateKey, evidence: Evidence
) -> _Finding:
    sets = _without_placeholders(examples, by_key(map(candidate.key_of, paths)), evidence)
    if evidence.is_significant and np.median(set_sizes(sets)) >= FEWEST_IN_LARGE_SET:
        # One camera may have another name in each class.
        sets = looks.merged_across_classes(examples, sets)
    return _Finding(candidate, sets, evidence, _role(examples, sets, evidence))


def _without_placeholders(examples: Examples, sets: Partition, evidence: Evidence) -> Partition:
    """Dissolves the large sets among many small ones, unless their images are much alike.

    Such a set is the value 0, say, or the images that are named in another way.
    """
    sizes = set_sizes(sets)
    limits = np.where(sizes >= FEWEST_IN_LARGE_SET, THIRD, _HALF)
    is_large = (class_shares(examples, sets) > limits) & (sizes > 1)
    is_large = np.isin(sets, sets[is_large])
    is_small = (sizes > 1) & ~is_large
    if not is_large.any() or len(np.unique(sets[is_small])) < _SEVERAL_SETS:
        return sets
    if not evidence.is_significant:
        return without(sets, is_large)
    spreads = looks.relative_spreads(examples, sets, evidence.respect)
    return without(sets, is_large & (spreads > _TIGHT))


def _role(examples: Examples, sets: Partition, evidence: Evidence) -> _Role:
    """Many small sets are groups. A few large ones are strata, unless each looks like no other."""
    is_member = set_sizes(sets) > 1
    if not is_member.any():
        return _Role.KINDS
    shares = class_shares(examples, sets)
    share = np.quantile(shares[is_member], THIRD)
    lesser_sets = len(np.unique(sets[is_member & (shares <= _HALF)]))
    if share <= FIFTH or lesser_sets >= _MANY_SETS:
        return _Role.SUBJECTS
    if looks.shared_look(examples, sets) > _SHARED_LOOK and not tells_labels(examples, sets):
        return _Role.CAMERAS
    are_tiny = share <= _HALF and set_sizes(sets).max() < FEWEST_IN_LARGE_SET
    if are_tiny or len(np.unique(sets[is_member & (shares <= FIFTH)])) >= _SEVERAL_SETS:
        return _Role.SUBJECTS
    if not evidence.is_significant or share > _MOST_OF_CLASS:
        return _Role.KINDS
    if looks.relative_spreads(examples, sets, evidence.respect)[is_member].mean() > _TIGHT:
        return _Role.KINDS
    return _Role.FEW_SUBJECTS


def _rank(examples: Examples, finding: _Finding) -> tuple[float, ...]:
    """Of two groupings that cannot both be followed, the one that gives labels away goes first."""
    return (
        finding.role,
        finding.evidence.is_significant,
        tells_labels(examples, finding.sets),
        len(np.unique(finding.sets)) >= _MANY_SETS,
        finding.candidate.is_likely,
        finding.evidence.surprise,
    )


def _widened(examples: Examples, best: _Finding, findings: Sequence[_Finding]) -> _Finding:
    """The widest finding that contains the best, as pages do paragraphs, and still has tiny sets.

    It may have too little evidence of its own to be found later, and it costs the split nothing.
    """

    def contains_best(finding: _Finding) -> bool:
        is_within = crossed(finding.sets, best.sets).max() == crossed(best.sets).max()
        return is_within and class_shares(examples, finding.sets).mean() <= _TINY

    wider = [x for x in findings if x.evidence.is_significant and contains_best(x)]
    return max([best, *wider], key=lambda finding: set_sizes(finding.sets).mean())


def _following(examples: Examples, finding: _Finding, sample: np.ndarray) -> Examples:
    name = _with_example(examples, finding)
    sets = finding.sets
    reason = finding.evidence.explained("agree in this") or finding.candidate.reason
    if finding.role in (_Role.KINDS, _Role.CAMERAS) or _are_views(examples, sets):
        return with_strata(examples, sets, name, reason)
    within_splits = _across_splits(examples, sets, sample)
    if within_splits is not sets:
        reason += " Each split seems to number its own, since those of one name look unlike."
    return with_subjects(examples, within_splits, name, reason)


def _are_views(examples: Examples, sets: Partition) -> bool:
    """Whether a few sets are the ways in which every subject is shown, such as its exposures.

    Holding one of them out would put each subject on both sides.
    """
    are_few = len(np.unique(sets[set_sizes(sets) > 1])) < _MANY_SETS
    if not are_few or tells_labels(examples, sets):
        return False
    return cuts_groups(examples, sets) or orders.take_turns(examples, sets)


def _with_example(examples: Examples, finding: _Finding) -> str:
    """Names a candidate, and for a part of the path, what that is in the first of its images."""
    name = finding.candidate.name
    key = finding.candidate.key_of(examples.name(int(np.argmax(set_sizes(finding.sets) > 1))))
    is_given = any(name == x.name for x in examples.provenance.subjects)
    return name if is_given else f'{name} (as in "{key}")'


def _across_splits(examples: Examples, sets: Partition, sample: np.ndarray) -> Partition:
    """Keeps the sides of a given split apart if they have the same values for unlike images."""
    is_trained = examples.splits == TRAIN
    is_shared = np.isin(sets[~is_trained], sets[is_trained])
    if 2 * is_shared.sum() <= len(is_shared):
        return sets
    apart = crossed(sets, is_trained.astype(int))
    grouped = replace(examples, groups=joined(examples.groups, apart))
    neighbours = NearestNeighbours(grouped.subset(sample), across_splits=True)
    if neighbours.of_partition(sets[sample]).surprise > _SUGGESTIVE:
        return sets
    # A training image with a scored copy leaves alone, and does not take its whole set with it.
    has_scored_copy = is_trained & np.isin(examples.groups, examples.groups[~is_trained])
    return without(apart, has_scored_copy)
