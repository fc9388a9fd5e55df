"""MNIST and Fashion-MNIST, in IDX files that are gzipped or not."""

from __future__ import annotations

import gzip
import logging
import math
import struct
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Sequence

from ipu_train.data.discovery.names import TRAIN, VALIDATION
from ipu_train.data.examples import Examples, Provenance
from ipu_train.data.request import DataRequest
from ipu_train.data.sources.base import Source, numbered_classes
from ipu_train.data.sources.downloadable import Downloadable
from ipu_train.data.sources.folder import refuse_own_images
from ipu_train.errors import UserError
from ipu_train.lazy import np

log = logging.getLogger(__name__)

FILES = tuple(
    f"{split}-{kind}-ubyte"
    for split in ("train", "t10k")
    for kind in ("images-idx3", "labels-idx1")
)
_SAMPLE = Path(__file__).parents[1] / "fashion_mnist_sample"
_UNSIGNED_BYTES = b"\0\0\x08"
_GZIP = b"\x1f\x8b"


def read(paths: Sequence[Path]) -> list[tuple[np.ndarray, np.ndarray]]:
    return [read_pair(*paths[:2]), read_pair(*paths[2:])]


def read_pair(images_path: Path, labels_path: Path) -> tuple[np.ndarray, np.ndarray]:
    images = _read(images_path, rank=3)
    labels = _read(labels_path, rank=1)
    if len(images) != len(labels):
        raise UserError(
            f"{images_path} holds {len(images)} images, but {labels_path} holds {len(labels)} "
            "labels. Replace them with a matching pair."
        )
    return images[..., None], labels


def _read(path: Path, rank: int) -> np.ndarray:
    def damaged(problem: str) -> UserError:
        return UserError(f"{path} is {problem}. Replace it with a whole copy.")

    data = path.read_bytes()
    try:
        data = gzip.decompress(data) if data.startswith(_GZIP) else data
    except (EOFError, OSError, zlib.error):
        raise damaged("truncated or damaged") from None
    header = 4 + 4 * rank
    if len(data) < header:
        raise damaged("truncated")
    if not data.startswith(_UNSIGNED_BYTES + bytes([rank])):
        raise damaged(f"not an IDX file of {'images' if rank == 3 else 'labels'}")
    shape = struct.unpack(f">{rank}I", data[4:header])
    expected = header + math.prod(shape)
    if len(data) != expected:
        state = "truncated" if len(data) < expected else "too long"
        raise damaged(f"{state}: it has {len(data):,} bytes, where its header says {expected:,}")
    return np.frombuffer(data, np.uint8, offset=header).reshape(shape)


def _downloads(home: str, *md5s: str) -> dict[str, str]:
    return {f"{home}/{name}.gz": md5 for name, md5 in zip(FILES, md5s)}


def _load_sample(request: DataRequest) -> Examples:
    if request.root.resolve() != Path.cwd() and request.known_classes is None:
        refuse_own_images(request.root, "the embedded sample of Fashion-MNIST")
        log.warning("dataset-path has no effect on %s. Give --dataset too.", request.name)
    examples = FASHION_MNIST.load(replace(request, root=_SAMPLE))
    sources = {TRAIN: "the embedded sample", VALIDATION: "its test images"}
    return replace(examples, provenance=Provenance(sources))


MNIST = Downloadable(
    read,
    FILES,
    folders=("mnist", "MNIST", "MNIST/raw"),
    classes=numbered_classes(10),
    channels=1,
    md5_by_url=_downloads(
        "https://storage.googleapis.com/cvdf-datasets/mnist",
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "d53e105ee54ea40749a09fcbcd1e9432",
        "9fb629c4189551a2d022fa330f9573f3",
        "ec29112dd5afa0611ce80d1b7f02629c",
    ),
)
FASHION_MNIST = replace(
    MNIST,
    folders=("fashion-mnist", "fashion_mnist", "FashionMNIST", "FashionMNIST/raw"),
    classes=[
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ],
    md5_by_url=_downloads(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "25c81989df183df01b3e8a0aad5dffbe",
        "bef4ecab320f06d8554ea6380940ec79",
        "bb300cfdad3c16e7a12a480ee83cd310",
    ),
)
_DIGITS = Source(MNIST.load, (28, 28, 1), MNIST.classes, (60_000, 10_000), "unit")
_FASHION = replace(_DIGITS, load=FASHION_MNIST.load, classes=FASHION_MNIST.classes)
SOURCES = {
    "mnist": _DIGITS,
    "fashion_mnist": _FASHION,
    "fashion_mnist_sample": replace(_FASHION, load=_load_sample, sizes=(6_000, 1_000)),
}
