"""Taking a folder's inventory: list it, merge the readers' claims, check and group the images."""

from __future__ import annotations

import collections
import logging
import os
import shlex
from dataclasses import replace
from typing import Collection, Mapping, Sequence

import numpy as np

from ipu_train.data.images.decoding import Decoding
from ipu_train.data.images.pictures import report_unreadable
from ipu_train.data.images.scanning import scan
from ipu_train.data.images.store import PictureStore
from ipu_train.data.inventory.claims import Subjects
from ipu_train.data.inventory.groups import grouped
from ipu_train.data.inventory.inventory import Inventory
from ipu_train.data.inventory.merging.classes import Merger, Part
from ipu_train.data.inventory.names import TEST, TRAIN, VALIDATION, loosely, stem
from ipu_train.data.inventory.readers.exports import source_images
from ipu_train.data.inventory.readers.folders import read_folders
from ipu_train.data.inventory.readers.tables import read_tables
from ipu_train.data.inventory.settings import NONE, FolderSettings
from ipu_train.data.inventory.tables import FORMATS
from ipu_train.data.inventory.tables.split_columns import OR_NONE
from ipu_train.data.inventory.walking import Tree, by_name
from ipu_train.data.request import DataRequest
from ipu_train.errors import UserError

log = logging.getLogger(__name__)

MAX_CLASSES = 100_000

_UNPACKING = {
    (".zip",): "python -m zipfile -e {} FOLDER",
    (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz"): "python -m tarfile -e {} FOLDER",
    (".7z", ".rar"): "7z x {} -oFOLDER",
    (".npz", ".npy", ".h5", ".parquet"): (
        "save each array in {} as FOLDER/CLASS/N.png, with PIL.Image.fromarray(array).save(path)"
    ),
}


class _ReadFolder:
    """A folder's files, with its readers' reports merged."""

    def __init__(
        self,
        root: str,
        settings: FolderSettings,
        known: Collection[str] | None,
        excluded: str | None = None,
    ) -> None:
        if not os.path.isdir(root):
            advice = _about_archives([root]) if os.path.exists(root) else ""
            raise UserError(f"{root} is not a folder.{advice or ' It should hold the images.'}")
        self._tree = tree = Tree(root, FORMATS, excluded)
        if not tree.root.count:
            counts = collections.Counter(tree.left_aside.values()).most_common(5)
            files = "; ".join(f"{count:,} {reason}" for reason, count in counts)
            advice = _about_archives(tree.left_aside) or (files and f" Its files: {files}.")
            raise UserError(f"{root} holds no images.{advice}")
        self._folders = read_folders(tree.root, settings.folder_layout, known)
        tables = read_tables(tree, settings, needs_classes=bool(self._folders.label_fault))
        self.merger = Merger(self._folders, tables, settings, known)
        by_tables = [x for table in tables for x in table.subjects]
        # A table of the inventory has settled the groups already.
        self.is_settled = any(x.column == "group" for x in by_tables)
        is_named = settings.group_column or self.is_settled
        holders = self._folders.holders if self.merger.tables_give_classes else []
        self.subjects = by_tables if is_named else [*by_tables, *holders, *self._folders.subjects]
        self._given = f"{settings.labels} has no column of classes. " if settings.labels else ""

    def required(self, *splits: str) -> Part:
        """Gives the first of these splits that there is, or refuses with why there is none."""
        part = next(filter(None, map(self.merger.part, splits)), None)
        if part:
            return part
        tree, images = self._tree, set(map(stem, self._tree.images()))
        if sum(stem(path) in images for path in tree.left_aside) > max(tree.root.count / 2, 1):
            raise UserError(
                f"{tree.root.path} has a file of annotations for each image, as data for object "
                "detection (YOLO, Pascal VOC) has, but a classifier needs one class for each "
                "image. Crop the objects into a folder for each class, or give a table of the "
                "images and their classes as --labels FILE."
            )
        why = self._folders.label_fault and f"{self._given}{self._folders.label_fault}"
        why = why or f"No image in {tree.root.path} is left to train on."
        unread = "".join(
            f" If {x} has the classes, save it as CSV." for x in tree.unread_tables[:1]
        )
        other = "" if self._folders.label_fault else f" {OR_NONE}"
        raise UserError(f"{why}{other}{_about_archives(tree.left_aside) or unread}")

    def left_aside(self, used: Collection[str]) -> dict[str, str]:
        files = {**self._tree.left_aside, **self.merger.left_aside(used)}
        return {path: reason for path, reason in files.items() if path not in self.merger.used}


def take_inventory(request: DataRequest) -> Inventory:
    """Takes a folder's inventory: of all splits to train, or of just one to score a model."""
    settings, known = request.folders, request.known_classes
    other = settings.validation_path and os.path.expanduser(settings.validation_path)
    own = _ReadFolder(str(request.root), settings, known, excluded=other)
    folders, parts = [own], {} if known else {TRAIN: own.required(TRAIN)}
    classes = list(known or _classes(parts[TRAIN]))
    if request.split == "test":
        parts[TEST] = own.merger.part(TEST) or Part()
        if not parts[TEST].source:
            raise request.no_test_split()
    elif other:
        # `labels` is the training folder's table. This folder may hold one of its own.
        shared = FolderSettings(label_column=settings.label_column, encoding=settings.encoding)
        folders.append(_ReadFolder(other, shared, classes))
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
    inventory = checked(request, classes, parts)
    used = {path for part in parts.values() for path in part.labels}
    counts = collections.Counter(x for each in folders for x in each.left_aside(used).values())
    subjects = [x for folder in folders for x in folder.subjects if settings.group_column != NONE]
    if not own.is_settled:
        subjects.insert(0, source_images(dict(zip(inventory.pictures.paths, inventory.labels))))
    inventory = replace(inventory, left_aside={**counts, **inventory.left_aside})
    return grouped(inventory, _by_name(subjects), 0 if known else request.validation_share)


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


def _spare_test(folder: _ReadFolder, classes: Sequence[str]) -> dict[str, Part]:
    """Reads the test split, so that its copies leave training. A fault in it is only a warning."""
    try:
        part = folder.merger.part(TEST)
        return {TEST: part} if part and _in_order(part, classes) else {}
    except UserError as error:
        log.warning("The test images are left aside. %s", error)
        return {}


def _by_name(subjects: Sequence[Subjects]) -> list[Subjects]:
    """Joins one column's keys from several tables. The certain ones come first."""
    joined: dict[str, Subjects] = {}
    for each in subjects:
        joined.setdefault(each.name, each._replace(keys={})).keys.update(each.keys)
    return sorted(joined.values(), key=lambda each: not each.is_certain)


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


def _about_archives(paths: Collection[str]) -> str:
    for suffixes, how in _UNPACKING.items():
        for path in (x for x in paths if x.lower().endswith(suffixes)):
            return (
                f" {path} is an archive, which is not read. Unpack it, and give FOLDER as "
                f"--dataset-path:\n  {how.format(shlex.quote(path))}"
            )
    return ""
