"""Choosing which of a data set's tables and lists to use."""

from __future__ import annotations

import collections
import os
import re
from dataclasses import replace
from typing import Collection, Sequence

from ipu_train.data.discovery.matching import ImageIndex
from ipu_train.data.discovery.names import (
    TEST,
    TRAIN,
    UNLABELLED,
    VALIDATION,
    is_split_file,
    named_split,
    plain_split,
    stem,
)
from ipu_train.data.discovery.readers.linked import read_linked, without_chance_matches
from ipu_train.data.discovery.readers.table import TableReader
from ipu_train.data.discovery.reports import Expected, Report, UnclearError
from ipu_train.data.discovery.settings import NONE, FolderSettings, Rows
from ipu_train.data.discovery.tables import FORMATS, cvat
from ipu_train.data.discovery.tables.split_columns import OR_NONE
from ipu_train.data.discovery.walking import UNREAD_TABLE_SUFFIXES, Tree
from ipu_train.errors import UserError
from ipu_train.tasks.reading.spelling import words

_NO_LABELS = re.compile(
    "submission|readme|licen[cs]e|(?<![a-z])(?:logs?|results?|metrics)$", re.IGNORECASE
)
_SAMPLE = re.compile(r"(?:sample|example|dummy)(?!s)", re.IGNORECASE)
_TRAIN_AND_VALIDATION = re.compile(r"train(?:ing)?[\W_]*val", re.IGNORECASE)
_SPLIT_COLUMN = re.compile(rb".*[,;\t](?:split|subset|partition)[,;\s](?s:.*)[,;\t]train", re.I)
# A folder with more has a text for each image, such as its caption or its boxes.
_MOST_TABLES_IN_FOLDER = 20


def read_tables(
    tree: Tree,
    settings: FolderSettings,
    needs_classes: bool,
    expected: Expected,
    known: Collection[str] = (),
) -> list[Report]:
    """Reports on the table that `labels` names, and on those that are found in the folder.

    `needs_classes` is true if the folders give none. `known` are those of a model to be scored.
    """
    paths = _without_other_xml(tree.tables)
    if not (paths or tree.unread_tables or settings.labels):
        return _checked([], settings, tree.root.path)
    index = ImageIndex(tree.root)
    reader = TableReader(index, settings, needs_classes, expected, known)
    paths = _possible_tables(paths, index)
    if settings.labels:
        reports = _given_and_found(reader, paths, tree, index, settings)
    else:
        reports = _found(reader, paths, tree.unread_tables)
    if settings.group_column != NONE and not settles_groups(reports):
        with_images = {x.path for x in reports if x.metadata}
        reports += read_linked([x for x in paths if x not in with_images], reports, settings)
    return _checked(reports, settings, tree.root.path)


def settles_groups(reports: Sequence[Report]) -> bool:
    """Whether a table has the column `group` that `inspect --output` writes."""
    tables = (x.metadata for x in reports if x.metadata and x.metadata.images)
    return any(column.title == "group" for table in tables for column in table.columns)


def _given_and_found(
    reader: TableReader, paths: list[str], tree: Tree, index: ImageIndex, settings: FolderSettings
) -> list[Report]:
    """Reads the table that `labels` names, its siblings, and what the other tables add to those."""
    given = _given(reader, settings, tree.root.path)
    path = given[0].path
    if given[0].splits_by_column and settles_groups(given):
        return given
    # `train1.csv` brings its `val1.csv`, and `train/labels.csv` its `val/labels.csv`.
    folder = os.path.dirname(path)
    beside = [os.path.join(folder, name) for name in os.listdir(folder or ".")]
    covered = {given[0].split or TRAIN, None, UNLABELLED}
    covered |= {VALIDATION} if _TRAIN_AND_VALIDATION.search(stem(path)) else set()
    siblings = [
        other
        for other in sorted({*paths, *([] if isinstance(settings.labels, Rows) else beside)})
        if _less_split(other) == _less_split(path)
        and (named_split(other) or index.split_of(other)) not in covered
        and not given[0].splits_by_column
    ]
    given += [report for other in siblings for report in reader.read(other)]
    states_split = given[0].splits_by_column or any(x.rows for x in given[1:])
    rest = [x for x in paths if x != path and x not in siblings]
    for report in _found(reader, rest, tree.unread_tables, given):
        rows = [] if states_split else [x._replace(label=None) for x in report.rows]
        fault = None if states_split else report.split_fault
        given.append(replace(report, rows=rows, columns="", label_fault=None, split_fault=fault))
    return given


