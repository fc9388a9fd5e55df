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

    dataset: str = option("cifar10", Choice(*SOURCES), "The data set.")
    dataset_path: str = option(
        ".", text, "The folder of the data set's files, or its parent.", may_change=True
    )
    synthetic_data: str | None = option(
        None,
        Choice("host", "ipu"),
        "Random images of the data set's shape, made on the host or the IPU. Needs no files.",
    )
    image_size: int | None = option(
        None, integer(4, 4096), "Height and width to train at; the data set's own if not given."
    )
    shuffle: bool = option(True, boolean, "Take each epoch in a new order.")
    validation_share: float = option(
        0.2, number(below=1), "Share of each class to validate on, for a folder without val/."
    )
    skip_unreadable: bool = option(False, boolean, "Leave out files that cannot be read as images.")
    pipeline_num_parallel: int | None = option(
        None,
        integer(),
        "Host threads that decode images; one per core by default.",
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
