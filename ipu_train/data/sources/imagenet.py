"""ImageNet, as TFRecord shards or as class folders."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from ipu_train.data.discovery.names import TRAIN, VALIDATION, plain_split
from ipu_train.data.examples import UNREAD_LABEL, Examples
from ipu_train.data.request import DataRequest
from ipu_train.data.sources import folder
from ipu_train.data.sources.base import numbered_classes
from ipu_train.errors import UserError, listed

_CLASSES = numbered_classes(1000)


def load(request: DataRequest) -> Examples:
    root = request.root
    place = records_in(root)
    if place and request.split == "test":
        raise request.no_test_split()
    if place:
        return _read_records(place)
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


def _read_records(place: Path) -> Examples:
    from ipu_train.data.tfrecords import ImageNetShards

    shards = {TRAIN: _all_shards(place, "train"), VALIDATION: _all_shards(place, "validation")}
    images = ImageNetShards([*shards[TRAIN], *shards[VALIDATION]], len(_CLASSES))
    by_shard = [split for split, paths in shards.items() for _ in paths]
    splits = [split for split, count in zip(by_shard, images.counts) for _ in range(count)]
    sources = dict.fromkeys(shards, f"the records in {place}")
    return Examples.of(_CLASSES, images, [UNREAD_LABEL] * len(splits), splits, sources)


def _all_shards(place: Path, split: str) -> list[Path]:
    """Lists a split's shards, and refuses them unless they are as many as their names say."""
    paths = _paths(place, split)
    totals = {path.name.rpartition("-")[2] for path in paths}
    if len(totals) > 1 or any(int(total) != len(paths) for total in totals):
        raise UserError(
            f"{paths[0].parent} has {len(paths):,} {split} shards, but their names say "
            f"{listed([str(int(x)) for x in sorted(totals)], 3)}. Put all shards of one set there. "
            f"To use just these, rename them so that they end in -of-{len(paths):05}."
        )
    return paths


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
