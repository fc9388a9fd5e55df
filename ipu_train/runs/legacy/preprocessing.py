"""The pixels that runs of older formats were trained on."""

from __future__ import annotations

from typing import IO, TYPE_CHECKING

from ipu_train.data.preprocessing import Preprocessing, centre_of, resize, whole_pixels
from ipu_train.lazy import np, tf

if TYPE_CHECKING:
    from ipu_train.data.images.formats import OpenedImage
    from ipu_train.data.images.pixel_range import PixelRange

_LEAST_DECODED_SIDE = 1024


class Format3Preprocessing(Preprocessing):
    """Reads the first three bands of a TIFF that has more."""

    def open_image(self, file: IO[bytes]) -> OpenedImage:
        from ipu_train.data.images import formats

        return formats.open_image(file, self.rough_side)


class Format2Preprocessing(Preprocessing):
    """Takes whatever Pillow makes of a file, reduces it in TensorFlow, and crops it at any size."""

    def __call__(self, images: tf.Tensor) -> tf.Tensor:
        if self.centre_share is not None:
            images = self._reduced(images)
            images = centre_of(images, self.centre_box(tf.shape(images)[-3:-1]))
        return self.resized(images)

    def prepare(self, pixels: np.ndarray) -> np.ndarray:
        with tf.device("CPU:0"):
            return self(
                tf.constant(pixels, np.uint8 if pixels.dtype == np.uint8 else np.float32)
            ).numpy()

    @property
    def prepared_share(self) -> float | None:
        return self.centre_share

    @property
    def decoded_size(self) -> tuple[int, int]:
        side = max(2 * self.height, _LEAST_DECODED_SIDE)
        return side, side

    @property
    def decoder_may_resize(self) -> bool:
        return False

    def for_prediction(self) -> Preprocessing:
        return self

    def open_image(self, file: IO[bytes]) -> OpenedImage:
        from ipu_train.data.images import formats

        return formats.load_image(formats.identify(file), file, self.rough_side)

    def range_for(self, brightest: float, is_float: bool) -> PixelRange | None:
        return self.pixel_range

    def range_problem(self, brightest: float) -> str | None:
        return None  # Such a run may have been trained on deep images without a range.

    def averaging_factor(self, size: tuple[int, int]) -> int:
        return 1

    def for_cache(self, pixels: np.ndarray) -> np.ndarray:
        if min(pixels.shape[:2]) <= 2 * self.height:
            return pixels
        with tf.device("CPU:0"):
            return self._reduced(tf.constant(pixels)).numpy()

    def _reduced(self, images: tf.Tensor) -> tf.Tensor:
        """Limits the shorter side to twice the model's input."""
        extent = tf.cast(tf.shape(images)[-3:-1], tf.float32)
        shrink = 2 * self.height / tf.reduce_min(extent)
        return tf.cond(
            shrink < 1, lambda: resize(images, whole_pixels(extent * shrink)), lambda: images
        )


#: By the format whose pixels a run has.
PREPROCESSINGS = {2: Format2Preprocessing, 3: Format3Preprocessing}
