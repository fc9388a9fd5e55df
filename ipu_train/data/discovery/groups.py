"""Grouping the images that must not be on both sides of a split: copies, and those of a subject.

Too wide a group cannot raise a score. So each reason to group is followed, except in a class that
could then not be both trained and scored.
"""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Sequence

import numpy as np

from ipu_train.data.components import ImagePairs, components, pairs_by_key
from ipu_train.data.discovery.claims import Subjects
from ipu_train.data.discovery.inventory import Inventory
from ipu_train.data.discovery.names import TRAIN
from ipu_train.data.images.likeness import near_copies
from ipu_train.errors import UserError, listed

log = logging.getLogger(__name__)

# A class has to keep this much of its training images, and of the share that is to be held out.
_FAIR_PART = 0.25
# Groups that may be no subjects are followed only if they are at most this many times the share.
_NEAR_SHARE = 2
_MOST_CLASSES_NAMED = 5


def grouped(inventory: Inventory, subjects: Sequence[Subjects], share: float) -> Inventory:
    """Adds the groups to an inventory, of which `share` is to be held out unless it is split."""
    facts, paths = inventory.facts, inventory.pictures.paths
    grouping = _Grouping(inventory, share)
    order = np.argsort(facts["digest"])  # So that the files' names have no say.
    pairs = near_copies(facts["thumbnail"][order], facts["hash"][order], inventory.labels[order])
    alike = grouping.join("near copies", order[pairs])
    for each in (x for x in subjects if x.keys and (x.is_certain or x.is_likely or not x.column)):
        pairs = pairs_by_key(map(each.keys.get, paths))
        if grouping.admits(each, pairs):
            grouping.join(each.name, pairs)
    return replace(inventory, groups=grouping.groups, are_recognizable=~alike, notes=grouping.notes)


class _Grouping:
    """Joins an inventory's images into `groups`, one reason at a time, with `notes` for the log."""

    def __init__(self, inventory: Inventory, share: float) -> None:
        self.notes: list[str] = []
        self.groups = np.arange(len(inventory.labels))
        self._inventory, self._labels = inventory, inventory.labels
        self._is_trained = inventory.splits == TRAIN
        self._sizes = np.bincount(self._labels[self._is_trained], minlength=len(inventory.classes))
        self.is_split = not self._is_trained.all()
        self._share = 0 if self.is_split else share
        self._adopt("exact copies", pairs_by_key(inventory.facts["pixel_digest"].tolist()))

    def admits(self, subjects: Subjects, pairs: ImagePairs) -> bool:
        """Whether to group by these subjects. Refuses a split that cuts most of a column's."""
        own, joined = components(len(self.groups), pairs), self._joined(pairs)
        are_classes = len(set(zip(own, self._labels))) == len(set(own)) == len(self._sizes)
        if subjects.column and are_classes:
            return False
        is_unfair = self._unfair(joined) & ~self._unfair(self.groups)
        if subjects.is_certain:
            if self.is_split and subjects.column and is_unfair.mean() > 0.5:
                raise UserError(
                    f"By {subjects.name}, most subjects are on both sides of the given split, so "
                    "its score would be too high. --split-column none holds out whole subjects in "
                    "its place. If they are no subjects, give --group-column none."
                )
            return True
        limits = np.maximum(_NEAR_SHARE * self._share * self._sizes, self._largest(self.groups))
        are_small = (is_unfair | (self._largest(joined) > limits)).mean() <= 0.5
        if subjects.column and self._share and not are_small:
            self.notes.append(f"Not grouped by {subjects.name}, whose groups are too large.")
        return bool(self._share and are_small)

    def join(self, name: str, pairs: ImagePairs) -> np.ndarray:
        """Joins the pairs' groups. Tells for each image whether its class had to be left out."""
        is_unfair = self._unfair(self._joined(pairs)) & ~self._unfair(self.groups)
        if is_unfair.any():
            classes = [self._inventory.classes[x] for x in np.flatnonzero(is_unfair).tolist()]
            log.warning(
                "Grouping by %s is dropped in %d class(es), where too few images would be left %s: "
                "%s. Images of one group may be on both sides there, and raise the score.",
                *(name, len(classes), "to train on" if self.is_split else "to hold out"),
                listed(classes, _MOST_CLASSES_NAMED),
            )
            # Pairs may lead through a class that is left out, so the others are paired anew.
            whole = components(len(self.groups), pairs) + 1
            pairs = pairs_by_key(np.where(is_unfair[self._labels], 0, whole).tolist())
        self._adopt(name, pairs)
        return is_unfair[self._labels]

    def _adopt(self, name: str, pairs: ImagePairs) -> None:
        if (self.groups[pairs[0]] != self.groups[pairs[1]]).any():
            members = np.unique(pairs)
            count = len(np.unique(components(len(self.groups), pairs)[members]))
            example = " and ".join(self._inventory.pictures.paths[x] for x in pairs[:, 0])
            self.notes.append(
                f"Grouped by {name}: {len(members):,} images in {count:,} group(s), such as "
                f"{example}."
            )
            self.groups = self._joined(pairs)

    def _joined(self, pairs: ImagePairs) -> np.ndarray:
        return components(len(self.groups), self.groups[pairs])[self.groups]

    def _unfair(self, groups: np.ndarray) -> np.ndarray:
        """For each class, whether too little of it would be left to train on, or to hold out."""
        if not self.is_split:
            return self._sizes - self._largest(groups) < _FAIR_PART * self._share * self._sizes
        stays = self._is_trained & ~np.isin(groups, groups[~self._is_trained])
        kept = np.bincount(self._labels[stays], minlength=len(self._sizes))
        return kept < _FAIR_PART * self._sizes

    def _largest(self, groups: np.ndarray) -> np.ndarray:
        """For each class, the most of its images that are in one group."""
        largest, count = np.zeros_like(self._sizes), len(self._sizes)
        cells, sizes = np.unique(groups.astype(np.int64) * count + self._labels, return_counts=True)
        np.maximum.at(largest, cells % count, sizes)
        return largest
