"""Tables in JSON or JSON Lines: lists of paths, rows or objects, perhaps by split or by class."""

from __future__ import annotations

import json
import re
from typing import Iterator, Sequence

from ipu_train.data.discovery.names import is_split_file, plain_split
from ipu_train.data.discovery.tables.sheets import Sheet, TableFile, numbered
from ipu_train.errors import UserError

SUFFIXES = (".json", ".jsonl")

_STRING = re.compile(r'"(?:[^"\\\n]|\\["\\/]|\\u[0-9a-fA-F]{4})*"')


def read(file: TableFile) -> Iterator[Sheet]:
    strings = set(_STRING.findall(file.text(only_head=True)))
    if not any(file.find(json.loads(text, strict=False)) for text in strings):
        return
    if file.path.lower().endswith(".jsonl"):
        texts = enumerate(file.text().split("\n"), 1)
        yield _sheet([_parsed(text, number) for number, text in texts])
        return
    content = _parsed(file.text(), 1)
    if isinstance(content, list):
        yield _sheet(content)
    elif isinstance(content, dict) and "annotations" not in content:  # That is for detection.
        splits = {key: x for key, x in content.items() if plain_split(key) and isinstance(x, list)}
        if len(splits) > len(content) / 2:
            yield from (_sheet(items, name) for name, items in splits.items())
        else:
            yield _sheet([row for key, value in content.items() for row in _rows(key, value, file)])


def _parsed(text: str, first_line: int) -> object:
    try:
        return json.loads(text) if text.strip() else None
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise UserError(f"line {line}: it is not JSON.") from None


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
        return ["|".join(map(str, x)) if isinstance(x, list) else x for x in row]

    return Sheet(numbered(enumerate([header, *map(cells, items)])), name)
