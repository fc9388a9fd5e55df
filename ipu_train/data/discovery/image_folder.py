"""One folder, as its readers report it: the splits' images and classes, or why there are none."""

from __future__ import annotations

import collections
import os
import shlex
from dataclasses import replace
from typing import Collection

from ipu_train.data.discovery.merging.classes import Merger, Part
from ipu_train.data.discovery.names import stem
from ipu_train.data.discovery.readers.folders import read_folders
from ipu_train.data.discovery.readers.tables import read_tables, settles_groups
from ipu_train.data.discovery.reports import Expected
from ipu_train.data.discovery.settings import FolderSettings
from ipu_train.data.discovery.tables import FORMATS
from ipu_train.data.discovery.tables.split_columns import OR_NONE
from ipu_train.data.discovery.unread_images import refuse_unread_images
from ipu_train.data.discovery.walking import Tree
from ipu_train.errors import UserError

_UNPACKING = {
    (".zip",): "python -m zipfile -e {} FOLDER",
    (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz"): "python -m tarfile -e {} FOLDER",
    (".7z", ".rar"): "7z x {} -oFOLDER",
    (".npz", ".npy", ".h5"): (
        "save each array in {} as FOLDER/CLASS/N.png, with PIL.Image.fromarray(array).save(path)"
    ),
}


class ImageFolder:
    """A folder's files, with its readers' reports merged."""

    def __init__(
        self,
        root: str,
        settings: FolderSettings,
        known: Collection[str] | None,
        expected: Expected = Expected(),  # noqa: B008
        excluded: str | None = None,
    ) -> None:
        if not os.path.isdir(root):
            advice = _about_archives([root]) if os.path.exists(root) else ""
            raise UserError(f"{root} is not a folder.{advice or ' It should hold the images.'}")
        self.path = root
        self._tree = tree = Tree(root, FORMATS, excluded)
        if not tree.root.count:
            refuse_unread_images(tree, by_folders=False)
            counts = collections.Counter(tree.skipped.values()).most_common(5)
            files = "; ".join(f"{count:,} {reason}" for reason, count in counts)
            advice = _about_archives(tree.skipped) or (files and f" Its files: {files}.")
            raise UserError(f"{root} holds no images.{advice}")
        self._folders = read_folders(tree.root, settings.folder_layout, known)
        needs_classes = bool(self._folders.label_fault)
        refuse_unread_images(tree, by_folders=not (needs_classes or settings.labels))
        tables = read_tables(tree, settings, needs_classes, expected, known or ())
        self.merger = Merger(self._folders, tables, settings, known, expected)
        self.is_settled = settles_groups(tables)
        holders = self._folders.holders if self.merger.tables_give_classes else []
        by_folders = replace(self._folders, subjects=[*holders, *self._folders.subjects])
        #: The reports whose candidates for subjects count.
        self.reports = tables if self.is_settled else [*tables, by_folders]
        self._given = f"{settings.labels} has no column of classes. " if settings.labels else ""

    def required(self, *splits: str) -> Part:
        """Gives the first of these splits that there is, or refuses with why there is none."""
        part = next(filter(None, map(self.merger.part, splits)), None)
        if part:
            return part
        tree = self._tree
        images = set(map(stem, self._tree.images()))
        if sum(stem(path) in images for path in tree.skipped) > max(tree.root.count / 2, 1):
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
        raise UserError(f"{why}{other}{_about_archives(tree.skipped) or unread}")

    def skipped(self, used: Collection[str]) -> dict[str, str]:
        files = {**self._tree.skipped, **self.merger.skipped(used)}
        return {path: reason for path, reason in files.items() if path not in self.merger.used}


def _about_archives(paths: Collection[str]) -> str:
    for suffixes, how in _UNPACKING.items():
        path = next((x for x in paths if x.lower().endswith(suffixes)), None)
        if path:
            return (
                f" {path} is an archive, which is not read. Unpack it, and give FOLDER as "
                f"--dataset-path:\n  {how.format(shlex.quote(path))}"
            )
    return ""
