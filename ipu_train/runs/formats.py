"""The version of the stored format, and the archives that it uses. `legacy/` opens older ones."""

from __future__ import annotations

import io
import zipfile
from typing import Mapping

from ipu_train.errors import UserError
from ipu_train.lazy import np

FORMAT_VERSION = 4
#: What reading a missing or damaged `.npz` file raises.
ARCHIVE_ERRORS = (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile)


def as_archive(arrays: Mapping[str, np.ndarray]) -> bytes:
    """Returns the content of an `.npz` file of these arrays."""
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)  # type: ignore[arg-type]
    return buffer.getvalue()


def check_version(source: object, version: int) -> None:
    if version > FORMAT_VERSION:
        raise UserError(
            f"{source} has format version {version}, from a newer ipu-train. Upgrade to open it."
        )
