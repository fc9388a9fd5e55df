"""Choosing validation images by their content, and finding a run's split again."""

from __future__ import annotations

import collections
from dataclasses import replace

import numpy as np

from ipu_train.data.splits import ImageData, Split
from ipu_train.runs.data_record import Contents, DataRecord, fingerprint


def contents_of(split: Split) -> Contents:
    return split.contents or Contents.of([], [], [])


def fingerprint_of(data: ImageData) -> str | None:
    """Of the data as its source gave it. Synthetic data has none."""
    if data.train.contents is None:
        return None
    return fingerprint(data.classes, data.train.contents, contents_of(data.validation))


def hold_out(data: ImageData, share: float, earlier: DataRecord | None = None) -> ImageData:
    """Moves `share` of each class to validation. Names, order and the seed have no say in it.

    Copies stay on one side. So does every image that the `earlier` run has seen, unless that would
    leave a class untrained or nothing to score.
    """
    if data.is_split:
        return data
    contents = contents_of(data.train)
    if earlier and share:
        trained, scored = (contents.are_among(x) for x in (earlier.trained, earlier.held_out))
        chosen = _choose(contents, share, trained, scored & ~trained)
        if chosen.any() and (trained | scored).any():
            return _split(data, np.flatnonzero(~chosen), np.flatnonzero(chosen), "as before")
    nothing = np.zeros(data.train.size, bool)
    chosen = _choose(contents, share, nothing, nothing)
    return _split(data, np.flatnonzero(~chosen), np.flatnonzero(chosen), "by their content")


def as_recorded(data: ImageData, record: DataRecord) -> ImageData:
    """The same images in the run's own splits and order, whatever their files are now called."""
    train = _places(record.train, contents_of(data.train))
    if not data.is_split:
        held_out = _places(record.validation, contents_of(data.train))
        return _split(data, train, held_out, "as when the run began")
    validation = _places(record.validation, contents_of(data.validation))
    return replace(
        data, train=data.train.subset(train), validation=data.validation.subset(validation)
    )


def for_scoring(data: ImageData, record: DataRecord | None) -> ImageData:
    """Of a folder with most of the run's images, those that it held out. Of any other, all."""
    if data.is_split:
        return data
    contents, everything = contents_of(data.train), np.arange(data.train.size)
    if record and record.is_held_out:
        trained = contents.are_among(record.train.all_digests)
        scored = contents.are_among(record.validation.all_digests) & ~trained
        known, recorded = trained | scored, len(record.train.labels) + len(record.validation.labels)
        if trained.any() and scored.any() and known.sum() > recorded / 2:
            others = {"new since the run began": int((~known).sum())}
            data = replace(data, left_aside={**data.left_aside, **others})
            return _split(data, everything[trained], everything[scored], "by the run")
    nothing = data.train.subset(everything[:0])
    return replace(data, train=nothing, validation=data.train, sources=("", data.sources[0]))


def missing_from(data: ImageData, record: DataRecord) -> int:
    """How many of the run's validation images are not among those that `data` offers to score."""
    offered, wanted = (
        contents_of(data.validation if data.is_split else data.train),
        record.validation,
    )
    # The second count notices that one of several copies is gone.
    gone = (~wanted.are_among(offered.all_digests)).sum()
    return int(max(gone, len(wanted.labels) - offered.are_among(wanted.all_digests).sum()))


def record_of(data: ImageData, earlier: DataRecord | None) -> DataRecord:
    train, validation, none = (
        contents_of(data.train),
        contents_of(data.validation),
        np.zeros(0, "u8"),
    )
    return DataRecord(
        train,
        validation,
        data.is_held_out,
        np.setdiff1d(earlier.trained, train.all_digests) if earlier else none,
        np.setdiff1d(earlier.held_out, validation.all_digests) if earlier else none,
        earlier is not None and earlier.has_unknown_origin,
    )


def _choose(contents: Contents, share: float, barred: np.ndarray, due: np.ndarray) -> np.ndarray:
    """Whether each image is held out. Those that are `due` are, beyond the share too."""
    labels, copies = contents.labels.tolist(), collections.defaultdict(list)
    for index in np.argsort(contents.digests).tolist():
        copies[contents.pixel_digests[index]].append(index)
    remaining = collections.Counter(labels)
    wanted = {label: max(round(share * n), int(share > 0)) for label, n in remaining.items()}
    chosen, passed_over = np.zeros(len(labels), bool), []

    def take(group: list[int], beyond_share: bool) -> bool:
        counts = collections.Counter(labels[index] for index in group)
        for label, count in counts.items():
            if count >= remaining[label] or (count > wanted[label] and not beyond_share):
                return False
        for label, count in counts.items():
            remaining[label] -= count
            wanted[label] -= count
        chosen[group] = True
        return True

    is_barred, is_due = barred.tolist(), due.tolist()
    groups = [x for x in copies.values() if not any(is_barred[index] for index in x)]
    for group in sorted(groups, key=lambda x: not is_due[x[0]]):
        if not take(group, beyond_share=is_due[group[0]]):
            passed_over.append(group)
    # A class whose images all have many copies still gets one of them.
    scored = set(contents.labels[chosen].tolist())
    for group in passed_over if share else ():
        if labels[group[0]] not in scored and take(group, beyond_share=True):
            scored.add(labels[group[0]])
    return chosen


def _places(recorded: Contents, found: Contents) -> np.ndarray:
    """Where each recorded example is now. Copies of one file with one label are alike."""
    places = {key: index for index, key in enumerate(zip(found.digests, found.labels))}
    if np.array_equal(recorded.digests, found.digests) and (recorded.labels == found.labels).all():
        return np.arange(len(found.labels))
    return np.array([places[key] for key in zip(recorded.digests, recorded.labels)], int)


def _split(data: ImageData, train: np.ndarray, validation: np.ndarray, how: str) -> ImageData:
    whole = data.train
    return replace(data, train=whole.subset(train), validation=whole.subset(validation)).held_out(
        how
    )
