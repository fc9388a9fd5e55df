"""Bringing images of more than 8 bits into 0-255, by one range for a whole data set.

A range for each image would lose how bright it is beside the others, and the range of its number
type would leave a thermal or 12-bit image nearly flat.
"""

from __future__ import annotations

import logging
from math import nan
from typing import NamedTuple, Tuple

from ipu_train.errors import counted
from ipu_train.lazy import np

log = logging.getLogger(__name__)

#: The values that become black and white.
PixelRange = Tuple[float, float]

_BULK_PERCENTILES = (0.5, 99.5)
_SAMPLED_VALUES = 1 << 16
_FEWEST_LEVELS = 8


class Levels(NamedTuple):
    """The values that an image spans. One of 8 bits has none.

    `low` and `high` bound the bulk of its values. The `inner_` fields leave out the least value or
    the greatest, however many pixels have it, since it may mark missing data.
    """

    least: float = nan
    low: float = nan
    high: float = nan
    most: float = nan
    inner_least: float = nan
    inner_low: float = nan
    inner_high: float = nan
    inner_most: float = nan

    @property
    def darkest(self) -> float:
        """The least value, but for one that a dead pixel may have."""
        return self.inner_least if self.inner_least < self.inner_most else self.least

    @property
    def brightest(self) -> float:
        """The greatest value, but for one that a stuck pixel may have."""
        return self.inner_most if self.inner_least < self.inner_most else self.most


def levels_of(values: np.ndarray) -> Levels:
    # GIS tools mark missing data by the largest floats.
    finite = values[np.abs(np.nan_to_num(values, nan=np.inf)) < 1e38]
    least, _, _, most = whole = _span(finite if finite.size else np.zeros(1))
    if least == most:
        return Levels(*whole, *whole)
    return Levels(*whole, *_span(finite[finite > least])[:2], *_span(finite[finite < most])[2:])


def range_of(rows: np.ndarray) -> PixelRange | None:
    """Chooses a data set's range from each image's `Levels`. Gives None if all have 8 bits.

    It covers every value, except that a stuck pixel, a blank frame or a value that marks missing
    data cannot stretch it far.
    """
    levels = _deep(rows)
    if not len(levels):
        return None
    least, most = levels.least.min(), levels.most.max()
    is_varied = levels.low < levels.high
    if is_varied.mean() > 0.5:
        # Only the whole data set's extremes are left out, so they stay apart from all other values.
        low = np.where(levels.least == least, levels.inner_low, levels.low)[is_varied].min()
        high = np.where(levels.most == most, levels.inner_high, levels.high)[is_varied].max()
        if low < high:
            least, most = max(least, 2 * low - high), min(most, 2 * high - low)
    return float(least), float(most if most > least else least + 1)


def usual_range(brightest: float, is_float: bool) -> PixelRange | None:
    """Gives the range that an image's values suggest, or None for the whole of 16-bit integers."""
    if brightest > 255:
        return (0, 65535) if is_float else None
    return 0, 1 if is_float and brightest <= 1 else 255


def to_8_bits(values: np.ndarray, pixel_range: PixelRange | None) -> np.ndarray:
    """Scales values to uint8 by `pixel_range`, or without one, by their number type's range."""
    if pixel_range is None and values.ndim == 3:
        return (values >> 8).astype(np.uint8)
    usual_white = 65535 if values.dtype.kind != "f" else 1 if np.nanmax(values) <= 1 else 255
    low, high = pixel_range or (0, usual_white)
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = np.nan_to_num((values.astype(np.float64) - low) * (255 / (high - low)))
    return np.clip(np.rint(scaled), 0, 255).astype(np.uint8)


def warn_of_lost_levels(rows: np.ndarray, pixel_range: PixelRange | None) -> None:
    levels = _deep(rows)
    if not len(levels):
        return
    if pixel_range is None:
        log.warning(
            "%s more than 8 bits, but the model has no pixel range for them. White is taken to be "
            "1, 255 or 65,535. If it is another value, save them with 8 bits.",
            counted(len(levels), "image has", "images have"),
        )
        return
    low, high = pixel_range
    darkest, brightest = np.array([(x.darkest, x.brightest) for x in map(Levels._make, levels)]).T
    kept = (np.clip(brightest, low, high) - np.clip(darkest, low, high)) / (high - low)
    flat = (255 * kept < _FEWEST_LEVELS) & (darkest < brightest)
    if flat.any():
        log.warning(
            "%s fewer than %d grey levels in the pixel range from %g to %g. To train "
            "with another range, give --pixel-range LOW HIGH.",
            *(counted(flat.sum(), "image keeps", "images keep"), _FEWEST_LEVELS, low, high),
        )


def _span(values: np.ndarray) -> tuple[float, float, float, float]:
    sample = values[:: values.size // _SAMPLED_VALUES | 1].astype(np.float64)
    low, high = np.percentile(sample, _BULK_PERCENTILES)
    return float(values.min()), float(low), float(high), float(values.max())


def _deep(rows: np.ndarray) -> np.recarray:
    """Keeps the rows of images of more than 8 bits, with a column for each field of `Levels`."""
    rows = np.reshape(rows, (-1, len(Levels._fields)))
    fields = [(name, "f8") for name in Levels._fields]
    return np.rec.fromarrays(list(rows[~np.isnan(rows[:, 0])].T), fields)
