"""What a folder of images holds: its classes, each split's images, and what is left aside."""

from __future__ import annotations

import collections
import functools
import os
from dataclasses import dataclass, field
from typing import Sequence

from ipu_train.data.inventory import advice
from ipu_train.data.inventory.names import TRAIN, loosely
from ipu_train.data.inventory.settings import FolderSettings
from ipu_train.data.inventory.structure import Place, Structure, UnclearError
from ipu_train.data.inventory.table_set import TableSet, check_agreement
from ipu_train.data.inventory.tables import Table
from ipu_train.data.inventory.walking import Folder, Tree, by_name, not_an_image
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
    `warnings`, and whether it `uses_table` for classes, are about the parts that were read.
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
        self._known = set(map(loosely, known or ()))
        self.warnings: list[str] = []
        self.uses_table = False
        self._hint: str | None = None
        self._unclear: UnclearError | None = None
        try:
            structure = Structure(self._tree.root, settings.folder_layout, known)
            self._places, self._hint = structure.places, structure.hint
            self._reasons.update(structure.left_aside.items())
        except UnclearError as error:
            self._unclear = error

    def part(self, split: str, may_have_one_class: bool = False) -> Part | None:
        """None if nothing labels any image of that split."""
        has_folders = self._has_class_folders(split)
        if not self._prefers_tables and not has_folders and self._has_class_folders(TRAIN):
            part = self._picked_from_training_folders(split)
            if part is None and split in self._places:
                part = self._from_tables(split, may_have_one_class)
        elif self._prefers_tables or not has_folders:
            part = self._from_tables(split, may_have_one_class)
        else:
            part = None
        if part is None and has_folders and not self._is_in_tables(split):
            is_training = split == TRAIN
            part = self._picked_from_training_folders(split) if is_training else None
            part = part or self._from_folders(self._places[split])
            self.warnings += [self._hint] if self._hint and is_training else []
        self._used.update(part.labels if part else ())
        return part

    def unused_splits(self) -> list[str]:
        """Warnings for data in which no validation part was found."""
        return [
            f"{path} may give splits, but they are not used: {doubt}. A column of train, val and "
            "test beside the images' names is read, and so are lists train.txt and val.txt."
            for path, doubt in sorted(self._tables.doubts.items())[:3]
        ]

    def no_classes(self) -> UserError:
        """Why there is no training split."""
        place = self._places.get(TRAIN)
        why = advice.about_other_labels(self._tree) or self._unclear
        if place and not why:
            why = advice.about_too_few_classes(place, self.root, len(self._places) > 1)
        why = why or (
            f"{self.root} has no training split, such as train/. Name the folder to train on as "
            "--dataset-path."
        )
        return UserError(f"{why}{advice.about_unread_tables(self._tree)}")

    def left_aside(self) -> collections.Counter[str]:
        """Counts by reason every file that is in none of the parts that were read."""
        counts = collections.Counter(self._tree.left_aside)
        reasons = dict(self._reasons)
        reasons.update((x, f"named {x}: {why}") for x, why in self._tables.unused.items())
        unlisted = "not in the label table" if self.uses_table else "in no class folder"
        for split, place in self._places.items():
            folders = (x for group in place.classes.values() for x in group)
            if self._has_class_folders(split) and self._used.isdisjoint(_first_images(place)):
                reasons.update((x, f"in {place.path}, the {split} split") for x in folders)
            if split != TRAIN and not self._has_class_folders(split):
                reasons.setdefault(place.path, f"in {place.path}, where nothing gives them a class")
        for table in self._tables.tables:
            reasons.setdefault(table.path, "a table that is not needed")
        for table in self._tables.labelled if self.uses_table else ():
            for row in (x for x in table.rows if x.is_stated or x.image not in reasons):
                why = f"in the table's {row.split} split"
                if row.split == TRAIN and not row.is_stated and self._tables.divides:
                    why = "in no split that is in use"
                reasons[row.image] = why if row.label else "without a class in the table"

        def count(folder: Folder, reason: str) -> None:
            reason = reasons.get(folder) or reasons.get(folder.path) or reason
            unused = (x for x in folder.tables if x not in self._used)
            counts.update(reasons.get(x) or not_an_image(x) for x in unused)
            counts.update(reasons.get(x) or reason for x in folder.images if x not in self._used)
            for child in folder.children:
                count(child, reason)

        count(self._tree.root, unlisted)
        return +counts

    def _folder_names(self, split: str) -> set[str]:
        return set(map(loosely, self._places[split].classes)) if split in self._places else set()

    def _has_class_folders(self, split: str) -> bool:
        names = self._folder_names(split)
        if not names:
            return False
        # A lone folder may merely hold the images of a table, whatever its name.
        is_lone = len(self._places[split].classes) == 1
        if is_lone and (split == TRAIN or not self._has_class_folders(TRAIN)):
            if self._is_listed(split, self._tables.labelled):
                return False
            if split == TRAIN:
                return names <= self._known
        if split == TRAIN or names & (self._known | self._folder_names(TRAIN)):
            return True
        # They have the name of no class. That is a fault, unless tables give the classes.
        rows = [row for table in self._tables.labelled for row in table.rows if row.label]
        if not self._prefers_tables and self._has_class_folders(TRAIN):
            return all(row.split != split for row in rows)
        return not rows or any(loosely(row.label or "") in names for row in rows)

    @functools.cached_property
    def _prefers_tables(self) -> bool:
        """Unasked, it does where the splits' folders all differ, as those of patients do."""
        if self._settings.labels or self._settings.label_column:
            return True
        train = self._folder_names(TRAIN)
        others = [self._folder_names(x) for x in self._places if x != TRAIN]
        if not any(len(x) > 1 for x in others) or any(x & train for x in others):
            return False
        return self._is_listed(TRAIN, self._tables.tables)

    def _is_in_tables(self, split: str) -> bool:
        """Whether the tables that give the classes have put its images in another split."""
        return self._prefers_tables and self._is_listed(split, self._tables.labelled)

    def _is_listed(self, split: str, tables: Sequence[Table]) -> bool:
        listed = {row.image for table in tables for row in table.rows}
        return split in self._places and not listed.isdisjoint(_first_images(self._places[split]))

    def _picked_from_training_folders(self, split: str) -> Part | None:
        """Tables may say which of the images in the class folders are in which split."""
        if self._settings.folder_layout == "classes" or not self._tables.tables:
            return None
        whole = self._from_folders(self._places[TRAIN])
        division = self._tables.divide(whole.labels)
        for other in set(division.values()) - {TRAIN}:
            if self._has_class_folders(other):
                stating = self._tables.stating(division, other)[0]
                self.warnings.append(f"{stating} gives other splits than the folders, which count.")
                return None
        labels = {path: whole.labels[path] for path, found in division.items() if found == split}
        if not labels:
            return None
        for path in whole.labels:
            why = f"in the {division[path]} split" if path in division else "in no split's list"
            self._reasons[path] = why
        stating_tables = self._tables.stating(labels, split)
        self._used.update(stating_tables)
        listed = f"as listed in {' and '.join(stating_tables)}"
        source = (
            f"{whole.source}, {listed if stating_tables else 'less those that tables hold out'}"
        )
        return Part(source, labels, {name: whole.origins[name] for name in labels.values()})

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
        if not self._settings.labels and self._settings.folder_layout != "classes":
            for table in self._tables.labelled:
                difference = check_agreement(table, part.labels, part.source)
                if difference:
                    self.warnings.append(f"{table.path}, {difference}. --labels would use it.")
            self.warnings += [f"A table is not used. {x.fault}" for x in self._tables.faulty[:1]]
        return part

    def _from_tables(self, split: str, may_have_one_class: bool) -> Part | None:
        rows = self._tables.rows(split)
        tables = {table.path: table for table, _ in rows}.values()
        labels = {row.label for _, row in rows}
        is_constant = labels == {"-1"} or (len(labels) == 1 and len(rows) > 1)
        if is_constant and split != TRAIN and not may_have_one_class:
            self.warnings.append(
                f"{rows[0][0].path} gives every {split} image the class {labels.pop()}, so it is "
                "taken for a placeholder. If that is their class, use --validation-path."
            )
            return None
        if not rows:
            return None
        part = Part(" and ".join(table.source for table in tables))
        first_seen: dict[str, tuple[Table, int]] = {}
        for table, row in rows:
            where = f"{table.path}, line {row.line}"
            if row.label is None:
                continue
            if len(row.images) > 1:
                raise UserError(
                    f"{where}: {row.cell} could be {row.images[0]} or {row.images[1]}. Write its "
                    f"path from {self.root} on, or give one folder as --dataset-path."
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
        self._used.update(table.path for table in tables)
        self.uses_table = True
        return part

    @functools.cached_property
    def _tables(self) -> TableSet:
        groups = (group for place in self._places.values() for group in place.classes.values())
        folders = {folder for group in groups for folder in group}
        # A table in each of a few folders, as in `day1/labels.csv`, is worth reading.
        return TableSet(self._tree.root, self._settings, folders if len(folders) > 20 else ())


def _first_images(place: Place) -> list[str]:
    """One from each folder."""
    folders = (x for group in place.classes.values() for outer in group for x in outer.and_below())
    return [path for folder in folders for path in folder.images[:1]]


def _describe(left_aside: collections.Counter[str]) -> str:
    counts = "; ".join(f"{count:,} {reason}" for reason, count in left_aside.most_common(5))
    return counts and f" Its files: {counts}."
