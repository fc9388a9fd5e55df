"""What a user gives to be classified, as batches of the model's input. This loads no TensorFlow."""

from __future__ import annotations

import collections
import itertools
import logging
import os
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Iterator, NamedTuple, Union

import numpy as np
from PIL import Image

from ipu_train.cpu import usable_cores
from ipu_train.data.discovery.walking import Tree
from ipu_train.data.images.decoding import as_shown, read_image, report_unreadable
from ipu_train.data.images.formats import UnreadableError
from ipu_train.data.images.pixel_range import (
    Levels,
    PixelRange,
    levels_of,
    to_8_bits,
    warn_of_lost_levels,
)
from ipu_train.data.overview import skipped_lines
from ipu_train.data.preprocessing import LUMA, Preprocessing
from ipu_train.errors import UserError, reading_files

log = logging.getLogger(__name__)

#: A file's path, or an array's place among the images, from 0.
Name = Union[str, int]

# Each batch reads all the weights, so one of small images has more of them.
_PIXELS_IN_BATCH = 8 * 224 * 224
_BATCH_SIZES = (8, 64)
_MOST_CHANNELS = 4


class Batch(NamedTuple):
    names: list[Name]
    pixels: np.ndarray


class Inputs:
    """Finds images at once, and decodes them as their batches are taken, on all cores."""

    def __init__(self, images: object, preprocessing: Preprocessing) -> None:
        self._preprocessing = preprocessing
        self._items = list(_items(images, preprocessing))
        fitting = _PIXELS_IN_BATCH // (preprocessing.height * preprocessing.width)
        self._batch_size = int(np.clip(fitting, *_BATCH_SIZES))
        self._problems: dict[str, str] = {}
        self._levels: list[Levels] = []

    def batches(self) -> Iterator[Batch]:
        """Yields the images that can be read. `report` then names the others."""
        prepared = self._prepared()
        # A few images are shared out too, so that no core is idle.
        size = max(min(self._batch_size, -(-len(self._items) // usable_cores())), 1)
        while batch := list(itertools.islice(prepared, size)):
            names, pixels = zip(*batch)
            yield Batch(list(names), np.stack(pixels))

    def report(self, skip_unreadable: bool) -> None:
        """Refuses the files that could not be read, or warns of them."""
        warn_of_lost_levels(np.array(self._levels), self._preprocessing.pixel_range)
        report_unreadable(self._problems, skip_unreadable)

    def _prepared(self) -> Iterator[tuple[Name, np.ndarray]]:
        items = enumerate(self._items)
        waiting: collections.deque[tuple[Name, Future[np.ndarray]]] = collections.deque()
        with ThreadPoolExecutor(usable_cores()) as pool:
            while True:
                for place, item in itertools.islice(items, 2 * self._batch_size - len(waiting)):
                    name = item if isinstance(item, str) else place
                    waiting.append((name, pool.submit(self._prepare, item)))
                if not waiting:
                    return
                name, future = waiting.popleft()
                try:
                    yield name, future.result()
                except UnreadableError as error:
                    self._problems[str(name)] = str(error)

    def _prepare(self, item: str | np.ndarray) -> np.ndarray:
        preprocessing = self._preprocessing
        if not isinstance(item, str):
            return preprocessing.prepare(_with_channels(item, preprocessing.channels))
        decoded = read_image(item, preprocessing.for_prediction())
        if problem := preprocessing.range_problem(decoded.levels.brightest):
            raise UnreadableError(problem)
        self._levels.append(decoded.levels)
        return preprocessing.prepare(decoded.pixels)


def _items(images: object, preprocessing: Preprocessing) -> Iterator[str | np.ndarray]:
    """Yields each image as a path or an array, from folders, batches and nested lists."""
    bounds = preprocessing.pixel_range
    if isinstance(images, (str, os.PathLike)):
        yield from _files_at(os.path.expanduser(images))
    elif isinstance(images, Image.Image):  # It may have a palette.
        is_deep = images.mode.startswith(("I", "F"))
        yield _narrowed(images, preprocessing) if is_deep else np.asarray(as_shown(images))
    elif hasattr(images, "shape") and np.asarray(images).dtype.kind in "buif":
        yield from _arrays(np.asarray(images), preprocessing.channels, bounds)
    elif hasattr(images, "__iter__") and not isinstance(images, bytes):
        for inner in images:
            yield from _items(inner, preprocessing)
    else:
        raise UserError(f"Expected paths or NumPy arrays of images, not {type(images).__name__}.")


def _narrowed(image: Image.Image, preprocessing: Preprocessing) -> np.ndarray:
    values = np.asarray(image)
    brightest = levels_of(values).brightest
    if problem := preprocessing.range_problem(brightest):
        raise UserError(f"An image cannot be used: {problem}.")
    return to_8_bits(values, preprocessing.range_for(brightest, values.dtype.kind == "f"))


def _arrays(array: np.ndarray, channels: int, bounds: PixelRange | None) -> list[np.ndarray]:
    if bounds and array.dtype != np.uint8:
        if _is_scaled(array) and bounds[1] > 255:
            raise _out_of_range(array, bounds)
        array = to_8_bits(array, bounds)
    if _is_scaled(array) or not 0 <= array.min(initial=0) <= array.max(initial=0) <= 255:
        raise _out_of_range(array, (0, 255))
    is_grey_batch = array.ndim == 3 and array.shape[-1] > _MOST_CHANNELS
    if is_grey_batch and channels > 1 and len(array) in (channels, _MOST_CHANNELS):
        raise UserError(
            f"An array of shape {array.shape} seems to have its channels first. Put them last, "
            f"with transpose(1, 2, 0). If it is {len(array)} grey images, add an axis: [..., None]."
        )
    images = list(array) if array.ndim == 4 or is_grey_batch else [array]
    for image in images[:1]:
        if image.shape[2:] not in ((), (1,), (3,)) or image.ndim < 2 or not image.size:
            raise UserError(
                "An image must have the shape (height, width) or (height, width, 1 or 3), not "
                f"{image.shape}."
            )
    return images


def _is_scaled(array: np.ndarray) -> bool:
    """Whether the pixels seem to have been divided by their white."""
    return array.dtype.kind in "bf" and 0 < array.max(initial=0) <= 1


def _out_of_range(array: np.ndarray, bounds: PixelRange) -> UserError:
    low, high = bounds
    return UserError(
        f"Pixels must run from {low:g} to {high:g}, but these run from {array.min():g} to "
        f"{array.max():g}. The model normalizes them itself."
    )


def _with_channels(image: np.ndarray, channels: int) -> np.ndarray:
    pixels = np.atleast_3d(image)
    if pixels.shape[-1] > channels:
        pixels = np.rint(pixels @ np.divide(LUMA, 2**16))[..., None]
    return np.broadcast_to(pixels, (*pixels.shape[:2], channels))


def _files_at(source: str) -> Iterator[str]:
    if not os.path.exists(source):
        raise UserError(f"There is no image or folder {source}.")
    if not os.path.isdir(source):
        yield source
        return
    with reading_files():
        tree = Tree(source)
    for line in skipped_lines(collections.Counter(tree.skipped.values())):
        log.warning("%s: %s", source, line)
    found = tree.images()
    if not found:
        raise UserError(f"{source} holds no images.")
    yield from found
