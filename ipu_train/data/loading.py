"""From the options to a data set: finding its files, fetching them, or making them up."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Sequence

import numpy as np

from ipu_train.config.settings import Settings
from ipu_train.data import cifar, idx, tfrecords
from ipu_train.data.catalog import CATALOG, DatasetInfo
from ipu_train.data.download import DownloadError, download
from ipu_train.data.folder import load_folder
from ipu_train.data.splits import ArraySplit, ImageData
from ipu_train.errors import UserError

log = logging.getLogger(__name__)

_SAMPLE = Path(__file__).with_name("fashion_mnist_sample")
_SYNTHETIC_BYTES = 16 << 20


def input_shape(settings: Settings) -> tuple[int, int, int]:
    height, width, channels = CATALOG[settings.dataset].shape
    return settings.image_size or height, settings.image_size or width, channels


def load_data(
    settings: Settings, known_classes: Sequence[str] | None = None, holds_out: bool = True
) -> ImageData:
    """Checks the files, so that a bad one stops the run before it starts.

    The other arguments are `load_folder`'s, for a trained model that is only to be validated.
    """
    info, root = CATALOG[settings.dataset], Path(settings.dataset_path).expanduser()
    if settings.synthetic_data:
        return _synthetic(info, input_shape(settings), settings.seed or 0)
    try:
        if settings.dataset == "imagenet" and (shards := _imagenet_shards(root, info, settings)):
            return shards
        if settings.dataset in ("imagenet", "folder"):
            return load_folder(root, input_shape(settings)[0], settings, known_classes, holds_out)
        is_sample = settings.dataset == "fashion_mnist_sample"
        return _in_memory(settings.dataset, info, _SAMPLE if is_sample else root)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or root}: {error.strerror}.") from None


def _synthetic(info: DatasetInfo, shape: tuple[int, int, int], seed: int) -> ImageData:
    generator = np.random.default_rng(seed)
    count = max(_SYNTHETIC_BYTES // int(np.prod(shape)), 16)
    images = generator.integers(0, 256, (count, *shape), np.uint8)
    labels = generator.integers(0, len(info.classes), count)
    train, validation = (ArraySplit(images, labels, size) for size in info.sizes)
    return ImageData(train, validation, info.classes)


def _imagenet_shards(root: Path, info: DatasetInfo, settings: Settings) -> ImageData | None:
    def shards(folder: Path, split: str) -> tfrecords.ImageNetShards:
        pattern = f"{split}-*-of-*[0-9]"
        paths = sorted(folder.glob(pattern)) or sorted(folder.glob(f"{split}/{pattern}"))
        if paths and len(paths) != int(paths[0].name.rpartition("-")[2]):
            log.warning("Only %d of the shards named like %s are there.", len(paths), paths[0])
        return tfrecords.ImageNetShards(paths, len(info.classes), settings.pipeline_num_parallel)

    for folder in (root, *(root / name for name in info.folders)):
        train, validation = shards(folder, "train"), shards(folder, "validation")
        if train.size or validation.size:
            return ImageData(train, validation, info.classes)
    if not (root / "train").is_dir() and not (root / "val").is_dir():
        raise UserError(
            f"There is no ImageNet in {root}, and it cannot be downloaded. Point --dataset-path at "
            "the files train-00000-of-01024 and validation-00000-of-00128, or at class folders "
            "under train/ and val/. --synthetic-data host needs no files."
        )
    return None


def _in_memory(name: str, info: DatasetInfo, root: Path) -> ImageData:
    shards = tfrecords.find_tfds(root, name)
    if shards:
        sources = [paths[0] for paths in shards]
        examples = [tfrecords.read_tfds(paths, info.shape[-1]) for paths in shards]
    else:
        paths = _find_files(info, root) or _download(name, info, root)
        sources = [paths[0], paths[-1]]
        if info.files == idx.FILES:
            examples = [idx.read_pair(*paths[:2]), idx.read_pair(*paths[2:])]
        else:
            examples = cifar.read(paths, label_bytes=1 if name == "cifar10" else 2)
    for source, (_, labels) in zip(sources, examples):
        if labels.max(initial=0) >= len(info.classes):
            raise UserError(
                f"{source} goes with the label {labels.max()}, but {name} has only "
                f"{len(info.classes)} classes. Check --dataset, or replace the files."
            )
    train, validation = (ArraySplit(*pair) for pair in examples)
    return ImageData(train, validation, _class_names(info, sources[0].parent))


def _find_files(info: DatasetInfo, root: Path) -> list[Path] | None:
    if root.exists() and not root.is_dir():
        raise UserError(f"dataset-path {root} is a file. Give the folder that holds the data.")
    # MNIST and Fashion-MNIST share file names, so a folder named for the data set comes first.
    for folder in (*(root / name for name in info.folders), root):
        found = {
            name: path
            for name in info.files
            for path in (folder / spelling for spelling in idx.spellings(name))
            if path.is_file()
        }
        missing = [name for name in info.files if name not in found]
        if not missing:
            return list(found.values())
        if found:
            raise UserError(
                f"{folder} lacks {', '.join(missing)}. Put the missing files there; they come from "
                f"{', '.join(info.md5_by_url)}."
            )
    return None


def _download(name: str, info: DatasetInfo, root: Path) -> list[Path]:
    folder = root if root.name in info.folders else root / info.folders[0]
    log.info("There is no %s in %s; downloading it to %s.", name, root, folder)
    try:
        download(info.md5_by_url, folder, {*info.files, info.class_names_file or ""})
    except DownloadError as error:
        raise UserError(
            f"There is no {name} in {root}, and the download failed ({error}).\n"
            f"Put {', '.join(info.files)} in {folder}, or point --dataset-path at them. They come "
            f"from {', '.join(info.md5_by_url)}."
        ) from None
    paths = _find_files(info, folder)
    assert paths is not None
    return paths


def _class_names(info: DatasetInfo, folder: Path) -> Sequence[str]:
    for name in (info.class_names_file, "label.labels.txt"):
        if name and (folder / name).is_file():
            lines = (folder / name).read_text("utf-8-sig", "replace").splitlines()
            names = [line.strip() for line in lines if line.strip()]
            if len(names) == len(info.classes):
                return names
    return info.classes
