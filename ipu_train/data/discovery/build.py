"""From a folder to `Examples`: list it, merge the readers' reports, and scan the images."""

from __future__ import annotations

import collections
import logging
import os
from dataclasses import replace
from typing import Mapping, NamedTuple, Sequence

import numpy as np

from ipu_train.data.discovery.image_folder import ImageFolder
from ipu_train.data.discovery.merging.classes import Part
from ipu_train.data.discovery.merging.subjects import merged_subjects
from ipu_train.data.discovery.names import TEST, TRAIN, VALIDATION
from ipu_train.data.discovery.readers.file_names import by_pattern, source_images
from ipu_train.data.discovery.reports import Expected, Subjects
from ipu_train.data.discovery.settings import FolderSettings
from ipu_train.data.discovery.walking import by_name
from ipu_train.data.examples import Examples
from ipu_train.data.images.decoding import report_unreadable
from ipu_train.data.images.store import FolderImages
from ipu_train.data.request import DataRequest
from ipu_train.errors import UserError, listed

log = logging.getLogger(__name__)

_MOST_NAMED = 8


class _Labelled(NamedTuple):
    """The folders that were read, the names of the outputs, and each split's labels."""

    folders: list[ImageFolder]
    classes: Sequence[str]
    parts: dict[str, Part]


def read_folder(request: DataRequest) -> Examples:
    """Reads a folder as it is, with no groups yet: all splits to train, or one to score a model."""
    settings = request.folders
    folders, classes, parts = _labelled(request)
    labels = {path: label for part in parts.values() for path, label in part.labels.items()}
    subjects = _subjects(request, folders, labels)
    examples = scan_images(request, classes, parts)
    counts = collections.Counter(x for each in folders for x in each.skipped(labels).values())
    is_settled = folders[0].is_settled or settings.group_column or settings.group_pattern
    provenance = replace(
        examples.provenance,
        skipped={**counts, **examples.provenance.skipped},
        unlabelled=folders[0].merger.unlabelled(labels),
        subjects=subjects,
        seeks_subjects=not is_settled,
    )
    examples = replace(examples, provenance=provenance)
    if unscored := _unscored(parts, classes):
        warning = (
            f"No training image has {listed(unscored, _MOST_NAMED)}, so the scores leave that out."
        )
        examples = examples.noting(warnings=[warning])
    return examples


def scan_images(
    request: DataRequest, classes: Sequence[str], parts: Mapping[str, Part]
) -> Examples:
    """Decodes every image of these splits, and gives their table, by split, class and name."""
    spare = parts.get(TEST) if VALIDATION in parts else None
    needed = [part for part in parts.values() if part is not spare]
    missing = {where: problem for part in needed for where, problem in part.missing.items()}
    report_unreadable(missing, request.skip_unreadable)
    ordered = {split: _in_order(part, classes) for split, part in parts.items()}
    paths = [path for own, _ in ordered.values() for path in own]
    targets = np.concatenate([own for _, own in ordered.values()])
    splits = [split for split, (own, _) in ordered.items() for _ in own]
    resizes = not request.crops
    images = FolderImages(
        str(request.root), paths, request.preprocessing, resizes, request.keeps_pixels
    )
    fatal = {x: why for x, why in images.problems.items() if not (spare and x in spare.labels)}
    report_unreadable(fatal, request.skip_unreadable)
    sources = {split: part.source for split, part in parts.items()}
    task = needed[0].task
    examples = Examples.of(classes, images, targets, splits, sources, task)
    examples = examples.leaving(np.array([x in images.problems for x in paths], bool), "unreadable")
    if request.known_classes is None:
        _check_readable(examples, task.reader.counts(ordered[TRAIN][1], len(classes)))
    counts = {**examples.provenance.skipped, "named in the table, but not there": len(missing)}
    units = task.reader.units((x for part in needed for x in part.origins.items()), classes)
    return replace(examples, provenance=replace(examples.provenance, skipped=counts, units=units))


def _labelled(request: DataRequest) -> _Labelled:
    """Reads each table for the task that it suits or, if they differ, all for the one that counts.

    That is the option's, or else the training images'. Naming the task that would have been
    found anyway, as a stored run does, so changes nothing.
    """
    expected = Expected(request.task, request.known_classes or ())
    unconstrained = expected._replace(task=None)
    try:
        own = _own_folder(request, unconstrained)
        expected = _with_training_names(request, own, expected)
        return _splits(request, own, expected, unconstrained)
    except UserError:
        if expected.task is None:
            raise
    own = _own_folder(request, expected)
    expected = _with_training_names(request, own, expected)
    if request.known_classes is None:
        own = _own_folder(request, expected)
    return _splits(request, own, expected, expected)


