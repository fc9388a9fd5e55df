"""Reading any number of tags for each image: joined in a cell, or marked in columns."""

from __future__ import annotations

import collections
import itertools
import re
from typing import Collection, Iterable, Iterator, Mapping, Sequence

from ipu_train.errors import UserError
from ipu_train.lazy import np
from ipu_train.tasks.reading import base, numerals
from ipu_train.tasks.reading import cells as text
from ipu_train.tasks.reading.base import Cells, Fit, Labels, OutputNames, TargetReader, Values
from ipu_train.tasks.reading.spelling import means_no_class, words

MAX_TAGS = 10_000

_BAR = r"\|"
_SPACE = r"\s+"
# A cell that has two of these is cut at the first.
_SEPARATORS = (_BAR, ";", ",", r"(?<=[^\W\d])\s*\+\s*(?=[^\W\d])", _SPACE)
# It is in many names, so it joins only what is known to be tags.
_SLASH = "/"
# A table in which the model lacks more of the tags that are given is some other table.
_MOST_UNKNOWN = 0.25
_FEW_NAMES = 10


class TagReader(TargetReader):
    def fit(self, cells: Cells) -> Fit:
        if cells.tag_separator:
            return Fit.YES
        if len(cells.columns) == 1:
            return _fit_of_cells(cells)
        if all(map(text.are_marks, cells.columns)):
            return _fit_of_marks(cells)
        return Fit.NO if any(map(numerals.are_mostly_numbers, cells.columns)) else Fit.YES

    def read(self, cells: Cells) -> Labels:
        if all(cells.titles) and all(map(text.are_marks, cells.columns)):
            return _from_marks(cells)
        if len(cells.columns) > 1:
            _refuse_odd_marks(cells)
        columns = [_from_cells(cells, column) for column in cells.columns]
        rows = [_united(row) for row in zip(*(x.rows for x in columns))]
        return Labels(rows, columns[0].remark)

    def combined(self, first: str, second: str) -> str | None:
        """Joins two rows' tags, since a table may have a row for each of an image's tags."""
        has_columns = isinstance(first, Values) and first.has_columns
        return super().combined(first, second) if has_columns else _united([first, second])

    def names(self, labels: Collection[str], source: str) -> list[str]:
        tags = sorted(base.names_in(labels))
        if len(labels) < 2:
            raise UserError(f"{source} gives every image the same tags, so none can be learned.")
        if len(tags) > MAX_TAGS:
            raise UserError(
                f"{source} gives {len(tags):,} tags, but the most is {MAX_TAGS:,}. Check "
                "--label-column and --tag-separator, or remove the rarest tags."
            )
        return tags

    def targets(self, origins: Mapping[str, str], names: Sequence[str]) -> np.ndarray:
        return OutputNames(names, "tag", "tags").rows(origins, set(self.unscored(origins, names)))

    def unscored(self, labels: Collection[str], names: Sequence[str]) -> list[str]:
        """Lists the tags that no training image has, if they are rare."""
        outputs = OutputNames(names, "tag", "tags")
        given = [tag for x in labels if isinstance(x, Values) for tag in x.numbers]
        unknown = [tag for tag in given if tag not in outputs]
        return sorted(set(unknown)) if len(unknown) <= _MOST_UNKNOWN * len(given) else []

    def columns(self, targets: np.ndarray, names: Sequence[str]) -> dict[str, list[str]]:
        return dict(zip(names, np.where(targets.T, "1", "0").tolist()))

    def counts(self, targets: np.ndarray, outputs: int) -> np.ndarray:
        return np.count_nonzero(targets, axis=0)

    def summary(self, targets: np.ndarray, outputs: int) -> str:
        untagged = _untagged(targets)
        parts = [base.count_range(self.counts(targets, outputs), "tag")]
        return ", ".join(filter(None, [*parts, f"{untagged:,} with none" if untagged else ""]))

    def table(
        self, train: np.ndarray, validation: np.ndarray, names: Sequence[str]
    ) -> Iterator[str]:
        counts = (np.r_[self.counts(x, len(names)), _untagged(x)] for x in (train, validation))
        yield from base.count_table("Tag", [*names, "(no tag)"], *counts)
        yield ""
        sizes = train.sum(axis=1)
        yield f"Tags: {sizes.mean():.1f} an image on average, and at most {sizes.max():.0f}."


