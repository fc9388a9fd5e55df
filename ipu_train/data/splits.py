"""What every source provides: examples that can be fetched by index."""

from __future__ import annotations

import abc
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Mapping, Sequence

from ipu_train.data.images.pixel_range import Levels, PixelRange
from ipu_train.lazy import np, tf
from ipu_train.runs.data_record import Contents, digest, no_likenesses

if TYPE_CHECKING:
    from ipu_train.data.discovery.inventory import Inventory

SEEN = "not scored, since the weights were trained on them, their copies or their groups"


class Split(abc.ABC):
    """The training or the validation examples of a data set."""

    size: int
    #: What identifies its images. Synthetic ones have none.
    contents: Contents | None = None
    #: For a folder, a number for each image, which those of one subject and copies share.
    groups: np.ndarray | None = None
    #: How many threads decode it. None means one per core.
    threads: int | None = None
    #: How its images of more than 8 bits are scaled. It is set before any is decoded.
    pixel_range: PixelRange | None = None
    #: Whether its images have one shape, so that `decode` takes a vector of indices too.
    decodes_batches = False
    #: Whether its images are the model's inputs as they stand.
    preprocessed = False

    @abc.abstractmethod
    def decode(self, index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Gives one uint8 picture of any size, and its int32 label."""

    @property
    def levels(self) -> np.ndarray:
        """A row of `pixel_range.levels_of` for each image, or none if all have 8 bits."""
        return np.zeros((0, len(Levels._fields)))

    @property
    def likenesses(self) -> np.ndarray:
        """For a folder, what near copies of each image are known by."""
        return no_likenesses()

    def name(self, index: int) -> str:
        """How a message refers to an image."""
        return f"image number {index + 1}"

    def subset(self, indices: np.ndarray) -> Split:
        """Selects these examples, in this order."""
        return self if np.array_equal(indices, np.arange(self.size)) else _Subset(self, indices)


@dataclass(frozen=True)
class ImageData:
    """A data set's training and validation examples, with its classes.

    `sources` says where each split comes from, and `left_aside` counts other files by reason. Data
    that `is_split` came with validation images. If not, all of it is in `train`, until some
    `is_held_out`. If it `validates_on_test`, a folder has no other images to score.
    """

    train: Split
    validation: Split
    classes: Sequence[str]
    sources: tuple[str, str] = ("", "")
    left_aside: Mapping[str, int] = field(default_factory=dict)
    is_split: bool = True
    is_held_out: bool = False
    validates_on_test: bool = False
    inventory: Inventory | None = None

    def held_out(self, train: np.ndarray, validation: np.ndarray, how: str) -> ImageData:
        """Makes new training and validation splits from the training images at these indices."""
        whole, source = self.train, self.sources[0]
        data = replace(self, train=whole.subset(train), validation=whole.subset(validation))
        sources = (source, f"{source}, held out {how}")
        return replace(data, sources=sources, is_split=True, is_held_out=True)

    def leaving(self, reason: str, count: int) -> ImageData:
        """Notes that `count` files are left aside for this reason."""
        return replace(self, left_aside={**self.left_aside, reason: count})


class ArraySplit(Split):
    """Images of one shape, in memory. Synthetic ones have a `size`, and repeat up to it."""

    decodes_batches = True

    def __init__(
        self,
        images: np.ndarray,
        labels: np.ndarray,
        size: int | None = None,
        preprocessed: bool = False,
    ) -> None:
        self.size = len(labels) if size is None else size
        self.preprocessed = preprocessed
        if size is None:
            digests = [digest([image]) for image in np.ascontiguousarray(images, np.uint8)]
            self.contents = Contents.of(digests, digests, labels)
        with tf.device("CPU:0"):
            self._images = tf.constant(images, tf.uint8)
            self._labels = tf.constant(labels.astype(np.int32))

    def decode(self, index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        index %= len(self._labels)
        return tf.gather(self._images, index), tf.gather(self._labels, index)


class _Subset(Split):
    def __init__(self, whole: Split, indices: np.ndarray) -> None:
        self.size = len(indices)
        self.contents = whole.contents and whole.contents.take(indices)
        self.decodes_batches = whole.decodes_batches
        self._whole = whole
        self._indices = np.asarray(indices, np.int32)

    def decode(self, index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return self._whole.decode(tf.gather(self._indices, index))
