"""Finding the images of runs of formats 1 and 2, whose releases read a folder in other ways."""

from __future__ import annotations

import hashlib
import itertools
import os
from dataclasses import replace
from typing import Sequence

import numpy as np

from ipu_train.data.discovery.holdout import all_contents, contents_of
from ipu_train.data.discovery.image_data import as_image_data
from ipu_train.data.discovery.merging.classes import Part
from ipu_train.data.discovery.names import TRAIN, VALIDATION
from ipu_train.data.discovery.taking import checked
from ipu_train.data.discovery.walking import Folder, Tree
from ipu_train.data.images.decoding import Decoding
from ipu_train.data.images.scanning import scan
from ipu_train.data.request import DataRequest
from ipu_train.data.splits import ImageData
from ipu_train.runs.data_record import Contents, DataRecord

_VALIDATION_NAMES = ("val", "validation", "valid", "test")
_KINDS_OF_FORMAT_1 = b"JPEG MPO PNG WEBP BMP GIF TIFF".split()


def by_content(
    request: DataRequest, record: DataRecord, classes: Sequence[str]
) -> ImageData | None:
    """Finds a run's images anywhere in the folder by their digests. Gives None if any is gone."""
    roots = [str(request.root), os.path.expanduser(request.folders.validation_path or "")]
    paths = [path for root in roots if os.path.isdir(root) for path in Tree(root).images()]
    if not paths:
        return None
    facts, _ = scan(roots[0], paths, Decoding(request.input_size, is_direct=False))
    found: dict[int, list[str]] = {}
    for digest, path in zip(facts["digest"].tolist(), paths):
        found.setdefault(digest, []).append(path)
    parts = {TRAIN: Part(roots[0]), VALIDATION: Part(f"{roots[0]}, as when the run began")}
    for part, contents in zip(parts.values(), (record.train, record.validation)):
        for digest, label in zip(contents.digests.tolist(), contents.labels.tolist()):
            if not found.get(digest):
                return None
            part.labels[found[digest].pop()] = classes[label]
    return as_image_data(checked(replace(request, decodes_directly=False), classes, parts))


def is_edited(data: ImageData, record: DataRecord, classes: Sequence[str]) -> bool:
    """Tells whether the user has added or relabelled images since the run recorded them."""
    before = Contents.joined([record.train, record.validation])
    now = all_contents(data)
    known = {(x, classes[y]) for x, y in zip(before.digests.tolist(), before.labels.tolist())}
    digests = {digest for digest, _ in known}
    for digest, name in zip(now.digests.tolist(), (data.classes[x] for x in now.labels)):
        # Those releases dropped the class NA, and garbled some encodings.
        was_garbled = digest in digests and not (name.isascii() or name in classes)
        if (digest, name) not in known and name != "NA" and not was_garbled:
            return True
    return False


def as_format_1(request: DataRequest, seed: int) -> ImageData:
    """Reads class folders, and holds out a share by a hash of the seed and the images' names."""
    root = str(request.root)
    parts = _parts_of_format_1(Tree(root).root)
    classes = sorted(parts[TRAIN].origins)
    request = replace(request, decodes_directly=False, known_classes=classes)
    inventory = checked(request, classes, parts)
    was_read = np.isin(inventory.facts["kind"], _KINDS_OF_FORMAT_1)
    data = as_image_data(replace(inventory, splits=np.where(was_read, inventory.splits, "")))
    if data.is_split:
        return data
    whole, share = data.train, request.validation_share

    def rank(index: int) -> bytes:
        name = os.path.relpath(whole.name(index), root)
        return hashlib.sha256(os.fsencode(f"{seed}/{name}")).digest()

    labels = contents_of(whole).labels
    order, chosen = sorted(range(whole.size), key=lambda x: (labels[x], whole.name(x))), set()
    for indices in (list(group) for _, group in itertools.groupby(order, labels.__getitem__)):
        count = min(max(round(share * len(indices)), int(share > 0)), len(indices) - 1)
        chosen.update(sorted(indices, key=rank)[:count])
    kept, scored = (np.array([x for x in order if (x in chosen) == y], int) for y in (False, True))
    return data.held_out(kept, scored, "by their names and the seed")


def _parts_of_format_1(top: Folder) -> dict[str, Part]:
    folders = {os.path.basename(x.path).lower(): x for x in top.children}
    train = folders.get("train") or folders.get("training")
    places = {TRAIN: top}
    if train and train.children:
        validation = [folders[name] for name in _VALIDATION_NAMES if name in folders]
        places = dict(zip((TRAIN, VALIDATION), (train, *validation)))
    return {
        split: Part(
            folder.path,
            {path: x.name for x in folder.subfolders for path in x.all_images()},
            {x.name: x.path for x in folder.subfolders},
        )
        for split, folder in places.items()
    }
