"""The classifier for images of the training size, in operations that converters know."""

from __future__ import annotations

import contextlib
from typing import Iterator, Sequence

import tensorflow as tf

from ipu_train.compat import keras
from ipu_train.data.preprocessing import Preprocessing, whole_pixels
from ipu_train.data.resizing import Taps, taps_of
from ipu_train.errors import UserError
from ipu_train.model.architecture import Architecture
from ipu_train.results.export.saved_model import module_of
from ipu_train.results.export.serving import named_outputs


def traced(architecture: Architecture, served: keras.Model) -> tf.Module:
    """Gives a module whose `serve` goes from `images` to the outputs of a `served_model`."""
    taps = resizing_taps(architecture.preprocessing)
    spec = tf.TensorSpec([None, *architecture.input_shape], tf.float32, "images")

    @tf.function(input_signature=[spec], autograph=False)
    def serve(images: tf.Tensor) -> dict[str, tf.Tensor]:
        with _inlining_functions():
            return named_outputs(architecture.task, served(resized(images, taps), training=False))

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


def resizing_taps(preprocessing: Preprocessing) -> list[Taps]:
    """Gives the taps of both axes, if `Preprocessing` changes an image of the input size at all."""
    sizes = preprocessing.height, preprocessing.width
    if not preprocessing.prepared_share:
        return []
    side = int(whole_pixels(tf.cast(min(sizes), tf.float32) * preprocessing.prepared_share))
    return [_taps(side, size) for size in sizes if sizes != (side, side)]


def resized(images: tf.Tensor, taps_by_axis: Sequence[Taps]) -> tf.Tensor:
    for axis, taps in enumerate(taps_by_axis, 1):
        shape = (-1, 1, 1)[: 4 - axis]
        first, *rest = (tf.gather(images, i, axis=axis) * w.reshape(shape) for i, w in taps)
        images = sum(rest, first)
    return tf.clip_by_value(tf.round(images), 0, 255) if taps_by_axis else images


def _taps(side: int, size: int) -> Taps:
    """Gives the terms of resizing the middle `side` of `size` pixels to `size`."""
    return [(indices + (size - side) // 2, weights) for indices, weights in taps_of(side, size)]
