"""Upgrading `data-record.npz`, which formats 2 and 3 store as a table for each split."""

from __future__ import annotations

import hashlib
import json
from dataclasses import replace
from typing import Mapping

import numpy as np

from ipu_train.data.discovery.names import TRAIN
from ipu_train.data.examples import Examples
from ipu_train.data.images.descriptors import THUMBNAIL_SIDE

_PARTS = ("train", "validation")


def upgraded_record(stored: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
    """Upgrades the arrays of a record. Each image becomes a group of its own."""
    if "header" in stored:
        return stored

    def joined(column: str) -> np.ndarray:
        return np.concatenate([stored[f"{part}/{column}"] for part in _PARTS])

    def digests_of(part: str, before: str) -> np.ndarray:
        own = np.union1d(stored[f"{part}/digests"], stored[f"{part}/pixel_digests"])
        return np.union1d(own, stored[before])

    sizes = [len(stored[f"{part}/digests"]) for part in _PARTS]
    trained = digests_of("train", "trained_before")
    return {
        "header": np.frombuffer(json.dumps(_header(stored)).encode(), np.uint8),
        "splits": np.repeat([0, 1], sizes),
        "digests": joined("digests"),
        "pixel_digests": joined("pixel_digests"),
        "targets": joined("labels"),
        "labels": joined("labels"),
        "groups": np.arange(sum(sizes)),
        "strata": np.zeros(sum(sizes), np.int32),
        "lineage/trained": trained,
        "lineage/held_out": np.setdiff1d(digests_of("validation", "held_out_before"), trained),
        "lineage/thumbnails": _thumbnails(stored),
    }


def has_fingerprint(recorded: Examples, wanted: str | None) -> bool:
    """Whether a record without a checksum has these images, before or after holding some out."""
    whole = replace(recorded, splits=np.full(len(recorded), TRAIN, object))
    return wanted in (None, recorded.fingerprint(), whole.fingerprint())


def _header(stored: Mapping[str, np.ndarray]) -> dict[str, object]:
    checked = (stored[name] for name in ("train/digests", "validation/digests", "trained_before"))
    content = b"/".join(x.astype("<u8").tobytes() for x in checked)
    return {
        "task": "single-label",
        "checksum": hashlib.sha256(content).hexdigest(),
        "starting_weights": int(stored.get("starting_weights", 0)),
        "has_unknown_origin": bool(stored.get("has_unknown_origin")),
        "is_held_out": bool(stored["is_held_out"]),
        "notes": [],
        "warnings": [],
    }


def _thumbnails(stored: Mapping[str, np.ndarray]) -> np.ndarray:
    if "likenesses" in stored:
        return stored["likenesses"]["thumbnail"]
    return np.zeros((0, THUMBNAIL_SIDE, THUMBNAIL_SIDE), np.uint8)
