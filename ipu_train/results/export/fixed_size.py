"""The classifier for images of the training size, in operations that converters know."""

from __future__ import annotations

import contextlib
from typing import Iterator

import numpy as np
import tensorflow as tf

from ipu_train.compat import keras
from ipu_train.data.preprocessing import Preprocessing, whole_pixels
from ipu_train.errors import UserError
from ipu_train.model.architecture import Architecture
from ipu_train.results.export.saved_model import module_of
from ipu_train.rewrites.folded import folded


def traced(architecture: Architecture, trained: keras.Model) -> tf.Module:
    """A module whose `serve` goes from `images` to the task's answers."""
    model, preprocess = folded(trained), _FixedPreprocessing(architecture.preprocessing)
    task = architecture.task
    spec = tf.TensorSpec([None, *architecture.input_shape], tf.float32, "images")

    @tf.function(input_signature=[spec], autograph=False)
    def serve(images: tf.Tensor) -> dict[str, tf.Tensor]:
        with _inlining_functions():
            logits = model(preprocess(images), training=False)
        return {task.answer_name: task.activation(tf.cast(logits, tf.float32))}

    return module_of(serve)


def not_convertible(format_name: str, reason: str) -> UserError:
    return UserError(
        f"This model cannot be converted to {format_name}: {reason}. Name a folder as --output, "
        "for a SavedModel, which has all of TensorFlow's operations."
    )


def first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300].rstrip(".")


@contextlib.contextmanager
def _inlining_functions() -> Iterator[None]:
    """Inlines `tf.function`s, since converters do not enter Keras's for a grouped convolution."""
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)


class _FixedPreprocessing:
    """Gives the very pixels that `Preprocessing` does, where it changes those of the input size.

    Many resized pixels lie halfway between two levels, where the last bit decides the rounding.
    So this takes TensorFlow's own weights and adds in its order, which a matrix product would not.
    """

    def __init__(self, preprocessing: Preprocessing) -> None:
        sizes, self._taps = (preprocessing.height, preprocessing.width), []
        if preprocessing.prepared_share:
            side = int(whole_pixels(tf.cast(min(sizes), tf.float32) * preprocessing.prepared_share))
            self._taps = [_taps(side, size) for size in sizes if sizes != (side, side)]

    def __call__(self, images: tf.Tensor) -> tf.Tensor:
        for axis, taps in enumerate(self._taps, 1):
            shape = (-1, 1, 1)[: 4 - axis]
            first, *rest = (tf.gather(images, i, axis=axis) * w.reshape(shape) for i, w in taps)
            images = sum(rest, first)
        return tf.clip_by_value(tf.round(images), 0, 255) if self._taps else images


def _taps(side: int, size: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """The terms of resizing the middle `side` of `size` pixels to `size`: indices and weights."""
    matrix = tf.image.resize(np.eye(side)[..., None], (size, side), antialias=True).numpy()[..., 0]
    count = np.count_nonzero(matrix, axis=1).max()
    starts = np.minimum((matrix != 0).argmax(axis=1), side - count).astype(np.int32)
    return [
        (starts + tap + (size - side) // 2, matrix[np.arange(size), starts + tap])
        for tap in range(count)
    ]
