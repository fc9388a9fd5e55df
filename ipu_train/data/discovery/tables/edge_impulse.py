"""Edge Impulse's `info.labels`: JSON with each file's label, category and metadata."""

from __future__ import annotations

from typing import Any, Iterator

from ipu_train.data.discovery.tables.exports import Record, read_as, sheet_of
from ipu_train.data.discovery.tables.json_text import parsed
from ipu_train.data.discovery.tables.sheets import Sheet, TableFile

SUFFIXES = (".labels",)


def read(file: TableFile) -> Iterator[Sheet]:
    if '"files"' not in file.text(only_head=True):
        return
    content: Any = parsed(file.text())
    with read_as("Edge Impulse's info.labels"):
        has_boxes = any(x.get("boundingBoxes") for x in content["files"])
        records = [_record(x, has_boxes) for x in content["files"]]
    yield sheet_of(records)


def _record(entry: dict[str, Any], has_boxes: bool) -> Record:
    label = entry.get("label") or {}
    if has_boxes:
        parts = entry.get("boundingBoxes") or []
    else:
        parts = [label] if label.get("type") == "label" else label.get("labels", [])
    # `split` leaves the choice to the uploader.
    split = None if entry.get("category") == "split" else entry.get("category")
    classes = [x["label"] for x in parts]
    return Record(entry["path"], {"label": classes}, split, entry.get("metadata") or {})
