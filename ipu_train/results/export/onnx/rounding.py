"""Rounding the operands of a product to 8 bits, and choosing how by the error that results."""

from __future__ import annotations

from typing import Iterator, NamedTuple

import numpy as np

from ipu_train.results.export.onnx.calibration import Activations, Range

LEVELS = 127
_UNSIGNED_LEVELS = 255
# How far rounding may move a product's rows, as a share of their length.
_MOST_ERROR = 0.03


class LevelGrid(NamedTuple):
    """Unsigned levels: the value of one, and the level that stands for 0."""

    step: np.float32
    zero: int

    @classmethod
    def covering(cls, bounds: Range) -> LevelGrid:
        low = min(bounds.low, 0)
        step = np.float32(max(bounds.high - low, -low, 1e-10) / _UNSIGNED_LEVELS)
        return cls(step, round(-low / step))


class Rounding(NamedTuple):
    """How the left operand of a product gets onto its `grid`."""

    grid: LevelGrid
    #: What each channel is divided by, and its weights multiplied by.
    divisors: np.ndarray | None = None
    #: Whether each row is then divided by its largest magnitude.
    by_row: bool = False

    def weights(self, matrix: np.ndarray) -> np.ndarray:
        return matrix if self.divisors is None else matrix * self.divisors[:, None]


def weight_levels(matrix: np.ndarray, is_multiplied: bool) -> tuple[np.ndarray, np.ndarray]:
    """Rounds a matrix [depth, columns] to int8. Gives the levels, and each column's scale.

    Without VNNI, a CPU adds two neighbouring products in 16 bits. So for weights that are
    multiplied as they are, the sum of each pair of levels has to fit 8 bits too.
    """
    largest = np.abs(matrix).max(axis=0)
    if is_multiplied:
        largest = np.maximum(largest, np.abs(matrix[:-1:2] + matrix[1::2]).max(axis=0, initial=0))
    scales = np.where(largest > 0, largest / LEVELS, 1).astype(np.float32)
    return np.rint(matrix / scales).astype(np.int8), scales


def choose_rounding(rows: Activations, matrix: np.ndarray, divides_freely: bool) -> Rounding:
    """Gives the quickest rounding that keeps `rows @ matrix` close, or else the most exact.

    Dividing the channels takes a pass over the rows, unless the layer before `divides_freely`.
    """
    *quicker, most_exact = _roundings(rows, divides_freely)
    close = (x for x in quicker if _error(x, rows.sample, matrix) <= _MOST_ERROR)
    return next(close, most_exact)


def _roundings(rows: Activations, divides_freely: bool) -> Iterator[Rounding]:
    def covering(divisors: np.ndarray | float) -> LevelGrid:
        return LevelGrid.covering(
            Range((rows.lows / divisors).min(), (rows.highs / divisors).max())
        )

    if not divides_freely:
        yield Rounding(covering(1))
    # A large channel leaves half of its excess to the weights (Xiao et al., 2023).
    peaks = np.maximum(rows.highs, -rows.lows)
    divisors = np.sqrt(np.maximum(peaks, 1e-3 * peaks.max() + 1e-20))
    yield Rounding(covering(divisors), divisors)
    yield Rounding(LevelGrid(np.float32(1 / LEVELS), LEVELS + 1), divisors, by_row=True)


def _error(rounding: Rounding, sample: np.ndarray, matrix: np.ndarray) -> float:
    """Gives the root mean square of the rows' relative errors, on one grid for all rows."""
    step = rounding.grid.step
    divided = sample if rounding.divisors is None else sample / rounding.divisors
    levels, scales = weight_levels(rounding.weights(matrix), is_multiplied=True)
    exact = sample @ matrix
    errors = (np.rint(divided / step) * step) @ (levels * scales) - exact
    shares = np.square(errors).sum(axis=1) / np.maximum(np.square(exact).sum(axis=1), 1e-30)
    return float(np.sqrt(shares.mean()))
