"""From the options to a data set, and to the transforms of its training images."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ipu_train.config.option import filled
from ipu_train.data.discovery.settings import Rows
from ipu_train.data.images.pixel_range import PixelRange, range_of, warn_of_lost_levels
from ipu_train.data.request import DataRequest
from ipu_train.data.settings import DataSettings
from ipu_train.data.sources.cifar import CIFAR10
from ipu_train.data.sources.folder import refuse_own_images
from ipu_train.data.splits import SEEN, ArraySplit, ImageData
from ipu_train.data.transforms.base import Crop, Transform
from ipu_train.errors import UserError, reading_files
from ipu_train.lazy import np

_SYNTHETIC_BYTES = 16 << 20


def load_data(settings: DataSettings, seed: int, **wanted: Any) -> ImageData:
    """Loads the data as its source gives it. A bad file stops the run here, before it starts.

    `wanted` holds the optional fields of `DataRequest`. `seed` is for synthetic data.
    """
    if settings.synthetic_data:
        return _synthetic(settings, seed)
    with reading_files():
        return settings.source.load(request_for(settings, **wanted))


def request_for(settings: DataSettings, **wanted: Any) -> DataRequest:
    root = Path(settings.dataset_path).expanduser()
    share, skip, size = settings.validation_share, settings.skip_unreadable, settings.input_shape[0]
    crops = settings.centre_share or any(isinstance(x, Crop) for x in chosen_transforms(settings))
    folders = settings.folders
    return DataRequest(
        settings.dataset, root, size, share, skip, folders, squeezes=not crops, **wanted
    )


def refuse_passed_over_images(settings: DataSettings) -> None:
    """Refuses to train on CIFAR-10, the default, if `dataset-path` holds the user's images."""
    root = Path(settings.dataset_path).expanduser()
    is_default = settings.dataset == "cifar10" and not settings.synthetic_data
    if is_default and not CIFAR10.is_in(root, settings.dataset):
        refuse_own_images(root, "CIFAR-10, the default data set")


def measured_range(
    settings: DataSettings, data: ImageData, earlier: PixelRange | None = None
) -> PixelRange | None:
    """Chooses the pixel range: the option's, an `earlier` one that suits, or the data's own."""
    if settings.pixel_range:
        return settings.pixel_range[0], settings.pixel_range[1]
    own = range_of(_levels(data))
    if own and earlier:
        shared = min(own[1], earlier[1]) - max(own[0], earlier[0])
        if shared > 0.99 * (own[1] - own[0]) and shared > 0.25 * (earlier[1] - earlier[0]):
            return earlier
    return own


def make_ready(
    settings: DataSettings, data: ImageData, pixel_range: PixelRange | None, validates: bool
) -> None:
    """Checks that the final splits have images to score, and sets how they are decoded."""
    if validates and not data.validation.size and data.left_aside.get(SEEN):
        raise UserError(
            f"No image in {settings.dataset_path} can be scored: the weights were trained on them, "
            "on their copies or on their groups. Give new images or, to train without a score, "
            "--validation false. If the groups are no subjects, give --group-column none."
        )
    if validates and not data.validation.size:
        raise UserError(
            f"There are no validation images in {settings.dataset_path}. Add some, raise "
            "validation-share, or pass --validation false. Copies of one image are not held out "
            "from each other."
        )
    for split in (data.train, data.validation):
        split.threads, split.pixel_range = settings.pipeline_num_parallel, pixel_range
    warn_of_lost_levels(_levels(data), pixel_range)


def _levels(data: ImageData) -> np.ndarray:
    return np.concatenate([data.train.levels, data.validation.levels])


def data_folder(settings: DataSettings) -> str:
    return os.path.realpath(os.path.expanduser(settings.dataset_path))


def absolute_paths(settings: DataSettings) -> dict[str, str]:
    """Resolves the options `labels` and `validation-path`, where they name files."""
    folders, paths = settings.folders, {}
    if folders.labels and not (settings.synthetic_data or isinstance(folders.labels, Rows)):
        paths["labels"] = folders.table_path(data_folder(settings))
    if folders.validation_path:
        paths["validation-path"] = os.path.expanduser(folders.validation_path)
    return {name: os.path.realpath(path) for name, path in paths.items()}


def chosen_transforms(settings: DataSettings) -> list[Transform]:
    """Lists the transforms that are on, in order, with the data set's defaults filled in."""
    return [x for x in filled(settings, settings.defaults).transforms if x.is_on()]


def _synthetic(settings: DataSettings, seed: int) -> ImageData:
    source, shape, generator = settings.source, settings.input_shape, np.random.default_rng(seed)
    count = max(_SYNTHETIC_BYTES // int(np.prod(shape)), 16)
    images = generator.integers(0, 256, (count, *shape), np.uint8)
    labels = generator.integers(0, len(source.classes), count)
    train, validation = (ArraySplit(images, labels, n, preprocessed=True) for n in source.sizes)
    return ImageData(train, validation, source.classes)
