"""Compiling the kernels for this CPU, once. Importing this does not load TensorFlow."""

from __future__ import annotations

import atexit
import contextlib
import functools
import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Iterator, Sequence

from ipu_train.cpu import cpu_flags, has_fast_bfloat16_vectors
from ipu_train.errors import RunError
from ipu_train.files import cache_folder, replacing

_SOURCES = Path(__file__).parent
_FLAGS = ("-std=c++17", "-O2", "-march=native", "-ffp-contract=fast", "-fopenmp")
_FLAGS_OF_A_LIBRARY = ("-fPIC", "-fvisibility=hidden")
_FLAGS_BY_DTYPE = {"float32": (), "bfloat16": ("-DBFLOAT16",)}
# The ops register themselves, so the library exports nothing that could clash with another's.
_NO_EXPORTS = "{ local: *; };"
_C_API = "tensorflow/c/kernels.h"
_FRAMEWORK = "libtensorflow_framework.so.2"

_cache_is_read_only = threading.Event()


class BuildError(Exception):
    """Says why there are no native kernels here."""


class NotApplicableError(BuildError):
    """There is nothing that the user could mend."""


def wanted(choice: str) -> bool:
    """Whether the option `cpu-kernels` asks for ours."""
    # Python 3.8 means Graphcore's build of TensorFlow, which the kernels have never run in.
    return choice == "native" or (choice == "auto" and sys.version_info >= (3, 9))


@functools.lru_cache(maxsize=None)
def in_background(dtype: str) -> Future[Path]:
    """Starts `library` once, so that it can compile while TensorFlow loads."""
    return ThreadPoolExecutor(1).submit(library, dtype)


@contextlib.contextmanager
def leaving_the_cache_alone() -> Iterator[None]:
    """Kernels that the cache lacks are compiled into a temporary folder."""
    _cache_is_read_only.set()
    try:
        yield
    finally:
        _cache_is_read_only.clear()


def library(dtype: str = "float32", extra_flags: Sequence[str] = ()) -> Path:
    """The compiled kernels for activations of this type, from the cache if they are there."""
    compiler = _compiler()
    headers = _tensorflow_headers()
    wide = ["-mprefer-vector-width=512"] if "avx512f" in cpu_flags() else []
    flags = [*_FLAGS, *_FLAGS_OF_A_LIBRARY, *wide, *_FLAGS_BY_DTYPE[dtype], *extra_flags]
    if dtype == "bfloat16" and has_fast_bfloat16_vectors():
        flags.append("-DBFLOAT16_PRODUCTS")
    flags.append(f"-I{headers}")
    # Machines of several kinds may share one home.
    version = _run([*compiler, "--version"])
    digest = hashlib.sha256(repr((compiler, version, flags, sorted(cpu_flags()))).encode())
    for source in (headers / _C_API, _SOURCES / "ops.cc", *sorted(_SOURCES.glob("*.h"))):
        digest.update(source.read_bytes())
    name = f"kernels-{digest.hexdigest()[:16]}.so"
    with contextlib.suppress(RunError, RuntimeError):  # No home, or none that we may write to.
        if not _cache_is_read_only.is_set() or _is_whole(cache_folder() / name):
            return _compiled(compiler, flags, cache_folder() / name)
    try:
        scratch = tempfile.mkdtemp()
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        return _compiled(compiler, flags, Path(scratch, name))
    except (OSError, RunError):
        raise BuildError("neither the cache nor a temporary folder can be written to") from None


def _compiler() -> list[str]:
    if sys.platform != "linux":
        raise NotApplicableError("they are written for Linux")
    try:
        compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    except ValueError as error:
        raise BuildError(f"CXX is not a command ({error})") from None
    if not shutil.which(compiler[0]):
        raise BuildError(f"there is no C++ compiler {compiler[0]}; install g++, or name one in CXX")
    return compiler


def _tensorflow_headers() -> Path:
    spec = importlib.util.find_spec("tensorflow")
    headers = Path(spec.origin).with_name("include") if spec and spec.origin else None
    if headers is None or not (headers / _C_API).is_file():
        raise BuildError("this TensorFlow comes without its headers")
    return headers


def _compiled(compiler: Sequence[str], flags: Sequence[str], path: Path) -> Path:
    if not _is_whole(path):
        with replacing(path) as partial, tempfile.TemporaryDirectory() as scratch:
            partial.touch()
            # The linker takes longer to read TensorFlow's library than the compiler takes in all.
            # An empty one of the same name records the dependency just as well.
            stand_in = str(Path(scratch, _FRAMEWORK))
            empty = ["-xc", os.devnull, f"-Wl,-soname,{_FRAMEWORK}"]
            _run([*compiler, "-shared", *empty, "-o", stand_in])
            exports = Path(scratch, "exports")
            exports.write_text(_NO_EXPORTS)
            linking = ["-Xlinker", f"--version-script={exports}", "-Wl,--no-as-needed", stand_in]
            source = str(_SOURCES / "ops.cc")
            _run([*compiler, *flags, "-shared", source, *linking, "-o", str(partial)])
            code = partial.read_bytes()
            partial.write_bytes(code + hashlib.sha256(code).digest())
    return path


def _is_whole(path: Path) -> bool:
    """Whether the library ends in its own checksum. Loading a damaged one would crash."""
    try:
        data = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(data[:-32]).digest() == data[-32:]


def _run(command: Sequence[str]) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"{command[0]} does not start ({error.strerror})") from None
    if result.returncode:
        lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
        reason = next((line for line in lines if "error" in line), lines[-1])
        raise BuildError(f"{command[0]} failed with {reason}")
    return result.stdout
