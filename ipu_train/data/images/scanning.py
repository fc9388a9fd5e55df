"""Decoding each image once to learn its facts, which are remembered while the file is unchanged."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from pathlib import Path
from typing import Callable, NamedTuple, Sequence

import numpy as np
import PIL
from tqdm import tqdm

from ipu_train.cpu import usable_cores
from ipu_train.data.images import descriptors
from ipu_train.data.images.decoding import read_image
from ipu_train.data.images.formats import UnreadableError
from ipu_train.data.images.pixel_range import Levels
from ipu_train.data.images.workers import mapped
from ipu_train.data.preprocessing import Preprocessing
from ipu_train.digests import digest
from ipu_train.errors import RunError
from ipu_train.files import cache_folder, replacing

#: An image file's digests, size and descriptors, and its stamp when it was read.
FACTS = np.dtype(
    [
        ("digest", "u8"),
        ("pixel_digest", "u8"),
        ("size", "i4", 2),
        ("levels", "f8", len(Levels._fields)),
        ("kind", "S8"),
        ("time", "i8"),
        *descriptors.FIELDS,
        ("stamp", "u8"),
    ]
)
_OF_THE_IMAGE = ("digest", "pixel_digest", "size", "levels", "kind", "time")
# Below this many files, starting processes costs more than it saves.
_MANY_FILES = 2_000
_MOST_IN_CHUNK = 64
_KEPT_FOLDERS = 64
# A file that is written again this soon may get the same time of change.
_CLOCK_TICK_NS = 20_000_000


class _Scanned(NamedTuple):
    """Some files' facts, with their `pixels` and `problems` by their place among them."""

    facts: np.ndarray
    pixels: dict[int, np.ndarray]
    problems: dict[int, str]


def scan(
    root: str,
    paths: Sequence[str],
    preprocessing: Preprocessing,
    resizes: bool = False,
    keep: Callable[[int, np.ndarray], object] | None = None,
) -> tuple[np.ndarray, dict[str, str]]:
    """Gives a row of `FACTS` for each path, and the problem of each file that cannot be read.

    `keep` gets the index and pixels of each image that is decoded, unless it needs a pixel range.
    `resizes` is as for `read_image`.
    """
    cache = _Cache(root, preprocessing)
    facts = np.zeros(len(paths), FACTS)
    problems: dict[str, str] = {}
    facts["stamp"] = stamps = np.array([_stamp(path, root) for path in paths], "u8")
    unknown = cache.fill(facts)
    cores = usable_cores()
    if not len(unknown):
        return facts, {}
    size = min(len(unknown) // (16 * cores) + 1, _MOST_IN_CHUNK)
    chunks = np.split(unknown, range(size, len(unknown), size))
    read = functools.partial(_read, preprocessing, resizes, keep is not None)
    tasks = ([paths[index] for index in chunk] for chunk in chunks)
    results = mapped(read, tasks, cores, in_processes=cores > 1 and len(unknown) > _MANY_FILES)
    bar = tqdm(desc="Checking images", total=len(unknown), leave=False, disable=None)
    with bar, contextlib.closing(results):
        for chunk, scanned in zip(chunks, results):
            scanned.facts["stamp"] = stamps[chunk]
            scanned.facts["stamp"][list(scanned.problems)] = 0
            facts[chunk] = scanned.facts
            problems.update((paths[chunk[x]], text) for x, text in scanned.problems.items())
            for place, pixels in scanned.pixels.items():
                assert keep
                keep(chunk[place], pixels)
            bar.update(len(chunk))
    cache.save(facts)
    return facts, problems


def _read(
    preprocessing: Preprocessing, resizes: bool, with_pixels: bool, paths: Sequence[str]
) -> _Scanned:
    scanned = _Scanned(np.zeros(len(paths), FACTS), {}, {})
    previews = np.zeros((len(paths), *descriptors.PREVIEW_SHAPE), np.uint8)
    for place, path in enumerate(paths):
        try:
            decoded = read_image(path, preprocessing, resizes, stretches=True)
        except UnreadableError as error:
            scanned.problems[place] = str(error)
            continue
        row = scanned.facts[place]
        for name in _OF_THE_IMAGE:
            row[name] = getattr(decoded, name)
        previews[place] = descriptors.preview_of(decoded.image)
        if with_pixels and np.isnan(decoded.levels.least):
            scanned.pixels[place] = decoded.pixels
    for name, values in descriptors.describe(previews).items():
        scanned.facts[name] = values
    return scanned


def _stamp(path: str, root: str) -> int:
    """Gives a number that changes whenever the file does, or 0 if that cannot be told."""
    try:
        status = os.stat(path)
    except OSError:
        return 0
    if 0 <= time.time_ns() - status.st_ctime_ns < _CLOCK_TICK_NS:
        return 0
    numbers = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return digest([os.fsencode(path[len(root) :]), b"/%d %d %d %d" % numbers])


class _Cache:
    """Keeps a folder's facts in a file between runs, also if the folder is renamed."""

    def __init__(self, root: str, preprocessing: Preprocessing) -> None:
        status = os.stat(root)
        identity = status.st_dev, status.st_ino, preprocessing, PIL.__version__, FACTS
        key = digest([repr(identity).encode()])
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
