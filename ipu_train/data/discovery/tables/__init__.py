"""The formats of tables, a file each, and what their columns mean.

A format's file has `SUFFIXES`, and `read(file)`, which cuts a `TableFile` into `Sheet`s.
"""

from importlib import import_module

_FILES = ("delimited", "json_text", "workbook")
_MODULES = [import_module(f"{__name__}.{file}") for file in _FILES]
FORMATS = {suffix: module.read for module in _MODULES for suffix in module.SUFFIXES}
