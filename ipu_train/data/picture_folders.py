"""Reading pictures from a folder for each class."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import shutil
import tempfile
import unicodedata
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Dict, Iterator, List, Sequence

import numpy as np
import tensorflow as tf
from tqdm import tqdm

from ipu_train.cpu import usable_cores
from ipu_train.data.pictures import (
    UnreadableError,
    find_pictures,
    read_picture,
    report_unreadable,
    visible_entries,
)
from ipu_train.data.preprocessing import reduced
from ipu_train.data.sources.base import Request, no_test_split
from ipu_train.data.splits import ImageData, Split
from ipu_train.errors import UserError

log = logging.getLogger(__name__)

MAX_CACHE_BYTES = 8 << 30
_VALIDATION_NAMES = ("val", "validation", "valid", "test")
_SCAN_CHUNK = 64

FilesByClass = Dict[str, List[str]]


class PictureStore:
    """Decodes each picture once, to prove it readable, and keeps the pixels in a temporary file.

    Past the file's budget, pictures are decoded again on each use. The pixels are the same.
    """

    def __init__(self, paths: Sequence[str], input_size: int) -> None:
        self.paths = paths
        self.problems: dict[str, str] = {}
        self._input_size = input_size
        self._cache = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (lives as long as we do)
        weakref.finalize(self, self._cache.close)
        self._places = np.zeros((len(paths), 3), np.int64)  # Offset, height and width.
        budget = min(MAX_CACHE_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 4)
        used = 0
        decoded = tqdm(
            self._decode_all(), "Checking pictures", len(paths), leave=False, disable=None
        )
        for index, pixels in enumerate(decoded):
            if isinstance(pixels, UnreadableError):
                self.problems[paths[index]] = str(pixels)
            elif used + pixels.size <= budget:
                with contextlib.suppress(OSError):
                    if os.pwrite(self._cache.fileno(), pixels.tobytes(), used) == pixels.size:
                        self._places[index] = used, *pixels.shape[:2]
                        used += pixels.size

    def read(self, index: int) -> np.ndarray:
        offset, height, width = map(int, self._places[index])
        if not height:
            return self._decode(self.paths[index])
        data = os.pread(self._cache.fileno(), height * width * 3, offset)
        return np.frombuffer(data, np.uint8).reshape(height, width, 3)

    def _decode(self, path: str) -> np.ndarray:
        pixels = read_picture(path, self._input_size)
        if min(pixels.shape[:2]) <= 2 * self._input_size:
            return pixels
        with tf.device("CPU:0"):
            return reduced(tf.constant(pixels), self._input_size).numpy()

    def _decode_all(self) -> Iterator[np.ndarray | UnreadableError]:
        def attempt(path: str) -> np.ndarray | UnreadableError:
            try:
                return self._decode(path)
            except UnreadableError as error:
                return error

        with ThreadPoolExecutor(usable_cores()) as pool:
            for start in range(0, len(self.paths), _SCAN_CHUNK):
                yield from pool.map(attempt, self.paths[start : start + _SCAN_CHUNK])


class FolderSplit(Split):
    def __init__(self, store: PictureStore, examples: Sequence[tuple[int, int]]) -> None:
        self.size = len(examples)
        self._store = store
        self._examples = np.array(examples, np.int32)

    def decode(self, index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        picture, label = tf.numpy_function(self._read, [index], [tf.uint8, tf.int32])
        return tf.ensure_shape(picture, [None, None, 3]), tf.ensure_shape(label, [])

    def _read(self, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        picture, label = self._examples[index]
        return self._store.read(picture), label


def load_folder(request: Request) -> ImageData:
    root, known_classes = request.root, request.known_classes
    train_folder, validation_folder = _split_folders(request)
    if not request.holds_out and not validation_folder:
        log.info("Scoring every picture in %s, which is not the folder that was trained on.", root)
        validation_folder = train_folder
    if known_classes is not None and validation_folder:
        train_folder = None
    train = _files_by_class(train_folder) if train_folder else {}
    validation = _files_by_class(validation_folder) if validation_folder else {}
    classes = sorted(train) if known_classes is None else list(known_classes)
    if len(classes) < 2:
        raise UserError(
            f"{train_folder} has pictures of {len(classes)} class(es). --dataset folder needs two "
            "or more, each in a folder named after its class."
        )
    for name in sorted({*train, *validation} - set(classes)):
        raise UserError(
            f"{root}: there is no class {name} to train on. Rename or remove its folder."
        )

    paths = [path for files in (train, validation) for name in files for path in files[name]]
    store = PictureStore(paths, request.input_size)
    report_unreadable(store.problems, request.skip_unreadable)
    readable = {path: index for index, path in enumerate(paths) if path not in store.problems}
    train_examples, validation_examples = [], []
    for label, name in enumerate(classes):
        kept, held_out = (
            [p for p in x.get(name, ()) if p in readable] for x in (train, validation)
        )
        if known_classes is None and not kept:
            raise UserError(f"{train_folder}: class {name} has no readable picture.")
        if not validation_folder:
            kept, held_out = _held_out(kept, root, request.validation_share, request.seed)
        train_examples += [(readable[path], label) for path in kept]
        validation_examples += [(readable[path], label) for path in held_out]
    return ImageData(
        FolderSplit(store, train_examples), FolderSplit(store, validation_examples), classes
    )


def _split_folders(request: Request) -> tuple[Path | None, Path | None]:
    root, needs_training = request.root, request.known_classes is None
    if not root.is_dir():
        raise UserError(f"dataset-path {root} is not a folder. It should hold a folder per class.")
    folders = {x.name.lower(): Path(x.path) for x in visible_entries(root) if x.is_dir()}
    if request.split == "test":
        if "test" not in folders or not _has_subfolders(folders["test"]):
            raise no_test_split(request)
        return None, folders["test"]
    train = folders.get("train") or folders.get("training")
    validation = next((folders[name] for name in _VALIDATION_NAMES if name in folders), None)
    # "train" is also a class of vehicles: a split is a folder of folders.
    if train and _has_subfolders(train):
        return train, validation
    if validation and _has_subfolders(validation) and not needs_training:
        return None, validation
    return root, None


def _has_subfolders(folder: Path) -> bool:
    return any(entry.is_dir() for entry in visible_entries(folder))


def _files_by_class(folder: Path) -> FilesByClass:
    classes: FilesByClass = {}
    for entry in visible_entries(folder):
        files = list(find_pictures(Path(entry.path))) if entry.is_dir() else []
        if files:
            # macOS stores accents apart from their letters.
            classes.setdefault(unicodedata.normalize("NFC", entry.name), []).extend(files)
        elif entry.is_dir():
            log.warning("%s holds no pictures, so it is not a class.", entry.path)
    if not classes:
        raise UserError(f"{folder} holds no pictures in class folders, such as {folder}/cat/1.jpg.")
    return classes


def _held_out(files: list[str], root: Path, share: float, seed: int) -> tuple[list[str], list[str]]:
    """Splits one class by a hash of the names, which moving the data set does not change."""

    def rank(path: str) -> bytes:
        return hashlib.sha256(os.fsencode(f"{seed}/{os.path.relpath(path, root)}")).digest()

    count = min(max(round(share * len(files)), int(share > 0)), max(len(files) - 1, 0))
    ranked = sorted(files, key=rank)
    return sorted(ranked[count:]), sorted(ranked[:count])
