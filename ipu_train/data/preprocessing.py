"""Bringing images to the model's input, for training, prediction and every export."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import IO, TYPE_CHECKING, Sequence

from ipu_train.data.images.pixel_range import PixelRange, usual_range
from ipu_train.data.resizing import resized_rows
from ipu_train.lazy import np, tf

if TYPE_CHECKING:
    from ipu_train.data.images.formats import OpenedImage

#: Pillow's weights (ITU-R 601) of red, green and blue in a grey level, in 65,536ths.
LUMA = (19595, 38470, 7471)
#: Averaging blocks down to this many times the wanted size changes the result very little.
REDUCING_GAP = 3

_MOST_IN_14_BITS = 2**14 - 1
_MOST_IN_16_BITS = 2**16 - 1
_LEAST_ROUGH_SIDE = 224
_LEAST_PREDICTED_SIDE = 1024


@dataclass(frozen=True)
class Preprocessing:
    """How an image becomes the model's input. The decoder is given it, and a call does the rest.

    With a `centre_share`, it takes that share of the largest centred box in the input's shape. It
    then resizes the width and the height, as Pillow's `BILINEAR` does each. An image that has the
    input size is taken for a prepared one, so doing this twice changes nothing. `pixel_range`
    brings images of more than 8 bits into 0-255.
    """

    height: int
    width: int
    centre_share: float | None = None
    channels: int = 3
    pixel_range: PixelRange | None = None

    def __call__(self, images: tf.Tensor) -> tf.Tensor:
        """Brings one decoded image or a batch to the input size."""
        size = self.height, self.width
        if self.centre_share is not None:
            extent = tf.shape(images)[-3:-1]
            is_prepared = tf.reduce_all(extent == size)
            images = centre_of(images, tf.where(is_prepared, extent, self.centre_box(extent)))
        if tuple(images.shape[-3:-1]) == size:
            return images
        # Pillow rounds after each axis, and rounds halves up. One level can move a probability.
        values = images
        for step in ((tf.shape(images)[-3], self.width), size):
            values = tf.floor(tf.image.resize(values, step, antialias=True) + 0.5)
        return tf.cast(tf.clip_by_value(values, 0, 255), images.dtype)

    def prepare(self, pixels: np.ndarray) -> np.ndarray:
        """Does the same as a call, for one image and without TensorFlow."""
        if pixels.shape[:2] == (self.height, self.width):
            return pixels
        height, width, _ = pixels.shape
        box = np.rint(np.multiply(self.seen_box((height, width)), (width, height) * 2)).astype(int)
        left, top, right, bottom = box.tolist()
        seen = pixels[top:bottom, left:right]
        if seen.shape[:2] == (self.height, self.width):
            return seen
        values = seen if seen.dtype == np.uint8 else seen.astype(np.float32)
        columns = resized_rows(np.ascontiguousarray(values.swapaxes(0, 1)), self.width)
        return resized_rows(np.ascontiguousarray(columns.swapaxes(0, 1)), self.height)

    def seen_box(self, extent: Sequence[int]) -> tuple[float, ...]:
        """Gives what is kept of an image of this height and width, as shares of its sides.

        They are the left, the top, the right and the bottom edge.
        """
        is_prepared = tuple(extent) == (self.height, self.width) and not self.prepared_share
        if self.centre_share is None or is_prepared:
            return 0, 0, 1, 1
        sides = np.array(extent, np.float32)
        ratios = np.array([self.height / self.width, self.width / self.height], np.float32)
        kept = np.minimum(sides, sides[::-1] * ratios) * np.float32(self.centre_share)
        box = np.maximum(np.rint(kept), 1).astype(float)
        corner = (sides - box) // 2
        top, left, bottom, right = np.r_[corner / sides, (corner + box) / sides].tolist()
        return left, top, right, bottom

    def resized(self, images: tf.Tensor) -> tf.Tensor:
        """Brings a crop to the input size in one step."""
        size = self.height, self.width
        return images if tuple(images.shape[-3:-1]) == size else resize(images, size)

    def centre_box(self, extent: tf.Tensor) -> tf.Tensor:
        """The height and width that are kept of an image of this `extent`."""
        sides = tf.cast(extent, tf.float32)
        fitting = sides[::-1] * (self.height / self.width, self.width / self.height)
        return whole_pixels(tf.minimum(sides, fitting) * self.centre_share)

    @property
    def prepared_share(self) -> float | None:
        """The share that is cropped from an image that has the input size already, if any is."""
        return None

    @property
    def decoded_size(self) -> tuple[int, int]:
        """The height and width that a large image is reduced to cover, which is enough to crop."""
        return 2 * self.height, 2 * self.width

    @property
    def rough_side(self) -> int:
        """The least side that quick reductions may leave, since they shift the pixels a little."""
        return max(*self.decoded_size, _LEAST_ROUGH_SIDE)

    @property
    def decoder_may_resize(self) -> bool:
        """Whether the decoder can give a large image at the input size at once."""
        return self.centre_share is None

    def for_prediction(self) -> Preprocessing:
        """What the decoder is given to predict: it shrinks only where that changes little."""
        side = max(self.height, self.width, _LEAST_PREDICTED_SIDE)
        return replace(self, height=side, width=side)

    def open_image(self, file: IO[bytes]) -> OpenedImage:
        """Decodes a file, and refuses it if that gives only a part of what it holds."""
        from ipu_train.data.images import formats

        opened = formats.open_image(file, self.rough_side)
        formats.refuse_extra_bands(opened.image, file)
        return opened

    def range_for(self, brightest: float, is_float: bool) -> PixelRange | None:
        """Gives the range by which an image of more than 8 bits is scaled."""
        return self.pixel_range or usual_range(brightest, is_float)

    def range_problem(self, brightest: float) -> str | None:
        """Says why an image with this greatest value would come out black or white, if it would."""
        is_unusual = 255 < brightest <= _MOST_IN_14_BITS or brightest > _MOST_IN_16_BITS
        if self.pixel_range or not is_unusual:
            return None
        return (
            f"its values reach {brightest:g}, but the model was trained on images of 8 bits, and "
            "has no pixel range for more. Save it with 8 bits, with its white at 255"
        )

    def averaging_factor(self, size: tuple[int, int]) -> int:
        """The side of the blocks that the decoder first averages in an image of this size."""
        return min(size) // (REDUCING_GAP * self.rough_side)

    def for_cache(self, pixels: np.ndarray) -> np.ndarray:
        """What a run keeps of a decoded image."""
        return pixels


def centre_of(images: tf.Tensor, box: tf.Tensor) -> tf.Tensor:
    top, left = tf.unstack((tf.shape(images)[-3:-1] - box) // 2)
    return images[..., top : top + box[0], left : left + box[1], :]


def whole_pixels(length: tf.Tensor) -> tf.Tensor:
    return tf.maximum(tf.cast(tf.round(length), tf.int32), 1)


def resize(images: tf.Tensor, size: tuple[int, int] | tf.Tensor) -> tf.Tensor:
    resized = tf.round(tf.image.resize(images, size, antialias=True))
    return tf.cast(tf.clip_by_value(resized, 0, 255), images.dtype)
