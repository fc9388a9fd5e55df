"""Tables in the sheets of an Excel workbook."""

from __future__ import annotations

import contextlib
import warnings
import zipfile
from typing import Iterable, Iterator

from ipu_train.data.discovery.tables.sheets import MAX_BYTES, Sheet, TableFile, numbered
from ipu_train.errors import UserError

SUFFIXES = (".xlsx", ".xlsm")


def read(file: TableFile) -> Iterator[Sheet]:
    import openpyxl

    with _explained(), zipfile.ZipFile(file.path) as archive, warnings.catch_warnings():
        if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
            raise OverflowError(f"it unpacks to over {MAX_BYTES >> 30} GiB")
        warnings.simplefilter("ignore")  # About styles and extensions, which hold no values.
        book = openpyxl.load_workbook(file.path, read_only=True, data_only=True)
    with contextlib.closing(book):
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some programs write a wrong size.
            yield Sheet(numbered(_rows(sheet.iter_rows(values_only=True))), sheet.title)


def _rows(rows: Iterable[Iterable[object]]) -> Iterator[tuple[int, Iterable[object]]]:
    with _explained():
        yield from enumerate(rows, 1)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A damaged archive fails in any of a dozen ways.
        raise UserError(f"it cannot be read as a workbook ({error}). Save it as CSV.") from None
