"""Reading one class for each image: its name in a cell, or a mark in one of several columns."""

from __future__ import annotations

import collections
import logging
import re
from typing import Collection, Iterator, Mapping, Sequence

from ipu_train.errors import UserError, counted
from ipu_train.lazy import np
from ipu_train.tasks.reading import base
from ipu_train.tasks.reading import cells as text
from ipu_train.tasks.reading.base import Cells, Fit, Labels, OutputNames, TargetReader
from ipu_train.tasks.reading.spelling import is_number, loosely, means_no_class

log = logging.getLogger(__name__)

MAX_CLASSES = 100_000

_BAR = re.compile(r"[^\s|]\s*\|\s*[^\s|]")
_MANY_NUMBERS = 20
_NUMBERS_AS_CLASSES = "each number as a class, unless you give --task regression"


class ClassReader(TargetReader):
    one_label = "a class"

    def fit(self, cells: Cells) -> Fit:
        if len(cells.columns) > 1:
            return Fit.YES if all(map(text.are_marks, cells.columns)) else Fit.NO
        distinct = set(cells.columns[0])
        has_fractions = any(is_number(x) and not re.fullmatch(r"-?\d+(,000)?", x) for x in distinct)
        are_repeated = len(distinct) <= max(0.9 * len(cells.lines), 10)
        return Fit.YES if are_repeated and not has_fractions else Fit.NO

    def read(self, cells: Cells) -> Labels:
        if len(cells.columns) > 1:
            return _from_marks(cells)
        # The folders `1` and `1.0` are two classes.
        pairs = list(zip(cells.written[0], cells.columns[0]))
        names = {(x, y): _name(x if x in cells.folders else y, cells) for x, y in set(pairs)}
        rows = [names[pair] for pair in pairs]
        lines = cells.first_lines(rows)
        doubted = {x for x in lines if x not in cells.folders or means_no_class(x)}
        blanks = text.blanks_among(lines, doubted)
        lines = {x: line for x, line in lines.items() if x in doubted and x not in blanks}
        for name in (x for x in lines if _BAR.search(x) or len(text.list_items(x) or ()) > 1):
            if name not in cells.known and not name.startswith("("):
                raise UserError(
                    f"line {lines[name]}: {name!r} is several tags, but each image needs one "
                    "class. Train with --task multi-label, keep one tag in each cell or, if this "
                    "is one class, join its words with _."
                )
        text.check_spellings(lines, "class")
        remarks = [text.less(blanks), _NUMBERS_AS_CLASSES if _could_be_amounts(lines) else ""]
        return Labels([None if x in blanks else x for x in rows], ", ".join(filter(None, remarks)))

    def names(self, labels: Collection[str], source: str) -> list[str]:
        classes = sorted(labels)
        if not 2 <= len(classes) <= MAX_CLASSES:
            raise UserError(
                f"{source} gives {counted(len(classes), 'class', 'classes')}, but training needs "
                f"two or more, and at most {MAX_CLASSES:,}."
            )
        alike = collections.Counter(loosely(name) for name in classes if len(name) > 1)
        twins = " and ".join([name for name in classes if alike[loosely(name)] > 1][:2])
        if twins:
            log.warning("Classes such as %s are spelled alike, but stay apart.", twins)
        return classes

    def targets(self, origins: Mapping[str, str], names: Sequence[str]) -> np.ndarray:
        outputs = OutputNames(names, "class", "classes")
        return np.array([outputs.index(*pair) for pair in origins.items()], np.int32)

    def columns(self, targets: np.ndarray, names: Sequence[str]) -> dict[str, list[str]]:
        return {"label": [names[x] for x in targets.tolist()]}

    def counts(self, targets: np.ndarray, outputs: int) -> np.ndarray:
        # A record whose label has not been read has a negative one.
        return np.bincount(targets[targets >= 0], minlength=outputs)

    def summary(self, targets: np.ndarray, outputs: int) -> str:
        return base.count_range(self.counts(targets, outputs), "class")

    def table(
        self, train: np.ndarray, validation: np.ndarray, names: Sequence[str]
    ) -> Iterator[str]:
        sizes = self.counts(train, len(names))
        yield from base.count_table("Class", names, sizes, self.counts(validation, len(names)))
        yield ""
        most, least = (names[int(x)] for x in (sizes.argmax(), sizes.argmin()))
        ratio = f"{most} has {sizes.max() / sizes.min():.1f} times the training images of {least}"
        yield f"Imbalance: {'none' if sizes.max() < 1.05 * sizes.min() else ratio}."


def _could_be_amounts(names: Collection[str]) -> bool:
    """Whether classes are many numbers that do not count from 0 or 1, as ages are."""
    return (
        len(names) > _MANY_NUMBERS and all(map(is_number, names)) and {"0", "1"}.isdisjoint(names)
    )


def _name(cell: str, cells: Cells) -> str:
    """Takes a lone name out of its list, and undoes a spreadsheet's changes to that of a folder."""
    if cell in cells.folders:
        return cell
    items = text.list_items(cell)
    is_wrapped = items is not None and len(items) < 2 and not re.match(r".[^\W\d]|[({].$", cell)
    if is_wrapped and cell not in cells.known:
        cell = "".join(items or ())
    return f"{cell}.0" if f"{cell}.0" in cells.folders else cell.replace("\xa0", " ")


def _from_marks(cells: Cells) -> Labels:
    for title, column in zip(cells.titles, cells.columns):
        if not text.are_marks(column):
            raise UserError(
                f"column {title} has other values than 0 and 1, so it is not one of several "
                "classes. Name one column with --label-column, or give another --task."
            )
    rows = []
    for line, *row in zip(cells.lines, *cells.columns):
        marked = [title for title, cell in zip(cells.titles, row) if text.is_marked(cell)]
        if len(marked) > 1:
            raise UserError(
                f"line {line}: the image is marked as {marked[0]} and as {marked[1]}, but each "
                "needs one class. Train with --task multi-label or, to learn one column, name it "
                "with --label-column."
            )
        rows.append(marked[0] if marked and not means_no_class(marked[0]) else None)
    return Labels(rows)
