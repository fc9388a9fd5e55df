"""The pixels of a folder's images, decoded once and kept in a temporary file."""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import tempfile
import threading
import weakref
from dataclasses import replace
from typing import Sequence

import numpy as np

from ipu_train.data.images.decoding import Decoding
from ipu_train.data.images.formats import UnreadableError
from ipu_train.data.images.pictures import read_picture
from ipu_train.data.images.pixel_range import PixelRange
from ipu_train.data.preprocessing import reduced
from ipu_train.lazy import tf

MAX_CACHE_BYTES = 8 << 30
CHANGED_SINCE_CHECK = "has changed since the run checked it"


class PictureStore:
    """Gives images' pixels by index: from a temporary file or, past its budget, decoded anew."""

    def __init__(self, paths: Sequence[str], decoding: Decoding) -> None:
        self.paths = paths
        self._decoding = decoding
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (lives as long as we do)
        weakref.finalize(self, self._file.close)
        self._places: dict[int, tuple[int, tuple[int, ...]]] = {}
        self._budget = min(MAX_CACHE_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 4)
        self._lock = threading.Lock()

    def keep(self, index: int, pixels: np.ndarray) -> np.ndarray:
        """Stores an image's pixels if there is room, and gives them as they are stored."""
        size = self._decoding.input_size
        if size and min(pixels.shape[:2]) > 2 * size:  # It was not decoded directly.
            with tf.device("CPU:0"):
                pixels = reduced(tf.constant(pixels), size).numpy()
        with self._lock, contextlib.suppress(OSError):
            offset = self._file.seek(0, os.SEEK_END)
            fits = offset + pixels.size <= self._budget
            if fits and self._file.write(pixels.tobytes()) == pixels.size:
                self._places[int(index)] = offset, pixels.shape
        return pixels

    def narrow_to(self, indices: np.ndarray) -> None:
        """Keeps these images only, and numbers them anew."""
        kept = indices.tolist()
        self.paths = [self.paths[index] for index in kept]
        self._places = {new: self._places[x] for new, x in enumerate(kept) if x in self._places}

    def read(self, index: int, digest: int, pixel_range: PixelRange | None) -> np.ndarray:
        if index in self._places:
            offset, shape = self._places[index]
            with self._lock:
                self._file.seek(offset)
                return np.frombuffer(self._file.read(math.prod(shape)), np.uint8).reshape(shape)
        with contextlib.suppress(UnreadableError):
            decoding = replace(self._decoding, pixel_range=pixel_range)
            picture = read_picture(self.paths[index], decoding)
            if picture.digest == digest:
                return self.keep(index, picture.pixels)
        raise UnreadableError(f"{self.paths[index]} {CHANGED_SINCE_CHECK}")
