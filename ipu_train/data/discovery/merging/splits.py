"""Merging the splits that the folders and the tables give."""

from __future__ import annotations

import collections
import shlex
from typing import Mapping, Sequence

from ipu_train.data.discovery.names import TEST, TRAIN, VALIDATION
from ipu_train.data.discovery.reports import Report, UnclearError
from ipu_train.data.discovery.settings import NONE
from ipu_train.data.discovery.tables.split_columns import OR_NONE
from ipu_train.errors import UserError


def stating_splits(tables: Sequence[Report], chosen: str | None) -> list[Report]:
    """Picks the tables whose splits count. `chosen` is the option `split-column`."""
    return [x for x in tables if chosen != NONE and (x.splits_by_column or not chosen)]


def merged_splits(
    folders: Report, tables: Sequence[Report], chosen: str | None
) -> dict[str, str | None]:
    """Gives each image's split. A table goes before a folder, and one in two lists is scored.

    Where tables list the training images too, an image in no list is in no split.
    """
    stated = _stated(stating_splits(tables, chosen), folders.path)
    rows = [row for report in (folders, *tables) for row in report.rows]
    labelled = {path for row in rows if row.label for path in row.images}
    are_held_out = {bool(stated[path].keys() - {TRAIN}) for path in labelled & stated.keys()}
    unlisted = None if are_held_out == {True, False} else TRAIN
    by_folder = {x.images[0]: x.split for x in folders.rows if chosen != NONE}

    def split_of(path: str) -> str | None:
        said = stated.get(path, {})
        own = by_folder.get(path)
        split = next((x for x in (VALIDATION, TEST, TRAIN) if x in said), unlisted)
        # `train.csv` may give the classes of `val/` too.
        is_firm = split in said and (split != TRAIN or said[TRAIN].splits_by_column)
        return split if is_firm or own in (None, TRAIN) else own

    return {path: split_of(path) for row in rows for path in row.images}


def _stated(tables: Sequence[Report], root: str) -> dict[str, dict[str, Report]]:
    """For each image, the splits that it is said to be in, and a table that says so."""
    stated: dict[str, dict[str, Report]] = collections.defaultdict(dict)
    for table in tables:
        if table.split_fault and not isinstance(table.split_fault, UnclearError):
            raise table.split_fault
        for row in table.rows:
            if row.split and len(row.images) == 1:
                stated[row.images[0]].setdefault(row.split, table)
            elif row.images and not row.label and row.split in (VALIDATION, TEST):
                raise table.ambiguity(row, root)
    _refuse_folds(tables, stated)
    return stated


def _refuse_folds(tables: Sequence[Report], stated: Mapping[str, Mapping[str, Report]]) -> None:
    """Refuses tables that give several splits, as shown by images that change sides."""
    training = sorted(x.path for x in tables if any(y.split == TRAIN for y in x.rows))
    for split in (VALIDATION, TEST):
        lists = {frozenset(y.cell for y in x.rows if y.split == split) for x in tables}
        listed = [path for path, said in stated.items() if split in said]
        twice = [path for path in listed if TRAIN in stated[path]]
        if not twice:
            continue
        first, second = (stated[twice[0]][x] for x in (TRAIN, split))
        if first is second and len(twice) > max(len(listed) / 2, 1):
            raise UserError(
                f"{first.path} has {len(twice):,} images both for training and for {split}, so it "
                f"gives several splits. Keep the rows of one. {OR_NONE}"
            )
        if len(lists - {frozenset()}) > 1 and len(training) > 1:
            raise UserError(
                f"{twice[0]} is for training in {first.path}, but for {split} in {second.path}, so "
                "the tables give several splits. Name the training table of one, as in --labels "
                f"{shlex.quote(training[0])}. {OR_NONE}"
            )
