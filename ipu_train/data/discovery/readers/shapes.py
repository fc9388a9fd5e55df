"""What a folder looks like, by its name and its subfolders."""

from __future__ import annotations

from typing import Collection, Sequence

from ipu_train.data.discovery import names
from ipu_train.data.discovery.names import TEST, TRAIN, UNLABELLED, VALIDATION, plain_split
from ipu_train.data.discovery.walking import Folder
from ipu_train.tasks.reading.spelling import loosely


def split_of(folder: Folder) -> str | None:
    found = names.split_name(folder.name)
    return found and found.split


def splits_by_folder(folder: Folder, split: str | None = None) -> dict[str, str | None]:
    """The split that each folder lies in by the folders' names, whatever gives the classes."""
    splits = {folder.path: split}
    are_named = are_splits(folder.subfolders)
    for child in folder.children:
        is_part = are_named or plain_split(child.name) in (VALIDATION, TEST, UNLABELLED)
        splits.update(splits_by_folder(child, split or (split_of(child) if is_part else None)))
    return splits


def are_subjects(folder_names: Collection[str]) -> bool:
    """Whether they are numbered patients, clips, folds or the like."""
    kinds = {" ".join(x for x in names.words(name) if x.isalpha()) for name in folder_names}
    return len(kinds) == 1 and any(x == "fold" or names.names_subjects(x) for x in kinds)


def are_splits(folders: Sequence[Folder]) -> bool:
    """Tells whether two of the folders are splits of one data set, unlike `bullet_train`."""
    named = [(x, found) for x in folders if (found := names.split_name(x.name))]
    if len(named) > 50:
        return False
    return any(
        first.affix == second.affix
        or subfolder_names(one) & subfolder_names(other)
        or (plain_split(one.name) and has_classes(one) and len(named) == len(folders))
        or (plain_split(other.name) and has_classes(one) and first.split == TRAIN)
        for one, first in named
        for other, second in named
        if first.split != second.split
        # Beside class folders, `val` and `test` are read with those.
        and (TRAIN in (first.split, second.split) or len(named) == len(folders))
    )


def train_is_a_class(folders: Sequence[Folder]) -> bool:
    """Tells whether `train/` is a class, as beside `bus/`, `val/bus/` and `val/train/`."""
    beside = {loosely(x.name) for x in folders if not has_classes(x)}
    trains = {loosely(x.name) for x in folders if split_of(x) == TRAIN}
    inner = (subfolder_names(x) & beside for x in folders if split_of(x) in (VALIDATION, TEST))
    return any(len(found) > 1 and bool(found & trains) for found in inner)


def holds_splits(folder: Folder) -> bool:
    inner = unwrapped(folder).subfolders
    return are_splits(inner) and all(map(split_of, inner)) and inner == folder.subfolders


def unwrapped(folder: Folder) -> Folder:
    while len(folder.subfolders) == 1 and folder.subfolders[0].subfolders:
        folder = folder.subfolders[0]
    return folder


def has_classes(folder: Folder) -> bool:
    """Whether it could hold class folders: most of its images are in two or more subfolders."""
    inner = unwrapped(folder)
    return len(inner.subfolders) > 1 and len(inner.images) < inner.count / 2


def subfolder_names(folder: Folder) -> set[str]:
    return {loosely(x.name) for x in unwrapped(folder).subfolders}
