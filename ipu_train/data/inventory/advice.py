"""What to tell a user whose folder gives no classes."""

from __future__ import annotations

import os

from ipu_train.data.inventory.structure import Place
from ipu_train.data.inventory.tables import stem
from ipu_train.data.inventory.walking import Tree, not_an_image


def about_other_labels(tree: Tree) -> str | None:
    """If the labels seem to be in a form that is not read."""
    folders = list(tree.root.and_below())
    images = {stem(path) for folder in folders for path in folder.images}
    texts = sum(stem(path) in images for folder in folders for path in folder.tables)
    others = (tree.left_aside[not_an_image(name)] for name in ("a.xml", "a.json"))
    if max(texts, *others) > max(tree.root.count / 2, 1):
        return (
            f"{tree.root.path} has a file of annotations for each image, as data for object "
            "detection (YOLO, Pascal VOC) has, but a classifier needs one class for each image. "
            "Crop the objects into a folder for each class, or give a table of the images and "
            "their classes as --labels FILE."
        )
    return None


def about_too_few_classes(place: Place, root: str, is_split: bool) -> str:
    found = f"only the folder {next(iter(place.classes))}" if place.classes else "no class folders"
    return (
        f"{place.path} has {found}, and two or more classes are needed. Put each class in a "
        f"folder, as in {os.path.join(place.path, 'cat', '1.jpg')}, or give a table of the "
        "images and their classes as --labels FILE."
    ) + f" If the folders in {root} are the classes, give --folder-layout classes." * is_split


def about_unread_tables(tree: Tree) -> str:
    if not tree.unread_tables:
        return ""
    return f" If {tree.unread_tables[0]} has the classes, save it as CSV: its format is not read."
