"""ImageNet, as TFRecord shards or as class folders."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path

from ipu_train.data.discovery.names import plain_split
from ipu_train.data.request import DataRequest
from ipu_train.data.sources import folder
from ipu_train.data.sources.base import numbered_classes
from ipu_train.data.splits import ImageData, Split
from ipu_train.errors import UserError

log = logging.getLogger(__name__)

_CLASSES = numbered_classes(1000)


def load(request: DataRequest) -> ImageData:
    root = request.root
    place = records_in(root)
    if place and request.split == "test":
        raise request.no_test_split()
    if place:
        train, validation = _shards(place, "train"), _shards(place, "validation")
        return ImageData(train, validation, _CLASSES, (f"the records in {place}",) * 2)
    if not any(plain_split(path.name) for path in root.glob("*") if path.is_dir()):
        raise UserError(
            f"There is no ImageNet in {root}, and it cannot be downloaded. Point --dataset-path at "
            "the files train-00000-of-01024 and validation-00000-of-00128, or at class folders "
            "under train/ and val/. --synthetic-data host needs no files."
        )
    return folder.load(request)


def records_in(root: Path) -> Path | None:
    """The folder of the TFRecord shards, if there are any."""
    places = (root, root / "imagenet", root / "imagenet-data")
    return next((x for x in places if _paths(x, "train") or _paths(x, "validation")), None)


def _paths(place: Path, split: str) -> list[Path]:
    pattern = f"{split}-*-of-*[0-9]"
    return sorted(place.glob(pattern)) or sorted(place.glob(f"{split}/{pattern}"))


def _shards(place: Path, split: str) -> Split:
    from ipu_train.data.tfrecords import ImageNetShards

    paths = _paths(place, split)
    if paths and len(paths) != int(paths[0].name.rpartition("-")[2]):
        log.warning("Only %d of the shards named like %s are there.", len(paths), paths[0])
    return ImageNetShards(paths, len(_CLASSES))


SOURCES = {
    "imagenet": replace(
        folder.PHOTOGRAPHS,
        load=load,
        classes=_CLASSES,
        sizes=(1_281_167, 50_000),
        image_fit="crop",
        augmentation={"random-crop": True, "flip": True},
    )
}
