"""Keeping what is scored apart from what is trained on, by the images' content and groups."""

from __future__ import annotations

import collections
from dataclasses import replace

import numpy as np

from ipu_train.data.discovery.names import TEST, TRAIN
from ipu_train.data.images.likeness import near_copies
from ipu_train.data.splits import SEEN, ImageData, Split
from ipu_train.errors import UserError
from ipu_train.runs.data_record import LIKENESS, Contents, DataRecord, fingerprint


def contents_of(split: Split) -> Contents:
    return split.contents or Contents.of([], [], [])


def all_contents(data: ImageData) -> Contents:
    return Contents.joined([contents_of(data.train), contents_of(data.validation)])


def fingerprint_of(data: ImageData) -> str | None:
    """Identifies the data as its source gave it. Synthetic data has no fingerprint."""
    if data.train.contents is None:
        return None
    return fingerprint(data.classes, data.train.contents, contents_of(data.validation))


def hold_out(data: ImageData, share: float, earlier: DataRecord | None = None) -> ImageData:
    """Makes the final splits of a new run, in which no group is on both sides.

    Without a given split, `share` of each class is held out. Names, order and the seed have no say
    in which. With one, the groups of scored images leave training. Either way, nothing is scored
    that the `earlier` run trained on. A published data set keeps its splits as they are.
    """
    if data.inventory is None:
        return data
    if data.is_split:
        return _less_seen(_less_copies(data), earlier, is_own=False)
    contents = contents_of(data.train)
    barred = _are_seen(data.train, earlier)
    due = contents.are_among(earlier.held_out) if earlier else barred
    chosen = _choose(contents, _groups_of(data.train), share, barred, due)
    how = "as before" if (barred | due).any() else "by their content"
    data = data.held_out(np.flatnonzero(~chosen), np.flatnonzero(chosen), how)
    return data.leaving(SEEN, int(barred.sum())) if share and not chosen.any() else data


def share_of(split: Split, share: float) -> tuple[Split, Split]:
    """Cuts a split in two between its groups. The second has about `share` of each class."""
    contents, nothing = contents_of(split), np.zeros(split.size, bool)
    groups = _divisible(contents.labels, _groups_of(split))
    chosen = _choose(contents, groups, share, barred=nothing, due=nothing)
    return split.subset(np.flatnonzero(~chosen)), split.subset(np.flatnonzero(chosen))


