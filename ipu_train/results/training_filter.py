"""`TrainingFilter`: how an export recognizes its training images. This loads no TensorFlow."""

from __future__ import annotations

import base64
import math
from dataclasses import dataclass
from typing import Iterator

import numpy as np

# These make about one false match in 15,000. Exports depend on all but the two sizes.
_BITS_PER_DIGEST = 20
_FEWEST_BYTES = 1024
_PLACES = 14
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class TrainingFilter:
    """A Bloom filter of digests. It misses none that it was given, and cannot list them."""

    content: bytes

    @classmethod
    def of(cls, digests: np.ndarray) -> TrainingFilter:
        size = max(math.ceil(len(digests) * _BITS_PER_DIGEST / 8), _FEWEST_BYTES)
        bits = np.zeros(8 * size, bool)
        for places in _places(digests, len(bits)):
            bits[places] = True
        return cls(np.packbits(bits).tobytes())

    @classmethod
    def from_text(cls, text: str) -> TrainingFilter:
        content = base64.b64decode(text, validate=True)
        if not content:
            raise ValueError("The filter is empty.")
        return cls(content)

    def to_text(self) -> str:
        return base64.b64encode(self.content).decode()

    def matches(self, digests: np.ndarray) -> np.ndarray:
        bits = self._bits()
        return np.all([bits[places] for places in _places(digests, len(bits))], axis=0)

    @property
    def false_match_rate(self) -> float:
        return float(self._bits().mean() ** _PLACES)

    def _bits(self) -> np.ndarray:
        return np.unpackbits(np.frombuffer(self.content, np.uint8))


def _places(digests: np.ndarray, size: int) -> Iterator[np.ndarray]:
    state = digests.astype(np.uint64)
    for _ in range(_PLACES):
        state = state * _MULTIPLIER
        yield (state >> np.uint64(32)) % np.uint64(size)
