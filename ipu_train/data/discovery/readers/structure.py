"""Telling from its folders alone where a data set keeps each split, and each class."""

from __future__ import annotations

import collections
import os
import shlex
from dataclasses import dataclass, field
from typing import Collection, Dict, List, Sequence

from ipu_train.data.discovery import names
from ipu_train.data.discovery.names import TEST, TRAIN, UNLABELLED, VALIDATION, plain_split
from ipu_train.data.discovery.readers.shapes import (
    are_splits,
    are_subjects,
    has_classes,
    holds_splits,
    split_of,
    subfolder_names,
    train_is_a_class,
    unwrapped,
)
from ipu_train.data.discovery.reports import UnclearError
from ipu_train.data.discovery.walking import Folder
from ipu_train.errors import listed
from ipu_train.tasks.reading.spelling import loosely

ClassFolders = Dict[str, List[Folder]]

# Beside `train/`, a folder of an unknown name with less than this share of images is no class.
_NEGLIGIBLE = 0.05
_AS_CLASSES = "If these folders are the classes, give --folder-layout classes."
_NO_CLASS = ("unknown", "unsorted", "unclassified")


@dataclass
class Place:
    """Where a split's images are. `classes` is empty if its folders do not label them."""

    path: str
    classes: ClassFolders = field(default_factory=dict)


