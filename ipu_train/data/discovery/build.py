"""From a folder to `Examples`: list it, merge the readers' claims, and scan the images."""

from __future__ import annotations

import collections
import logging
import os
from dataclasses import replace
from typing import Mapping, Sequence

import numpy as np

from ipu_train.data.discovery.claims import Subjects
from ipu_train.data.discovery.image_folder import ImageFolder
from ipu_train.data.discovery.merging.classes import Part
from ipu_train.data.discovery.merging.subjects import merged_subjects
from ipu_train.data.discovery.names import TEST, TRAIN, VALIDATION, loosely
from ipu_train.data.discovery.readers.file_names import by_pattern, source_images
from ipu_train.data.discovery.settings import FolderSettings
from ipu_train.data.discovery.walking import by_name
from ipu_train.data.examples import Examples
from ipu_train.data.images.pictures import report_unreadable
from ipu_train.data.images.store import FolderImages
from ipu_train.data.request import DataRequest
from ipu_train.errors import UserError

log = logging.getLogger(__name__)

MAX_CLASSES = 100_000


def read_folder(request: DataRequest) -> Examples:
    """Reads a folder as it is, with no groups yet: all splits to train, or one to score a model."""
    settings, known = request.folders, request.known_classes
    other = settings.validation_path and os.path.expanduser(settings.validation_path)
    own = ImageFolder(str(request.root), settings, known, excluded=other)
    folders = [own]
    parts = {} if known else {TRAIN: own.required(TRAIN)}
    classes = list(known or _classes(parts[TRAIN]))
    if request.split == "test":
        parts[TEST] = own.merger.part(TEST) or Part()
        if not parts[TEST].source:
            raise request.no_test_split()
    elif other:
        folders.append(ImageFolder(other, _for_validation_folder(settings), classes))
        parts[VALIDATION] = folders[1].required(VALIDATION, TEST, TRAIN)
    elif validation := own.merger.part(VALIDATION):
        parts[VALIDATION] = validation
    elif test := own.merger.part(TEST):
        parts[TEST] = test
    else:
        own.merger.check_splits_are_used()
        parts[TRAIN] = parts.get(TRAIN) or own.required(TRAIN)
    if TRAIN in parts and VALIDATION in parts:
        parts.update(_spare_test(own, classes))
    labels = {path: label for part in parts.values() for path, label in part.labels.items()}
    subjects = _subjects(request, folders, labels)
    examples = scan_images(request, classes, parts)
    counts = collections.Counter(x for each in folders for x in each.left_aside(labels).values())
    provenance = replace(
        examples.provenance,
        left_aside={**counts, **examples.provenance.left_aside},
        subjects=subjects,
        seeks_subjects=not (own.is_settled or settings.group_column or settings.group_pattern),
    )
    return replace(examples, provenance=provenance)


def scan_images(
    request: DataRequest, classes: Sequence[str], parts: Mapping[str, Part]
) -> Examples:
    """Decodes every image of these splits, and gives their table, by split, class and name."""
    spare = parts.get(TEST) if VALIDATION in parts else None
    needed = [part for part in parts.values() if part is not spare]
    missing = {where: problem for part in needed for where, problem in part.missing.items()}
    report_unreadable(missing, request.skip_unreadable)
    rows = [(*row, split) for split, part in parts.items() for row in _in_order(part, classes)]
    paths = [path for path, _, _ in rows]
    resizes = not request.crops
    images = FolderImages(
        str(request.root), paths, request.preprocessing, resizes, request.keeps_pixels
    )
    fatal = {x: why for x, why in images.problems.items() if not (spare and x in spare.labels)}
    report_unreadable(fatal, request.skip_unreadable)
    sources = {split: part.source for split, part in parts.items()}
    examples = Examples.of(classes, images, [x[1] for x in rows], [x[2] for x in rows], sources)
    examples = examples.leaving(np.array([x in images.problems for x in paths], bool), "unreadable")
    empty = np.setdiff1d(np.arange(len(classes)), examples.train.labels)
    if len(empty) and request.known_classes is None:
        raise UserError(f"{parts[TRAIN].source}: class {classes[empty[0]]} has no readable image.")
    counts = {**examples.provenance.left_aside, "named in the table, but not there": len(missing)}
    return replace(examples, provenance=replace(examples.provenance, left_aside=counts))


def _for_validation_folder(settings: FolderSettings) -> FolderSettings:
    """`labels` is the training folder's table. The validation folder may hold one of its own."""
    return FolderSettings(
        label_column=settings.label_column,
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
        return {TEST: part} if part and _in_order(part, classes) else {}
    except UserError as error:
        log.warning("The test images are left aside. %s", error)
        return {}


def _classes(train: Part) -> list[str]:
    classes = sorted(train.origins)
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise UserError(
            f"{train.source} gives {len(classes):,} class(es), but training needs two or more, and "
            f"at most {MAX_CLASSES:,}."
        )
    alike = collections.Counter(loosely(name) for name in classes if len(name) > 1)
    twins = " and ".join([name for name in classes if alike[loosely(name)] > 1][:2])
    if twins:
        log.warning("Classes such as %s are spelled alike, but stay apart.", twins)
    return classes


def _in_order(part: Part, classes: Sequence[str]) -> list[tuple[str, int]]:
    """Lists each image with the number of its class, by class and then by name."""
    numbers = {name: number for number, name in enumerate(classes)}
    alike = collections.Counter(map(loosely, classes))
    # `Golden_Retriever` in one split is `golden retriever` in another.
    respelled = {loosely(x): numbers[x] for x in classes if alike[loosely(x)] == 1}
    for name, origin in part.origins.items():
        if name not in numbers and loosely(name) not in respelled:
            raise UserError(
                f"{origin}: there is no class {name} among the training images, whose classes are "
                f"such as {', '.join(classes[:3])}. Correct the name, or add such images."
            )
        numbers.setdefault(name, respelled.get(loosely(name), 0))
    examples = [(path, numbers[name]) for path, name in part.labels.items()]
    return sorted(examples, key=lambda example: (example[1], by_name(example[0])))
