"""From the options to a data set, and to the transforms of its training images."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ipu_train.data.settings import DataSettings
from ipu_train.data.sources.base import Request
from ipu_train.data.splits import ArraySplit, ImageData
from ipu_train.data.transforms.base import Transform
from ipu_train.errors import UserError

_SYNTHETIC_BYTES = 16 << 20


def load_data(settings: DataSettings, seed: int, validates: bool, **scoring: Any) -> ImageData:
    """Checks the files, so that a bad one stops the run before it starts.

    `scoring` holds the fields of `Request` for a trained model.
    """
    if settings.synthetic_data:
        return _synthetic(settings, seed)
    root = Path(settings.dataset_path).expanduser()
    share, skip = settings.validation_share, settings.skip_unreadable
    request = Request(settings.dataset, root, settings.input_shape[0], seed, share, skip, **scoring)
    try:
        data = settings.source.load(request)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or root}: {error.strerror}.") from None
    if validates and not data.validation.size:
        raise UserError(
            f"There are no validation images in {settings.dataset_path}. Add some, raise "
            "validation-share, or pass --validation false."
        )
    for split in (data.train, data.validation):
        split.threads = settings.pipeline_num_parallel
    return data


def data_folder(settings: DataSettings) -> str:
    return os.path.realpath(os.path.expanduser(settings.dataset_path))


def chosen_transforms(settings: DataSettings) -> list[Transform]:
    """Those that are on, in order. The data set's own values fill what the recipe leaves unset."""
    usual = dict(settings.source.augmentation)
    if settings.synthetic_data:  # Its images are made at the input size.
        usual.pop("random_crop", None)
    filled = [
        replace(x, **{key: usual[key] for key in usual if getattr(x, key, 0) is None})
        for x in settings.transforms
    ]
    return [transform for transform in filled if transform.is_on()]


def _synthetic(settings: DataSettings, seed: int) -> ImageData:
    source, shape, generator = settings.source, settings.input_shape, np.random.default_rng(seed)
    count = max(_SYNTHETIC_BYTES // int(np.prod(shape)), 16)
    images = generator.integers(0, 256, (count, *shape), np.uint8)
    labels = generator.integers(0, len(source.classes), count)
    train, validation = (ArraySplit(images, labels, n, preprocessed=True) for n in source.sizes)
    return ImageData(train, validation, source.classes)