class Structure:
    """Finds the `places` of a folder's splits and classes. Unsplit data is all under `TRAIN`.

    `layout` is the option `folder-layout`. `known` are the classes of a model that is to be scored.
    `skipped` gives the reason for some folders that are no part of any place. `subjects` has the
    folder above each class folder, where those are patients or folds.
    """

    def __init__(self, root: Folder, layout: str, known: Collection[str] | None) -> None:
        self.places: dict[str, Place] = {}
        self.skipped: dict[Folder, str] = {}
        self.subjects: dict[Folder, str] = {}
        self._layout = layout
        self._known = {loosely(name) for name in known or ()}
        if layout == "classes":
            self.places[TRAIN] = Place(root.path, _as_classes(root.subfolders))
            return
        top = self._below_wrappers(root)
        folders = top.subfolders
        are_known = self._are_known(folders) and not all(map(holds_splits, folders))
        if (are_known and not self._wraps_known(top)) or train_is_a_class(folders):
            self._read_classes(top)
        elif are_splits(folders) or self._has_lone_training_folder(top):
            self._read_splits(folders)
        elif folders and all(holds_splits(x) and not split_of(x) for x in folders):
            self._read_splits_inside_classes(top)
        else:
            self._read_classes(top)

    def _below_wrappers(self, folder: Folder, in_split: bool = False) -> Folder:
        """Goes down through an archive's own folders."""
        while not self._are_known(folder.subfolders) or self._wraps_known(folder):
            inner = folder.subfolders
            if len(inner) > 1:
                inner = [x for x in inner if not names.accompanies_data(x.name)]
            if len(inner) != 1 or not inner[0].subfolders or len(folder.images) > inner[0].count:
                break
            is_split = plain_split(inner[0].name) and not in_split
            if is_split and not are_splits(unwrapped(inner[0]).subfolders):
                break
            folder = inner[0]
        return folder

    def _wraps_known(self, folder: Folder) -> bool:
        """Tells whether a folder only wraps the known classes, though it may be named as one."""
        inner = unwrapped(folder)
        return inner is not folder and self._are_known(inner.subfolders)

    def _are_known(self, folders: Sequence[Folder]) -> bool:
        return bool(folders) and all(loosely(x.name) in self._known for x in folders)

    def _has_lone_training_folder(self, top: Folder) -> bool:
        """Tells whether `train/` is the only split, and refuses if it could be a class too."""
        if len(top.subfolders) == 1:
            return plain_split(top.subfolders[0].name) is not None
        for train in (x for x in top.subfolders if plain_split(x.name) == TRAIN and has_classes(x)):
            others = [x for x in top.subfolders if x is not train]
            rivals = [
                x
                for x in others
                if x.count > _NEGLIGIBLE * train.count and not names.accompanies_data(x.name)
            ]
            if rivals and self._layout != "splits":
                raise UnclearError(
                    f"In {top.path}, {train.name} could be the training split or a class, beside "
                    f"{_listed(rivals)}. For the split, give --folder-layout splits, and any "
                    f"validation folder as --validation-path. {_AS_CLASSES}"
                )
            return True
        return False

    def _read_splits(self, folders: Sequence[Folder]) -> None:
        chosen = {x: _choose(folders, x) for x in (TRAIN, VALIDATION, TEST)}
        for folder in folders:
            if folder not in chosen.values():
                unlabelled = split_of(folder) == UNLABELLED or not has_classes(folder)
                reason = "which has no class folders" if unlabelled else "which is no split in use"
                self.skipped[folder] = f"in {folder.path}, {reason}"
        train = chosen.pop(TRAIN)
        if train:
            inner = self._below_wrappers(train, in_split=True)
            if are_splits(inner.subfolders):
                raise _several_data_sets([inner])
            self.places[TRAIN] = Place(inner.path, self._class_folders(inner))
            self._known |= {loosely(name) for name in self.places[TRAIN].classes}
        self.places.update({k: self._held_out_place(x) for k, x in chosen.items() if x})

    def _held_out_place(self, folder: Folder) -> Place:
        """Finds the class folders of a validation or test split, which may have one or none."""
        inner = folder
        while len(inner.subfolders) == 1:
            (only,) = inner.subfolders
            if self._are_known([only]) and not self._are_known(only.subfolders):
                break
            if not only.subfolders and not _may_hold_loose_images(only.name):
                break
            inner = only
        classes = inner.subfolders
        if self._are_groups(classes):
            return Place(inner.path, self._inside_groups(classes))
        if not self._are_known(classes) and all(_may_hold_loose_images(x.name) for x in classes):
            return Place(folder.path)
        return Place(inner.path, _as_classes(self._labelled(self._without_copies(classes), 0)))

    def _read_splits_inside_classes(self, top: Folder) -> None:
        for folder in top.subfolders:
            if any(map(has_classes, folder.subfolders)) or len(top.subfolders) == 1:
                raise _several_data_sets(top.subfolders)
            for split in (TRAIN, VALIDATION, TEST):
                part = _choose(folder.subfolders, split)
                if part:
                    place = Place(os.path.join(top.path, "*", part.name))
                    classes = self.places.setdefault(split, place).classes
                    classes.setdefault(folder.name, []).append(part)

    def _read_classes(self, top: Folder) -> None:
        """Reads class folders, with perhaps a validation or test folder among them."""
        folders = top.subfolders
        beside = {loosely(x.name) for x in folders}
        parts = [
            x
            for x in folders
            if split_of(x) in (VALIDATION, TEST, UNLABELLED)
            and (beside & subfolder_names(x) or (plain_split(x.name) and self._layout == "splits"))
        ]
        classes = self._class_folders(top, [x for x in folders if x not in parts])
        self._known |= {loosely(name) for name in classes}
        self._read_splits(parts)
        self.places[TRAIN] = Place(top.path, classes)

    def _class_folders(self, top: Folder, folders: list[Folder] | None = None) -> ClassFolders:
        """Finds the training classes among `folders`, or without them, in the split `top`."""
        in_split = folders is None
        folders = self._without_copies(top.subfolders if folders is None else folders)
        folders = self._labelled(folders, 2)
        if self._are_groups(folders):
            return self._inside_groups(folders)
        if self._are_known(folders) or (in_split and self._layout == "splits"):
            return _as_classes(folders)
        try:
            _check_classes(top, folders)
        except UnclearError as error:
            # There, `--folder-layout classes` would make the splits the classes.
            remedy = _AS_CLASSES.replace("layout classes", "layout splits")
            text = f"{top.path} is the training split. {error}".replace(_AS_CLASSES, remedy)
            raise (UnclearError(text) if in_split else error) from None
        return _as_classes(folders)

    def _are_groups(self, folders: Sequence[Folder]) -> bool:
        if self._layout != "auto" or not are_subjects([x.name for x in folders]):
            return self._layout == "groups"
        held = [name for x in folders for name in subfolder_names(x)]
        is_flat = not any(x.images or are_splits(x.subfolders) for x in folders)
        return is_flat and len(held) > len(set(held)) > 1 and not self._are_known(folders)

    def _inside_groups(self, folders: Sequence[Folder]) -> ClassFolders:
        inside = {inner: x.name for x in folders for inner in unwrapped(x).subfolders}
        self.subjects.update(inside)
        return _as_classes(self._labelled(list(inside), 2))

    def _labelled(self, folders: list[Folder], least: int) -> list[Folder]:
        """Skips a folder `Unlabeled` or `no_label`, if `least` or more folders remain."""
        kept = [x for x in folders if not names.holds_no_class(x.name) or self._are_known([x])]
        if len(kept) < least:
            return folders
        for folder in set(folders).difference(kept):
            self.skipped[folder] = f"in {folder.path}, which is no class"
        return kept

    def _without_copies(self, folders: list[Folder]) -> list[Folder]:
        """Skips a folder that holds the class folders again, as some archives have."""
        beside = {loosely(x.name) for x in folders}
        for folder in folders:
            inner = subfolder_names(folder) - {loosely(folder.name)}
            if len(inner & beside) > max(len(inner) / 2, 1):
                self.skipped[folder] = f"in {folder.path}, which repeats the class folders"
        return [x for x in folders if x not in self.skipped]


