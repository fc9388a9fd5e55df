"""Merging the columns of all tables, and the folders' names, into candidates for subjects."""

from __future__ import annotations

import collections
import re
import unicodedata
from typing import Iterable, Sequence

from ipu_train.data.discovery.names import header_key, names_ids, names_subjects
from ipu_train.data.discovery.reports import Column, Metadata, Report, Subjects
from ipu_train.data.discovery.settings import NONE
from ipu_train.data.discovery.tables.damage import is_error
from ipu_train.errors import UserError
from ipu_train.tasks.reading.cells import NO_VALUE

_PLACEHOLDERS = {*map(str.casefold, NO_VALUE), "unknown", "none", "-1", "-", "?"}
_WHOLE_NUMBER = re.compile(r"(-?)0*(\d+)(?:[.,]0+)?")
# The key of the column that `group-column` names, whatever its header is in each table.
_CHOSEN = ("", -1)


def merged_subjects(reports: Sequence[Report], group_column: str | None) -> list[Subjects]:
    """Lists the reports' candidates for subjects: the certain ones, the likely ones, the rest.

    A column is one candidate for all tables that have it. `group_column` is the option, which
    makes that column the only candidate, or with `none` leaves none.
    """
    if group_column == NONE:
        return []
    tables = [x.metadata for x in reports if x.metadata]
    for column in (x for table in tables for x in table.columns):
        if column.fault and (column.is_chosen or not group_column):
            raise column.fault
    columns = _merged_columns(tables)
    if group_column:
        if _CHOSEN not in columns:
            raise UserError(
                f"No table of the images has the column {group_column}. Check its name, or name "
                "the table with --labels."
            )
        return [columns[_CHOSEN]]
    by_name: dict[str, Subjects] = {}
    for each in (x for report in reports for x in report.subjects):
        by_name.setdefault(each.name, each._replace(keys={})).keys.update(each.keys)
    candidates = [*filter(_can_group, columns.values()), *by_name.values()]
    return sorted(candidates, key=lambda x: (not x.is_certain, not x.is_likely))


def _merged_columns(tables: Sequence[Metadata]) -> dict[tuple[str, int], Subjects]:
    merged: dict[tuple[str, int], Subjects] = {}
    for table in tables:
        if table.images is None:
            continue
        for key, column in _keyed(table).items():
            rows = zip(table.images, _values(column))
            keys = {path: value for paths, value in rows if value for path in paths}
            merged.setdefault(key, _candidate(column)).keys.update(keys)
    # They are in the order of their joins, so one may build on those before it.
    for table in tables:
        if table.images is None:
            _join(_keyed(table), merged)
    return merged


def _keyed(table: Metadata) -> dict[tuple[str, int], Column]:
    """Gives each column the key by which it is the same in another table."""
    keyed = {}
    seen: collections.Counter[str] = collections.Counter()
    # Sorted, so that `patient` and `patient_id` in one table have the same keys in the next.
    for column in sorted(table.columns, key=lambda x: not names_ids(x.title)):
        name = header_key(column.title)
        keyed[name, seen[name]] = column
        seen[name] += 1
        if column.is_chosen:
            keyed[_CHOSEN] = column
    return keyed


def _join(table: dict[tuple[str, int], Column], merged: dict[tuple[str, int], Subjects]) -> None:
    """Adds the columns of a table without images, through the finest column that it shares."""
    shared = [key for key in table if key in merged]
    if not shared:
        return
    link = max(shared, key=lambda key: len(set(table[key].cells)))
    links = _values(table[link])
    for key, column in table.items():
        if key == link:
            continue
        lookup = _unambiguous(zip(links, _values(column)))
        keys = {path: lookup[x] for path, x in merged[link].keys.items() if x in lookup}
        if keys:
            known = merged.setdefault(key, _candidate(column)).keys
            known.update({**keys, **known})


def _unambiguous(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Maps each first value to its second, if it has exactly one."""
    distinct = {(first, second) for first, second in pairs if first and second}
    counts = collections.Counter(first for first, _ in distinct)
    return {first: second for first, second in distinct if counts[first] == 1}


def _candidate(column: Column) -> Subjects:
    is_certain = column.is_chosen or names_subjects(column.title)
    is_likely = not is_certain and names_ids(column.title)
    return Subjects(f"column {column.title}", {}, is_certain, column.title, is_likely)


def _values(column: Column) -> list[str]:
    """Spells each cell in one way, and a placeholder as the empty string."""
    spellings = {cell: _value(cell) for cell in set(column.cells)}
    return [spellings[cell] for cell in column.cells]


def _value(cell: str) -> str:
    text = unicodedata.normalize("NFKC", cell)  # East Asian keyboards also type wide digits.
    number = _WHOLE_NUMBER.fullmatch(text)
    value = number[1] + number[2] if number else " ".join(text.casefold().split())
    return "" if value in _PLACEHOLDERS or is_error(cell) else value


def _can_group(subjects: Subjects) -> bool:
    return subjects.is_certain or 1 < len(set(subjects.keys.values())) < len(subjects.keys)
