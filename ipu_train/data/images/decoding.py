"""What is asked of the decoder."""

from __future__ import annotations

from dataclasses import dataclass

from ipu_train.data.images.pixel_range import Levels, PixelRange

_SMALL_SIDE, _LARGE_SIDE = 224, 1024


@dataclass(frozen=True)
class Decoding:
    """How to decode a file: for a model of `input_size`, or with None, at its own size.

    If it `is_direct`, an image comes at twice the input size, which is enough to crop. Runs of
    earlier formats go on with the pixels that they had: at 1,024, for TensorFlow to reduce.
    With `stretches`, a deep image fills 0-255 by itself, in place of a `pixel_range`. With
    `squeezes`, a larger one is the model's input at once, as `Preprocessing` gives them.
    """

    input_size: int | None
    channels: int = 3
    pixel_range: PixelRange | None = None
    is_direct: bool = True
    stretches: bool = False
    squeezes: bool = False

    @property
    def shorter_side(self) -> int | None:
        """The length that a large image's shorter side is reduced to."""
        return self.input_size and max(2 * self.input_size, 0 if self.is_direct else _LARGE_SIDE)

    @property
    def rough_side(self) -> int | None:
        """The least side that quick reductions may leave, since they shift the pixels a little."""
        return self.shorter_side and max(self.shorter_side, _SMALL_SIDE)

    def range_for(self, levels: Levels) -> PixelRange | None:
        is_stretched = self.stretches and levels.low < levels.high
        return (levels.low, levels.high) if is_stretched else self.pixel_range
