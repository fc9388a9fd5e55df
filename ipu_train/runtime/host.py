"""What this machine offers, and starting TensorFlow on it. Importing this does not load it."""

from __future__ import annotations

import contextlib
import importlib
import math
import os
import shlex
import sys
import tempfile
from pathlib import Path

from ipu_train.config.settings import Settings


def usable_cores() -> int:
    """The cores that this process may run on, within a container's quota."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def cpu_has_bfloat16() -> bool:
    has_kernels = os.environ.get("TF_ENABLE_ONEDNN_OPTS") != "0"
    return has_kernels and bool({"avx512_bf16", "amx_bf16"} & _cpu_flags())


def prefer_onednn() -> None:
    """TensorFlow leaves oneDNN off on CPUs with only AVX2, where it is much the faster too."""
    # Python 3.8 means the SDK's TensorFlow 2.6, which can crash with oneDNN.
    if sys.version_info >= (3, 9) and "avx2" in _cpu_flags():
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")


def start_tensorflow(settings: Settings | None = None) -> None:
    """Sets what TensorFlow reads only as it loads, and loads it without its start-up chatter."""
    prefer_onednn()
    if settings is not None:
        # Otherwise a lane hands each oneDNN kernel to another thread, and waits for it.
        os.environ.setdefault("TF_ONEDNN_THREADPOOL_USE_CALLER_THREAD", "true")
        _add_poplar_flags(settings)
        if settings.deterministic:
            os.environ["TF_DETERMINISTIC_OPS"] = "1"
    if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") == "0" or "tensorflow" in sys.modules:
        return
    # Some lines are written before that setting is read, straight to the file descriptor.
    sys.stderr.flush()
    stderr = os.dup(2)
    with tempfile.TemporaryFile() as chatter:
        os.dup2(chatter.fileno(), 2)
        try:
            importlib.import_module("tensorflow").get_logger().setLevel("ERROR")
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)


def _cpu_flags() -> set[str]:
    with contextlib.suppress(OSError):
        return set(Path("/proc/cpuinfo").read_text().split())
    return set()


def _add_poplar_flags(settings: Settings) -> None:
    flags = []
    if settings.device == "ipu-model":
        flags.append("--use_ipu_model")
    if settings.synthetic_data == "ipu":
        flags += ["--use_synthetic_data", "--synthetic_data_initializer=random"]
    if settings.executable_cache_path:
        folder = os.path.expanduser(settings.executable_cache_path)
        flags.append(f"--executable_cache_path={shlex.quote(folder)}")
    if flags and settings.device not in ("cpu", "gpu"):
        os.environ["TF_POPLAR_FLAGS"] = " ".join(
            [os.environ.get("TF_POPLAR_FLAGS", ""), *flags]
        ).strip()
