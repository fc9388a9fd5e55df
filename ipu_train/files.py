"""Reading text as people save it, and writing a file whole or not at all."""

from __future__ import annotations

import contextlib
import math
import os
import re
import shutil
from pathlib import Path
from typing import Callable, Iterator, Mapping

import charset_normalizer

from ipu_train.errors import RunError, UserError

_PARTIAL = ".partial-"
_HARMLESS_BYTES, _MOST_COMPRESSION = 64 << 20, 20
# Preferred first. cp850 decodes any byte, so a comment in some other code page does no harm.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be", "cp1252", "cp850"]


def decode_text(data: bytes, marks: str) -> str:
    """`marks` are characters of which the right reading has at least one."""
    # The thresholds and `best()` judge a text as prose, and would garble `run-dir: €5`.
    matches = charset_normalizer.from_bytes(
        data,
        cp_isolation=_ENCODINGS,
        threshold=math.inf,
        language_threshold=math.inf,
        preemptive_behaviour=False,
    )
    # Matches are grouped by a hash, which a Latin-1 text shares with its bytes read as UTF-16.
    readings = [each for match in matches for each in (match, *match.submatch)]
    likely = [x for x in readings if "\0" not in str(x) and any(y in str(x) for y in marks)]
    return str(min(likely or readings, key=lambda each: _ENCODINGS.index(each.encoding)))


def check_unpacked_size(name: object, size: int, declared: Mapping[str, int]) -> None:
    """Refuses a file of `size` bytes whose arrays declare far more, before any of them is read."""
    total = sum(declared.values())
    if total > max(_HARMLESS_BYTES, _MOST_COMPRESSION * size):
        raise UserError(
            f"{name} has {size:,} bytes, but the shapes of its arrays come to {total:,}, most of "
            f"all in {max(declared, key=declared.__getitem__)!r}. Trained weights do not shrink "
            "like that: give the file that a run or Keras saved."
        )


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ipu-train")


def partial_name(path: Path) -> Path:
    return path.with_name(f"{_PARTIAL}{os.getpid()}-{path.name}")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a name to write to, and moves that file over `path` once it is on the disk."""
    partial = partial_name(path)
    try:
        with reporting_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def reporting_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror or error}. Earlier files are whole; make room "
            "or fix the permissions, and run the same command again."
        ) from None


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, "utf-8", "replace")


def remove_partial_files(folder: Path, is_ours: Callable[[str], object]) -> None:
    """Clears what a killed process left half written, of files whose names `is_ours` accepts."""
    for path in folder.glob(f"{_PARTIAL}*"):
        match = re.fullmatch(r"\d+-(.+)", path.name[len(_PARTIAL) :])
        if match and is_ours(match[1]):
            remove = shutil.rmtree if path.is_dir() and not path.is_symlink() else os.unlink
            remove(path)
