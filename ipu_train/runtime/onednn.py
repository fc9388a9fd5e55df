"""Whether TensorFlow is to use oneDNN's kernels, which it decides as it loads.

They are about twice as fast as its own. But for a few shapes oneDNN has only a reference
convolution, which is a hundred times slower.
"""

from __future__ import annotations

import math
import os
import sys

from ipu_train.config.settings import Settings
from ipu_train.cpu import cpu_flags

_SWITCH = "TF_ENABLE_ONEDNN_OPTS"


def choose_kernels(settings: Settings | None = None) -> None:
    """For training by `settings`, or else for inference. The user's own choice stands."""
    trained = settings if settings and settings.training else None
    # TensorFlow's default asks for more than AVX2, which lacks kernels for the smallest maps.
    avx2_will_do = "avx2" in cpu_flags() and not (trained and _smallest_feature_map(trained) < 3)
    if trained and _convolves_lone_images(trained):
        os.environ.setdefault(_SWITCH, "0")
    # Python 3.8 means the SDK's TensorFlow 2.6, which can crash with oneDNN.
    elif avx2_will_do and sys.version_info >= (3, 9):
        os.environ.setdefault(_SWITCH, "1")


def cpu_has_bfloat16() -> bool:
    return os.environ.get(_SWITCH) != "0" and bool({"avx512_bf16", "amx_bf16"} & cpu_flags())


def _convolves_lone_images(settings: Settings) -> bool:
    images = settings.micro_batch_size * settings.dbn_replica_group_size
    return images == 1 and settings.precision != "bf16.32"


def _smallest_feature_map(settings: Settings) -> int:
    from ipu_train.data.catalog import CATALOG  # Loads NumPy, which --help need not wait for.

    halvings = {"toy": 1, "cifar": 2}.get(settings.model_name.partition("_")[0], 5)
    if settings.model_name == "spiking_resnet":
        widths = (settings.spiking_params or {}).get("widths")
        halvings = len(widths) if widths else 3
    return math.ceil((settings.image_size or CATALOG[settings.dataset].shape[0]) / 2**halvings)