def folds(labels: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """Gives each image a fold, so that groups stay whole and each class is spread evenly."""
    members = _members(_divisible(labels, groups), np.arange(len(labels)))
    taken, found = np.zeros((labels.max() + 1, count), int), np.zeros(len(labels), int)
    sizes = np.zeros(count, int)
    for group in sorted(members, key=len, reverse=True):
        found[group] = fold = np.lexsort((sizes, taken[labels[group]].sum(axis=0)))[0]
        np.add.at(taken[:, fold], labels[group], 1)
        sizes[fold] += len(group)
    return found


def as_recorded(data: ImageData, record: DataRecord) -> ImageData:
    """Puts the images in the run's own splits and order, whatever their files are now called."""
    train = _places(record.train, contents_of(data.train))
    if not data.is_split:
        held_out = _places(record.validation, contents_of(data.train))
        return data.held_out(train, held_out, "as when the run began")
    validation = _places(record.validation, contents_of(data.validation))
    kept = replace(
        data, train=data.train.subset(train), validation=data.validation.subset(validation)
    )
    kept = kept.leaving(SEEN, data.validation.size - len(validation))
    return kept.leaving("kept out of training when the run began", data.train.size - len(train))


def cuts_groups(data: ImageData) -> bool:
    """Whether any group has training images and validation images."""
    return bool(np.isin(_groups_of(data.train), _groups_of(data.validation)).any())


def for_scoring(data: ImageData, record: DataRecord | None) -> ImageData:
    """Picks the images to score a model on: those its run held out, or else all unseen ones."""
    if data.is_split:
        return _less_seen(data, record) if data.inventory else data
    contents = contents_of(data.train)
    if record and record.is_held_out:
        trained = contents.are_among(record.train.all_digests)
        scored = contents.are_among(record.validation.all_digests) & ~trained
        known, recorded = trained | scored, len(record.train.labels) + len(record.validation.labels)
        if trained.any() and scored.any() and known.sum() > recorded / 2:
            data = data.leaving("new since the run began", int((~known).sum()))
            return data.held_out(np.flatnonzero(trained), np.flatnonzero(scored), "by the run")
    nothing, sources = data.train.subset(np.zeros(0, int)), ("", data.sources[0])
    return _less_seen(replace(data, train=nothing, validation=data.train, sources=sources), record)


def missing_from(data: ImageData, record: DataRecord) -> int:
    """Counts the run's validation images that are not among those that `data` offers to score."""
    offered = contents_of(data.validation if data.is_split else data.train)
    wanted = record.validation
    # The second count notices that one of several copies is gone.
    gone = (~wanted.are_among(offered.all_digests)).sum()
    return int(max(gone, len(wanted.labels) - offered.are_among(wanted.all_digests).sum()))


def record_of(data: ImageData, earlier: DataRecord | None) -> DataRecord:
    """Records which images a run trains on and scores, with those of the `earlier` stages."""
    train, validation = contents_of(data.train), contents_of(data.validation)
    none, likenesses = np.zeros(0, "u8"), data.train.likenesses
    if earlier:
        is_other = ~np.isin(earlier.likenesses["hash"], likenesses["hash"])
        likenesses = np.concatenate([likenesses, earlier.likenesses[is_other]]).astype(LIKENESS)
    return DataRecord(
        train,
        validation,
        data.is_held_out,
        np.setdiff1d(earlier.trained, train.all_digests) if earlier else none,
        np.setdiff1d(earlier.held_out, validation.all_digests) if earlier else none,
        earlier is not None and earlier.has_unknown_origin,
        likenesses=likenesses,
    )


def _less_copies(data: ImageData) -> ImageData:
    """Drops the training images whose groups have validation or test images."""
    inventory, groups, whole = data.inventory, _groups_of(data.train), contents_of(data.train)
    assert inventory is not None
    leaves = np.zeros(len(groups), bool)
    for split in (x for x in inventory.sources if x != TRAIN):
        shared = np.isin(groups, inventory.groups[inventory.rows_in(split)]) & ~leaves
        kind = "test" if split == TEST else "validation"
        reason = f"kept out of training, as copies of {kind} images or in their groups"
        data, leaves = data.leaving(reason, int(shared.sum())), leaves | shared
    emptied = [data.classes[x] for x in np.setdiff1d(whole.labels, whole.labels[~leaves])]
    if emptied:
        raise UserError(
            f"Every training image of the class {emptied[0]} has a copy that is scored. "
            "Remove the copies, or give --split-column none, which holds out a share of all images."
        )
    return replace(data, train=data.train.subset(np.flatnonzero(~leaves)))


def _less_seen(data: ImageData, earlier: DataRecord | None, is_own: bool = True) -> ImageData:
    """Drops the validation images that an earlier run trained on, or whose groups it did.

    If the run `is_own`, the one that is scored, it keeps its validation images and so its score.
    """
    if earlier is None:
        return data
    splits = data.train, data.validation
    groups = [_groups_of(split)[_are_seen(split, earlier)] for split in splits]
    is_seen = np.isin(_groups_of(data.validation), np.concatenate(groups))
    if is_own:
        is_seen &= ~contents_of(data.validation).are_among(earlier.validation.all_digests)
    unseen = data.validation.subset(np.flatnonzero(~is_seen))
    return replace(data, validation=unseen).leaving(SEEN, int(is_seen.sum()))


def _are_seen(split: Split, record: DataRecord | None) -> np.ndarray:
    """Whether each image, or a near copy of it, is one that the weights were trained on."""
    if record is None:
        return np.zeros(split.size, bool)
    contents = contents_of(split)
    is_seen = contents.are_among(record.trained)
    new = np.flatnonzero(~is_seen & ~contents.are_among(record.held_out))
    if len(new) and len(record.likenesses):
        both = np.concatenate([split.likenesses[new], record.likenesses])
        first, second = near_copies(both["thumbnail"], both["hash"], both["label"])
        is_seen[new[first[(first < len(new)) & (second >= len(new))]]] = True
    return is_seen


def _groups_of(split: Split) -> np.ndarray:
    return contents_of(split).pixel_digests if split.groups is None else split.groups


def _divisible(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Numbers the groups anew, and breaks up any that is a whole class into single images."""
    numbers = np.unique(groups, return_inverse=True)[1]
    counts = np.bincount(np.unique(np.c_[labels, numbers], axis=0)[:, 0])
    return np.where(counts[labels] > 1, numbers, len(labels) + np.arange(len(labels)))


def _members(groups: np.ndarray, order: np.ndarray) -> list[list[int]]:
    members = collections.defaultdict(list)
    for index, group in zip(order.tolist(), groups[order].tolist()):
        members[group].append(index)
    return list(members.values())


def _choose(
    contents: Contents, groups: np.ndarray, share: float, barred: np.ndarray, due: np.ndarray
) -> np.ndarray:
    """Marks groups to hold out, up to `share` of each class: all `due` ones, and none `barred`."""
    labels = contents.labels.tolist()
    remaining = collections.Counter(labels)
    wanted = {label: max(round(share * n), int(share > 0)) for label, n in remaining.items()}
    chosen = np.zeros(len(labels), bool)
    scored: set[int] = set()

    def take(group: list[int], may_exceed: bool) -> bool:
        if wanted[labels[group[0]]] <= 0 and not may_exceed:
            return False
        counts = collections.Counter(labels[index] for index in group)
        for label, count in counts.items():
            if count >= remaining[label] or (count > wanted[label] and not may_exceed):
                return False
        for label, count in counts.items():
            remaining[label] -= count
            wanted[label] -= count
        chosen[group] = True
        scored.update(counts)
        return True

    order = np.argsort(contents.digests)
    order = order[~np.isin(groups, groups[barred])[order]] if share else order[:0]
    is_due = np.isin(groups, groups[due]).tolist()
    members = sorted(_members(groups, order), key=lambda group: not is_due[group[0]])
    passed_over = [group for group in members if not take(group, is_due[group[0]])]
    # A group that is too large is still taken if a class needs it, or if it nears the share.
    for group in sorted((x for x in passed_over if len(x) > 1), key=len):
        counts = collections.Counter(labels[index] for index in group)
        gain = sum(abs(wanted[x]) - abs(wanted[x] - count) for x, count in counts.items())
        if gain > 0 or not scored.issuperset(counts):
            take(group, may_exceed=True)
    return chosen


def _places(recorded: Contents, found: Contents) -> np.ndarray:
    """Finds each recorded example's index now. Copies of one file with one label are alike."""
    places = {key: index for index, key in enumerate(zip(found.digests, found.labels))}
    if np.array_equal(recorded.digests, found.digests) and (recorded.labels == found.labels).all():
        return np.arange(len(found.labels))
    return np.array([places[key] for key in zip(recorded.digests, recorded.labels)], int)
