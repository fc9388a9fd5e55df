"""Identifying images and weights by their content."""

from __future__ import annotations

import hashlib
from typing import Any, Iterable


def digest(chunks: Iterable[Any]) -> int:
    """The first 64 bits of the SHA-256 of some buffers."""
    state = hashlib.sha256()
    for chunk in chunks:
        state.update(chunk)
    return int.from_bytes(state.digest()[:8], "big")
