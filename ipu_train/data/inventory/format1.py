"""How runs of stored format 1 read a folder and split it, so that they keep the split they had."""

from __future__ import annotations

import hashlib
import os

from ipu_train.data.inventory.layout import Part
from ipu_train.data.inventory.walking import Folder, Tree

KINDS = b"JPEG MPO PNG WEBP BMP GIF TIFF".split()
_VALIDATION_NAMES = ("val", "validation", "valid", "test")


def read_parts(root: str) -> tuple[Part, Part | None]:
    """The training images, and those of the validation folder if there is one."""
    top = Tree(root).root
    folders = {os.path.basename(x.path).lower(): x for x in top.children}
    train = folders.get("train") or folders.get("training")
    if train is None or not train.children:
        return _part(top), None
    validation = next((folders[name] for name in _VALIDATION_NAMES if name in folders), None)
    return _part(train), _part(validation) if validation else None


def held_out(paths: list[str], root: str, share: float, seed: int) -> set[str]:
    """Of one class's images, by a hash of the seed and their names."""

    def rank(path: str) -> bytes:
        return hashlib.sha256(os.fsencode(f"{seed}/{os.path.relpath(path, root)}")).digest()

    count = min(max(round(share * len(paths)), int(share > 0)), max(len(paths) - 1, 0))
    return set(sorted(paths, key=rank)[:count])


def _part(folder: Folder) -> Part:
    part = Part(folder.path)
    for child in folder.subfolders:
        part.origins[child.name] = child.path
        part.labels.update((path, child.name) for x in child.and_below() for path in x.images)
    return part
