"""Listing a folder and all below it, once."""

from __future__ import annotations

import collections
import contextlib
import os
import unicodedata
from dataclasses import dataclass, field
from typing import Collection, Iterator

from ipu_train.data.discovery.names import DICOM_SUFFIXES
from ipu_train.data.images.formats import SUFFIXES, is_image
from ipu_train.errors import UserError

MAX_FILES = 20_000_000
MAX_DEPTH = 64
UNREAD_TABLE_SUFFIXES = (".xls", ".ods", ".parquet", ".mat", ".npy", ".pkl", ".yaml", ".yml")

# Links that lead to one folder by ever more ways would multiply the work.
_MOST_VISITS = 8
_CLUTTER = {
    *("__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"),
    *("lost+found", "thumbs.db", "desktop.ini"),
}


@dataclass(eq=False)
class Folder:
    """`images` are the paths directly in it. `count` covers its subfolders too."""

    path: str
    identity: tuple[int, int]
    images: list[str] = field(default_factory=list)
    children: list[Folder] = field(default_factory=list)
    count: int = 0

    @property
    def name(self) -> str:
        # macOS stores accents apart from their letters.
        return unicodedata.normalize("NFC", os.path.basename(self.path))

    @property
    def subfolders(self) -> list[Folder]:
        """Those that hold images."""
        return [child for child in self.children if child.count]

    def and_below(self) -> Iterator[Folder]:
        yield self
        for child in self.children:
            yield from child.and_below()

    def all_images(self) -> list[str]:
        return [path for folder in self.and_below() for path in folder.images]


class Tree:
    """A folder's images. `skipped` gives the reason for each other file, by its path.

    Of those, `tables` have one of the `table_suffixes`, and `unread_tables` could hold labels too.
    `dicoms` are images in the format DICOM.
    """

    def __init__(
        self, root: str, table_suffixes: Collection[str] = (), excluded: str | None = None
    ) -> None:
        self.skipped: dict[str, str] = {}
        self.tables: list[str] = []
        self.unread_tables: list[str] = []
        self.dicoms: list[str] = []
        self._table_suffixes = table_suffixes
        self._excluded = excluded and os.path.realpath(excluded)
        self._visits: collections.Counter[tuple[int, int]] = collections.Counter()
        self._files = 0
        self.root = self._walk(root, [os.path.realpath(root)])

    def images(self) -> list[str]:
        return sorted(self.root.all_images(), key=by_name)

    def _walk(self, path: str, real_paths: list[str]) -> Folder:
        status = os.stat(path)
        folder = Folder(path, (status.st_dev, status.st_ino))
        with os.scandir(path) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        self._files += len(entries)
        if self._files > MAX_FILES or len(real_paths) > MAX_DEPTH:
            raise UserError(
                f"{real_paths[0]} has over {MAX_FILES:,} files, or folders over {MAX_DEPTH} deep. "
                "Name the folder that holds just the images."
            )
        for entry in entries:
            if entry.name.startswith((".", "~$")) or entry.name.lower() in _CLUTTER:
                self.skipped.update((x, "hidden, or made by the system") for x in _files(entry))
            elif os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                self._enter(entry, folder, real_paths)
            elif _is_dicom(entry):  # First, since some begin as a TIFF does.
                self.skipped[entry.path] = "in DICOM, which is not read"
                self.dicoms.append(entry.path)
            elif is_image(entry):
                folder.images.append(entry.path)
            else:
                self._skip(entry)
        folder.count = len(folder.images) + sum(child.count for child in folder.children)
        return folder

    def _skip(self, entry: os.DirEntry[str]) -> None:
        suffix = os.path.splitext(entry.name)[1].lower()
        kind = suffix if suffix[1:].isalnum() and len(suffix) < 7 else "other"
        self.skipped[entry.path] = f"not an image ({kind})"
        if suffix in (*self._table_suffixes, *UNREAD_TABLE_SUFFIXES) and os.path.isfile(entry):
            is_read = suffix in self._table_suffixes
            (self.tables if is_read else self.unread_tables).append(entry.path)

    def _enter(self, entry: os.DirEntry[str], parent: Folder, real_paths: list[str]) -> None:
        real = os.path.join(real_paths[-1], entry.name)
        if entry.is_symlink():
            real = os.path.realpath(real)
            status = entry.stat()
            self._visits[status.st_dev, status.st_ino] += 1
            leads_up = any(os.path.commonpath([real, above]) == real for above in real_paths)
            if leads_up or self._visits[status.st_dev, status.st_ino] > _MOST_VISITS:
                self.skipped[entry.path] = "a link back to a folder that is read already"
                return
        if real != self._excluded:
            parent.children.append(self._walk(entry.path, [*real_paths, real]))


def by_name(path: str) -> list[str]:
    """A sort key: each folder's entries by name."""
    return path.split(os.sep)


def _is_dicom(entry: os.DirEntry[str]) -> bool:
    suffix = os.path.splitext(entry.name)[1].lower()
    # Scanners name their files by a number, with no suffix.
    if suffix[1:].isalpha() or suffix in SUFFIXES or not os.path.isfile(entry):
        return suffix in DICOM_SUFFIXES
    with contextlib.suppress(OSError), open(entry.path, "rb") as file:
        return file.read(132)[128:] == b"DICM" and entry.name.upper() != "DICOMDIR"
    return False


def _files(entry: os.DirEntry[str]) -> list[str]:
    if not entry.is_dir(follow_symlinks=False):
        return [entry.path]
    return [os.path.join(path, name) for path, _, names in os.walk(entry.path) for name in names]
