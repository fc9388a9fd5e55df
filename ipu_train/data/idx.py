"""The IDX files of MNIST and Fashion-MNIST, gzipped or not."""

from __future__ import annotations

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from ipu_train.errors import UserError

FILES = tuple(
    f"{split}-{kind}-ubyte"
    for split in ("train", "t10k")
    for kind in ("images-idx3", "labels-idx1")
)
_UNSIGNED_BYTES = b"\0\0\x08"
_GZIP = b"\x1f\x8b"


def spellings(name: str) -> list[str]:
    """Browsers and archivers unpack the files, and some turn a dash into a dot."""
    return [stem + gz for stem in (name, name.replace("-idx", ".idx")) for gz in ("", ".gz")]


def read_pair(images_path: Path, labels_path: Path) -> tuple[np.ndarray, np.ndarray]:
    images, labels = _read(images_path, rank=3), _read(labels_path, rank=1)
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
