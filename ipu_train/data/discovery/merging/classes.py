"""Merging the classes that the folders and the tables give, for each split."""

from __future__ import annotations

import logging
import os
import shlex
from dataclasses import dataclass, field, replace
from typing import Collection, Sequence

from ipu_train.data.discovery import names
from ipu_train.data.discovery.merging.splits import merged_splits, stating_splits
from ipu_train.data.discovery.names import TEST, TRAIN, VALIDATION
from ipu_train.data.discovery.reports import Expected, LabelRow, Report, UnclearError
from ipu_train.data.discovery.settings import NONE, FolderSettings
from ipu_train.errors import UserError
from ipu_train.tasks import DEFAULT_TASK, Task
from ipu_train.tasks.reading.base import Cells
from ipu_train.tasks.reading.spelling import loosely

log = logging.getLogger(__name__)


@dataclass
class Part:
    """One split's images, with where they come from.

    `labels` gives each image's label by its path, and `origins` where each label was first seen.
    `missing` has a problem for each row whose image is not there.
    """

    source: str = ""
    labels: dict[str, str] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)
    task: Task = DEFAULT_TASK


class Merger:
    """Merges the folders' and the tables' reports into a `Part` for each split.

    It does so only on demand, so that a fault in an unused split stops nothing. `known` are the
    classes of a model that is to be scored. `used` has the tables that were heeded.
    """

    def __init__(
        self,
        folders: Report,
        tables: Sequence[Report],
        settings: FolderSettings,
        known: Collection[str] | None,
        expected: Expected,
    ) -> None:
        self._expected = expected
        self.used = {x.path for x in tables if x.names_subjects or x.ids}
        self._folders = folders
        self._settings = settings
        self._by_folder = {x.images[0]: x for x in folders.rows}
        is_asked = bool(settings.label_column or (settings.labels and tables[0].columns))
        is_asked = is_asked or any(x.task == expected.task != folders.task for x in tables)
        self._tables = list(map(_less_placeholders, tables))
        if settings.folder_layout == "classes" and not is_asked:
            is_heeded = settings.labels or settings.split_column
            self._tables = [replace(x, columns="") for x in self._tables if is_heeded]
        labelled = [x for x in self._tables if x.columns]
        self._labelled = [x for x in labelled if x.is_sure] or labelled
        trained = {x.label for x in folders.rows if x.label and not x.split}
        scored = {loosely(x.label) for x in folders.rows if x.label and x.split}
        self._classes = {loosely(name): name for name in (*trained, *(known or ()))}
        # Folders that differ between the splits, as those of patients do, are no classes.
        are_apart = labelled and len(scored) > 1 and scored.isdisjoint(self._classes)
        # A lone folder may merely hold a table's images, whatever its name.
        is_lone = labelled and len(trained or scored) == 1
        self.tables_give_classes = bool(is_asked or folders.label_fault or is_lone or are_apart)
        if not self.tables_give_classes and not settings.labels:
            self.tables_give_classes = self._exports_give_classes()
        if not self.tables_give_classes:
            self._tables = [_beside_folders(x, folders) for x in self._tables]
            self._labelled = [x for x in self._labelled if x.task == folders.task]
        if self.tables_give_classes and not known:
            names = (row.label for table in labelled for row in table.rows)
            self._classes = {loosely(name): name for name in names if name}
        self._stating = stating_splits(self._tables, settings.split_column)
        self._splits = merged_splits(folders, self._tables, settings.split_column)
        if not self.tables_give_classes and not settings.labels:
            self._check_agreement()

    def part(self, split: str) -> Part | None:
        """Gives a split's images and classes, or None if nothing gives any of them a class."""
        part = self._from_folders(split)
        # Folders and tables may each give the classes of a split for which the other has none.
        has_classes = any(loosely(name) in self._classes for name in part.origins)
        if self.tables_give_classes:
            part = self._from_tables(split) or (part if has_classes and split != TRAIN else Part())
        elif not has_classes:
            part = self._from_tables(split) or part
        if not (part.labels or part.missing):
            return None
        if self._expected.task and part.task != self._expected.task:
            part = _read_for(self._expected.task, part, self._expected.names)
        lists = {x.path: None for x in self._stating if any(y.split == split for y in x.rows)}
        self.used.update(lists)
        others = " and ".join(x for x in lists if x not in part.source)
        return replace(part, source=f"{part.source}, as listed in {others}") if others else part

    def check_splits_are_used(self) -> None:
        """Refuses data in which no split was found, if any table seems to give one."""
        for table in self._stating:
            if table.split_fault:
                raise table.split_fault

    def skipped(self, used: Collection[str]) -> dict[str, str]:
        """The reason for each image that is not `used`, and for each table with a fault."""
        rows = {path: x for table in self._labelled for x in table.rows for path in x.images}
        reasons = {
            x.path: f"named {x.path}{str(x.label_fault)[len(x.path) :].rstrip('.')}"
            for x in self._tables
            if x.label_fault and not isinstance(x.label_fault, UnclearError)
        }
        for path in self._by_folder.keys() - used:
            split = self._splits[path]
            own = self._by_folder[path]
            if (path in rows and rows[path].label) or (own.label and not self.tables_give_classes):
                reason = f"in the {split} split" if split else "in no split's list"
            elif own.split in (VALIDATION, TEST) and path not in self._folders.skipped:
                place = self._folders.places.get(own.split, f"the {own.split} split")
                reason = f"in {place}, where nothing gives them a class"
            elif self.tables_give_classes and path in rows:
                reason = f"without {self._labelled[0].task.reader.one_label} in the table"
            elif self.tables_give_classes:
                reason = "not in the label table"
            else:
                reason = self._folders.skipped.get(path, "in no class folder")
            reasons[path] = reason
        return reasons

    def unlabelled(self, used: Collection[str]) -> list[str]:
        """The images that nothing gives a label, and that no reader has ruled out."""
        rows = {path: x for table in self._labelled for x in table.rows for path in x.images}
        root = os.path.commonpath([os.path.abspath(x) for x in self._by_folder] or [os.sep])

        def is_ruled_out(path: str) -> bool:
            folders = os.path.relpath(path, root).split(os.sep)[:-1]
            return not any(map(names.holds_no_class, folders))

        return [
            path
            for path, own in self._by_folder.items()
            if path not in used
            and not (path in self._folders.skipped and is_ruled_out(path))
            and not (path in rows and rows[path].label)
            and not (own.label and not self.tables_give_classes)
        ]

    def _from_folders(self, split: str) -> Part:
        part = Part()
        places = set()
        for path, row in self._by_folder.items():
            if row.label and self._splits[path] == split:
                # A split's folder that is trained on after all may spell a class in its own way.
                is_pooled = row.split and split == TRAIN
                name = (is_pooled and self._classes.get(loosely(row.label))) or row.label
                part.labels[path] = name
                part.origins.setdefault(name, path)
                places.add(self._folders.places[row.split or TRAIN])
        return replace(part, source=" and ".join(sorted(places)))

    def _from_tables(self, split: str) -> Part | None:
        is_sure = any(x.is_sure for x in self._labelled)
        for table in (x for x in self._tables if (x.split or TRAIN) == split):
            # Beside a sure table, an unclear one describes the images in some other way.
            if table.label_fault and not (is_sure and isinstance(table.label_fault, UnclearError)):
                raise table.label_fault
        part = Part()
        sources = {}
        first_seen: dict[str, tuple[Report, LabelRow]] = {}
        for table, row in ((x, y) for x in self._labelled for y in x.rows if y.label):
            unmatched = row.split or table.split if self._settings.split_column != NONE else None
            own = self._splits[row.images[0]] if len(row.images) == 1 else unmatched or TRAIN
            if own != split or not row.label:
                continue
            if table.label_fault:
                raise table.label_fault
            where = f"{table.path}, line {row.line}"
            sources[table.path] = table.columns
            part.task = _same_task(table, part if len(sources) > 1 else None)
            if not row.images:
                part.missing[where] = f"there is no image {row.cell!r} in {self._folders.path}"
                continue
            if len(row.images) > 1:
                raise table.ambiguity(row, self._folders.path)
            first_table, first = first_seen.setdefault(row.images[0], (table, row))
            label: str | None = row.label
            if first_table is table:
                before = part.labels.get(row.images[0], row.label)
                label = before if before == label else table.task.reader.combined(before, row.label)
            if not label or (first_table is not table and first.label != label):
                raise _contradiction(table, row, first_table, first)
            part.labels[row.images[0]] = label
            part.origins.setdefault(label, where)
        self.used.update(sources)
        part.source = " and ".join(f"{path} ({columns})" for path, columns in sources.items())
        return part if sources else None

    def _exports_give_classes(self) -> bool:
        """Whether a labelling tool's classes overrule the folders, which may be cameras."""
        folders = {loosely(x.label) for x in self._folders.rows if x.label}
        exports = [x for x in self._tables if x.categories]
        categories = {loosely(name) for x in exports for name in x.categories or ()}
        if len(categories) < 2 or categories & folders or self._settings.folder_layout == "classes":
            return False
        for export in exports:
            if export.label_fault:
                raise UserError(
                    f"{export.label_fault} If the folders are the classes, move that file away."
                )
        classes = self._folder_classes(folders)
        return any(_first_disagreement(x, classes) for x in exports)

    def _check_agreement(self) -> None:
        """Refuses folders such as `day1` and `day2`, if a table gives the images other classes."""
        classes = self._folder_classes(self._classes)
        categories = {loosely(name) for x in self._labelled for name in x.categories or ()}
        for table in self._labelled:
            if not table.is_sure and (table.names_subjects or table.splits_by_column):
                continue
            # Such an export would have given the classes, if it had any to give.
            if table.categories is not None and categories.isdisjoint(classes.values()):
                continue
            if row := _first_disagreement(table, classes):
                raise UserError(
                    f"{table.path}, line {row.line}: the table's classes are not those of the "
                    f"folders. Give --labels {shlex.quote(table.path)} for the table's, or "
                    "--folder-layout classes for the folders'."
                )

    def _folder_classes(self, names: Collection[str]) -> dict[str, str]:
        """Each image's class by its folder, loosely spelled, if that is one of the `names`."""
        classes = {x: loosely(y.label) for x, y in self._by_folder.items() if y.label}
        return {path: name for path, name in classes.items() if name in names}


