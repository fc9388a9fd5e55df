"""The formats of tables, a file each, and what their columns mean.

A format's file has `SUFFIXES`, and `read(file)`, which cuts a `TableFile` into `Sheet`s.
"""

import os
from importlib import import_module
from typing import Iterator

from ipu_train.data.discovery.tables.sheets import Sheet, TableFile

_FILES = ("delimited", "json_text", "workbook", "cvat", "edge_impulse")
_MODULES = [import_module(f"{__name__}.{file}") for file in _FILES]
FORMATS = {suffix: module.read for module in _MODULES for suffix in module.SUFFIXES}


def read_sheets(file: TableFile) -> Iterator[Sheet]:
    """Reads a file in the format of its suffix, or as delimited text."""
    read = FORMATS.get(os.path.splitext(file.path)[1].lower(), FORMATS[".csv"])
    yield from read(file)
