"""What `ipu-train inspect` prints. This loads no TensorFlow."""

from __future__ import annotations

from typing import Iterator

import numpy as np

from ipu_train.data.inventory.holdout import contents_of, hold_out
from ipu_train.data.loading import load_data, make_ready, measured_range
from ipu_train.data.overview import (
    class_counts,
    conflict_warning,
    copies,
    overlap_warning,
    overview,
)
from ipu_train.data.settings import DataSettings
from ipu_train.data.splits import ImageData

_MOST_COPIES_SHOWN = 10
_WIDEST_NAME = 60


def inspect_folder(settings: DataSettings) -> list[str]:
    data = hold_out(load_data(settings, 0, keeps_pixels=False), settings.validation_share)
    make_ready(settings, data, measured_range(settings, data), validates=False)
    _, overlap = overlap_warning(data, contents_of(data.train).all_digests)
    warnings = [f"Warning: {x}" for x in (overlap, conflict_warning(data)) if x]
    return [*overview(data), "", *_classes(data), _sizes(data), *_duplicates(data), *warnings]


def _classes(data: ImageData) -> Iterator[str]:
    train, validation = (class_counts(x, data.classes) for x in (data.train, data.validation))
    width = min(max(len("Class"), *map(len, data.classes)), _WIDEST_NAME)
    yield f"{'Class':{width}}  Training  Validation"
    for name, trained, scored in zip(data.classes, train, validation):
        yield f"{name:{width}}  {trained:8,}  {scored:10,}"
    yield ""
    most, least = (data.classes[int(x)] for x in (train.argmax(), train.argmin()))
    ratio = f"{most} has {train.max() / train.min():.1f} times the training images of {least}"
    yield f"Imbalance: {'none' if most == least else ratio}."


def _sizes(data: ImageData) -> str:
    sizes = np.concatenate([data.train.sizes, data.validation.sizes])
    ordered = sizes[np.argsort(sizes.prod(axis=1, dtype=np.int64))]
    shown = ["{} x {}".format(*ordered[x]) for x in (0, len(sizes) // 2, -1)]
    if (sizes == sizes[0]).all():
        return f"Sizes: all {shown[0]} pixels."
    return f"Sizes: from {shown[0]} to {shown[2]} pixels, with a median of {shown[1]}."


def _duplicates(data: ImageData) -> Iterator[str]:
    groups = copies(data)
    yield f"Duplicates: {sum(len(x) - 1 for x in groups):,} image(s) are copies of others."
    for group in groups[:_MOST_COPIES_SHOWN]:
        yield "  " + " = ".join(name for name, _ in group[:3]) + " = ..." * (len(group) > 3)
