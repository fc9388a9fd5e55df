"""Reading text as people save it, and writing a file whole or not at all."""

from __future__ import annotations

import contextlib
import math
import os
import re
from pathlib import Path
from typing import Callable, Iterator

import charset_normalizer

from ipu_train.errors import RunError

_PARTIAL = ".partial-"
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


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ipu-train")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a name to write to, and moves that file over `path` once it is on the disk."""
    partial = path.with_name(f"{_PARTIAL}{os.getpid()}-{path.name}")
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
        if match and is_ours(match[1]) and path.is_file():
            path.unlink()