def _choose(folders: Sequence[Folder], split: str) -> Folder | None:
    candidates = [x for x in folders if split_of(x) == split]
    candidates = [x for x in candidates if has_classes(x)] or candidates
    plain = sorted((x for x in candidates if plain_split(x.name)), key=_preference)
    rivals = [x for x in plain if _preference(x) == _preference(plain[0])] or candidates
    if len(rivals) > 1 and (has_classes(rivals[0]) or split == TRAIN):
        raise UnclearError(
            f"{_listed(rivals)} in {os.path.dirname(rivals[0].path)} could each be the {split} "
            "split. Give the training folder as --dataset-path, and the validation folder as "
            f"--validation-path. {_AS_CLASSES}"
        )
    return rivals[0] if rivals else None


def _preference(folder: Folder) -> int:
    found = names.split_name(folder.name)
    return found.preference if found else 0


def _check_classes(top: Folder, folders: Sequence[Folder]) -> None:
    """Refuses folders that are likely to be something other than classes."""
    if len(folders) < 2:
        return
    data_sets = [x for x in folders if are_splits(unwrapped(x).subfolders)]
    containers = [x for x in folders if names.is_container(x.name)]
    parts = [x for x in folders if plain_split(x.name) not in (None, TRAIN)]
    inner = (y.name for x in folders for y in unwrapped(x).subfolders)
    held = collections.Counter(loosely(x) for x in inner if not names.is_derived(x))
    shared = [name for name, count in held.items() if count > len(folders) / 2]
    if data_sets or any(map(has_classes, containers)):
        raise _several_data_sets(data_sets or list(filter(has_classes, containers)))
    if len(shared) > 1 and not are_subjects(shared):
        raise UnclearError(
            f"{_listed(folders)} in {top.path} hold folders of the same names, so either level "
            "could be the classes. If they are versions of the same images, name one, as in "
            f"--dataset-path {shlex.quote(folders[0].path)}. If they are splits, give another as "
            "--validation-path too. If they are subjects or folds, give --folder-layout groups. "
            f"{_AS_CLASSES}"
        )
    all_split_names = all(map(split_of, folders)) and len(set(map(split_of, folders))) > 1
    if all_split_names or all(_is_no_class(x.name) for x in folders):
        raise UnclearError(
            f"{_listed(folders)} in {top.path} do not look like classes. Give a table of the "
            f"images and their classes as --labels FILE. {_AS_CLASSES}"
        )
    # Of two flat folders, as `valid` and `invalid`, each has to be a class.
    if parts and (len(folders) > 2 or any(map(has_classes, folders))):
        raise UnclearError(
            f"{parts[0].path} could be a class, or a split. To keep it out of the classes, give "
            f"--folder-layout splits. {_AS_CLASSES}"
        )


def _several_data_sets(folders: Sequence[Folder]) -> UnclearError:
    return UnclearError(
        f"{folders[0].path} looks like a data set of its own, beside other folders of images. Name "
        f"the one to use, as in --dataset-path {shlex.quote(folders[0].path)}. {_AS_CLASSES}"
    )


def _is_no_class(name: str) -> bool:
    return names.is_container(name) or names.accompanies_data(name) or bool(plain_split(name))


def _may_hold_loose_images(name: str) -> bool:
    return names.is_container(name) or name.lower() in _NO_CLASS or bool(names.split_name(name))


def _as_classes(folders: Sequence[Folder]) -> ClassFolders:
    classes: ClassFolders = {}
    for folder in folders:
        classes.setdefault(folder.name, []).append(folder)
    return classes


def _listed(folders: Sequence[Folder]) -> str:
    return listed([folder.name for folder in folders], 4)
