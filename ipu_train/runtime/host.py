"""Starting TensorFlow on this machine. Importing this does not load it."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import platform
import shlex
import sys
from importlib import metadata
from pathlib import Path

from ipu_train.config.recipes import Given, Overrides
from ipu_train.cpu import has_bfloat16
from ipu_train.kernels import build
from ipu_train.lazy import tf
from ipu_train.logs import silenced_stderr
from ipu_train.runtime.onednn import TrainedShapes, choose_kernels
from ipu_train.runtime.settings import RuntimeSettings
from ipu_train.version import __version__

_hidden_from_keras: list[str] = []


def software_versions() -> list[str]:
    """Lines for a bug report. Graphcore's wheels carry the SDK's version in their own."""
    packages = []
    for name in ("tensorflow", "tensorflow-cpu", "keras", "ipu-tensorflow-addons", "numpy"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            packages.append(f"{name} {metadata.version(name)}")
    sdk = Path(os.environ.get("POPLAR_SDK_ENABLED", "")).name or "not enabled"
    return [
        f"ipu-train {__version__}, Python {platform.python_version()}, {platform.platform()}",
        ", ".join(packages),
        f"Poplar SDK: {sdk}",
    ]


def has_gpu() -> bool:
    """Whether TensorFlow places work on a GPU in this process. Calling it loads TensorFlow."""
    return bool(tf.config.get_visible_devices("GPU"))


def poprun_options() -> Overrides:
    """The replicas that `poprun` has started. They override a recipe's, but not a flag."""
    try:
        import popdist
    except ImportError:
        return {}
    if not popdist.isPopdistEnvSet():
        return {}
    return {"num-replicas": Given(str(popdist.getNumTotalReplicas()), "poprun")}


def spare_keras_extras() -> None:
    """Makes Keras load without its plots, its audio files and its wrappers for scikit-learn.

    They import Matplotlib and much of SciPy. Only a process that runs nothing but our command
    may do without them.
    """
    _hidden_from_keras.extend(["matplotlib", "scipy.signal", "sklearn"])


def compile_kernels(choice: str, in_bfloat16: bool) -> None:
    """Starts to compile our CPU kernels, if they are wanted, so that TensorFlow loads meanwhile."""
    if build.wanted(choice):
        build.in_background("float32")
        if in_bfloat16:
            build.in_background("bfloat16")


def start_tensorflow(
    settings: RuntimeSettings | None = None,
    trained: TrainedShapes | None = None,
    synthetic_data: str | None = None,
) -> None:
    """Sets what TensorFlow reads only as it loads, and loads it without its start-up chatter."""
    if "tensorflow" not in sys.modules:
        choose_kernels(trained)
    # Otherwise a lane hands each oneDNN kernel to another thread, and waits for it.
    os.environ.setdefault("TF_ONEDNN_THREADPOOL_USE_CALLER_THREAD", "true")
    # Otherwise the first op takes all of every GPU's memory.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    if settings is not None:
        _add_poplar_flags(settings, synthetic_data)
        if settings.device in ("auto", "cpu"):
            is_automatic = settings.precision == "auto" and has_bfloat16()
            compile_kernels(settings.cpu_kernels, is_automatic or settings.precision == "bf16.32")
        if settings.deterministic:
            os.environ["TF_DETERMINISTIC_OPS"] = "1"
    if (
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") != "0"
        and "tensorflow" not in sys.modules
    ):
        _import_quietly()
    # From Ampere on, a GPU would multiply float32 with 10 bits of mantissa.
    tf.config.experimental.enable_tensor_float_32_execution(False)


def _import_quietly() -> None:
    # Some lines are written before that setting is read, straight to the file descriptor.
    with silenced_stderr():
        # Loading makes a million objects, all of which stay: searching them for garbage takes
        # seconds, now and again while a graph is traced.
        gc.disable()
        hidden = [name for name in _hidden_from_keras if name not in sys.modules]
        sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
        try:
            importlib.import_module("tensorflow").get_logger().setLevel("ERROR")
        finally:
            for name in hidden:
                del sys.modules[name]
            gc.freeze()
            gc.enable()


def _add_poplar_flags(settings: RuntimeSettings, synthetic_data: str | None) -> None:
    flags = []
    if settings.device == "ipu-model":
        flags.append("--use_ipu_model")
    if synthetic_data == "ipu":
        flags += ["--use_synthetic_data", "--synthetic_data_initializer=random"]
    if settings.poplar.executable_cache_path:
        folder = os.path.expanduser(settings.poplar.executable_cache_path)
        flags.append(f"--executable_cache_path={shlex.quote(folder)}")
    present = os.environ.get("TF_POPLAR_FLAGS", "")
    flags = [flag for flag in flags if flag not in present]
    if flags and settings.device not in ("cpu", "gpu"):
        os.environ["TF_POPLAR_FLAGS"] = " ".join([present, *flags]).strip()
