"""Reading text as people save it, and writing a file whole or not at all."""

from __future__ import annotations

import codecs
import contextlib
import logging
import os
import re
import shutil
import sys
from pathlib import Path
from typing import Callable, Iterator, Mapping

from ipu_train.errors import RunError, UserError
from ipu_train.logs import printable

log = logging.getLogger(__name__)

_PARTIAL = ".partial-"
_HARMLESS_BYTES = 64 << 20
_MOST_COMPRESSION = 20
_FORMULA = re.compile(r"(?![+-]\d+(?:\.\d+)?\Z)(?:[+@\t\n-]|\s*=)")
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
# With more to choose from, a few accents in Windows-1252 pass for another alphabet.
_ENCODINGS = "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp1252 cp1251 cp932".split()


def decode_text(data: bytes, source: object) -> str:
    """Returns the text of a file in any common encoding, and logs a guess."""
    text, guess = decode(data)
    if guess:
        log.info("%s is read as %s, by a guess.", source, guess)
    return text


def decode(data: bytes, encoding: str | None = None) -> tuple[str, str | None]:
    """Returns a file's text, and the name of its encoding if that is only a guess.

    A byte order mark goes before the given `encoding`, which may be meant for other files.
    """
    if encoding and not data.startswith(_BYTE_ORDER_MARKS):
        return data.decode(encoding, "replace"), None
    if b"\0" not in data:  # UTF-16 may be valid UTF-8 too.
        with contextlib.suppress(UnicodeDecodeError):
            return data.decode("utf-8-sig"), None
    name = _encoding_of(data) or "utf-8"
    guess = None if name.lower().startswith("utf") else name
    try:
        return data.decode(name, "replace"), guess
    except LookupError:  # cchardet names a few code pages that Python lacks.
        return data.decode("utf-8", "replace"), guess


def _encoding_of(data: bytes) -> str | None:
    if sys.version_info < (3, 11):  # chardet 7 needs a newer Python.
        import cchardet

        return cchardet.detect(data)["encoding"]
    import chardet

    return chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)["encoding"]


def as_cell(text: str) -> str:
    """Escapes text for a CSV file, so that neither a spreadsheet nor a terminal obeys it."""
    shown = printable(text)
    return f"'{shown}" if _FORMULA.match(shown) else shown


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


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(data)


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
