"""TFRecord files: ImageNet's shards, streamed, and TensorFlow Datasets' small sets, in memory."""

from __future__ import annotations

import array
import os
import struct
from pathlib import Path
from typing import Sequence

import numpy as np
import tensorflow as tf

from ipu_train.data.images.base import Images
from ipu_train.data.preprocessing import Preprocessing
from ipu_train.errors import UserError

# A record is its length and a checksum, its bytes, and another checksum.
_HEADER = struct.Struct("<QI")
_FOOTER_BYTES = 4


class ImageNetShards(Images):
    """Reads records by offset, so that the order is a true shuffle and a run resumes anywhere.

    `counts` are those of each shard's records.
    """

    def __init__(self, paths: Sequence[Path], num_classes: int) -> None:
        self._num_classes = num_classes
        checksums = array.array("Q")
        offsets = [np.array(_record_offsets(path, checksums)[:-1]) for path in paths]
        super().__init__(np.array(checksums, "u8"))
        self.counts = counts = [len(x) for x in offsets]
        with tf.device("CPU:0"):
            self._paths = tf.constant([os.fsencode(path) for path in paths], tf.string)
            self._shards = tf.constant(np.repeat(np.arange(len(paths)), counts))
            self._offsets = tf.constant(np.concatenate([np.zeros(0, np.int64), *offsets]))
        for path, first in zip(paths, np.cumsum([0, *counts])):
            try:
                self._read(tf.constant(first))
            except tf.errors.OpError:
                raise UserError(
                    f"{path} is not an ImageNet shard: each record needs an image in "
                    f"image/encoded and an image/class/label from 1 to {num_classes}."
                ) from None

    def decode(
        self, row: tf.Tensor, target: tf.Tensor, preprocessing: Preprocessing
    ) -> tuple[tf.Tensor, tf.Tensor]:
        return self._read(row)

    def _read(self, index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        path = tf.gather(self._paths, tf.gather(self._shards, index))
        record = _record_at(path, tf.gather(self._offsets, index))
        image, label = _parse(record, "image/encoded", "image/class/label", channels=3)
        in_range = (label >= 1) & (label <= self._num_classes)
        check = tf.debugging.Assert(in_range, ["image/class/label counts from 1, but is", label])
        with tf.control_dependencies([check]):
            return image, label - 1


def _record_at(path: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
    """Reads one record in TensorFlow, so that the threads do not wait for Python's lock."""
    if not hasattr(tf.raw_ops, "TFRecordDatasetV2"):  # TensorFlow 2.6 cannot start at an offset.
        return tf.ensure_shape(tf.numpy_function(_read_in_python, [path, offset], tf.string), [])
    records = tf.raw_ops.TFRecordDatasetV2(
        filenames=path, compression_type="", buffer_size=0, byte_offsets=offset
    )
    dataset = tf.data.experimental.from_variant(records, tf.TensorSpec([], tf.string))
    return dataset.take(1).get_single_element()


def _read_in_python(path: np.ndarray | bytes, offset: int) -> np.ndarray:
    with open(np.asarray(path).item(), "rb") as file:
        file.seek(offset)
        length, _ = _HEADER.unpack(file.read(_HEADER.size))
        # As an object, since NumPy's own strings lose trailing zero bytes.
        return np.array(file.read(length), object)


def find_tfds(root: Path, name: str) -> list[list[Path]] | None:
    """Finds the training and test shards of the newest version, in `root` or below it."""
    versions = [root, *sorted(root.glob("[0-9]*"))[::-1], *sorted(root.glob(f"{name}/*"))[::-1]]
    for folder in versions:
        shards = [sorted(folder.glob(f"{name}-{split}.tfrecord*")) for split in ("train", "test")]
        if all(shards):
            return shards
    return None


def read_tfds(paths: Sequence[Path], channels: int) -> tuple[np.ndarray, np.ndarray]:
    batches = []
    for path in paths:
        _record_offsets(path, array.array("Q"))
        examples = tf.data.TFRecordDataset(str(path)).map(
            lambda record: _parse(record, "image", "label", channels), tf.data.AUTOTUNE
        )
        try:
            batches += list(examples.batch(4096).as_numpy_iterator())
        except tf.errors.OpError:
            raise UserError(
                f"{path} is damaged, or lacks `image` and `label`. Replace it."
            ) from None
    images, labels = zip(*batches)
    return np.concatenate(images), np.concatenate(labels)


def _parse(
    record: tf.Tensor, image_key: str, label_key: str, channels: int
) -> tuple[tf.Tensor, tf.Tensor]:
    features = {
        image_key: tf.io.FixedLenFeature([], tf.string),
        label_key: tf.io.FixedLenFeature([], tf.int64),
    }
    example = tf.io.parse_single_example(record, features)
    image = tf.io.decode_image(example[image_key], channels, expand_animations=False)
    return tf.ensure_shape(image, [None, None, channels]), tf.cast(example[label_key], tf.int32)


def _record_offsets(path: Path, checksums: array.array[int]) -> array.array[int]:
    """Lists where each record starts, and then where the file ends.

    Each record's length and checksum go to `checksums`, and identify it without reading it.
    """
    offsets = array.array("q", [0])
    size = path.stat().st_size
    with path.open("rb", buffering=0) as file:
        while offsets[-1] + _HEADER.size <= size:
            length, _ = _HEADER.unpack(file.read(_HEADER.size))
            offsets.append(offsets[-1] + _HEADER.size + min(length, size) + _FOOTER_BYTES)
            file.seek(offsets[-1] - _FOOTER_BYTES)
            footer = file.read(_FOOTER_BYTES)
            checksums.append(length % 2**32 << 32 | int.from_bytes(footer, "little"))
    if offsets[-1] != size or not size:
        raise UserError(
            f"{path} is truncated, or not a TFRecord file. Replace it with a whole copy."
        )
    return offsets
