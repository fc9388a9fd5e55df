"""The options of the data: where it comes from, and how it is transformed."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from ipu_train.config.option import option, part, parts
from ipu_train.config.values import Choice, ListOf, boolean, integer, number, text
from ipu_train.data.discovery.settings import FolderSettings
from ipu_train.data.preprocessing import Preprocessing
from ipu_train.data.sources import SOURCES
from ipu_train.data.sources.base import Source
from ipu_train.data.transforms import TRANSFORMS
from ipu_train.data.transforms.base import Transform
from ipu_train.errors import UserError
from ipu_train.tasks import TASKS, Task


def _image_size(raw: object) -> int | str:
    """Reads a square's side as a number, and any other size as `HEIGHTxWIDTH`."""
    given = "x".join(map(str, raw)) if isinstance(raw, list) else raw
    try:
        height, *others = map(integer(4, 4096), re.split("[xX\u00d7]", text(given), maxsplit=1))
    except ValueError as error:
        raise ValueError(f"{error}, or two of them, as in 32x512") from None
    return f"{height}x{others[0]}" if others and others[0] != height else height


@dataclass(frozen=True)
class DataSettings:
    title = "Data"

    dataset: str = option(
        "cifar10",
        Choice(*SOURCES),
        "The data set. folder is your own images, with class folders or a table of labels.",
    )
    dataset_path: str = option(".", text, "The data set's folder, or its parent.", may_change=True)
    task: str = option(
        "auto",
        Choice("auto", *TASKS),
        "What to learn for each image: one class, any tags, or numbers. auto goes by the labels.",
    )
    folders: FolderSettings = part(FolderSettings)
    synthetic_data: str | None = option(
        None,
        Choice("host", "ipu"),
        "Train without files, on random images made on the host or the ipu.",
    )
    image_size: int | str | None = option(
        None,
        _image_size,
        "Pixels to train at: a square's side, or HEIGHTxWIDTH, such as 32x512. By default the "
        "data set's own.",
    )
    fit_shape: bool = option(
        False,
        boolean,
        "Keep the shape of images that are over twice as long as wide, at image-size's pixel "
        "count, unless that scores worse. Giving image-size turns this off.",
    )
    image_fit: str | None = option(
        None,
        Choice("crop", "squeeze"),
        "squeeze resizes the whole image, and crop takes its centre. By default only imagenet is "
        "cropped.",
    )
    shuffle: bool = option(True, boolean, "Shuffle the training images each epoch.")
    validation_share: float = option(
        0.2,
        number(below=1),
        "The fraction of each class to hold out, if a folder has no validation images.",
    )
    skip_unreadable: bool = option(False, boolean, "Skip files that cannot be read as images.")
    pixel_range: tuple[float, ...] | None = option(
        None,
        ListOf(number(-math.inf)),
        "The values of black and white in images of over 8 bits. By default they are measured.",
    )
    pipeline_num_parallel: int | None = option(
        None,
        integer(1, 1024),
        "Threads that decode images, by default one per core.",
        may_change=True,
    )
    transforms: tuple[Transform, ...] = parts(*TRANSFORMS)

    @property
    def source(self) -> Source:
        return SOURCES[self.dataset]

    @property
    def chosen_task(self) -> Task | None:
        """The task that the option names, or None if the labels are to tell."""
        return TASKS.get(self.task)

    @property
    def input_shape(self) -> tuple[int, int, int]:
        height, width, channels = self.source.shape
        if self.image_size:
            sides = str(self.image_size).split("x")
            height, width = int(sides[0]), int(sides[-1])
        return height, width, channels

    @property
    def preprocessing(self) -> Preprocessing:
        """A new run's preprocessing, less the pixel range, which is measured later."""
        height, width, channels = self.input_shape
        return Preprocessing(height, width, self.centre_share, channels)

    @property
    def defaults(self) -> dict[str, object]:
        """The data set's values for the options that a recipe may leave unset."""
        usual = {"random-crop": False, "crop-padding": 0, "flip": False, **self.source.augmentation}
        if self.synthetic_data or self.centre_share is None:
            usual["random-crop"] = False
        return {"image-fit": self.source.image_fit, **usual}

    @property
    def centre_share(self) -> float | None:
        """The share of the shorter side that `crop` takes, or None if images are squeezed."""
        crops = (self.image_fit or self.source.image_fit) == "crop"
        return self.source.centre_share or 1.0 if crops else None

    @property
    def description(self) -> str:
        if self.synthetic_data:
            return f"synthetic {self.dataset}"
        return self.dataset_path if self.dataset == "folder" else self.dataset

    @staticmethod
    def displace(values: dict[str, object], given: dict[str, object]) -> None:
        if "image-size" in given:
            values["fit-shape"] = False

    def check(self) -> None:
        bounds = self.pixel_range
        if bounds is not None and not (len(bounds) == 2 and bounds[0] < bounds[1]):
            raise UserError("pixel-range needs two rising values, as in --pixel-range 0 4095.")
        has_own_labels = self.source.reads_folders and not self.synthetic_data
        if self.chosen_task and not (self.chosen_task.has_class_targets or has_own_labels):
            raise UserError(
                f"task {self.task} needs your own images and labels, but {self.description} has "
                "one class an image. Give --dataset folder, or leave it out."
            )
        if self.folders != FolderSettings() and not self.source.reads_folders:
            raise UserError(
                "labels and the other options for folders and tables are for your own images, "
                f"not for {self.dataset}. Add --dataset folder, or use --config finetune."
            )
