"""The options for reading a folder of images."""

from __future__ import annotations

import codecs
import csv
import io
import os
import re
from dataclasses import dataclass
from typing import Mapping

from ipu_train.config.option import option
from ipu_train.config.values import Choice, text
from ipu_train.errors import UserError

NONE = "none"


class Rows(str):
    """A value of `labels` that carries its table as CSV, since a program gave it."""

    csv: str


def _table(raw: object) -> str:
    rows = Rows("labels.csv")
    buffer = io.StringIO()
    if hasattr(raw, "to_csv"):
        raw.to_csv(buffer, index=getattr(raw, "index").name is not None)  # noqa: B009
    elif isinstance(raw, (list, tuple)) and raw and all(isinstance(x, Mapping) for x in raw):
        writer = csv.DictWriter(buffer, list({key: None for row in raw for key in row}))
        writer.writeheader()
        writer.writerows(raw)
    else:
        return text(raw)
    rows.csv = buffer.getvalue()
    return rows


def _encoding(raw: object) -> str:
    try:
        b"a\0\0\0".decode(text(raw), "replace")
    except LookupError:
        raise ValueError("expected a name such as utf-8, windows-1251 or shift_jis") from None
    return codecs.lookup(text(raw)).name


def _columns(raw: object) -> str:
    return ",".join(map(text, raw)) if isinstance(raw, (list, tuple)) and raw else text(raw)


def _separator(raw: object) -> str:
    return "space" if isinstance(raw, str) and raw.isspace() else text(raw)


def _pattern(raw: object) -> str:
    try:
        groups = re.compile(text(raw)).groups
    except re.error as error:
        raise ValueError(f"expected a regular expression ({error})") from None
    if not groups:
        raise ValueError("expected parentheses around the part that names the subject")
    return text(raw)


@dataclass(frozen=True)
class FolderSettings:
    """How a folder is read. Most may change on resuming, when the run compares the images."""

    labels: str | None = option(
        None,
        _table,
        "A CSV, TSV, JSON or xlsx table of images and their labels, splits or groups. Its paths "
        "start at dataset-path. An obvious table is found automatically.",
        may_change=True,
    )
    label_column: str | None = option(
        None,
        _columns,
        "The label column's header, or its number from 1. Name several, with commas, for tags or "
        "numbers.",
        may_change=True,
    )
    tag_separator: str | None = option(
        None,
        _separator,
        "What joins tags in a cell, such as space or /. A comma, semicolon or bar is found "
        "automatically.",
        may_change=True,
    )
    group_column: str | None = option(
        None,
        text,
        "The column that names each image's subject, such as a patient. A subject is held out "
        "whole. By default subjects are found by similarity. none groups only copies.",
    )
    group_pattern: str | None = option(
        None,
        _pattern,
        "A regular expression whose first group is the subject in an image's path below "
        "dataset-path. person(\\d+)_ takes 7 from person7_virus_31.jpeg.",
    )
    split_column: str | None = option(
        None,
        text,
        "NAME=VALUE validates on the rows with this value in that column. NAME=VALUE,test=OTHER "
        "also names the test rows. none ignores every given split.",
        may_change=True,
    )
    encoding: str | None = option(
        None,
        _encoding,
        "The tables' encoding, such as windows-1252 or cp932, unless UTF-8 or UTF-16.",
        may_change=True,
    )
    folder_layout: str = option(
        "auto",
        Choice("auto", "classes", "splits", "groups"),
        "What the folders in dataset-path are: classes, whatever their names; splits, such as "
        "train and test; or groups, with the classes inside. auto works it out.",
        may_change=True,
    )
    validation_path: str | None = option(
        None,
        text,
        "A folder of validation images, in place of any in dataset-path.",
        may_change=True,
    )

    @staticmethod
    def displace(values: dict[str, object], given: dict[str, object]) -> None:
        if given.get("group-column") or given.get("group-pattern"):
            values.update({"group-column": None, "group-pattern": None})

    def check(self) -> None:
        if self.group_column and self.group_pattern:
            raise UserError("group-column and group-pattern both name the subjects. Give one.")

    def table_path(self, root: str) -> str:
        """Finds `labels`, which may be relative to the working directory or to the data."""
        given = os.path.expanduser(self.labels or "")
        for path in (given, os.path.join(root, given)):
            if os.path.exists(path):
                inside = os.path.relpath(os.path.realpath(path), os.path.realpath(root))
                return path if inside.startswith("..") else os.path.join(root, inside)
        raise UserError(f"labels: there is no file {given}, here or in {root}.")
