"""Bringing images of more than 8 bits into 0-255, by one range for a whole data set.

A range for each image would lose how bright it is beside the others, and the range of its number
type would leave a thermal or 12-bit image nearly flat.
"""

from __future__ import annotations

import logging
from typing import Tuple

from ipu_train.lazy import np

log = logging.getLogger(__name__)

#: The values that become black and white.
PixelRange = Tuple[float, float]
#: The levels of an 8-bit image.
NO_LEVELS = (float("nan"),) * 4

_BULK_PERCENTILES = (0.5, 99.5)
_SAMPLED_VALUES = 1 << 16
_FEWEST_LEVELS = 8


def levels_of(values: np.ndarray) -> tuple[float, ...]:
    """An image's least value, the bounds of its bulk, and its greatest value."""
    # GIS tools mark missing data by the largest floats.
    finite = values[np.abs(np.nan_to_num(values, nan=np.inf)) < 1e38]
    if not finite.size:
        return (0.0,) * 4
    bulk = np.percentile(finite[:: finite.size // _SAMPLED_VALUES | 1], _BULK_PERCENTILES)
    return float(finite.min()), float(bulk[0]), float(bulk[1]), float(finite.max())


def range_of(levels: np.ndarray) -> PixelRange | None:
    """From a row of `levels_of` for each image. None if all have 8 bits.

    It covers every value, except that a stuck pixel or a blank frame cannot stretch it far.
    """
    levels = _deep(levels)
    if not len(levels):
        return None
    least, most = levels[:, 0].min(), levels[:, 3].max()
    varied = levels[levels[:, 1] < levels[:, 2]]
    if len(varied) > len(levels) / 2:
        low, high = varied[:, 1].min(), varied[:, 2].max()
        least, most = max(least, 2 * low - high), min(most, 2 * high - low)
    return float(least), float(most if most > least else least + 1)


def to_8_bits(values: np.ndarray, pixel_range: PixelRange | None) -> np.ndarray:
    """Without a range, it is the usual one of the number type."""
    if pixel_range is None and values.ndim == 3:
        return (values >> 8).astype(np.uint8)
    usual_white = 65535 if values.dtype.kind != "f" else 1 if np.nanmax(values) <= 1 else 255
    low, high = pixel_range or (0, usual_white)
    with np.errstate(over="ignore"):
        scaled = np.nan_to_num((values.astype(np.float64) - low) * (255 / (high - low)))
    return np.clip(np.rint(scaled), 0, 255).astype(np.uint8)


def warn_of_lost_levels(levels: np.ndarray, pixel_range: PixelRange | None) -> None:
    levels = _deep(levels)
    if not len(levels):
        return
    if pixel_range is None:
        log.warning(
            "%d image(s) have more than 8 bits, but the run has no pixel range for them. They are "
            "scaled by the usual range of their number type.",
            len(levels),
        )
        return
    low, high = pixel_range
    kept = (np.clip(levels[:, 3], low, high) - np.clip(levels[:, 0], low, high)) / (high - low)
    flat = (255 * kept < _FEWEST_LEVELS) & (levels[:, 0] < levels[:, 3])
    if flat.any():
        log.warning(
            "%d image(s) keep fewer than %d grey levels in the pixel range from %g to %g. To train "
            "with another range, give --pixel-range LOW HIGH.",
            *(flat.sum(), _FEWEST_LEVELS, low, high),
        )


def _deep(levels: np.ndarray) -> np.ndarray:
    levels = np.reshape(levels, (-1, 4))
    return levels[~np.isnan(levels[:, 0])]
