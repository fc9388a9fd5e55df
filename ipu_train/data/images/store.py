"""The images of a folder, decoded once and kept in a temporary file."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import shutil
import tempfile
import threading
import weakref
from dataclasses import replace
from typing import Hashable, Sequence

import numpy as np

from ipu_train.data.images.base import Images
from ipu_train.data.images.decoding import read_image
from ipu_train.data.images.formats import UnreadableError
from ipu_train.data.images.scanning import scan
from ipu_train.data.preprocessing import Preprocessing
from ipu_train.lazy import tf

MAX_CACHE_BYTES = 8 << 30
CHANGED_SINCE_CHECK = "has changed since the run checked it"


class FolderImages(Images):
    """Scans image files, and then gives their pixels: from a cache, or past its budget, anew.

    `resizes` is as for `read_image`. Without `keeps_pixels`, the scan only checks the files.

    Attributes:
        facts: A row of `scanning.FACTS` for each path.
        problems: Why each file that cannot be read cannot, by its path.
    """

    def __init__(
        self,
        root: str,
        paths: Sequence[str],
        preprocessing: Preprocessing,
        resizes: bool = False,
        keeps_pixels: bool = True,
    ) -> None:
        self.root = root
        self.paths = paths
        self.resizes = resizes
        self._cache = _PixelCache()
        preprocessing = replace(preprocessing, pixel_range=None)
        keep = functools.partial(self._keep, preprocessing) if keeps_pixels else None
        self.facts, self.problems = scan(root, paths, preprocessing, resizes, keep)
        self._is_deep = ~np.isnan(self.facts["levels"][:, 0])
        super().__init__(self.facts["digest"].copy(), self.facts["pixel_digest"].copy())

    def name(self, row: int) -> str:
        return self.paths[row]

    def levels(self, rows: np.ndarray) -> np.ndarray:
        return self.facts["levels"][rows]

    def decode(
        self, row: tf.Tensor, target: tf.Tensor, preprocessing: Preprocessing
    ) -> tuple[tf.Tensor, tf.Tensor]:
        without_range = replace(preprocessing, pixel_range=None)

        def read(row: np.ndarray) -> np.ndarray:
            return self.read(int(row), preprocessing if self._is_deep[row] else without_range)

        pixels = tf.numpy_function(read, [row], tf.uint8)
        return tf.ensure_shape(pixels, [None, None, 3]), target

    def read(self, row: int, preprocessing: Preprocessing) -> np.ndarray:
        pixels = self._cache.get((preprocessing, row))
        if pixels is not None:
            return pixels
        with contextlib.suppress(UnreadableError):
            decoded = read_image(self.paths[row], preprocessing, self.resizes)
            if decoded.digest == int(self.digests[row]):
                return self._keep(preprocessing, row, decoded.pixels)
        raise UnreadableError(f"{self.paths[row]} {CHANGED_SINCE_CHECK}")

    def _keep(self, preprocessing: Preprocessing, row: int, pixels: np.ndarray) -> np.ndarray:
        pixels = preprocessing.for_cache(pixels)
        self._cache.put((preprocessing, int(row)), pixels)
        return pixels


class _PixelCache:
    """Arrays of bytes in a temporary file, for as long as it has room."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (lives as long as we do)
        weakref.finalize(self, self._file.close)
        self._places: dict[Hashable, tuple[int, tuple[int, ...]]] = {}
        self._budget = min(MAX_CACHE_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 4)
        self._lock = threading.Lock()

    def put(self, key: Hashable, pixels: np.ndarray) -> None:
        with self._lock, contextlib.suppress(OSError):
            offset = self._file.seek(0, os.SEEK_END)
            fits = offset + pixels.size <= self._budget
            if fits and self._file.write(pixels.tobytes()) == pixels.size:
                self._places[key] = offset, pixels.shape

    def get(self, key: Hashable) -> np.ndarray | None:
        if key not in self._places:
            return None
        offset, shape = self._places[key]
        with self._lock:
            self._file.seek(offset)
            return np.frombuffer(self._file.read(math.prod(shape)), np.uint8).reshape(shape)
