"""Whether TensorFlow is to use oneDNN's kernels, which it decides as it loads.

They are about twice as fast as its own. But for a few shapes oneDNN has only a reference
convolution, which is a hundred times slower.
"""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass

from ipu_train.cpu import ONEDNN_SWITCH, cpu_flags


@dataclass(frozen=True)
class TrainedShapes:
    """What the choice depends on. With `lone_images`, a float32 micro-batch holds one image."""

    smallest_feature_map: int
    lone_images: bool


def choose_kernels(trained: TrainedShapes | None = None) -> None:
    """Turns oneDNN on or off, for training or else for inference, unless the user has chosen."""
    # TensorFlow's default asks for more than AVX2, which lacks kernels for the smallest maps.
    avx2_will_do = "avx2" in cpu_flags() and not (trained and trained.smallest_feature_map < 3)
    if trained and trained.lone_images:
        os.environ.setdefault(ONEDNN_SWITCH, "0")
    # Python 3.8 means the SDK's TensorFlow 2.6, which can crash with oneDNN.
    elif avx2_will_do and sys.version_info >= (3, 9):
        os.environ.setdefault(ONEDNN_SWITCH, "1")
