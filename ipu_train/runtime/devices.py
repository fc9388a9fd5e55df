"""Choosing the device and the precision, and opening a runtime on them."""

from __future__ import annotations

import importlib
import logging

import tensorflow as tf

from ipu_train.compat import keras_api
from ipu_train.cpu import has_bfloat16
from ipu_train.errors import UserError
from ipu_train.runtime.base import Devices, Runtime
from ipu_train.runtime.portable.runtime import PortableRuntime
from ipu_train.runtime.settings import RuntimeSettings

log = logging.getLogger(__name__)

_PRECISIONS = {
    "32.32": "float32",
    "bf16.32": "bfloat16 arithmetic, float32 weights",
    "16.32": "float16 arithmetic, float32 weights",
    "16.16": "float16",
}

_FIRST_BFLOAT16_GPU = (8, 0)


class NoSdkError(UserError):
    pass


def open_runtime(settings: RuntimeSettings) -> Runtime:
    """Opens a runtime for inference alone."""
    return open_devices(settings, trains=False).runtime(settings.batch)


def open_devices(settings: RuntimeSettings, trains: bool = True) -> Devices:
    """Attaches to the device that is asked for, or to the best one, and decides the precision."""
    devices = _open_ipu(settings) if settings.device in ("auto", "ipu", "ipu-model") else None
    devices = devices or _open_portable(settings, trains)
    decided = devices.settings
    meaning = _PRECISIONS[decided.precision]
    if not decided.on_ipu and decided.numerics.computes_in_float16:
        meaning = f"emulated {meaning}"
    log.info("Device: %s. Precision: %s (%s).", decided.device, decided.precision, meaning)
    return devices


def ipu_settings(settings: RuntimeSettings) -> RuntimeSettings:
    """Decides the device and the precision for IPUs. Raises `NoSdkError` without the SDK."""
    try:
        importlib.import_module("tensorflow.python.ipu")
    except ImportError:
        asked = "--compile-only" if settings.device == "auto" else f"--device {settings.device}"
        raise NoSdkError(
            f"{asked} needs Graphcore's Poplar SDK 3.4: enable it, and install its tensorflow and "
            "keras wheels on Python 3.8. To emulate the recipe here, use --device cpu."
        ) from None
    if settings.precision == "bf16.32":
        raise UserError("An IPU has no bfloat16: use --precision 16.32, or --device cpu or gpu.")
    device = "ipu-model" if settings.device == "ipu-model" else "ipu"
    if settings.precision != "auto":
        return settings.decided(device)
    if device == "ipu-model":
        return settings.decided(device, precision="32.32")
    dynamic = not settings.numerics.loss_scaling
    return settings.decided(device, precision="16.32", auto_loss_scaling=dynamic)


def _open_ipu(settings: RuntimeSettings) -> Devices | None:
    required = settings.device != "auto" or settings.poplar.compile_only
    try:
        settings = ipu_settings(settings)
    except NoSdkError:
        if required:
            raise
        return None
    from ipu_train.runtime.ipu.config import NoIpuError
    from ipu_train.runtime.ipu.runtime import IpuRuntime

    try:
        return IpuRuntime.attach(settings)
    except NoIpuError:
        if required:
            raise
        log.info("The Poplar SDK is installed, but no IPU is attached.")
        return None


def _open_portable(settings: RuntimeSettings, trains: bool) -> Devices:
    gpus = tf.config.get_visible_devices("GPU")
    if settings.device == "gpu" and not gpus:
        raise UserError(
            "--device gpu: TensorFlow sees no GPU. Install NVIDIA's driver and the cuda extra "
            '(pip install ".[cuda]" in the checkout), or use --device cpu.'
        )
    if settings.poplar.compile_only:
        raise UserError("--compile-only compiles for IPUs: use it with --device ipu.")
    on_gpu = bool(gpus) and settings.device != "cpu"
    precision = settings.precision if trains else "32.32"  # As `PortableRuntime.infer` computes.
    if precision == "bf16.32" and not keras_api.TRAINS_IN_BFLOAT16:
        raise UserError("TensorFlow 2.6 cannot train in bfloat16: use --precision 32.32 or auto.")
    if precision == "auto":
        if on_gpu:
            details = tf.config.experimental.get_device_details(gpus[0])
            native = details.get("compute_capability", (0, 0)) >= _FIRST_BFLOAT16_GPU
        else:
            native = has_bfloat16()
        precision = "bf16.32" if native and keras_api.TRAINS_IN_BFLOAT16 else "32.32"
    return PortableRuntime.attach(settings.decided("gpu" if on_gpu else "cpu", precision=precision))