def _same_task(table: Report, part: Part | None) -> Task:
    if part and part.task != table.task:
        raise UserError(
            f"{table.path} gives {table.task.label_title}, but another table gives "
            f"{part.task.label_title}. Give --task, or name one table with --labels."
        )
    return table.task


def _contradiction(table: Report, row: LabelRow, first_table: Report, first: LabelRow) -> UserError:
    remedy = "Name one table with --labels"
    if first_table is table:
        remedy = "Keep one or, if each row adds a tag, give --task multi-label"
    return UserError(
        f"{table.path}, line {row.line}: {row.cell} is {row.label} here, but {first.label} "
        f"in {first_table.path}, line {first.line}. {remedy}."
    )


def _beside_folders(table: Report, folders: Report) -> Report:
    """Takes the labels from a table of tags or numbers, since the folders give the classes."""
    if table.task == folders.task:
        return table
    fault = UserError(
        f"{table.path}, which gives {table.task.label_title}: to learn those in place of the "
        "folders' classes, give it as --labels."
    )
    rows = [x._replace(label=None) for x in table.rows]
    return replace(table, rows=rows, columns="", label_fault=fault)


def _read_for(task: Task, part: Part, known: Sequence[str]) -> Part:
    """Reads the names of class folders as another task's labels, such as ages."""
    names = list(part.origins)
    try:
        labels = dict(zip(names, task.reader.read(Cells.of({"": names}, known)).rows))
    except UserError:
        return part
    by_path = {path: label for path, x in part.labels.items() if (label := labels[x])}
    origins = {label: origin for x, origin in part.origins.items() if (label := labels[x])}
    return replace(part, labels=by_path, origins=origins, task=task)


