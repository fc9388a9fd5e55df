"""Keeping what is scored apart from what is trained on, by the images' content and groups."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ipu_train.data import splitting
from ipu_train.data.discovery.names import TEST, TRAIN, VALIDATION
from ipu_train.data.examples import SELECTION, Examples
from ipu_train.data.grouping import grouped
from ipu_train.data.images.store import FolderImages
from ipu_train.data.lineage import Lineage
from ipu_train.data.overview import conflict_warnings
from ipu_train.errors import UserError, counted, listed

SEEN = "not scored, since the weights were trained on them, their copies or their groups"

_MOST_CLASSES_NAMED = 5


def hold_out(
    examples: Examples,
    share: float,
    lineage: Lineage | None = None,
    previous: Examples | None = None,
) -> Examples:
    """Makes the final splits of a new run, in which no group is on both sides.

    Without a given split, `share` of each class is held out, and an image that the `previous` run
    knew keeps its side. With one, the groups of scored images leave training. Either way, nothing
    is scored that the weights' `lineage` has seen. A published data set keeps its splits.
    """
    if not isinstance(examples.images, FolderImages):
        return examples
    lineage = lineage or Lineage()
    examples = examples.noting(warnings=conflict_warnings(examples))
    if examples.is_split:
        examples = grouped(examples)
        _check_joined(examples)
        return _without_seen(_without_scored_groups(examples), lineage)
    examples = _with_share_held_out(examples, share, lineage, previous)
    return examples.noting(warnings=_unscored_classes(examples))


def with_selection(examples: Examples, share: float) -> Examples:
    """Sets a share of the training images apart, to decide when training stops."""
    is_chosen = np.zeros(len(examples), bool)
    is_chosen[examples.splits == TRAIN] = splitting.held_out(examples.train, share)
    return examples.moving(is_chosen, SELECTION, examples.provenance.sources[TRAIN])


def as_recorded(found: Examples, recorded: Examples) -> Examples:
    """Puts the images in a run's own splits, groups and order, whatever their files are called."""
    indices = _indices_of(recorded, found)
    is_unused = found.is_used
    is_unused[indices] = False
    reason = "kept out when the run began"
    provenance = found.leaving(is_unused, reason).provenance
    columns = {name: getattr(recorded, name) for name in ("labels", "groups", "strata", "splits")}
    splits = np.where(recorded.splits == recorded.scored_split, found.scored_split, recorded.splits)
    examples = replace(
        found.subset(indices), **{**columns, "splits": splits}, provenance=provenance
    )
    examples = examples.noting(recorded.provenance.notes, recorded.provenance.warnings)
    if not recorded.provenance.is_held_out:
        return examples
    return _held_out(examples, examples.splits == VALIDATION, " as when the run began")


def for_scoring(found: Examples, recorded: Examples | None, lineage: Lineage) -> Examples:
    """Picks the images to score a model on: those that its run held out, or all unseen ones."""
    if not isinstance(found.images, FolderImages):
        return found
    if not found.is_split and recorded and recorded.provenance.is_held_out:
        known = known_to(found, recorded)
        if len(known.train) and len(known.validation) and len(known) > len(recorded) / 2:
            return known.noting(recorded.provenance.notes, recorded.provenance.warnings)
    if not found.is_split:
        sources = {VALIDATION: found.provenance.sources[TRAIN]}
        found = found.moving(np.ones(len(found), bool), VALIDATION, sources[VALIDATION])
        found = replace(found, provenance=replace(found.provenance, sources=sources))
    if recorded is None:
        return found
    own = recorded.validation.all_digests
    if found.are_among(own).all():
        return found.noting(warnings=recorded.provenance.warnings)
    return _without_seen(grouped(found), lineage, own) if lineage.has_seen(found).any() else found


