"""Making a partition of the images into groups or strata, and saying so."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ipu_train.data.discovery.names import TRAIN
from ipu_train.data.examples import Examples
from ipu_train.data.grouping.components import Partition, crossed, joined, set_sizes, without
from ipu_train.errors import UserError, counted

#: The share of its class that a set may have, if there are about five to a class, or three.
FIFTH = 0.22
THIRD = 0.4
#: A set of fewer images is never large, however small its class is.
FEWEST_IN_LARGE_SET = 9

# A join may make a class's groups this much coarser than either partition is alone.
_LEEWAY = 1.2
# A given split is refused if most classes would keep less of their training images than this.
_LEAST_TRAINED = 0.25
_FEWEST_REPEATS = 10
_SELDOM = 0.1


def paths_of(examples: Examples) -> list[str]:
    return [examples.images.name(row) for row in examples.rows.tolist()]


def class_shares(examples: Examples, sets: Partition) -> np.ndarray:
    """For each image, the share of its class that is in its set."""
    return set_sizes(crossed(sets, examples.labels)) / set_sizes(examples.labels)


def answer_scopes(examples: Examples) -> Partition:
    """The sets within which a look-alike gives an image's answer away.

    Those are the classes, or else all images, since a close price or one more tag still tells much.
    """
    return examples.labels if examples.has_classes else np.zeros(len(examples), int)


def tells_labels(examples: Examples, sets: Partition) -> bool:
    """Whether the images of one set mostly share their label too."""
    mates = np.sum(set_sizes(sets) - 1)
    in_class = np.sum(set_sizes(crossed(sets, examples.labels)) - 1)
    chance = set_sizes(examples.labels).mean() / len(examples)
    return bool(in_class > mates * (1 + chance) / 2)


def cuts_groups(examples: Examples, sets: Partition) -> bool:
    """Whether most groups have images in several of the sets, as parts have several exposures."""
    sizes = set_sizes(examples.groups)
    is_cut = set_sizes(crossed(examples.groups, sets)) < sizes
    are_many = len(np.unique(examples.groups[is_cut])) >= _FEWEST_REPEATS
    return bool(are_many and is_cut.mean() > FIFTH and is_cut[sizes > 1].mean() > 0.5)


def fixes_targets(examples: Examples, sets: Partition) -> bool:
    """Whether small sets each have one of many values, as the photos of a house have its price.

    That shows subjects whose images look unlike. Classes are too few to tell anything.
    """
    if examples.has_classes:
        return False
    values = np.unique(examples.targets, axis=0, return_inverse=True)[1].ravel()
    is_small = set_sizes(sets) < FEWEST_IN_LARGE_SET
    groups, in_sets, with_one_value = (
        len(np.unique(crossed(sets, x)[is_small])) for x in (examples.groups, sets, values)
    )
    repeats = groups - in_sets
    chance = set_sizes(values).mean() / len(examples)
    are_enough = repeats >= _FEWEST_REPEATS and is_small.mean() > 0.5
    return are_enough and chance <= _SELDOM and with_one_value - in_sets <= _SELDOM * repeats


def with_copies(examples: Examples, sets: Partition, name: str) -> Examples:
    return _with_groups(examples, sets, name, "")


def with_subjects(examples: Examples, sets: Partition, name: str, reason: str = "") -> Examples:
    """Joins subjects with the groups, as far as each class can still be split.

    Refuses a given split that cuts most of them.
    """
    joinable = _joinable(examples, sets)
    grouped = _with_groups(examples, joinable, name, reason)
    is_mostly_lost = 2 * np.sum(set_sizes(joinable) > 1) < np.sum(set_sizes(sets) > 1)
    if is_mostly_lost and tells_labels(examples, sets):
        provenance = replace(grouped.provenance, unjoined=[*grouped.provenance.unjoined, name])
        grouped = replace(grouped, provenance=provenance)
    if (_is_emptied(grouped) & ~_is_emptied(examples)).mean() > 0.5:
        raise UserError(
            f"Most subjects are on both sides of the given split, so its score would be too high. "
            f"{grouped.provenance.notes[-1]} To ignore that split and hold out whole subjects, "
            "give --split-column none. If these are not subjects, give --group-column none."
        )
    return grouped


def with_strata(examples: Examples, sets: Partition, name: str, reason: str = "") -> Examples:
    """Has each of a few large sets held out in its share. Lone images make one stratum together."""
    is_member = set_sizes(sets) > 1
    strata = crossed(examples.strata, np.where(is_member, sets + 1, 0))
    firsts = np.flatnonzero(is_member)[np.unique(sets[is_member], return_index=True)[1]]
    such_as = " and of ".join(examples.name(index) for index in np.sort(firsts)[:2])
    note = (
        f"Kept in both training and validation, by {name}: {counted(len(firsts), 'large set')}, "
        f"such as those of {such_as}.{reason}"
    )
    return replace(examples, strata=strata).noting([note])


def with_cameras(examples: Examples, sets: Partition) -> Examples:
    reason = " Each looks the same in several classes, as the view of one camera does."
    return with_strata(examples, sets, "their look", reason)


def _with_groups(examples: Examples, sets: Partition, name: str, reason: str) -> Examples:
    groups = joined(examples.groups, sets)
    if len(np.unique(groups)) == len(np.unique(examples.groups)):
        return examples
    members = np.flatnonzero(set_sizes(sets) > 1)
    first, second = np.flatnonzero(sets == sets[members[0]])[:2]
    count = counted(len(np.unique(sets[members])), "group")
    note = (
        f"Grouped by {name}: {len(members):,} images in {count}, "
        f"such as {examples.name(first)} and {examples.name(second)}.{reason}"
    )
    return replace(examples, groups=groups).noting([note])


def _joinable(examples: Examples, sets: Partition) -> Partition:
    """Takes out of the sets the groups that would chain most of a class together.

    Such a group is a blank frame that many clips have, or a patient who is seen in every session.
    """
    groups = examples.groups
    labels = examples.labels

    def coarseness(partition: Partition) -> np.ndarray:
        return np.bincount(labels, class_shares(examples, partition))[labels] / set_sizes(labels)

    limit = np.maximum(THIRD, _LEEWAY * np.maximum(coarseness(groups), coarseness(sets)))
    is_member = set_sizes(sets) > 1
    pairs = crossed(groups, sets)
    spanned = np.bincount(groups, is_member / set_sizes(pairs)).round()[groups]
    for most in (2, 1):
        is_chained = coarseness(joined(groups, sets)) > limit
        sets = without(sets, np.isin(groups, groups[is_chained]) & (spanned > most))
    return sets


def _is_emptied(examples: Examples) -> np.ndarray:
    """For each class, whether the scored images' groups take most of its training images."""
    is_trained = examples.splits == TRAIN
    stays = is_trained & ~np.isin(examples.groups, examples.groups[~is_trained])
    sizes = np.bincount(examples.labels, is_trained)
    return np.bincount(examples.labels, stays) < _LEAST_TRAINED * sizes
