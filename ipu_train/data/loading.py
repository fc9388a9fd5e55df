"""From the options to a data set, and to the transforms of its training images."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from ipu_train.config.option import filled
from ipu_train.data.discovery.names import TRAIN, VALIDATION
from ipu_train.data.discovery.settings import Rows
from ipu_train.data.examples import Examples
from ipu_train.data.images.base import SyntheticImages
from ipu_train.data.images.pixel_range import PixelRange, range_of
from ipu_train.data.preprocessing import Preprocessing
from ipu_train.data.request import DataRequest
from ipu_train.data.settings import DataSettings
from ipu_train.data.sources import SOURCES
from ipu_train.data.sources.cifar import CIFAR10
from ipu_train.data.sources.folder import refuse_own_images
from ipu_train.data.transforms.base import Crop, Transform
from ipu_train.errors import reading_files
from ipu_train.lazy import np

_SYNTHETIC_BYTES = 16 << 20


def load_data(settings: DataSettings, seed: int = 0, **wanted: Any) -> Examples:
    """Loads the data as its source gives it. `seed` is for synthetic data.

    `wanted` holds the optional arguments of `request_for`.
    """
    if settings.synthetic_data:
        return _synthetic(settings, seed)
    return load_examples(request_for(settings, **wanted))


def load_examples(request: DataRequest) -> Examples:
    """Loads a data set's files. A bad one stops the run here, before it starts."""
    with reading_files():
        examples = SOURCES[request.name].load(request)
    examples.images.threads = request.threads
    return examples


def request_for(
    settings: DataSettings, preprocessing: Preprocessing | None = None, **wanted: Any
) -> DataRequest:
    """Makes a request with a stored run's `preprocessing`, if any, and the `wanted` fields."""
    return DataRequest(
        name=settings.dataset,
        root=Path(settings.dataset_path).expanduser(),
        preprocessing=preprocessing or settings.preprocessing,
        validation_share=settings.validation_share,
        skip_unreadable=settings.skip_unreadable,
        folders=settings.folders,
        task=settings.chosen_task,
        crops=any(isinstance(x, Crop) for x in chosen_transforms(settings)),
        threads=settings.pipeline_num_parallel,
        **wanted,
    )


def refuse_passed_over_images(settings: DataSettings) -> None:
    """Refuses to train on CIFAR-10, the default, if `dataset-path` holds the user's images."""
    root = Path(settings.dataset_path).expanduser()
    is_default = settings.dataset == "cifar10" and not settings.synthetic_data
    if is_default and not CIFAR10.is_in(root, settings.dataset):
        refuse_own_images(root, "CIFAR-10, the default data set")


def measured_range(
    settings: DataSettings, examples: Examples, inherited: PixelRange | None = None
) -> PixelRange | None:
    """Chooses the pixel range: the option's, an `inherited` one that suits, or the data's own."""
    if settings.pixel_range:
        return settings.pixel_range[0], settings.pixel_range[1]
    own = range_of(examples.levels())
    if own and inherited:
        shared = min(own[1], inherited[1]) - max(own[0], inherited[0])
        if shared > 0.99 * (own[1] - own[0]) and shared > 0.25 * (inherited[1] - inherited[0]):
            return inherited
    return own


def data_folder(settings: DataSettings) -> str:
    return os.path.realpath(os.path.expanduser(settings.dataset_path))


def absolute_paths(settings: DataSettings) -> dict[str, str]:
    """Resolves the options `labels` and `validation-path`, where they name files."""
    folders = settings.folders
    paths = {}
    if folders.labels and not (settings.synthetic_data or isinstance(folders.labels, Rows)):
        paths["labels"] = folders.table_path(data_folder(settings))
    if folders.validation_path:
        paths["validation-path"] = os.path.expanduser(folders.validation_path)
    return {name: os.path.realpath(path) for name, path in paths.items()}


def chosen_transforms(settings: DataSettings) -> list[Transform]:
    """Lists the transforms that are on, in order, with the data set's defaults filled in."""
    return [x for x in filled(settings, settings.defaults).transforms if x.is_on()]


def _synthetic(settings: DataSettings, seed: int) -> Examples:
    source = settings.source
    shape = settings.input_shape
    generator = np.random.default_rng(seed)
    count = max(_SYNTHETIC_BYTES // int(np.prod(shape)), 16)
    pixels = generator.integers(0, 256, (count, *shape), np.uint8)
    labels = generator.integers(0, len(source.classes), count)
    rows = np.concatenate([np.arange(size, dtype=np.int32) % count for size in source.sizes])
    splits = np.repeat(np.array([TRAIN, VALIDATION], object), source.sizes)
    images = SyntheticImages(pixels, len(rows))
    images.threads = settings.pipeline_num_parallel
    examples = Examples.of(
        source.classes, images, labels[rows], splits, {TRAIN: "", VALIDATION: ""}
    )
    return replace(examples, rows=rows)
