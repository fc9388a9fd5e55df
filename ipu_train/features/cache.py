"""Keeping features outside the run, by the content of the network and of each image."""

from __future__ import annotations

import contextlib
import logging
import os
from pathlib import Path
from typing import Iterator

import numpy as np

from ipu_train.digests import digest
from ipu_train.errors import RunError
from ipu_train.files import cache_folder, write_bytes
from ipu_train.runs.formats import ARCHIVE_ERRORS, as_archive

log = logging.getLogger(__name__)

MAX_CACHE_BYTES = 2 << 30


class FeatureCache:
    """One network's rows of numbers, by the digests of images.

    Each file has some images' rows and is written whole, so runs can share the cache without a
    lock. Nothing depends on it: a file that is damaged or cannot be written is only a miss.
    """

    def __init__(self, network: int) -> None:
        self._folder = cache_folder() / "features"
        self._prefix = f"{network:016x}"
        self._is_writable = True

    def read(self, digests: np.ndarray) -> dict[int, np.ndarray]:
        """Gives the rows that it has of these images, by their digests."""
        wanted = set(digests.tolist())
        found = {}
        for path in self._folder.glob(f"{self._prefix}-*.npz"):
            with contextlib.suppress(*ARCHIVE_ERRORS), np.load(path) as file:
                own = file["digests"].tolist()
                if not wanted.isdisjoint(own):
                    found.update({x: row for x, row in zip(own, file["rows"]) if x in wanted})
                    os.utime(path)
        return found

    def write(self, digests: np.ndarray, rows: np.ndarray) -> None:
        if not (self._is_writable and len(digests)):
            return
        path = self._folder / f"{self._prefix}-{digest([digests.tobytes()]):016x}.npz"
        try:
            write_bytes(path, as_archive({"digests": digests, "rows": rows}))
        except RunError:
            log.info("The features are not cached, since %s cannot be written.", self._folder)
            self._is_writable = False

    def trim(self) -> None:
        """Deletes the files of all networks that were used longest ago, down to the size limit."""
        total = 0
        for _, size, path in sorted(self._files(), reverse=True):
            total += size
            if total > MAX_CACHE_BYTES:
                with contextlib.suppress(OSError):
                    path.unlink()

    def _files(self) -> Iterator[tuple[int, int, Path]]:
        for path in self._folder.glob("*.npz"):
            with contextlib.suppress(OSError):
                status = path.stat()
                yield status.st_mtime_ns, status.st_size, path
