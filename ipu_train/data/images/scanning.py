"""Reading each image to learn its `Facts`, and remembering those while the file is unchanged."""

from __future__ import annotations

import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Callable, Sequence

import numpy as np
import PIL
from tqdm import tqdm

from ipu_train.cpu import usable_cores
from ipu_train.data.images.formats import UnreadableError
from ipu_train.data.images.pictures import Picture, least_side, read_picture
from ipu_train.data.images.pixel_range import Levels
from ipu_train.errors import RunError
from ipu_train.files import cache_folder, replacing
from ipu_train.runs.data_record import digest

# The fields of `Facts`, and then what identifies the file as it was read. A stamp of 0 is none.
FACTS = np.dtype(
    [
        ("digest", "u8"),
        ("pixel_digest", "u8"),
        ("size", "i4", 2),
        ("levels", "f8", len(Levels._fields)),
        ("format_1_read_it", "?"),
        ("stamp", "u8"),
    ]
)
_CHUNK = 32
_KEPT_FOLDERS = 64
# A file that is written again this soon may get the same time of change.
_CLOCK_TICK_NS = 20_000_000


def scan(
    root: str,
    paths: Sequence[str],
    input_size: int,
    on_read: Callable[[int, Picture], None] = lambda *_: None,
) -> tuple[np.ndarray, dict[str, str]]:
    """A row of `FACTS` for each path, and the problem of each file that cannot be read.

    `on_read` gets the images that had to be decoded, by their index and on several threads.
    """
    cache = _Cache(root, least_side(input_size))
    facts, problems = np.zeros(len(paths), FACTS), {}
    facts["stamp"] = [_stamp(path, root) for path in paths]
    unknown = cache.fill(facts).tolist()

    def read(indices: Sequence[int]) -> int:
        for index in indices:
            try:
                picture = read_picture(paths[index], input_size)
                facts[index] = (*picture.facts, facts["stamp"][index])
                on_read(index, picture)
            except UnreadableError as error:
                problems[index], facts["stamp"][index] = str(error), 0
        return len(indices)

    if unknown:
        bar = tqdm(desc="Checking images", total=len(unknown), leave=False, disable=None)
        cores = usable_cores()
        chunks = [unknown[start : start + _CHUNK] for start in range(0, len(unknown), _CHUNK)]
        with bar, ThreadPoolExecutor(cores) as pool:
            # A few at a time, so that Ctrl-C need not wait for the rest.
            for start in range(0, len(chunks), 4 * cores):
                bar.update(sum(pool.map(read, chunks[start : start + 4 * cores])))
        cache.save(facts)
    return facts, {paths[index]: problems[index] for index in sorted(problems)}


def _stamp(path: str, root: str) -> int:
    try:
        status = os.stat(path)
    except OSError:
        return 0
    if 0 <= time.time_ns() - status.st_ctime_ns < _CLOCK_TICK_NS:
        return 0
    numbers = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return digest([os.fsencode(path[len(root) :]), b"/%d %d %d %d" % numbers])


class _Cache:
    """A file for each folder, which stays that folder's if it is renamed. Losing it costs time."""

    def __init__(self, root: str, side: int) -> None:
        status = os.stat(root)
        key = digest([repr((status.st_dev, status.st_ino, side, PIL.__version__, FACTS)).encode()])
        self._path: Path | None = None
        self._known = np.zeros(0, FACTS)
        with contextlib.suppress(Exception):  # A damaged archive fails in any of a dozen ways.
            self._path = cache_folder() / "images" / f"{key:016x}.npz"
            with self._path.open("rb") as file:
                self._known = np.load(file, allow_pickle=False)["facts"].astype(FACTS)

    def fill(self, facts: np.ndarray) -> np.ndarray:
        """Completes the rows whose stamps it knows, and gives the indices of the others."""
        if not len(self._known):
            return np.arange(len(facts))
        ordered = self._known[np.argsort(self._known["stamp"])]
        found = ordered[np.searchsorted(ordered["stamp"], facts["stamp"]) % len(ordered)]
        is_known = found["stamp"] == facts["stamp"]
        facts[is_known] = found[is_known]
        return np.flatnonzero(~is_known)

    def save(self, facts: np.ndarray) -> None:
        others = self._known[~np.isin(self._known["stamp"], facts["stamp"])]
        # Another split's rows stay, and those of changed files drop off the end in time.
        kept = np.concatenate([facts[facts["stamp"] != 0], others[: 20 * len(facts)]])
        if self._path is None:
            return
        with contextlib.suppress(OSError, RunError):
            with replacing(self._path) as partial, partial.open("wb") as file:
                np.savez(file, facts=kept)
            by_age = sorted(self._path.parent.glob("?" * 16 + ".npz"), key=os.path.getmtime)
            for path in by_age[:-_KEPT_FOLDERS]:
                path.unlink()
