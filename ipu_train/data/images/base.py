"""Where the pixels of a table's examples come from."""

from __future__ import annotations

from ipu_train.data.images.pixel_range import Levels
from ipu_train.data.preprocessing import Preprocessing
from ipu_train.digests import digest
from ipu_train.lazy import np, tf


class Images:
    """A data set's images by their row, known by content. A subclass has their pixels too."""

    #: Whether they have one shape, so that `decode` takes a vector of rows too.
    decodes_batches = False
    #: Whether they are random numbers in the shape of the model's input.
    is_synthetic = False
    #: Whether the decoder gives large ones at the input size, which rounds a little differently.
    resizes = False
    #: How many threads decode them. None means one per core.
    threads: int | None = None

    def __init__(self, digests: np.ndarray, pixel_digests: np.ndarray | None = None) -> None:
        self.digests = digests
        self.pixel_digests = digests if pixel_digests is None else pixel_digests

    def decode(
        self, row: tf.Tensor, target: tf.Tensor, preprocessing: Preprocessing
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Gives a uint8 image of any size, with the table's `target` unless it stores its own."""
        raise NotImplementedError

    def name(self, row: int) -> str:
        return f"image number {row + 1}"

    def are_distorted(self, rows: np.ndarray) -> np.ndarray:
        """Whether each of these images is unlike any that inference sees."""
        return np.zeros(len(rows), bool)

    def levels(self, rows: np.ndarray) -> np.ndarray:
        """The `Levels` of each of these images, or none if all have 8 bits."""
        return np.zeros((0, len(Levels._fields)))


class ArrayImages(Images):
    """Images of one shape, in memory."""

    decodes_batches = True

    def __init__(self, pixels: np.ndarray, digests: np.ndarray | None = None) -> None:
        pixels = np.ascontiguousarray(pixels, np.uint8)
        super().__init__(
            np.array([digest([x]) for x in pixels], "u8") if digests is None else digests
        )
        with tf.device("CPU:0"):
            self._pixels = tf.constant(pixels)

    def decode(
        self, row: tf.Tensor, target: tf.Tensor, preprocessing: Preprocessing
    ) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.gather(self._pixels, row), target


class SyntheticImages(ArrayImages):
    """Random images, which a table of `count` rows repeats. Those have numbers for digests."""

    is_synthetic = True

    def __init__(self, pixels: np.ndarray, count: int) -> None:
        super().__init__(pixels, np.arange(count, dtype="u8"))
