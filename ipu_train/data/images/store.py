"""The pixels of a folder's images, decoded once and kept in a temporary file."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import threading
import weakref
from typing import Sequence

import numpy as np

from ipu_train.data.images.formats import UnreadableError
from ipu_train.data.images.pictures import Picture, read_picture
from ipu_train.data.images.pixel_range import PixelRange
from ipu_train.data.preprocessing import reduced
from ipu_train.data.splits import Split
from ipu_train.lazy import tf
from ipu_train.runs.data_record import Contents

MAX_CACHE_BYTES = 8 << 30
CHANGED_SINCE_CHECK = "has changed since the run checked it"


class PictureStore:
    """Past the file's budget, images are decoded again on each use. The pixels are the same."""

    def __init__(self, paths: Sequence[str], input_size: int) -> None:
        self.paths = paths
        self._input_size = input_size
        self._cache = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (lives as long as we do)
        weakref.finalize(self, self._cache.close)
        self._places: list[tuple[int, int, int] | None] = [None] * len(paths)
        self._budget = min(MAX_CACHE_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 4)
        self._used = 0
        self._lock = threading.Lock()

    def offer(self, index: int, picture: Picture) -> None:
        """Keeps an image that was just checked, unless it has to wait for the pixel range."""
        if np.isnan(picture.facts.levels.least) and self._used < self._budget:
            self._keep(index, picture.pixels)

    def read(self, index: int, digest: int, pixel_range: PixelRange | None) -> np.ndarray:
        place = self._places[index]
        if place:
            offset, height, width = place
            data = os.pread(self._cache.fileno(), height * width * 3, offset)
            return np.frombuffer(data, np.uint8).reshape(height, width, 3)
        with contextlib.suppress(UnreadableError):
            picture = read_picture(self.paths[index], self._input_size, 3, pixel_range)
            if picture.facts.digest == digest:
                return self._keep(index, picture.pixels)
        raise UnreadableError(f"{self.paths[index]} {CHANGED_SINCE_CHECK}")

    def _keep(self, index: int, pixels: np.ndarray) -> np.ndarray:
        if min(pixels.shape[:2]) > 2 * self._input_size:
            with tf.device("CPU:0"):
                pixels = reduced(tf.constant(pixels), self._input_size).numpy()
        with self._lock:
            offset = self._used
            self._used += pixels.size
        if offset + pixels.size <= self._budget:
            with contextlib.suppress(OSError):
                if os.pwrite(self._cache.fileno(), pixels.tobytes(), offset) == pixels.size:
                    self._places[index] = offset, pixels.shape[0], pixels.shape[1]
        return pixels


class FolderSplit(Split):
    """The images of `store` at `indices`. `facts` has their rows of `scanning.FACTS`."""

    contents: Contents

    def __init__(
        self, store: PictureStore, indices: np.ndarray, labels: np.ndarray, facts: np.ndarray
    ) -> None:
        self.size = len(indices)
        self.facts = facts
        self.contents = Contents.of(facts["digest"], facts["pixel_digest"], labels)
        self._store = store
        self._indices = indices

    @property
    def levels(self) -> np.ndarray:
        return self.facts["levels"]

    @property
    def sizes(self) -> np.ndarray:
        return self.facts["size"]

    def name(self, index: int) -> str:
        return self._store.paths[self._indices[index]]

    def subset(self, indices: np.ndarray) -> FolderSplit:
        labels = self.contents.labels[indices]
        return FolderSplit(self._store, self._indices[indices], labels, self.facts[indices])

    def decode(self, index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        picture, label = tf.numpy_function(self._read, [index], [tf.uint8, tf.int32])
        return tf.ensure_shape(picture, [None, None, 3]), tf.ensure_shape(label, [])

    def _read(self, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        digest = int(self.contents.digests[index])
        pixels = self._store.read(int(self._indices[index]), digest, self.pixel_range)
        return pixels, self.contents.labels[index]
