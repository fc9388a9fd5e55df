"""What this machine's processor offers."""

from __future__ import annotations

import contextlib
import math
import os
import re
from pathlib import Path

ONEDNN_SWITCH = "TF_ENABLE_ONEDNN_OPTS"


def usable_cores() -> int:
    """The cores that this process may run on, within a container's quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def cpu_flags() -> set[str]:
    """Its instruction sets, as Linux names them."""
    with contextlib.suppress(OSError):
        found = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.M)
        return set(found[1].split() if found else ())
    return set()


def has_bfloat16() -> bool:
    """Whether TensorFlow can use bfloat16 instructions here, which it does through oneDNN."""
    return os.environ.get(ONEDNN_SWITCH) != "0" and bool({"avx512_bf16", "amx_bf16"} & cpu_flags())


def has_fast_bfloat16_vectors() -> bool:
    """Whether AVX-512 multiplies bfloat16 twice as fast as float32, as it does on AMD's CPUs.

    On Intel's it is no faster, and AMX is what counts. Only AMD's have SSE4a.
    """
    return {"avx512_bf16", "sse4a"} <= cpu_flags()


def has_spare_adders() -> bool:
    """Whether AVX-512 can add at full speed while it multiplies, as it can on AMD's CPUs."""
    return {"avx512f", "sse4a"} <= cpu_flags()


def has_int8() -> bool:
    """Whether it multiplies four times as many int8 values at once as float32 ones."""
    return "avx512_vnni" in cpu_flags()