def _first_disagreement(table: Report, classes: dict[str, str]) -> LabelRow | None:
    """Finds a row which shows that a table's classes are not `classes` under other names."""
    rows = [x for x in table.rows if x.label and len(x.images) == 1 and x.images[0] in classes]
    labels = {loosely(x.label or "") for x in rows}
    shared = labels.intersection(classes.values())
    # Numbers may count the folders from another start.
    has_same_names = labels == shared or not all(map(str.isdecimal, shared))
    if not has_same_names and len(rows) <= len(classes) / 2 and table.categories is None:
        return None
    by_folder = {x: x for x in shared} if has_same_names else {}
    by_label = dict(by_folder)
    for row in rows:
        name = classes[row.images[0]]
        label = loosely(row.label or "")
        if by_label.setdefault(label, name) != name or by_folder.setdefault(name, label) != label:
            return row
    return None


def _less_placeholders(table: Report) -> Report:
    """Drops the one class, such as -1, that competitions give all their test images."""
    rows = table.rows
    for split in (VALIDATION, TEST):
        labels = [x.label for x in rows if (x.split or table.split) == split and x.label]
        is_constant = len(set(labels)) == 1 < len(labels) and not table.splits_by_column
        is_class = any(x.label == "-1" and x.split == TRAIN for x in rows)
        if is_constant or (set(labels) == {"-1"} and not is_class):
            log.warning(
                "%s gives every %s image the class %s, so it is taken for a placeholder. If that "
                "is their class, give the split in a column.",
                table.path,
                split,
                labels[0],
            )
            rows = [x._replace(label=None) if x.split in (split, None) else x for x in rows]
    return replace(table, rows=rows)
