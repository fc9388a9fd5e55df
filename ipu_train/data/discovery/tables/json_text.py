"""Tables in JSON or JSON Lines: lists of paths, rows or objects, perhaps by split or by class."""

from __future__ import annotations

import json
import re
from typing import Iterator, Sequence

from ipu_train.data.discovery.names import is_split_file, plain_split
from ipu_train.data.discovery.tables import coco, label_studio, vertex_ai
from ipu_train.data.discovery.tables.exports import read_as, sheet_of
from ipu_train.data.discovery.tables.sheets import Sheet, TableFile, numbered
from ipu_train.errors import UserError
from ipu_train.tasks.reading.cells import as_list

SUFFIXES = (".json", ".jsonl")

_STRING = re.compile(r'"(?:[^"\\\n]|\\["\\/]|\\u[0-9a-fA-F]{4})*"')
# The file of each labelling tool's export has its `NAME`, `fits(content)` and `records`.
_EXPORTS = (coco, label_studio, vertex_ai)
# COCO's images may come after many megabytes of these.
_COCO_LIST = re.compile(r'"(?:annotations|categories)"\s*:\s*\[\s*\{')


def read(file: TableFile) -> Iterator[Sheet]:
    head = file.text(only_head=True)
    strings = (json.loads(text, strict=False) for text in set(_STRING.findall(head)))
    if not (_COCO_LIST.search(head) or any(map(file.find, strings))):
        return
    content = _content(file)
    export = next((x for x in _EXPORTS if x.fits(content)), None)
    if export:
        with read_as(export.NAME):
            records = export.records(content, file.find)
        yield sheet_of(records)
    elif isinstance(content, list):
        yield _sheet(content)
    elif isinstance(content, dict) and "annotations" not in content:  # Such as captions.
        splits = {key: x for key, x in content.items() if plain_split(key) and isinstance(x, list)}
        if len(splits) > len(content) / 2:
            yield from (_sheet(items, name) for name, items in splits.items())
        else:
            yield _sheet([row for key, value in content.items() for row in _rows(key, value, file)])


def parsed(text: str, first_line: int = 1) -> object:
    try:
        return json.loads(text) if text.strip() else None
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise UserError(f"line {line}: it is not JSON.") from None


def _content(file: TableFile) -> object:
    text = file.text()
    if file.path.lower().endswith(".jsonl"):
        return [parsed(line, number) for number, line in enumerate(text.split("\n"), 1)]
    return parsed(text)


def _rows(key: str, value: object, file: TableFile) -> list[object]:
    """Turns an entry into rows: an image with its class or columns, or a class with its images."""
    if isinstance(value, dict):
        return [{"image": key, **value}]
    if isinstance(value, list) and not file.find(key):
        return [x if isinstance(x, dict) else {"image": x, "label": key} for x in value]
    return [{"image": key, "split" if is_split_file(file.path) else "label": value}]


def _sheet(items: Sequence[object], name: str = "") -> Sheet:
    header = list({key: None for item in items if isinstance(item, dict) for key in item})

    def cells(item: object) -> list[object]:
        values = [item.get(key) for key in header] if isinstance(item, dict) else item
        row = values if isinstance(values, list) else [values]
        return [as_list(x) if isinstance(x, list) else x for x in row]

    return Sheet(numbered(enumerate([header, *map(cells, items)])), name)
