"""The public names that need Keras. Loading any one registers all our classes with it."""

from __future__ import annotations

import os
from typing import Any

from ipu_train.compat import keras
from ipu_train.compat.common import require_tensorflow
from ipu_train.normalization.batch_norm import BatchNormIPU
from ipu_train.optimizers.l2 import add_l2_regularization
from ipu_train.optimizers.wrappers import (
    add_bn_moving_vars_updates_to_optimizer,
    add_gradient_accumulation_to_optimizer,
    add_loss_scaling_to_optimizer,
    prepare,
    wrap_optimizer,
)
from ipu_train.training.recalibration import recalibrate

_ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
if _ON_TENSORFLOW:
    from ipu_train.model.architecture import build_model
    from ipu_train.model.layers.noise import NoiseInjector, NoiseMultiplier
    from ipu_train.model.layers.spiking import LIF
    from ipu_train.normalization.td_batch_norm import TdBatchNorm
    from ipu_train.optimizers.penalties import Confidence, L1L2Avg
    from ipu_train.optimizers.public_optimizers import AddSignClip, LARSIpuOptimizer, PowerSignClip
    from ipu_train.optimizers.schedules import LookupSchedule
    from ipu_train.rewrites.deferred import defer_batch_norm
    from ipu_train.rewrites.stock import to_stock_batch_norm
    from ipu_train.rewrites.weight_files import exchange_files_with_stock


def __getattr__(name: str) -> Any:
    if not name.startswith("_"):
        require_tensorflow(f"ipu_train.{name}")
    raise AttributeError(name)


def load_model(path: str | os.PathLike[str], **kwargs: Any) -> keras.Model:
    """Loads a Keras file that holds this library's layers or optimizers.

    Args:
        path: A file that `model.save` wrote.
        **kwargs: Those of `keras.models.load_model`, such as `compile` and `custom_objects`.

    Example:
        model = ipu_train.load_model("model.keras")
    """
    model = keras.models.load_model(os.fspath(path), **kwargs)
    if _ON_TENSORFLOW:
        exchange_files_with_stock(model)
    return model
