"""Reading each image's class, split and subject from its folders, and finding masks."""

from __future__ import annotations

import os
import re
from typing import Collection, Iterator, Sequence

from ipu_train.data.discovery.names import TRAIN, is_container, is_derived, stem
from ipu_train.data.discovery.readers.shapes import are_subjects, splits_by_folder
from ipu_train.data.discovery.readers.structure import Place, Structure
from ipu_train.data.discovery.reports import LabelRow, Report, Subjects, UnclearError
from ipu_train.data.discovery.walking import Folder
from ipu_train.errors import UserError
from ipu_train.tasks.reading.spelling import loosely

_MASK = "a mask or another image made from the photo"
_MASK_AFFIX = re.compile(
    r"^(?:mask|seg|gt)[ _-]|[ _.-](?:mask|seg|segmentation|gt|label|trimap)(?:[_-]?\d+)?$", re.I
)
_HOLDERS = "the folders that hold them"


def read_folders(root: Folder, layout: str, known: Collection[str] | None) -> Report:
    """Makes a row for each image, with no class if its folders give none.

    `layout` is the option `folder-layout`. `known` are the classes of a model that is to be scored.
    """
    report = Report(root.path)
    by_names = splits_by_folder(root)
    rows = {x: LabelRow([x], None, by_names[os.path.dirname(x)]) for x in root.all_images()}
    try:
        structure = Structure(root, layout, known)
    except UnclearError as error:
        keys = {path: os.path.dirname(path) for path in rows}
        holders = Subjects(_HOLDERS, keys, is_certain=False, is_likely=True)
        return Report(root.path, list(rows.values()), label_fault=error, holders=[holders])
    report.places = {split: place.path for split, place in structure.places.items()}
    report.label_fault = _lack_of_classes(structure.places, root.path, known)
    for folder, reason in structure.skipped.items():
        report.skipped.update(dict.fromkeys(folder.all_images(), reason))
    subjects: dict[str, str] = {}
    for split, place in structure.places.items():
        repeated = _repeated_by_links(place)
        report.skipped.update(dict.fromkeys(repeated, "in a folder that a link leads to again"))
        for name, folder in ((x, y) for x, folders in place.classes.items() for y in folders):
            masks = _masks(folder)
            report.skipped.update(dict.fromkeys(masks, _MASK))
            for path, subject in _subjects(folder, structure.subjects.get(folder), masks):
                label = None if path in masks or path in repeated else name
                rows[path] = LabelRow([path], label, None if split == TRAIN else split)
                subjects[path] = subject
    report.rows = list(rows.values())
    report.subjects = [_by_folders("their folders", subjects, bool(structure.subjects))]
    names = {path: row.label or "" for path, row in rows.items()}
    report.holders = [_by_folders(_HOLDERS, names, is_given=False)]
    return report


def _by_folders(name: str, keys: dict[str, str], is_given: bool) -> Subjects:
    """Groups images by folder: certainly if the layout or the names say so, else as a guess."""
    is_certain = is_given or are_subjects(set(keys.values()) - {""})
    return Subjects(name, keys, is_certain, is_likely=not is_certain)


def _lack_of_classes(
    places: dict[str, Place], root: str, known: Collection[str] | None
) -> UnclearError | None:
    """Gives the error for folders with under two classes, unless a `known` one is among them."""
    place = places.get(TRAIN)
    own = set(map(loosely, known or ()))
    is_scored = any(loosely(name) in own for x in places.values() for name in x.classes)
    if is_scored or (place and len(place.classes) > 1):
        return None
    if place is None:
        return UnclearError(
            f"{root} has no training split, such as train/. Name the folder to train on as "
            "--dataset-path."
        )
    found = f"only the folder {min(place.classes)}" if place.classes else "no class folders"
    other = f" If the folders in {root} are the classes, give --folder-layout classes."
    return UnclearError(
        f"{place.path} has {found}, and two or more classes are needed. Put each class in a "
        f"folder, as in {os.path.join(place.path, 'cat', '1.jpg')}, or give a table of the "
        f"images and their classes as --labels FILE.{other if len(places) > 1 else ''}"
    )


def _subjects(folder: Folder, above: str | None, masks: set[str]) -> Iterator[tuple[str, str]]:
    """Each image of a class, with the name of the first folder that sets it apart from others."""
    if above:
        yield from ((path, above) for path in folder.all_images())
        return
    yield from ((path, "") for path in folder.images)
    inner = [x for x in folder.subfolders if not masks.issuperset(x.all_images())]
    for child in folder.subfolders:
        is_wrapper = child.subfolders or is_container(child.name) or child.name == folder.name
        is_lone = len(inner) == 1 and not folder.images
        yield from _subjects(child, None if is_lone and is_wrapper else child.name, masks)


def _masks(top: Folder) -> set[str]:
    """Finds a class's masks: those named after a photo, and those in `masks/` beside photos."""
    masks: set[str] = set()
    for folder in top.and_below():
        others = [x for x in folder.subfolders if not is_derived(x.name)]
        derived = [x for x in folder.subfolders if is_derived(x.name)]
        marked = [x for x in folder.images if _MASK_AFFIX.search(stem(x))]
        if derived or marked:
            below = (path for other in others for path in other.all_images())
            photos = set(map(stem, [*folder.images, *below]))
            masks.update(x for x in marked if _photo_name(x) in photos)
            is_plain = any(is_container(x.name) for x in others)
            for paths in (x.all_images() for x in derived):
                masks.update(paths if is_plain or _mostly_named_as(paths, photos) else ())
    return masks


def _photo_name(mask: str) -> str:
    return _MASK_AFFIX.sub("", stem(mask))


def _mostly_named_as(paths: Sequence[str], photos: set[str]) -> bool:
    return sum(_photo_name(x) in photos for x in paths) > len(paths) / 2


def _repeated_by_links(place: Place) -> set[str]:
    """The images of folders that are reached a second time."""
    seen: dict[tuple[int, int], tuple[str, Folder]] = {}
    repeated: set[str] = set()
    for name, folders in place.classes.items():
        for folder in (inner for outer in folders for inner in outer.and_below()):
            first_name, first = seen.setdefault(folder.identity, (name, folder))
            if first is not folder and folder.identity[1] and folder.count:
                if first_name != name:
                    raise UserError(
                        f"{first.path} and {folder.path} are one folder, so its images would be in "
                        f"the classes {first_name} and {name}. Remove the link."
                    )
                repeated.update(folder.images)
    return repeated