def _untagged(targets: np.ndarray) -> int:
    return int((~targets.any(axis=1)).sum())


def _label(tags: Iterable[str]) -> Values:
    ordered = sorted(set(tags))
    return Values.of(text.as_list(ordered), dict.fromkeys(ordered, 1), has_columns=False)


def _united(labels: Sequence[str | None]) -> str | None:
    given = [x for x in labels if x]
    return _label(base.names_in(given)) if len(given) > 1 else next(iter(given), None)


def _fit_of_marks(cells: Cells) -> Fit:
    rows = set(zip(*cells.columns))
    if any(sum(map(text.is_marked, row)) > 1 for row in rows):
        return Fit.YES
    unmarked = [row for row in rows if not any(map(text.is_marked, row))]
    if any(text.NO_VALUE.isdisjoint(row) for row in unmarked):
        return Fit.YES
    # Where only marks are written, an empty row may have no tag, or not have been looked at.
    return Fit.MAYBE if unmarked and not _has_noes(rows) else Fit.NO


def _has_noes(rows: Iterable[Sequence[str]]) -> bool:
    return any(x not in text.NO_VALUE and not text.is_marked(x) for row in rows for x in row)


def _from_marks(cells: Cells) -> Labels:
    rows = list(zip(*cells.columns))
    has_noes = [_has_noes([column]) for column in cells.columns]
    unknown = {x for x in cells.titles if x in text.NO_VALUE - {"NA"} or means_no_class(x)}
    if len(set(cells.titles)) < len(cells.titles):
        twice = collections.Counter(cells.titles).most_common(1)[0][0]
        raise UserError(f"two columns have the header {twice}. Keep one, or rename one.")

    def label(row: Sequence[str]) -> Values | None:
        marks = dict(zip(cells.titles, map(text.is_marked, row)))
        tags = sorted(x for x in marks if marks[x] and x not in unknown)
        # An empty cell says no only in a column that has no other way to say it.
        is_missing = any(x in text.NO_VALUE for x, noes in zip(row, has_noes) if x or noes)
        if is_missing or (any(marks.values()) and not tags):
            return None
        return Values.of(text.as_list(tags), {x: marks[x] for x in marks if x not in unknown})

    labels = {row: label(row) for row in set(rows)}
    return Labels([labels[row] for row in rows], text.less(unknown))


def _refuse_odd_marks(cells: Cells) -> None:
    """Refuses columns of mostly 0 and 1, whose cells would pass for the names of tags."""
    odd = [
        (line, title, cell)
        for title, column in zip(cells.titles, cells.columns)
        for line, cell in zip(cells.lines, column)
        if not text.are_marks([cell])
    ]
    if odd and len(odd) < sum(x.count("0") + x.count("1") for x in cells.columns):
        line, title, cell = min(odd)
        raise UserError(
            f"line {line}: {cell!r} in column {title} is neither 0 nor 1. Correct it, or write NA "
            "to skip the image."
        )


def _fit_of_cells(cells: Cells) -> Fit:
    names = [x for x in set(cells.columns[0]) if x not in cells.folders and x not in text.NO_VALUE]
    lists = [text.list_items(x) for x in names if x[0] in "[{" or x[:2] in ("('", "()")]
    if any(items is not None and len(items) != 1 for items in lists):
        return Fit.YES
    if lists or cells.is_export:
        return Fit.NO
    separator = _evident_separator(names, _are_tags(cells))
    if not separator:
        return Fit.NO
    # One such cell may be a slip, and the empty cells then have no label yet.
    joined = sum(len(_split(x, separator)) > 1 for x in cells.columns[0])
    if joined == 1 and "" in cells.columns[0] and not _are_tags(cells):
        return Fit.MAYBE
    if separator != _SPACE:
        return Fit.YES
    # `orange juice` beside `orange` and `juice` may be chance, among many names.
    is_lone = sum(" " in x for x in names) == 1 and len(names) > _FEW_NAMES
    return Fit.MAYBE if is_lone and not _are_tags(cells) else Fit.YES


def _are_tags(cells: Cells) -> bool:
    return "tags" in words(cells.titles[0])


