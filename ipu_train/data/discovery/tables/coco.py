"""COCO's JSON, in which the categories of an image's annotations are its classes."""

from __future__ import annotations

import collections
from typing import Any

from ipu_train.data.discovery.tables.exports import Record
from ipu_train.data.discovery.tables.sheets import Find

NAME = "COCO's JSON"


def fits(content: object) -> bool:
    return isinstance(content, dict) and {"images", "annotations", "categories"} <= content.keys()


def records(content: dict[str, Any], find: Find) -> list[Record]:
    names = {str(x["id"]): x["name"] for x in content["categories"]}
    classes = collections.defaultdict(set)
    for annotation in content["annotations"]:
        if "category_id" in annotation:  # A caption has none.
            classes[str(annotation["image_id"])].add(names[str(annotation["category_id"])])
    return [
        Record(
            image["file_name"],
            {"category": classes[str(image["id"])]},
            image.get("split"),
            {key: x for key, x in image.items() if key not in ("id", "file_name", "split")},
            is_finished=True,
        )
        for image in content["images"]
    ]
