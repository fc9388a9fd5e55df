"""Classifying picture files and arrays with a trained model."""

from __future__ import annotations

import collections
import csv
import itertools
import logging
import math
import os
from dataclasses import replace
from typing import Any, Iterator, Sequence, TextIO

import numpy as np
import tensorflow as tf
from PIL import Image

from ipu_train.data.discovery.walking import Tree
from ipu_train.data.images.formats import UnreadableError
from ipu_train.data.images.pictures import as_shown, read_picture, report_unreadable
from ipu_train.data.images.pixel_range import PixelRange, to_8_bits, warn_of_lost_levels
from ipu_train.data.overview import left_aside_lines
from ipu_train.errors import UserError, reading_files
from ipu_train.files import as_cell
from ipu_train.results.trained_model import TrainedModel
from ipu_train.runtime.portable.inference import Inference
from ipu_train.tasks import Task

log = logging.getLogger(__name__)

_BATCH = 8
# As Pillow turns colour into grey.
_LUMA = (0.299, 0.587, 0.114)


class Predictor:
    """Gives the task's answers, or if it `embeds`, the features that the head takes."""

    def __init__(
        self,
        trained: TrainedModel,
        cpu_kernels: str = "auto",
        embeds: bool = False,
        fastest: bool = False,
    ) -> None:
        self._architecture = replace(trained.architecture, gives_features=embeds)
        self._embeds = embeds
        self.task = trained.architecture.task
        self._inference = Inference(self._architecture, trained.weights, cpu_kernels, fastest)
        self._width = math.prod(self._inference.model.output.shape[1:])

    def predict(
        self, pictures: object, skip_unreadable: bool = False
    ) -> tuple[list[Any], np.ndarray]:
        """Classifies pictures. Gives the paths and arrays that it used, and a row for each."""
        channels, bounds = self._architecture.input_shape[-1], self._architecture.pixel_range
        items, classified, problems, levels = list(_items(pictures, bounds)), [], {}, []

        decoded_as = self._architecture.preprocessing.for_prediction()

        def prepared() -> Iterator[tf.Tensor]:
            for item in items:
                if isinstance(item, str):
                    try:
                        picture = read_picture(item, decoded_as)
                    except UnreadableError as error:
                        problems[item] = str(error)
                        continue
                    pixels = picture.pixels
                    levels.append(picture.levels)
                else:
                    pixels = _pixels(item, channels)
                classified.append(item)
                if skip_unreadable or not problems:
                    yield tf.cast(self._architecture.preprocessing(tf.constant(pixels)), tf.float32)

        rows = [np.zeros((0, self._width), np.float32)]
        for (outputs,) in self._inference.over(_batched(prepared())):
            outputs = outputs.reshape(len(outputs), -1)
            rows.append(outputs if self._embeds else self.task.answers(outputs))
        report_unreadable(problems, skip_unreadable)
        warn_of_lost_levels(np.array(levels), bounds)
        return classified, np.concatenate(rows)


def write_csv(
    output: TextIO,
    paths: Sequence[str],
    answers: np.ndarray,
    task: Task,
    classes: Sequence[str],
    top_k: int,
) -> None:
    """Writes the task's rows for each image."""
    writer = csv.writer(output)
    writer.writerow(["path", *task.csv_header(classes)])
    for path, own in zip(paths, answers):
        for row in task.csv_rows(own, classes, top_k):
            cells = (as_cell(x) if isinstance(x, str) else task.format_number(x) for x in row)
            writer.writerow([as_cell(path), *cells])


def _batched(images: Iterator[tf.Tensor]) -> Iterator[tuple[tf.Tensor]]:
    while batch := list(itertools.islice(images, _BATCH)):
        yield (tf.stack(batch),)


def _items(pictures: object, bounds: PixelRange | None) -> Iterator[str | np.ndarray]:
    """Yields each picture as a path or an array, from folders, batches and nested lists."""
    if isinstance(pictures, (str, os.PathLike)):
        yield from _pictures_at(os.path.expanduser(pictures))
    elif isinstance(pictures, Image.Image):  # It may have a palette.
        is_deep = pictures.mode.startswith(("I", "F"))
        yield to_8_bits(np.asarray(pictures), bounds) if is_deep else np.asarray(as_shown(pictures))
    elif hasattr(pictures, "shape") and np.asarray(pictures).dtype.kind in "buif":
        array = np.asarray(pictures)
        if bounds and array.dtype != np.uint8:
            array = to_8_bits(array, bounds)
        _check_range(array)
        is_batch = array.ndim == 4 or (array.ndim == 3 and array.shape[-1] > 4)
        yield from array if is_batch else [array]
    elif hasattr(pictures, "__iter__") and not isinstance(pictures, bytes):
        for inner in pictures:
            yield from _items(inner, bounds)
    else:
        raise UserError(
            f"Expected paths or NumPy arrays of pictures, not {type(pictures).__name__}."
        )


def _check_range(array: np.ndarray) -> None:
    least, most = array.min(initial=0), array.max(initial=0)
    is_scaled = array.dtype.kind in "bf" and 0 < most <= 1
    if is_scaled or not 0 <= least <= most <= 255:
        raise UserError(
            f"Pixels must run from 0 to 255, but these run from {array.min():g} to {most:g}. The "
            "model normalizes them itself."
        )


def _pixels(array: np.ndarray, channels: int) -> np.ndarray:
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.ndim != 3 or pixels.shape[-1] not in (1, 3) or not pixels.size:
        raise UserError(
            f"A picture must have the shape (height, width) or (height, width, 1 or 3), not "
            f"{array.shape}."
        )
    if pixels.shape[-1] > channels:
        pixels = np.rint(pixels @ np.array(_LUMA))[..., None]
    return np.broadcast_to(pixels, (*pixels.shape[:2], channels)).astype(np.float32)


def _pictures_at(source: str) -> Iterator[str]:
    if not os.path.exists(source):
        raise UserError(f"There is no picture or folder {source}.")
    if not os.path.isdir(source):
        yield source
        return
    with reading_files():
        tree = Tree(source)
    for line in left_aside_lines(collections.Counter(tree.left_aside.values())):
        log.warning("%s: %s", source, line)
    found = tree.images()
    if not found:
        raise UserError(f"{source} holds no pictures.")
    yield from found
