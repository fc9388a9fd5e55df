"""Cuts the embedded sample from Fashion-MNIST: the first images of each class, in their order.

python -m scripts.cut_fashion_mnist_sample FOLDER_OF_THE_FOUR_GZ_FILES
"""

from __future__ import annotations

import gzip
import struct
import sys
from pathlib import Path

import numpy as np

from ipu_train.data.sources import mnist

SAMPLE = Path(mnist.__file__).parents[1] / "fashion_mnist_sample"
IMAGES_PER_CLASS = (600, 100)


def write_idx(path: Path, values: np.ndarray) -> None:
    header = struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape)
    path.write_bytes(gzip.compress(header + values.tobytes(), mtime=0))


def main(source: Path) -> None:
    names = [f"{name}.gz" for name in mnist.FILES]
    for pair, count in zip((names[:2], names[2:]), IMAGES_PER_CLASS):
        images, labels = mnist.read_pair(*(source / name for name in pair))
        chosen = np.sort(np.concatenate([np.flatnonzero(labels == c)[:count] for c in range(10)]))
        write_idx(SAMPLE / pair[0], images[chosen, ..., 0])
        write_idx(SAMPLE / pair[1], labels[chosen])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
