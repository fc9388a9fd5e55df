"""Grouping a folder's images: copies, then the subjects that are named, then any that are found."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ipu_train.data.discovery.readers.file_names import SOURCE_IMAGES
from ipu_train.data.discovery.reports import Subjects
from ipu_train.data.examples import Examples
from ipu_train.data.grouping import copies, looks
from ipu_train.data.grouping.components import (
    Partition,
    by_key,
    components,
    crossed,
    set_sizes,
    without,
)
from ipu_train.data.grouping.orders import with_runs
from ipu_train.data.grouping.search import with_found_subjects
from ipu_train.data.grouping.sets import (
    FEWEST_IN_LARGE_SET,
    FIFTH,
    THIRD,
    answer_scopes,
    class_shares,
    paths_of,
    with_cameras,
    with_copies,
    with_subjects,
)
from ipu_train.data.images.store import FolderImages


def grouped(examples: Examples, previous: Examples | None = None) -> Examples:
    """Fills in the groups and strata of a folder's examples, with a note on each reason.

    `previous` are the examples of the last run on this folder, whose sides are to be kept.
    """
    examples = with_found_subjects(with_known_groups(examples))
    if not examples.provenance.seeks_subjects or _has_given_subjects(examples):
        return examples
    return with_runs(examples, previous)


def with_known_groups(examples: Examples) -> Examples:
    """Groups what needs no test: copies, and the subjects that an option or a header names."""
    examples = replace(examples, groups=np.arange(len(examples)))
    examples = with_copies(examples, by_key(examples.pixel_digests.tolist()), "exact copies")
    examples = _with_near_copies(examples)
    paths = paths_of(examples)
    named = [
        (x, by_key(map(x.keys.get, paths))) for x in examples.provenance.subjects if x.is_certain
    ]
    # Of two that cannot both be followed, as patients and their sessions, the finer is the subject.
    for subjects, sets in sorted(named, key=lambda pair: set_sizes(pair[1]).mean()):
        if not _says_nothing(examples, subjects, sets):
            examples = with_subjects(examples, sets, subjects.name)
    return examples


def _has_given_subjects(examples: Examples) -> bool:
    """Whether most images are grouped by a table or a folder, to which an order adds little."""
    paths = paths_of(examples)
    for subjects in (x for x in examples.provenance.subjects if x.is_certain or x.is_likely):
        sets = by_key(map(subjects.keys.get, paths))
        is_whole = set_sizes(crossed(sets, examples.groups)) == set_sizes(sets)
        if subjects.name != SOURCE_IMAGES and np.mean(is_whole & (set_sizes(sets) > 1)) > 0.5:
            return True
    return False


def _says_nothing(examples: Examples, subjects: Subjects, sets: Partition) -> bool:
    """Whether a column that only its header names has one value, or repeats the classes."""
    count = len(np.unique(sets))
    pairs = len(np.unique(crossed(sets, examples.labels)))
    are_classes = count == pairs == len(np.unique(examples.labels))
    is_by_header = bool(subjects.column) and examples.provenance.seeks_subjects
    return is_by_header and (count == 1 or are_classes)


def _with_near_copies(examples: Examples) -> Examples:
    """Groups near copies, unless they are so many that they are what a fixed camera sees."""
    assert isinstance(examples.images, FolderImages)
    order = np.argsort(examples.digests, kind="stable")  # So that the files' names have no say.
    thumbnails = examples.images.facts["thumbnail"][examples.rows[order]]
    scopes = answer_scopes(examples)[order]
    sets = components(len(examples), order[copies.near_copies(thumbnails, scopes)])
    is_large = set_sizes(sets) >= FEWEST_IN_LARGE_SET
    examples = with_copies(examples, without(sets, is_large), "near copies")
    if not is_large.any():
        return examples
    scenes = without(sets, ~is_large)
    shares = class_shares(examples, scenes)
    cameras = looks.matched_across_classes(examples, scenes)
    is_stratum = is_large & (shares > (THIRD if cameras is None else FIFTH))
    scenes = scenes if cameras is None else cameras
    examples = with_copies(examples, without(scenes, is_stratum), "near copies of one scene")
    if not is_stratum.any():
        return examples
    if cameras is None:  # As strata, they would hide from the test whatever names them.
        note = f"{is_stratum.sum():,} images are too alike to tell near copies among them."
        return examples.noting([note])
    return with_cameras(examples, without(scenes, ~is_stratum))
