"""Taking a folder's inventory: list it, merge the readers' claims, check and group the images."""

from __future__ import annotations

import collections
import logging
import os
from dataclasses import replace
from typing import Mapping, Sequence

import numpy as np

from ipu_train.data.discovery.groups import grouped
from ipu_train.data.discovery.image_folder import ImageFolder
from ipu_train.data.discovery.inventory import Inventory
from ipu_train.data.discovery.merging.classes import Part
from ipu_train.data.discovery.merging.subjects import merged_subjects
from ipu_train.data.discovery.names import TEST, TRAIN, VALIDATION, loosely
from ipu_train.data.discovery.readers.exports import source_images
from ipu_train.data.discovery.settings import FolderSettings
from ipu_train.data.discovery.walking import by_name
from ipu_train.data.images.decoding import Decoding
from ipu_train.data.images.pictures import report_unreadable
from ipu_train.data.images.scanning import scan
from ipu_train.data.images.store import PictureStore
from ipu_train.data.request import DataRequest
from ipu_train.errors import UserError

log = logging.getLogger(__name__)

MAX_CLASSES = 100_000


def take_inventory(request: DataRequest) -> Inventory:
    """Takes a folder's inventory: of all splits to train, or of just one to score a model."""
    settings, known = request.folders, request.known_classes
    other = settings.validation_path and os.path.expanduser(settings.validation_path)
    own = ImageFolder(str(request.root), settings, known, excluded=other)
    folders, parts = [own], {} if known else {TRAIN: own.required(TRAIN)}
    classes = list(known or _classes(parts[TRAIN]))
    if request.split == "test":
        parts[TEST] = own.merger.part(TEST) or Part()
        if not parts[TEST].source:
            raise request.no_test_split()
    elif other:
        # `labels` is the training folder's table. This folder may hold one of its own.
        shared = FolderSettings(
            label_column=settings.label_column,
            group_column=settings.group_column,
            encoding=settings.encoding,
        )
        folders.append(ImageFolder(other, shared, classes))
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
    subjects = merged_subjects([x for each in folders for x in each.reports], settings.group_column)
    inventory = checked(request, classes, parts)
    used = {path for part in parts.values() for path in part.labels}
    counts = collections.Counter(x for each in folders for x in each.left_aside(used).values())
    if not own.is_settled:
        subjects.insert(0, source_images(dict(zip(inventory.pictures.paths, inventory.labels))))
    inventory = replace(inventory, left_aside={**counts, **inventory.left_aside})
    return grouped(inventory, subjects, 0 if known else request.validation_share)


def checked(request: DataRequest, classes: Sequence[str], parts: Mapping[str, Part]) -> Inventory:
    """Decodes every image of these splits, and gives their inventory, with no groups yet."""
    spare = parts.get(TEST) if VALIDATION in parts else None
    needed = [part for part in parts.values() if part is not spare]
    missing = {where: problem for part in needed for where, problem in part.missing.items()}
    report_unreadable(missing, request.skip_unreadable)
    rows = [(*row, split) for split, part in parts.items() for row in _in_order(part, classes)]
    direct = request.decodes_directly
    decoding = Decoding(request.input_size, is_direct=direct, squeezes=direct and request.squeezes)
    store = PictureStore([path for path, _, _ in rows], decoding)
    keep = store.keep if request.keeps_pixels else None
    facts, problems = scan(str(request.root), store.paths, decoding, keep)
    fatal = {x: problem for x, problem in problems.items() if not (spare and x in spare.labels)}
    report_unreadable(fatal, request.skip_unreadable)
    kept = np.flatnonzero([path not in problems for path in store.paths])
    store.narrow_to(kept)
    labels = np.array([rows[x][1] for x in kept], np.int32)
    splits = np.array([rows[x][2] for x in kept], object)
    empty = np.flatnonzero(np.bincount(labels[splits == TRAIN], minlength=len(classes)) == 0)
    if len(empty) and request.known_classes is None:
        raise UserError(f"{parts[TRAIN].source}: class {classes[empty[0]]} has no readable image.")
    return Inventory(
        *(classes, store, facts[kept] if problems else facts, labels, splits),
        groups=np.arange(len(kept)),
        are_recognizable=np.ones(len(kept), bool),
        sources={split: part.source for split, part in parts.items()},
        left_aside={"unreadable": len(problems), "named in the table, but not there": len(missing)},
    )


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
