"""The training images that decided when a run of format 3 stopped, which it did not record."""

from __future__ import annotations

import collections
from dataclasses import replace

import numpy as np

from ipu_train.data.discovery.names import TRAIN
from ipu_train.data.examples import SELECTION, Examples
from ipu_train.data.grouping import with_known_groups


def restored(examples: Examples, share: float) -> Examples:
    """Chooses them again, as that release did: it grouped only copies and what was named."""
    subjects = [x for x in examples.provenance.subjects if x.is_certain or not x.column]
    named = [x._replace(is_certain=True) for x in subjects if x.is_certain or x.is_likely]
    provenance = replace(examples.provenance, subjects=named, seeks_subjects=False)
    train = with_known_groups(replace(examples.train, provenance=replace(provenance, sources={})))
    is_chosen = np.zeros(len(examples), bool)
    is_chosen[examples.splits == TRAIN] = _chosen(train, share)
    return examples.moving(is_chosen, SELECTION, examples.provenance.sources[TRAIN])


def _chosen(train: Examples, share: float) -> np.ndarray:
    labels = train.labels.tolist()
    remaining = collections.Counter(labels)
    wanted = {label: max(round(share * n), 1) for label, n in remaining.items()}
    is_chosen = np.zeros(len(labels), bool)
    scored: set[int] = set()

    def take(group: list[int], may_exceed: bool) -> bool:
        counts = collections.Counter(labels[index] for index in group)
        for label, count in counts.items():
            if count >= remaining[label] or (count > wanted[label] and not may_exceed):
                return False
        for label, count in counts.items():
            remaining[label] -= count
            wanted[label] -= count
        is_chosen[group] = True
        scored.update(counts)
        return True

    passed_over = [group for group in _groups(train) if not take(group, may_exceed=False)]
    for group in sorted((x for x in passed_over if len(x) > 1), key=len):
        counts = collections.Counter(labels[index] for index in group)
        gain = sum(abs(wanted[x]) - abs(wanted[x] - count) for x, count in counts.items())
        if gain > 0 or not scored.issuperset(counts):
            take(group, may_exceed=True)
    return is_chosen


def _groups(train: Examples) -> list[list[int]]:
    """Lists the groups by their least digests, with a class of one group as single images."""
    counts = np.bincount(np.unique(np.c_[train.labels, train.groups], axis=0)[:, 0])
    groups = np.where(counts[train.labels] > 1, train.groups, -1 - np.arange(len(train)))
    members = collections.defaultdict(list)
    for index in np.argsort(train.digests).tolist():
        members[groups[index]].append(index)
    return list(members.values())
