"""Vertex AI's JSON Lines: an image's address in a bucket, with its annotations and its use."""

from __future__ import annotations

from typing import Any

from ipu_train.data.discovery.tables.exports import Record
from ipu_train.data.discovery.tables.sheets import Find

NAME = "Vertex AI's JSON Lines"

_USE = "aiplatform.googleapis.com/ml_use"


def fits(content: object) -> bool:
    lines = content if isinstance(content, list) else []
    first = next(filter(None, lines), None)
    return isinstance(first, dict) and "imageGcsUri" in first


def records(lines: list[dict[str, Any] | None], find: Find) -> list[Record]:
    return [_record(line) for line in lines if line]


def _record(line: dict[str, Any]) -> Record:
    annotations = line.get("classificationAnnotations") or [line.get("classificationAnnotation")]
    annotations = list(filter(None, annotations)) or line.get("boundingBoxAnnotations", [])
    fields = dict(line.get("dataItemResourceLabels") or {})
    split = fields.pop(_USE, None)
    classes = [x["displayName"] for x in annotations]
    return Record(line["imageGcsUri"], {"label": classes}, split, fields)
