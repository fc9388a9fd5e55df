"""Saying what was understood of a data set, and what could make its score misleading."""

from __future__ import annotations

import collections
from typing import Mapping

import numpy as np

from ipu_train.data.discovery.names import TEST, TRAIN, VALIDATION
from ipu_train.data.examples import SELECTION, Examples
from ipu_train.data.images.pixel_range import PixelRange
from ipu_train.data.images.store import FolderImages
from ipu_train.errors import counted, listed

_MOST_CLASSES_LOGGED = 30
_MOST_REASONS = 20


def overview(examples: Examples, pixel_range: PixelRange | None) -> list[str]:
    """Describes the classes, the splits, the groups and the skipped files, in lines."""
    classes = examples.classes
    provenance = examples.provenance
    noun = examples.task.noun if len(classes) == 1 else examples.task.plural
    lines = [f"{len(classes):,} {noun}: {listed(classes, _MOST_CLASSES_LOGGED)}."]
    trains = len(examples.train) > 0
    titles = {
        TRAIN: "Training",
        SELECTION: "To decide when to stop",
        TEST: "Test",
        # A model that is only scored may be given any split, or another folder.
        examples.scored_split: "Validation" if trains else "Scored",
    }
    for split in (x for x in (TRAIN, SELECTION, VALIDATION, TEST) if x in provenance.sources):
        part = examples.of_split(split)
        source = provenance.sources[split]
        lines.append(f"{titles[split]}: {len(part):,} images{_summary(part)} from {source}.")
    if trains:
        lines += provenance.notes
    lines += skipped_lines(provenance.skipped)
    if pixel_range:
        low, high = pixel_range
        lines.append(f"Images of more than 8 bits run from black at {low:g} to white at {high:g}.")
    return lines


def skipped_lines(counts: Mapping[str, int]) -> list[str]:
    reasons = +collections.Counter(counts)
    shown = reasons.most_common(_MOST_REASONS)
    shown.append(("for other reasons", sum(reasons.values()) - sum(x for _, x in shown)))
    return [f"Skipped {counted(count, 'file')}: {reason}." for reason, count in shown if count]


def overlap(examples: Examples, trained: np.ndarray) -> np.ndarray:
    """The indices of the validation images that have a `trained` digest."""
    return np.flatnonzero(examples.validation.are_among(trained))


def score_warnings(examples: Examples, trained: np.ndarray) -> list[str]:
    """All that the data tells against a score of weights that have seen the `trained` digests."""
    warnings = list(examples.provenance.warnings)
    repeats = overlap(examples, trained)
    if len(repeats):
        scored = examples.validation
        warnings.append(
            f"{len(repeats):,} of the {len(scored):,} scored images are copies of training images, "
            f"such as {scored.name(repeats[0])}. They make the score too high."
        )
    return warnings


def conflict_warnings(examples: Examples) -> list[str]:
    """Says so if copies of one image have different labels."""
    conflicts = [x for x in exact_copies(examples) if np.ptp(examples.targets[x], axis=0).any()]
    if not conflicts:
        return []
    names = {examples.label_text(index): examples.name(index) for index in conflicts[0]}
    example = " and ".join(list(names.values())[:2])
    images = counted(len(conflicts), "image has", "images have")
    return [f"{images} copies with different labels, such as {example}."]


def exact_copies(examples: Examples) -> list[list[int]]:
    """The indices of each set of a folder's images that have the same pixels."""
    if not isinstance(examples.images, FolderImages):
        return []
    digests = examples.pixel_digests
    values, counts = np.unique(digests, return_counts=True)
    copies = collections.defaultdict(list)
    for index in np.flatnonzero(np.isin(digests, values[counts > 1])).tolist():
        copies[digests[index]].append(index)
    return list(copies.values())


def _summary(examples: Examples) -> str:
    summary = examples.task.reader.summary(examples.targets, len(examples.classes))
    return summary and f" ({summary})"