def _from_cells(cells: Cells, column: Sequence[str]) -> Labels:
    lines = cells.first_lines(column)
    lists = {x: text.list_items(x) for x in lines}
    has_lists = cells.is_export or any(x is not None for x in lists.values())
    blanks = {x for x in lines if _is_missing(x) and (x or has_lists)}
    plain = [x for x in lines if x not in blanks and lists[x] is None]
    separator = None if has_lists and not cells.tag_separator else _separator(plain, cells)
    labels: dict[str, Values] = {}
    tag_lines: dict[str, int] = {}
    for cell in (x for x in lines if x not in blanks):
        items = _split(cell, separator) if lists[cell] is None else lists[cell] or []
        tags = [x.replace("\xa0", " ") for x in items if not _is_missing(x)]
        if tags or not items:
            labels[cell] = _label(tags)
        else:
            blanks.update(items)
        for tag in tags:
            tag_lines.setdefault(tag, lines[cell])
    text.check_spellings(tag_lines, "tag")
    remarks = [text.less(blanks), "an empty cell as no tag" if "" in labels else ""]
    return Labels([labels.get(x) for x in column], ", ".join(filter(None, remarks)))


def _is_missing(name: str) -> bool:
    return name in text.NO_VALUE or name == "?" or means_no_class(name)


def _separator(names: Sequence[str], cells: Cells) -> str | None:
    """The pattern that joins the tags of a column that is known to hold tags."""
    if cells.tag_separator:
        return _SPACE if cells.tag_separator == "space" else re.escape(cells.tag_separator)
    known = set(cells.known)
    for separator in (None, *_SEPARATORS, _SLASH):
        if known and all(known.issuperset(_split(x, separator)) for x in names):
            return separator
    evident = _evident_separator(names, _are_tags(cells))
    present = [x for x in _SEPARATORS[:3] if any(re.search(x, name) for name in names)]
    if evident or present:
        return evident or present[0]
    spaced = [x for x in names if len(x.split()) > 1]
    if spaced and all(x.replace(" ", "").isdecimal() for x in spaced):
        return _SPACE
    parts = collections.Counter(word for x in names for word in x.split())
    if any(parts[word] > 1 for x in spaced for word in x.split()):
        raise UserError(
            f"{spaced[0]!r} could be one tag or several. Give --tag-separator space if they are "
            "several, and --tag-separator , if it is one."
        )
    return None


def _split(cell: str, separator: str | None) -> list[str]:
    parts = re.split(separator, cell) if separator else [cell]
    return [x.strip() for x in parts if x.strip()]


def _evident_separator(names: Sequence[str], are_tags: bool) -> str | None:
    """The separator whose parts combine freely, as those of a name do not.

    The header may say that the cells `are_tags`.
    """
    are_numbers = numerals.are_all_numbers(names)
    for separator in (*_SEPARATORS, _SLASH) if are_tags else _SEPARATORS:
        parts = {name: _split(name, separator) for name in names}
        long = [x for x in parts.values() if len(x) > 1]
        if not long:
            continue
        if are_numbers:  # `0,33` is no pair of tags, unless 0 and 33 also stand alone.
            is_evident = all(part in parts for x in long for part in x)
        else:
            is_evident = separator == _BAR or _combine_freely(parts, separator == _SPACE, are_tags)
        if is_evident:
            return separator
    return None


def _combine_freely(parts: Mapping[str, Sequence[str]], by_spaces: bool, are_tags: bool) -> bool:
    sets = [frozenset(x) for x in parts.values()]
    long = [x for x in sets if len(x) > 1]
    known = set(sets)
    uses = collections.Counter(itertools.chain(*sets))
    # As `scab rust` beside `scab` and `rust`.
    found = {x for x in long if all(frozenset([tag]) in known for tag in x)}
    # As `clear primary water` and `clear primary road` beside `clear primary`.
    added = {(x, tag) for x in long for tag in x if x - {tag} in known}
    if len({tag for _, tag in added}) > 1 and len(uses) <= 1.5 * len(sets):
        found |= {x for x, _ in added if len(x) > 2 or not by_spaces}
    if found and len(found) >= len(set(long)) / 4:
        return True
    if are_tags and (added or len(uses) <= len(sets) or not by_spaces):
        return True
    # As `dog` in `cat;dog` and `dog;fox`. The parts of a name keep their places.
    firsts = {x[0] for x in parts.values() if x}
    moving = firsts.intersection(tag for x in parts.values() for tag in x[1:])
    if by_spaces:
        return len(moving) > 2 and len(uses) <= len(sets) / 2
    return len(moving) >= len(uses) / 4
