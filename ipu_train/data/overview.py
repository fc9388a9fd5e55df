"""Saying what was understood of a data set, and what could make its score misleading."""

from __future__ import annotations

import collections
from typing import Mapping, Sequence

import numpy as np

from ipu_train.data.discovery.holdout import contents_of
from ipu_train.data.discovery.names import TEST, VALIDATION
from ipu_train.data.splits import ImageData, Split
from ipu_train.errors import listed
from ipu_train.runs.data_record import UNREAD_LABEL

_MOST_CLASSES_LOGGED = 30
_MOST_REASONS = 20


def overview(data: ImageData) -> list[str]:
    """Describes the classes, the splits, the groups and the files left aside, in lines."""
    classes = data.classes
    lines = [f"{len(classes):,} classes: {listed(classes, _MOST_CLASSES_LOGGED)}."]
    # A model that is only scored may be given any split, or another folder.
    titles = "Training", "Validation" if data.train.size else "Scored"
    for title, split, source in zip(titles, (data.train, data.validation), data.sources):
        if source:
            lines.append(
                f"{title}: {split.size:,} images{_per_class(split, classes)} from {source}."
            )
    inventory = data.inventory
    if inventory and TEST in inventory.sources and VALIDATION in inventory.sources:
        lines.append(
            f"Test: {len(inventory.rows_in(TEST)):,} images from {inventory.sources[TEST]}."
        )
    lines += inventory.notes if inventory and data.train.size else ()
    lines += left_aside_lines(data.left_aside)
    if data.validation.pixel_range:
        low, high = data.validation.pixel_range
        lines.append(f"Images of more than 8 bits run from black at {low:g} to white at {high:g}.")
    return lines


def left_aside_lines(counts: Mapping[str, int]) -> list[str]:
    reasons = +collections.Counter(counts)
    shown = reasons.most_common(_MOST_REASONS)
    shown.append(("for other reasons", sum(reasons.values()) - sum(x for _, x in shown)))
    return [f"Left aside: {count:,} file(s) {reason}." for reason, count in shown if count]


def overlap_warning(data: ImageData, trained: np.ndarray) -> tuple[int, str | None]:
    """Counts the validation images that have a `trained` digest, and words a warning."""
    repeats = np.flatnonzero(contents_of(data.validation).are_among(trained))
    if not len(repeats):
        return 0, None
    return len(repeats), (
        f"{len(repeats):,} of the {data.validation.size:,} scored images are copies of training "
        f"images, such as {data.validation.name(repeats[0])}. They make the score too high."
    )


def conflict_warning(data: ImageData) -> str | None:
    groups = [x for x in copies(data) if len({label for _, label in x}) > 1]
    if not groups:
        return None
    names = {label: name for name, label in groups[0]}
    example = " and ".join(list(names.values())[:2])
    return f"{len(groups):,} image(s) have copies in different classes, such as {example}."


def class_counts(split: Split, classes: Sequence[str]) -> np.ndarray:
    labels = contents_of(split).labels
    return np.bincount(labels[labels != UNREAD_LABEL], minlength=len(classes))


def _per_class(split: Split, classes: Sequence[str]) -> str:
    counts = class_counts(split, classes)
    if not counts.any():
        return ""
    if counts.min() == counts.max():
        return f" ({counts[0]:,} a class)"
    return f" ({counts.min():,} to {counts.max():,} a class)"


def copies(data: ImageData) -> list[list[tuple[str, int]]]:
    """Groups the images that have the same pixels, each as its name and label."""
    if data.inventory is None:
        return []
    inventory, groups = data.inventory, collections.defaultdict(list)
    digests = inventory.facts["pixel_digest"]
    values, counts = np.unique(digests, return_counts=True)
    for row in np.flatnonzero(np.isin(digests, values[counts > 1])).tolist():
        groups[digests[row]].append((inventory.pictures.paths[row], inventory.labels[row]))
    return list(groups.values())