def without_groups_of(examples: Examples, chooser: Examples, whole: Examples) -> Examples:
    """Drops the scored images that share a group with any that chose the model.

    `whole` has all the splits of the folder, in which the groups are sought.
    """
    if isinstance(whole.images, FolderImages):
        whole = grouped(whole)
    is_related = np.isin(whole.groups, whole.groups[whole.are_among(chooser.all_digests)])
    is_left = examples.are_among(whole.subset(is_related).all_digests)
    reason = "not scored, since validation images of their groups chose this model"
    return examples.leaving(is_left & (examples.splits == examples.scored_split), reason)


def known_to(found: Examples, recorded: Examples) -> Examples:
    """Keeps the images that a run trained on or scored, in those splits, with today's labels."""
    is_trained = found.are_among(recorded.train.all_digests)
    is_scored = found.are_among(recorded.validation.all_digests)
    if found.is_split:
        is_known = np.where(found.splits == TRAIN, is_trained, is_scored)
    else:
        is_known = is_trained | is_scored
        found = _held_out(found, is_scored & ~is_trained, " by the run")
    return found.leaving(~is_known, "new since the run began")


def cuts_groups(examples: Examples, recorded: Examples) -> bool:
    """Whether a run's split has any of today's groups on both sides."""
    trained = examples.groups[np.isin(examples.digests, recorded.train.digests)]
    scored = examples.groups[np.isin(examples.digests, recorded.validation.digests)]
    return bool(np.isin(scored, trained).any())


def check_scorable(examples: Examples, folder: str) -> None:
    """Refuses final splits that leave nothing to score."""
    if len(examples.validation):
        return
    if examples.provenance.skipped.get(SEEN):
        raise UserError(
            f"No image in {folder} can be scored: the weights were trained on them, on their "
            "copies or on their groups. Give new images or, to train without a score, --validation "
            "false. If these are not subjects, give --group-column none."
        )
    if len(np.unique(examples.groups)) < len(examples) and examples.provenance.is_held_out:
        grouping = " ".join(examples.provenance.notes)
        raise UserError(
            f"There are no validation images in {folder}, since each class needs all its groups to "
            f"train on, and a group is never cut. {grouping} Add images of other subjects, or pass "
            "--validation false. If these are not subjects, give --group-column none."
        )
    raise UserError(
        f"There are no validation images in {folder}. Add some, raise validation-share, or pass "
        "--validation false."
    )


def missing_from(found: Examples, recorded: Examples) -> int:
    """Counts a run's validation images that are not among those that `found` offers to score."""
    offered = found.validation if found.is_split else found.train
    wanted = recorded.validation
    gone = (~wanted.are_among(offered.all_digests)).sum()
    # This count notices that one of several copies is gone.
    fewer = len(wanted) - offered.are_among(wanted.all_digests).sum()
    return int(max(gone, fewer))


def _with_share_held_out(
    found: Examples, share: float, lineage: Lineage, previous: Examples | None
) -> Examples:
    examples = grouped(found, previous)
    if not share:
        return examples
    _check_joined(examples)
    is_seen = lineage.has_seen(examples)
    barred = is_seen
    due = examples.are_among(lineage.held_out)
    if previous:
        was_trained = examples.are_among(previous.train.all_digests)
        was_scored = examples.are_among(previous.validation.all_digests)
        # A group that has since been found to span both sides is free to go to either.
        spanning = np.intersect1d(examples.groups[was_trained], examples.groups[was_scored])
        is_bound = ~np.isin(examples.groups, spanning)
        barred = barred | (was_trained & is_bound & ~due)
        due = due | (was_scored & is_bound)
    is_chosen = splitting.held_out(examples, share, barred, due)
    if previous and not is_chosen.any():
        return _with_share_held_out(found, share, lineage, None)
    if is_seen.any() and not is_chosen.any():
        return _held_out(examples, is_chosen).leaving(is_seen, SEEN)
    if not previous:
        return _held_out(examples, is_chosen)
    moved = np.sum(np.where(is_chosen, was_trained, was_scored))
    if not moved:
        return _held_out(examples, is_chosen, " as in the last run")
    note = (
        f"{counted(int(moved), 'image is', 'images are')} on another side than in the last run, so "
        "that groups stay whole. The two scores cannot be compared."
    )
    return _held_out(examples, is_chosen).noting([note])