def _given(reader: TableReader, settings: FolderSettings, root: str) -> list[Report]:
    """Reads the table that `labels` names, and refuses it if it has a fault or says nothing."""
    if isinstance(settings.labels, Rows):
        path = "the table of labels="
        text = settings.labels.csv
    else:
        path = settings.table_path(root)
        text = None
    is_unread = os.path.splitext(path)[1].lower() in {*UNREAD_TABLE_SUFFIXES} - {*FORMATS}
    if is_unread or not (text or os.path.isfile(path)):
        raise UserError(f"{path} is not a table in a format that is read. Save it as CSV.")
    reports = reader.read(path, True, text)
    is_used = any(x.columns or x.split or x.splits_by_column or x.names_subjects for x in reports)
    # The column of subjects may be in a table that is joined to this one.
    is_used |= settings.group_column not in (None, NONE) and any(x.metadata for x in reports)
    for report in reports:
        if report.label_fault:
            raise report.label_fault
        if report.split_fault and not is_used:
            raise report.split_fault
    if not is_used:
        raise UserError(
            f"{path} is not a label table for {root}. From line 1 on, each row needs the name or "
            "path of an image in that folder, and its class."
        )
    return reports


def _found(
    reader: TableReader, paths: list[str], unread: list[str], given: Sequence[Report] = ()
) -> list[Report]:
    """Reads the folder's own tables, with a fault for each split that cannot be read.

    Tables of splits come last, since they may go by another table's ids.
    """
    reports: list[Report] = []
    for path in sorted(paths, key=lambda x: bool(named_split(x) or is_split_file(x))):
        found = reader.read(path)
        reader.ids.update(pair for report in found for pair in report.ids.items())
        reports += found
    reports = without_chance_matches(reports, given)
    if any(x.columns and not _SAMPLE.search(stem(x.path)) for x in reports):
        reports = [x for x in reports if not _SAMPLE.search(stem(x.path))]
    understood = {x.path for x in reports if x.rows and not is_split_file(x.path)}
    understood |= {x.path for x in reports if x.splits_by_column or x.split_fault}
    others = [x for x in (*paths, *unread) if x not in understood and os.path.getsize(x)]
    for path in others:
        # Images for testing are often not at hand, and a lone `eval.txt` may be anything.
        split = named_split(path)
        peers = others if named_split(path) == TEST else paths + unread
        is_paired = any(
            named_split(x) == TRAIN and _less_split(x) == _less_split(path) for x in peers
        )
        is_alone = path in unread and plain_split(stem(path))
        is_listing = split in (VALIDATION, TEST) and (is_paired or is_alone)
        if is_listing or is_split_file(path) or _has_split_column(path):
            why = "its format is not read" if path in unread else "no images are found in it"
            fault = UnclearError(
                f"{path} seems to give a split, but {why}. Add --split-column none to ipu-train "
                "inspect --output FILE.csv, put the split in that table, and give it as --labels. "
                f"Alone, {OR_NONE}"
            )
            reports.append(Report(path, split_fault=fault))
    return reports


def _has_split_column(path: str) -> bool:
    with open(path, "rb") as file:
        return bool(_SPLIT_COLUMN.match(file.read(1 << 12)))


def _checked(reports: list[Report], settings: FolderSettings, root: str) -> list[Report]:
    """Refuses an option for a column that no table has."""
    uses = (
        (settings.label_column, any(x.columns for x in reports)),
        (settings.split_column, any(x.splits_by_column for x in reports)),
    )
    for column in (name for name, is_used in uses if name not in (None, NONE) and not is_used):
        faults = (fault for x in reports for fault in (x.label_fault, x.split_fault) if fault)
        raise next(faults, None) or UserError(
            f"No table of the images in {root} has the column {column}. Check its name, or name "
            "the table with --labels."
        )
    return reports


def _without_other_xml(paths: Sequence[str]) -> list[str]:
    """Drops XML files that are not CVAT's, without opening a folder of one for each image."""
    xml = {x for x in paths if x.lower().endswith(cvat.SUFFIXES)}
    counts = collections.Counter(map(os.path.dirname, xml))
    few = (x for x in xml if counts[os.path.dirname(x)] <= _MOST_TABLES_IN_FOLDER)
    others = xml - {x for x in few if cvat.is_export(x)}
    return [x for x in paths if x not in others]


def _possible_tables(paths: list[str], index: ImageIndex) -> list[str]:
    paths = [x for x in paths if not _NO_LABELS.search(stem(x))]
    paths = [x for x in paths if named_split(x) != UNLABELLED]
    counts = collections.Counter(map(os.path.dirname, paths))
    of_images = {x for x in paths if index.find(stem(x), x)}
    crowded = {x for x in paths if counts[os.path.dirname(x)] > _MOST_TABLES_IN_FOLDER}
    skipped = (of_images if len(of_images) > 1 else set()) | crowded
    return [x for x in paths if x not in skipped or named_split(x) or x.lower().endswith(".csv")]


def _less_split(path: str) -> list[str]:
    return [word for word in words(os.path.abspath(path)) if not plain_split(word)]
