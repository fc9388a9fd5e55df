"""CVAT's XML for images, in which an image's tags are its classes."""

from __future__ import annotations

import io
import re
from typing import Iterator
from xml.etree import ElementTree

from ipu_train.data.discovery.tables.exports import Record, sheet_of
from ipu_train.data.discovery.tables.sheets import Sheet, TableFile
from ipu_train.errors import UserError

SUFFIXES = (".xml",)

_ROOT = re.compile(rb"<annotations[\s>]")
_HEAD_BYTES = 1 << 10


def is_export(path: str) -> bool:
    """Tells it from other XML, such as Pascal VOC's, by the name of the root element."""
    with open(path, "rb") as file:
        return bool(_ROOT.search(file.read(_HEAD_BYTES).replace(b"\0", b"")))


def read(file: TableFile) -> Iterator[Sheet]:
    if not is_export(file.path):
        return
    text = file.text()
    # Only this can declare entities, which may expand without bound or name other files.
    if "<!DOCTYPE" in text:
        raise UserError("it has a <!DOCTYPE>, which CVAT does not write. Remove that.")
    by_tags = "<tag " in text
    records = []
    try:
        for _, element in ElementTree.iterparse(io.StringIO(text.lstrip())):
            if element.tag == "image":
                records.append(_record(element, by_tags))
                element.clear()
    except ElementTree.ParseError as error:
        raise UserError(f"line {error.position[0]}: it is not XML.") from None
    yield sheet_of(records)


def _record(image: ElementTree.Element, by_tags: bool) -> Record:
    """Takes the classes from an image's tags, or in a file with no tags, from its shapes."""
    parts = image.findall("tag[@label]" if by_tags else "*[@label]")
    fields = {x.get("name", ""): x.text for x in image.findall("tag/attribute")}
    fields["task_id"] = image.get("task_id")
    split = None if image.get("subset") == "default" else image.get("subset")
    return Record(image.get("name"), {"label": [x.get("label") for x in parts]}, split, fields)
