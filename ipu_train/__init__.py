"""Training image classifiers, with numbers that stay right however a batch is cut."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from ipu_train.version import __version__ as __version__  # isort: skip (it checks Python first)
from ipu_train.batch_config import BatchConfig
from ipu_train.errors import RunError, UserError
from ipu_train.registration import register_on_demand as _register_on_demand

if TYPE_CHECKING:
    from ipu_train._library import (
        LIF,
        AddSignClip,
        BatchNormIPU,
        Confidence,
        L1L2Avg,
        LARSIpuOptimizer,
        LookupSchedule,
        NoiseInjector,
        NoiseMultiplier,
        PowerSignClip,
        TdBatchNorm,
        add_bn_moving_vars_updates_to_optimizer,
        add_gradient_accumulation_to_optimizer,
        add_l2_regularization,
        add_loss_scaling_to_optimizer,
        build_model,
        defer_batch_norm,
        load_model,
        prepare,
        recalibrate,
        to_stock_batch_norm,
        wrap_optimizer,
    )
    from ipu_train.api.export import Export, load_export
    from ipu_train.api.run import Run, load_run
    from ipu_train.api.training import train

__all__ = [
    "LIF",
    "AddSignClip",
    "BatchConfig",
    "BatchNormIPU",
    "Confidence",
    "Export",
    "L1L2Avg",
    "LARSIpuOptimizer",
    "LookupSchedule",
    "NoiseInjector",
    "NoiseMultiplier",
    "PowerSignClip",
    "Run",
    "RunError",
    "TdBatchNorm",
    "UserError",
    "add_bn_moving_vars_updates_to_optimizer",
    "add_gradient_accumulation_to_optimizer",
    "add_l2_regularization",
    "add_loss_scaling_to_optimizer",
    "build_model",
    "defer_batch_norm",
    "load_export",
    "load_model",
    "load_run",
    "prepare",
    "recalibrate",
    "to_stock_batch_norm",
    "train",
    "wrap_optimizer",
]

_API = {
    "Export": "export",
    "load_export": "export",
    "Run": "run",
    "load_run": "run",
    "train": "training",
}

_register_on_demand()


def __getattr__(name: str) -> object:
    # Keras takes seconds to load, which `--help` and `--dry-run` should not pay.
    if name in _API:
        return getattr(importlib.import_module(f"ipu_train.api.{_API[name]}"), name)
    if name in __all__:
        return getattr(importlib.import_module("ipu_train._library"), name)
    raise AttributeError(f"module 'ipu_train' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
