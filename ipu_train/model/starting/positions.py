"""Resizing a transformer's position embeddings for another size of image, as PyTorch does."""

from __future__ import annotations

from typing import Sequence

from ipu_train.lazy import np


def resized(
    table: np.ndarray, old: Sequence[int], new: Sequence[int], antialias: bool
) -> np.ndarray:
    """Resizes `[patches, width]` embeddings from an `old` to a `new` number of rows and columns."""
    matrix = _antialiased_matrix if antialias else _bicubic_matrix
    rows, columns = map(matrix, old, new)
    grid = np.einsum("hi,wj,ijc->hwc", rows, columns, table.reshape(*old, -1), optimize=True)
    return grid.reshape(-1, table.shape[-1]).astype(np.float32)


def square_grid(table: np.ndarray) -> tuple[int, int]:
    side = round(len(table) ** 0.5)
    return side, side


def _bicubic_matrix(old: int, new: int) -> np.ndarray:
    """`[new, old]` weights of four taps each, which repeat the edge."""
    centres = _centres(old, new)
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    weights = _cubic(np.abs(centres - taps), -0.75)
    return np.einsum("nt,nto->no", weights, np.eye(old)[taps.clip(0, old - 1)])


def _antialiased_matrix(old: int, new: int) -> np.ndarray:
    """`[new, old]` weights as Pillow's: the kernel widens for shrinking, and ends at the edge."""
    weights = _cubic(np.abs(_centres(old, new) - np.arange(old)) / max(old / new, 1), -0.5)
    return weights / weights.sum(axis=1, keepdims=True)


def _centres(old: int, new: int) -> np.ndarray:
    return (np.arange(new)[:, None] + 0.5) * old / new - 0.5


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    """The cubic convolution kernel (Keys, 1981), whose slope at a distance of 1 is `a`."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.select([distance <= 1, distance < 2], [near, far])
