"""From a folder to checked examples, for training or for scoring."""

from __future__ import annotations

import collections
import itertools
import logging
import os
from dataclasses import replace
from typing import Sequence

import numpy as np

from ipu_train.data.images.decoding import Decoding
from ipu_train.data.images.pictures import report_unreadable
from ipu_train.data.images.scanning import scan
from ipu_train.data.images.store import FolderSplit, PictureStore
from ipu_train.data.inventory import format1
from ipu_train.data.inventory.holdout import contents_of
from ipu_train.data.inventory.layout import MAX_CLASSES, Layout, Part
from ipu_train.data.inventory.names import TEST, TRAIN, VALIDATION, loosely
from ipu_train.data.inventory.settings import FolderSettings
from ipu_train.data.sources.base import Request, no_test_split
from ipu_train.data.splits import ImageData
from ipu_train.errors import UserError

log = logging.getLogger(__name__)

_NOTHING = Part("")


def load_folder(request: Request) -> ImageData:
    if request.format_1_seed is not None:
        return _load_as_format_1(request, request.format_1_seed)
    settings, known = request.folders, request.known_classes
    other = settings.validation_path and os.path.expanduser(settings.validation_path)
    layouts = [Layout(str(request.root), settings, known, excluded=other)]
    train = layouts[0].part(TRAIN) if known is None else None
    if known is None and train is None:
        raise layouts[0].no_classes()
    classes = list(known or _classes(train or _NOTHING))
    if request.split == "test":
        validation = layouts[0].part(TEST)
        if validation is None:
            raise no_test_split(request)
    elif other:
        # `labels` is the training folder's table. This folder may hold one of its own.
        own = FolderSettings(label_column=settings.label_column)
        layouts.append(Layout(other, own, classes))
        validation = _held_out_part(layouts[1], may_have_one_class=True) or layouts[1].part(TRAIN)
        if validation is None:
            raise layouts[1].no_classes()
    else:
        validation = _held_out_part(layouts[0])
    if train is None and validation is None:
        train = layouts[0].part(TRAIN)
        if train is None:
            raise layouts[0].no_classes()
    if known is None and settings.label_column and not any(x.uses_table for x in layouts):
        raise UserError(
            f"label-column is set, but no table in {request.root} gives classes to its images. "
            "Name the table with --labels, or leave the option out."
        )
    warnings = [x for layout in layouts for x in layout.warnings]
    for warning in dict.fromkeys(warnings + ([] if validation else layouts[0].unused_splits())):
        log.warning("%s", warning)
    data, unreadable = _checked(request, classes, train or _NOTHING, validation or _NOTHING)
    left_aside = sum((layout.left_aside() for layout in layouts), unreadable)
    return replace(data, is_split=validation is not None, left_aside=left_aside)


def _held_out_part(layout: Layout, may_have_one_class: bool = False) -> Part | None:
    return layout.part(VALIDATION, may_have_one_class) or layout.part(TEST, may_have_one_class)


def _classes(train: Part) -> list[str]:
    classes = sorted(train.origins)
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise UserError(
            f"{train.source} gives {len(classes):,} class(es), but training needs two or more, and "
            f"at most {MAX_CLASSES:,}."
        )
    alike = collections.Counter(loosely(name) for name in classes if len(name) > 1)
    twins = [name for name in classes if alike[loosely(name)] > 1]
    if twins:
        log.warning(
            "Classes such as %s are spelled alike, but stay apart.", " and ".join(twins[:2])
        )
    return classes


def _checked(
    request: Request, classes: Sequence[str], *parts: Part
) -> tuple[ImageData, collections.Counter[str]]:
    """Decodes every image. Also counts the files and rows that were skipped."""
    missing = {where: problem for part in parts for where, problem in part.missing.items()}
    report_unreadable(missing, request.skip_unreadable)
    examples = [part.in_order(classes) for part in parts]
    paths = [path for path, _ in itertools.chain(*examples)]
    decoding = Decoding(request.input_size, is_direct=request.decodes_directly)
    store = PictureStore(paths, decoding)
    keep = store.keep if request.keeps_pixels else None
    facts, problems = scan(str(request.root), paths, decoding, keep)
    report_unreadable(problems, request.skip_unreadable)
    labels = np.array([label for _, label in itertools.chain(*examples)], np.int32)
    readable = np.flatnonzero([path not in problems for path in paths])
    train, validation = (
        FolderSplit(store, indices, labels[indices], facts[indices])
        for indices in np.split(readable, np.searchsorted(readable, [len(examples[0])]))
    )
    if request.known_classes is None and request.format_1_seed is None:
        for label in np.setdiff1d(np.arange(len(classes)), train.contents.labels):
            raise UserError(f"{parts[0].source}: class {classes[label]} has no readable image.")
    skipped = {"unreadable": len(problems), "named in the table, but not there": len(missing)}
    data = ImageData(train, validation, classes, sources=(parts[0].source, parts[1].source))
    return data, collections.Counter(skipped)


def _load_as_format_1(request: Request, seed: int) -> ImageData:
    root = str(request.root)
    train, validation = format1.read_parts(root)
    data, _ = _checked(request, sorted(train.origins), train, validation or _NOTHING)
    kept, scored = (
        split.subset(np.flatnonzero(np.isin(split.facts["kind"], format1.KINDS)))  # type: ignore[attr-defined]
        for split in (data.train, data.validation)
    )
    used = set(contents_of(kept).labels.tolist())
    if len(used) < len(data.classes):
        raise UserError(f"{root} has a class without images that a run of format 1 could read.")
    if validation:
        return replace(data, train=kept, validation=scored)
    ordered = sorted((label, kept.name(i), i) for i, label in enumerate(contents_of(kept).labels))
    sides: tuple[list[int], list[int]] = [], []
    for _, group in itertools.groupby(ordered, key=lambda example: example[0]):
        indices = {path: index for _, path, index in group}
        held_out = format1.held_out(list(indices), root, request.validation_share, seed)
        for path, index in indices.items():
            sides[path in held_out].append(index)
    kept, scored = (kept.subset(np.array(side, int)) for side in sides)
    return replace(data, train=kept, validation=scored).held_out("by their names and the seed")