def _held_out(examples: Examples, is_chosen: np.ndarray, how: str = "") -> Examples:
    source = f"{examples.provenance.sources[TRAIN]}, held out{how}"
    examples = examples.moving(is_chosen, VALIDATION, source)
    return replace(examples, provenance=replace(examples.provenance, is_held_out=True))


def _unscored_classes(examples: Examples) -> list[str]:
    unscored = np.flatnonzero((examples.train.counts > 0) & (examples.validation.counts == 0))
    if not (len(unscored) and len(examples.validation)):
        return []
    names = listed([examples.classes[x] for x in unscored.tolist()], _MOST_CLASSES_NAMED)
    task = examples.task
    count = counted(len(unscored), f"{task.noun} has", f"{task.plural} have")
    return [
        f"{count} no score, since no group can be spared from "
        f"training: {names}. Add images of other subjects."
    ]


def _without_scored_groups(examples: Examples) -> Examples:
    """Drops the training images whose groups have validation or test images."""
    counts = examples.train.counts
    for split, title in ((VALIDATION, "validation"), (TEST, "test")):
        is_shared = np.isin(examples.groups, examples.of_split(split).groups)
        reason = f"kept out of training, as copies of {title} images or in their groups"
        examples = examples.leaving(is_shared & (examples.splits == TRAIN), reason)
    emptied = np.flatnonzero((counts > 0) & (examples.train.counts == 0))
    if len(emptied):
        raise UserError(
            f"Every training image of the {examples.task.noun} {examples.classes[emptied[0]]} has "
            "a copy that is scored, or is in the group of a scored image. Remove those, or give "
            "--split-column none, which pools all splits and holds out a share of them."
        )
    return examples


def _check_joined(examples: Examples) -> None:
    """Refuses groups that would leave a subject on both sides."""
    provenance = examples.provenance
    if not provenance.unjoined:
        return
    if provenance.seeks_subjects:
        remedy = "Name the subject to hold out, with --group-column or --group-pattern."
    else:
        remedy = "Remove the copies that join one subject to another."
    raise UserError(
        f"The images are related in two ways, and no split keeps both apart. "
        f"{' '.join(provenance.notes)} They are also related by {provenance.unjoined[0]}, "
        f"which gives their labels away. {remedy} If there is no subject, give --group-column none."
    )


def _without_seen(examples: Examples, lineage: Lineage, own: np.ndarray | None = None) -> Examples:
    """Drops the scored images that the weights have seen, or whose groups they have.

    A run that is scored again keeps its `own` validation images, and so its score.
    """
    is_seen = np.isin(examples.groups, examples.groups[lineage.has_seen(examples)])
    if own is not None:
        is_seen &= ~examples.are_among(own)
    return examples.leaving(is_seen & (examples.splits == examples.scored_split), SEEN)


def _indices_of(recorded: Examples, found: Examples) -> np.ndarray:
    """Finds each recorded example now. Copies of one file are taken in turn, by class and side."""

    def keys(examples: Examples) -> list[tuple[int, bytes, bool]]:
        is_scored = (examples.splits == examples.scored_split) & found.is_split
        targets = (target.tobytes() for target in examples.targets)
        return list(zip(examples.digests.tolist(), targets, is_scored.tolist()))

    if np.array_equal(recorded.digests, found.digests) and np.array_equal(
        recorded.targets, found.targets
    ):
        return np.arange(len(found))
    places: dict[tuple[int, bytes, bool], list[int]] = {}
    for index, key in reversed(list(enumerate(keys(found)))):
        places.setdefault(key, []).append(index)
    return np.array([places[key].pop() for key in keys(recorded)], int)