def _own_folder(request: DataRequest, expected: Expected) -> ImageFolder:
    settings = request.folders
    other = settings.validation_path and os.path.expanduser(settings.validation_path)
    return ImageFolder(str(request.root), settings, request.known_classes, expected, other)


def _with_training_names(request: DataRequest, own: ImageFolder, expected: Expected) -> Expected:
    if request.known_classes is not None:
        return expected
    train = own.required(TRAIN)
    _check_task(train, expected)
    return Expected(train.task, train.task.reader.names(train.origins, train.source))


def _splits(
    request: DataRequest, own: ImageFolder, expected: Expected, hint: Expected
) -> _Labelled:
    """Gathers the splits, which must be as `expected`. The tables' readers are given `hint`."""
    settings = request.folders
    classes = expected.names
    folders = [own]
    parts = {} if request.known_classes else {TRAIN: own.required(TRAIN)}
    if request.split == "test":
        parts[TEST] = own.merger.part(TEST) or Part()
        if not parts[TEST].source:
            raise request.no_test_split()
    elif settings.validation_path:
        other = os.path.expanduser(settings.validation_path)
        folders.append(ImageFolder(other, _for_validation_folder(settings), classes, hint))
        parts[VALIDATION] = folders[1].required(VALIDATION, TEST, TRAIN)
    elif validation := own.merger.part(VALIDATION):
        parts[VALIDATION] = validation
    elif test := own.merger.part(TEST):
        parts[TEST] = test
    else:
        own.merger.check_splits_are_used()
        parts[TRAIN] = parts.get(TRAIN) or own.required(TRAIN)
    for part in parts.values():
        _check_task(part, expected)
        part.task.reader.targets(part.origins, classes)
    if TRAIN in parts and VALIDATION in parts:
        parts.update(_spare_test(own, classes))
    for part in parts.values():
        _check_task(part, expected)
    return _Labelled(folders, list(classes), parts)


def _unscored(parts: Mapping[str, Part], classes: Sequence[str]) -> list[str]:
    by_split = (part.task.reader.unscored(part.origins, classes) for part in parts.values())
    return sorted({name for names in by_split for name in names})


def _check_task(part: Part, expected: Expected) -> None:
    if expected.task and part.task != expected.task:
        raise UserError(
            f"{part.source} gives {part.task.label_title}, but the task is {expected.task.name}. "
            "Give another --task, or name the labels with --labels and --label-column."
        )


def _check_readable(examples: Examples, named: np.ndarray) -> None:
    """Refuses data in which no image can be read for an output that has some `named`."""
    empty = np.flatnonzero((examples.train.counts == 0) & (named > 0))
    if len(empty):
        raise UserError(
            f"{examples.provenance.sources[TRAIN]}: {examples.task.noun} "
            f"{examples.classes[empty[0]]} has no readable image."
        )


def _for_validation_folder(settings: FolderSettings) -> FolderSettings:
    """Keeps the options that apply to the validation folder, which `labels` does not."""
    return FolderSettings(
        label_column=settings.label_column,
        tag_separator=settings.tag_separator,
        group_column=settings.group_column,
        encoding=settings.encoding,
    )


def _subjects(
    request: DataRequest, folders: Sequence[ImageFolder], labels: Mapping[str, str]
) -> list[Subjects]:
    """What the options, tables, folders and tools' file names offer to group the images by."""
    settings = request.folders
    copies = [] if folders[0].is_settled else [source_images(labels)]
    if settings.group_pattern:
        roots = [folder.path for folder in folders]
        is_required = request.known_classes is None
        return [*copies, by_pattern(settings.group_pattern, roots, labels, is_required)]
    reports = [report for folder in folders for report in folder.reports]
    return [*copies, *merged_subjects(reports, settings.group_column)]


def _spare_test(folder: ImageFolder, classes: Sequence[str]) -> dict[str, Part]:
    """Reads the test split, so that its copies leave training. A fault in it is only a warning."""
    try:
        part = folder.merger.part(TEST)
        if part and part.task == folder.required(TRAIN).task:
            part.task.reader.targets(part.origins, classes)
        return {TEST: part} if part and part.labels else {}
    except UserError as error:
        log.warning("The test images are skipped. %s", error)
        return {}


def _in_order(part: Part, classes: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """Lists a split's images and their targets, by class or stratum and then by name."""
    paths = sorted(part.labels, key=by_name)
    origins = {label: part.origins.get(label, part.source) for label in part.labels.values()}
    places = {label: place for place, label in enumerate(origins)}
    distinct = part.task.reader.targets(origins, classes)
    targets = distinct[[places[part.labels[path]] for path in paths]]
    order = np.argsort(part.task.strata(targets), kind="stable")
    return [paths[x] for x in order], targets[order]
