"""Tables in the sheets of an Excel workbook."""

from __future__ import annotations

import collections
import contextlib
import itertools
import re
import warnings
import zipfile
from typing import TYPE_CHECKING, Iterable, Iterator
from xml.etree import ElementTree

from ipu_train.data.discovery.reports import UnclearError
from ipu_train.data.discovery.tables.damage import RECALCULATE, UNCALCULATED
from ipu_train.data.discovery.tables.sheets import (
    MAX_BYTES,
    SAMPLED_ROWS,
    Sheet,
    TableFile,
    numbered,
)
from ipu_train.errors import UserError

if TYPE_CHECKING:
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

SUFFIXES = (".xlsx", ".xlsm")

_CALCULATES_ON_LOAD = re.compile(rb'fullCalcOnLoad="(?:1|true)"')


def read(file: TableFile) -> Iterator[Sheet]:
    import openpyxl

    with _explained(), zipfile.ZipFile(file.path) as archive, warnings.catch_warnings():
        if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
            raise OverflowError(f"it unpacks to over {MAX_BYTES >> 30} GiB")
        warnings.simplefilter("ignore")  # About styles and extensions, which hold no values.
        book = openpyxl.load_workbook(file.path, read_only=True, data_only=True)
        parts = (x for x in archive.namelist() if x.endswith("/workbook.xml"))
        is_stale = any(_CALCULATES_ON_LOAD.search(archive.read(x)) for x in parts)
    with contextlib.closing(book):
        sheets = [x for x in book.worksheets if _names_images(x, file)]
        for sheet in sheets:
            yield Sheet(numbered(_Layout(sheet, is_stale).applied(_rows(sheet))), sheet.title)
        heads = (_Layout(x, is_stale, SAMPLED_ROWS) for x in book.worksheets)
        if not sheets and any(x.uncalculated for x in heads):
            raise UnclearError(f"it names no image, but has formulas with no value. {RECALCULATE}")


def _names_images(sheet: ReadOnlyWorksheet, file: TableFile) -> bool:
    lines = itertools.islice(numbered(_rows(sheet)), SAMPLED_ROWS)
    return any(file.find(cell) for line in lines for cell in line.cells)


def _rows(sheet: ReadOnlyWorksheet) -> Iterator[tuple[int, Iterable[object]]]:
    sheet.reset_dimensions()  # Some programs write a wrong size.
    with _explained():
        yield from enumerate(sheet.iter_rows(values_only=True), 1)


class _Layout:
    """A sheet's merged cells and uncalculated formulas, which openpyxl streams as empty cells.

    A workbook `is_stale` if it asks to be calculated on opening. XlsxWriter's do, and store 0 as
    the value of each formula.
    """

    def __init__(
        self, sheet: ReadOnlyWorksheet, is_stale: bool, most_rows: int | None = None
    ) -> None:
        #: By row, the columns from 0.
        self.uncalculated: dict[int, list[int]] = collections.defaultdict(list)
        #: By a range's first row, its first column and its last row.
        self._merged: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)
        self._is_stale = is_stale
        number = 0
        with _explained(), sheet._get_source() as source:
            for _, element in ElementTree.iterparse(source):
                if element.tag.endswith("}row"):
                    number = int(float(element.get("r", number + 1)))
                    self._add_row(number, element)
                    element.clear()
                elif element.tag.endswith("}mergeCell"):
                    self._add_range(element.attrib["ref"])
                if most_rows and number > most_rows:
                    break

    def applied(
        self, rows: Iterable[tuple[int, Iterable[object]]]
    ) -> Iterator[tuple[int, Iterable[object]]]:
        """Marks the formulas, and repeats each merged cell in its rows, unless they are empty."""
        spread: dict[int, tuple[int, object]] = {}
        for number, row in rows:
            cells = {column: x for column, x in enumerate(row) if x is not None}
            cells.update(dict.fromkeys(self.uncalculated.get(number, ()), UNCALCULATED))
            for column, last in self._merged.get(number, ()):
                spread[column] = last, cells.get(column)
            if cells:
                spread = {column: x for column, x in spread.items() if x[0] >= number}
                cells.update({column: value for column, (_, value) in spread.items()})
                yield number, [cells.get(column) for column in range(max(cells) + 1)]

    def _add_row(self, number: int, row: ElementTree.Element) -> None:
        from openpyxl.utils import coordinate_to_tuple

        namespace = row.tag[: -len("row")]
        column = 0
        for cell in row:
            column = coordinate_to_tuple(cell.attrib["r"])[1] if cell.get("r") else column + 1
            if cell.find(f"{namespace}f") is None:
                continue
            value = cell.findtext(f"{namespace}v")
            # A formula whose result is the empty text has that type.
            is_missing = not value and cell.get("t") not in ("str", "inlineStr")
            if is_missing or (self._is_stale and value == "0"):
                self.uncalculated[number].append(column - 1)

    def _add_range(self, reference: str) -> None:
        from openpyxl.utils import range_boundaries

        column, first, _, last = range_boundaries(reference)
        if column and first and last:
            self._merged[first].append((column - 1, last))


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A damaged archive fails in any of a dozen ways.
        raise UserError(f"it cannot be read as a workbook ({error}). Save it as CSV.") from None
