"""CIFAR-10 and CIFAR-100, in their official binary layout."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Sequence

from ipu_train.data.sources.base import Source, numbered_classes
from ipu_train.data.sources.downloadable import Downloadable
from ipu_train.errors import UserError
from ipu_train.lazy import np

CIFAR10_FILES = (*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin")
CIFAR100_FILES = ("train.bin", "test.bin")
_HOME = "https://www.cs.toronto.edu/~kriz"
_PIXELS = 3 * 32 * 32
_TRAIN_PER_TEST_IMAGE = 5
_OFFICIAL_TEST_IMAGES = 10_000


def read(paths: Sequence[Path], label_bytes: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Reads the training and the test examples. The last path holds the latter."""
    files = [_records(path, label_bytes) for path in paths]
    # The format has no header, so a file cut between two records shows only beside the others.
    official = [_OFFICIAL_TEST_IMAGES] * len(files)
    official[0] *= _TRAIN_PER_TEST_IMAGE // (len(files) - 1)
    if any(len(records) == count for records, count in zip(files, official)):
        for path, records, count in zip(paths, files, official):
            if len(records) < count:
                raise _truncated(path, f"it has {len(records):,} of {count:,} images")
    examples = []
    for records in (np.concatenate(files[:-1]), files[-1]):
        planes = records[:, label_bytes:].reshape(-1, 3, 32, 32)
        # A transposed copy would go three bytes at a time.
        images = np.stack([planes[:, channel] for channel in range(3)], axis=-1)
        # CIFAR-100 gives the coarse label first, then the fine one.
        examples.append((images, records[:, label_bytes - 1]))
    return examples


def _records(path: Path, label_bytes: int) -> np.ndarray:
    data, length = np.fromfile(path, np.uint8), label_bytes + _PIXELS
    if not len(data) or len(data) % length:
        raise _truncated(path, f"its {len(data):,} bytes are not whole records of {length:,}")
    return data.reshape(-1, length)


def _truncated(path: Path, evidence: str) -> UserError:
    return UserError(f"{path} is truncated: {evidence}. Replace it with a whole copy.")


def _source(files: Downloadable) -> Source:
    augmentation = {"crop-padding": 4, "flip": True}
    sizes = (_TRAIN_PER_TEST_IMAGE * _OFFICIAL_TEST_IMAGES, _OFFICIAL_TEST_IMAGES)
    return Source(files.load, (32, 32, 3), files.classes, sizes, "per_image", None, augmentation)


CIFAR10 = Downloadable(
    partial(read, label_bytes=1),
    CIFAR10_FILES,
    folders=("cifar-10-batches-bin", "cifar10"),
    classes="airplane automobile bird cat deer dog frog horse ship truck".split(),
    channels=3,
    md5_by_url={f"{_HOME}/cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"},
    class_names_file="batches.meta.txt",
    pickled_names=("data_batch_1", "test_batch", "cifar-10-python.tar.gz"),
)
CIFAR100 = Downloadable(
    partial(read, label_bytes=2),
    CIFAR100_FILES,
    folders=("cifar-100-binary", "cifar100"),
    classes=numbered_classes(100),
    channels=3,
    md5_by_url={f"{_HOME}/cifar-100-binary.tar.gz": "03b5dce01913d631647c71ecec9e9cb8"},
    class_names_file="fine_label_names.txt",
    pickled_names=("meta", "cifar-100-python.tar.gz"),
)
SOURCES = {"cifar10": _source(CIFAR10), "cifar100": _source(CIFAR100)}
