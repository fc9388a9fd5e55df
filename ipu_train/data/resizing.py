"""TensorFlow's antialiased bilinear resizing in NumPy, with the same bits.

Many resized pixels lie halfway between two levels, where the last bit decides the rounding. So the
weights are computed and added in float32, in TensorFlow's order, which a product would not keep.
"""

from __future__ import annotations

import functools
from typing import List, Tuple

from ipu_train.lazy import np

#: The terms of resizing one axis: for each, the pixels' indices and their weights.
Taps = List[Tuple["np.ndarray", "np.ndarray"]]


@functools.lru_cache(maxsize=64)
def taps_of(length: int, size: int) -> Taps:
    """Gives the terms that bring an axis of `length` pixels to `size`."""
    one = np.float32(1)
    half = np.float32(0.5)
    step = one / (np.float32(size) / np.float32(length))
    reach = max(step, one)
    centres = (np.arange(size, dtype=np.float32) + half) * step
    starts, ends = (
        np.clip(bound, 0, length - 1).astype(np.int32)
        for bound in (np.ceil(centres - reach - half), np.floor(centres + reach - half))
    )
    indices = starts + np.arange((ends - starts).max() + 1, dtype=np.int32)[:, None]
    distances = np.abs((indices.astype(np.float32) + half - centres) * (one / reach))
    weights = np.maximum(one - distances, 0) * (indices <= ends)
    weights *= one / functools.reduce(np.add, weights)
    return list(zip(np.minimum(indices, length - 1), weights))


def resized_rows(pixels: np.ndarray, size: int) -> np.ndarray:
    """Resizes the first axis of an image, and rounds halves up, to 8 bits."""
    total = np.zeros((size, *pixels.shape[1:]), np.float32)
    for indices, weights in taps_of(len(pixels), size):
        total += pixels[indices] * weights[:, None, None]
    total += 0.5
    return total.clip(0, 255, out=total).astype(np.uint8)
