"""Starting TensorFlow on this machine. Importing this does not load it."""

from __future__ import annotations

import gc
import importlib
import os
import shlex
import sys

from ipu_train.config.recipes import Given, Overrides
from ipu_train.cpu import has_bfloat16
from ipu_train.kernels import build
from ipu_train.logs import silenced_stderr
from ipu_train.runtime.onednn import TrainedShapes, choose_kernels
from ipu_train.runtime.settings import RuntimeSettings


def poprun_options() -> Overrides:
    """The replicas that `poprun` has started. They override a recipe's, but not a flag."""
    try:
        import popdist
    except ImportError:
        return {}
    if not popdist.isPopdistEnvSet():
        return {}
    return {"num-replicas": Given(str(popdist.getNumTotalReplicas()), "poprun")}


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
    if settings is not None:
        _add_poplar_flags(settings, synthetic_data)
        if settings.device in ("auto", "cpu") and build.wanted(settings.cpu_kernels):
            build.in_background("float32")
            if settings.precision == "bf16.32" or (settings.precision == "auto" and has_bfloat16()):
                build.in_background("bfloat16")
        if settings.deterministic:
            os.environ["TF_DETERMINISTIC_OPS"] = "1"
    if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") == "0" or "tensorflow" in sys.modules:
        return
    # Some lines are written before that setting is read, straight to the file descriptor.
    with silenced_stderr():
        # Loading makes a million objects, all of which stay: searching them for garbage takes
        # seconds, now and again while a graph is traced.
        gc.disable()
        try:
            importlib.import_module("tensorflow").get_logger().setLevel("ERROR")
        finally:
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
