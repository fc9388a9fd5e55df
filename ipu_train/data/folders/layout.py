"""What a folder of images holds: its classes, each split's images, and what is left aside."""

from __future__ import annotations

import collections
import functools
import os
from dataclasses import dataclass, field
from typing import Sequence

from ipu_train.data.folders.index import ImageIndex
from ipu_train.data.folders.names import TRAIN, loosely
from ipu_train.data.folders.settings import FolderSettings
from ipu_train.data.folders.structure import Place, Structure, UnclearError
from ipu_train.data.folders.tables import Table, find_tables, possible_tables, read_table
from ipu_train.data.folders.walking import Folder, Tree, by_name, not_an_image
from ipu_train.errors import UserError

MAX_CLASSES = 100_000


@dataclass
class Part:
    """One split. `labels` gives each image's class by its path, and `origins` where each class
    was first seen. `missing` has a problem for each row whose image is not there."""

    source: str
    labels: dict[str, str] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)

    def in_order(self, classes: Sequence[str]) -> list[tuple[str, int]]:
        """Each image with the number of its class, by class and then by name."""
        numbers = {name: number for number, name in enumerate(classes)}
        alike = collections.Counter(map(loosely, classes))
        # `Golden_Retriever` in one split is `golden retriever` in another.
        respelled = {loosely(x): numbers[x] for x in classes if alike[loosely(x)] == 1}
        for name, origin in self.origins.items():
            if name not in numbers and loosely(name) not in respelled:
                raise UserError(
                    f"{origin}: there is no class {name} among the training images, whose classes "
                    f"are such as {', '.join(classes[:3])}. Correct the name, or add such images."
                )
            numbers.setdefault(name, respelled.get(loosely(name), 0))
        examples = [(path, numbers[name]) for path, name in self.labels.items()]
        return sorted(examples, key=lambda example: (example[1], by_name(example[0])))


