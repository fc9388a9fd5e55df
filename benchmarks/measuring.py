"""Running a fresh process for each measurement."""

from __future__ import annotations

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, Mapping, Sequence

from ipu_train.files import cache_folder

ROOT = Path(__file__).resolve().parents[1]
#: PyTorch may be installed in another environment than TensorFlow.
PEER_PYTHON = os.environ.get("PEER_PYTHON", sys.executable)
#: By default glibc returns large blocks to the system, and PyTorch faults them in on every step.
PYTORCH_AT_ITS_BEST = {
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "MALLOC_TRIM_THRESHOLD_": str(2**33),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


@dataclass(frozen=True)
class Measured:
    output: str
    seconds: float
    peak_mib: float


def run_python(arguments: Sequence[str], **environment: str) -> Measured:
    return _run(sys.executable, arguments, environment)


def run_peer(arguments: Sequence[str]) -> Measured:
    return _run(PEER_PYTHON, arguments, PYTORCH_AT_ITS_BEST)


def fresh_cache(scratch: str | Path) -> dict[str, str]:
    """Gives the environment for a cache that has the compiled kernels and no features."""
    own = Path(scratch, "cache", "ipu-train")
    own.mkdir(parents=True)
    for library in cache_folder().glob("kernels-*"):
        shutil.copy(library, own)
    hub = os.environ.get("HF_HOME", str(cache_folder().parent / "huggingface"))
    return {"XDG_CACHE_HOME": str(own.parent), "HF_HOME": hub}


def _run(python: str, arguments: Sequence[str], environment: Mapping[str, str]) -> Measured:
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(
            [python, *arguments],
            cwd=ROOT,
            env={**os.environ, **environment},
            stdout=output,
            stderr=errors,
        )
        _, process.returncode, usage = os.wait4(process.pid, 0)
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.exit(f"{' '.join(arguments)} failed:\n{errors.read()}")
        # Linux reports the peak in KiB.
        return Measured(output.read(), time.perf_counter() - start, usage.ru_maxrss / 1024)


def checkout(commit: str, scratch: Path) -> Path:
    """Unpacks the program as it was at a commit. Gives the folder that has its `train.py`."""
    command = ["git", "archive", commit, "ipu_train", "configs", "train.py"]
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(command, cwd=ROOT))) as files:
        files.extractall(scratch / commit)
    return scratch / commit


def train(
    run_dir: Path, program: Path = ROOT, /, **options: Any
) -> tuple[Measured, dict[str, Any]]:
    """One epoch of the `program` on the CPU, without validation. Returns its summary too."""
    fixed = {
        "device": "cpu",
        "seed": 1,
        "num_epochs": 1,
        "validation": False,
        "recalibrate_batches": 0,
    }
    flags = [
        f"--{name}={value}" for name, value in {**fixed, **options, "run_dir": run_dir}.items()
    ]
    measured = run_python([str(program / "train.py"), *flags])
    return measured, json.loads((run_dir / "summary.json").read_text())


def spread(values: Sequence[float], form: str = ".2f") -> str:
    """The median and the range, for a table's cell."""
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"
