"""The options of the data: where it comes from, and how it is transformed."""

from __future__ import annotations

from dataclasses import dataclass

from ipu_train.config.option import option, parts
from ipu_train.config.values import Choice, boolean, integer, number, text
from ipu_train.data.sources import SOURCES
from ipu_train.data.sources.base import Source
from ipu_train.data.transforms import TRANSFORMS
from ipu_train.data.transforms.base import Transform


@dataclass(frozen=True)
class DataSettings:
    title = "Data"

    dataset: str = option(
        "cifar10",
        Choice(*SOURCES),
        "The data set. Use folder for your own images, with a folder for each class.",
    )
    dataset_path: str = option(
        ".", text, "The folder that holds the data set's files, or its parent.", may_change=True
    )
    synthetic_data: str | None = option(
        None,
        Choice("host", "ipu"),
        "Train on random images of the data set's shape, made on the host or on the IPU. This "
        "needs no files.",
    )
    image_size: int | None = option(
        None,
        integer(4, 4096),
        "The height and width in pixels to train at. The default is the data set's own.",
    )
    shuffle: bool = option(True, boolean, "Shuffle the training images for each epoch.")
    validation_share: float = option(
        0.2,
        number(below=1),
        "The fraction of each class that is held out for validation, if a folder of images has no "
        "validation part.",
    )
    skip_unreadable: bool = option(False, boolean, "Leave out files that cannot be read as images.")
    pipeline_num_parallel: int | None = option(
        None,
        integer(),
        "The number of host threads that decode images. The default is one per core.",
        may_change=True,
    )
    transforms: tuple[Transform, ...] = parts(*TRANSFORMS)

    @property
    def source(self) -> Source:
        return SOURCES[self.dataset]

    @property
    def input_shape(self) -> tuple[int, int, int]:
        height, width, channels = self.source.shape
        return self.image_size or height, self.image_size or width, channels

    @property
    def description(self) -> str:
        return f"synthetic {self.dataset}" if self.synthetic_data else self.dataset
