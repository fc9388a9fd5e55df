"""The formats of tables, a file each, and what their columns mean.

A format's file has `SUFFIXES`, and `read(file)`, which cuts a `TableFile` into `Sheet`s.
"""

from ipu_train.data.inventory.tables import delimited, json_text, workbook

FORMATS = {suffix: x.read for x in (delimited, json_text, workbook) for suffix in x.SUFFIXES}