class Layout:
    """Reads a split only when it is asked for, so a fault in an unused one stops nothing.

    `known` are the classes of a model that is to be scored. `excluded` is a folder to pass over.
    """

    def __init__(
        self,
        root: str,
        settings: FolderSettings,
        known: Sequence[str] | None = None,
        excluded: str | None = None,
    ) -> None:
        if not os.path.isdir(root):
            raise UserError(f"{root} is not a folder. It should hold the images.")
        self.root, self._settings = root, settings
        self._tree = Tree(root, excluded)
        if not self._tree.root.count:
            raise UserError(f"{root} holds no images.{_describe(self._tree.left_aside)}")
        self._places: dict[str, Place] = {}
        self._reasons: dict[Folder | str, str] = {}
        self._used: set[str] = set()
        self._unclear: UnclearError | None = None
        try:
            structure = Structure(self._tree.root, settings.folder_layout, known)
            self._places = structure.places
            self._reasons.update(structure.left_aside.items())
        except UnclearError as error:
            self._unclear = error
        self._least_classes = 1 if known else 2

    def part(self, split: str) -> Part | None:
        """None if nothing labels any image of that split."""
        place = self._places.get(split)
        has_folders = self._has_class_folders(split)
        # Unasked, a table does not move images out of their class folders into another split.
        follows_folders = has_folders or (place is None and self._has_class_folders(TRAIN))
        part = self._from_tables(split) if self._settings.labels or not follows_folders else None
        if part:
            return part
        if place and has_folders and not self._table_splits(split):
            part = self._from_folders(place)
            self._check_tables_agree(part)
            return part
        return None

    def no_classes(self) -> UserError:
        """Why there is no training split."""
        place = self._places.get(TRAIN)
        if self._unclear:
            return self._unclear
        if place is None:
            return UserError(
                f"{self.root} has no training split, such as train/. Name the folder to train on "
                "as --dataset-path."
            )
        found = f"only the class {next(iter(place.classes))}" if place.classes else "no classes"
        hint = "" if len(self._places) == 1 else " If the folders in "
        return UserError(
            f"{place.path} has {found}, and training needs two or more. Put each class in a "
            f"folder, as in {os.path.join(place.path, 'cat', '1.jpg')}, or give a table of the "
            "images and their classes as --labels FILE."
            + (hint and f"{hint}{self.root} are the classes, give --folder-layout classes.")
        )

    def left_aside(self) -> collections.Counter[str]:
        """Counts by reason every file that is in none of the parts that were read."""
        counts = collections.Counter(self._tree.left_aside)
        reasons = dict(self._reasons)
        for split, place in self._places.items():
            why = f"the {split} split" if place.classes else "where nothing gives them a class"
            reasons.setdefault(place.path, f"in {place.path}, {why}")
            if split == TRAIN or any(x in self._used for x in _first_images(place)):
                reasons[place.path] = "in no class folder"

        def count(folder: Folder, reason: str) -> None:
            reason = reasons.get(folder) or reasons.get(folder.path) or reason
            counts.update(not_an_image(x) for x in folder.tables if x not in self._used)
            unused = (x for x in folder.images if x not in self._used)
            counts.update(reasons.get(x) or self._table_reasons.get(x) or reason for x in unused)
            for child in folder.children:
                count(child, reason)

        uses_table = any(x in self._used for x in self._table_paths)
        if uses_table:
            reasons = {k: x for k, x in reasons.items() if x != "in no class folder"}
        count(self._tree.root, "not in the label table" if uses_table else "in no class folder")
        return +counts

    def _has_class_folders(self, split: str) -> bool:
        least = self._least_classes if split == TRAIN else 1
        return split in self._places and len(self._places[split].classes) >= least

    def _table_splits(self, split: str) -> bool:
        """Whether the user's table has put this split's folders in another split."""
        if not self._settings.labels:
            return False
        listed = {x for table in self._tables[0] for row in table.rows for x in row.images}
        return any(path in listed for path in _first_images(self._places[split]))

    def _from_folders(self, place: Place) -> Part:
        part = Part(place.path)
        seen: dict[tuple[int, int], tuple[str, Folder]] = {}
        for name, folders in place.classes.items():
            part.origins[name] = folders[0].path
            for folder in (inner for outer in folders for inner in outer.and_below()):
                first_name, first = seen.setdefault(folder.identity, (name, folder))
                if first is folder or not folder.identity[1]:
                    part.labels.update(dict.fromkeys(folder.images, name))
                elif first_name == name:
                    self._reasons[folder] = "in a folder that a link leads to again"
                elif folder.count:
                    raise UserError(
                        f"{first.path} and {folder.path} are one folder, so its images would be in "
                        f"the classes {first_name} and {name}. Remove the link."
                    )
        self._used.update(part.labels)
        return part

    def _from_tables(self, split: str) -> Part | None:
        tables, errors = self._tables
        tables = [x for x in tables if any(row.split == split and row.label for row in x.rows)]
        if split in errors:
            raise errors[split]
        if not tables:
            return None
        part = Part(" and ".join(table.source for table in tables))
        first_seen: dict[str, tuple[Table, int]] = {}
        for table, row in ((x, row) for x in tables for row in x.rows if row.split == split):
            where = f"{table.path}, line {row.line}"
            if row.label is None:
                continue
            if len(row.images) > 1:
                raise UserError(
                    f"{where}: {row.cell} could be {row.images[0]} or {row.images[1]}. Write its "
                    f"path from {self.root} on."
                )
            if not row.images:
                part.missing[where] = f"there is no image {row.cell!r} in {self.root}"
                continue
            (path,) = row.images
            earlier_table, earlier_line = first_seen.setdefault(path, (table, row.line))
            if part.labels.setdefault(path, row.label) != row.label:
                remedy = "Keep one" if earlier_table is table else "Name one table with --labels"
                raise UserError(
                    f"{where}: {row.cell} is {row.label} here, but {part.labels[path]} in "
                    f"{earlier_table.path}, line {earlier_line}. {remedy}."
                )
            part.origins.setdefault(row.label, where)
        self._used.update(part.labels, (table.path for table in tables))
        return part

    def _check_tables_agree(self, part: Part) -> None:
        """Folders such as `day1` and `day2` are no classes if a table says otherwise."""
        if self._settings.labels or self._settings.folder_layout == "classes":
            return
        for table in self._tables[0]:
            rows = [x for x in table.rows if x.label and len(x.images) == 1]
            rows = [x for x in rows if x.images[0] in part.labels]
            by_folder: dict[str, str | None] = {}
            by_label: dict[str | None, str] = {}
            for row in rows if len(rows) > len(part.labels) / 2 else ():
                name = part.labels[row.images[0]]
                pair = by_folder.setdefault(name, row.label), by_label.setdefault(row.label, name)
                if pair != (row.label, name):
                    raise UserError(
                        f"{table.path}, line {row.line}: the table's classes are not those of the "
                        f"folders in {part.source}. Give --labels {table.path} for the table's, or "
                        "--folder-layout classes for the folders'."
                    )

    @functools.cached_property
    def _table_paths(self) -> list[str]:
        if self._settings.labels:
            return [self._settings.table_path(self.root)]
        labelled = (self._places[x] for x in self._places if self._has_class_folders(x))
        skipped = {x for place in labelled for group in place.classes.values() for x in group}
        # A table in each of a few folders, as in `day1/labels.csv`, is worth reading.
        skipped = skipped if len(skipped) > 20 else set()
        return list(possible_tables(self._tree.root, skipped))

    @functools.cached_property
    def _tables(self) -> tuple[list[Table], dict[str, UserError]]:
        column = self._settings.label_column
        if not self._table_paths:
            return [], {}
        index = ImageIndex(self._tree.root)
        if not self._settings.labels:
            return find_tables(self._table_paths, index, column)
        table = read_table(self._table_paths[0], index, column, given=True)
        if table is None:
            raise UserError(
                f"{self._table_paths[0]} is not a label table for {self.root}. From line 1 on, "
                "each row needs the name or path of an image in that folder, and its class."
            )
        return [table], {}

    @functools.cached_property
    def _table_reasons(self) -> dict[str, str]:
        tables = (x for x in self._tables[0] if x.path in self._used)
        return {
            path: f"in the table's {row.split} split"
            if row.label
            else "without a class in the table"
            for table in tables
            for row in table.rows
            for path in row.images
        }


def _first_images(place: Place) -> list[str]:
    """One from each folder."""
    folders = (x for group in place.classes.values() for outer in group for x in outer.and_below())
    return [path for folder in folders for path in folder.images[:1]]


def _describe(left_aside: collections.Counter[str]) -> str:
    counts = "; ".join(f"{count:,} {reason}" for reason, count in left_aside.most_common(5))
    return counts and f" Its files: {counts}."
