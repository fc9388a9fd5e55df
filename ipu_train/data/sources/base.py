"""What a data source declares, and what it is asked for."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Callable, Mapping, Sequence

from ipu_train.data.inventory.settings import FolderSettings
from ipu_train.data.splits import ImageData
from ipu_train.errors import UserError


@dataclass(frozen=True)
class Request:
    """`known_classes` and `split` (`validation` or `test`) are for scoring a trained model.

    Without `keeps_pixels`, images are only checked, and TensorFlow is not loaded for a folder.
    With `squeezes`, no image is ever cropped, so it may be kept at the input size.
    """

    name: str
    root: Path
    input_size: int
    validation_share: float
    skip_unreadable: bool
    folders: FolderSettings
    known_classes: Sequence[str] | None = None
    split: str = "validation"
    keeps_pixels: bool = True
    decodes_directly: bool = True
    squeezes: bool = False
    downloads: bool = True


@dataclass(frozen=True)
class Source:
    """`classes` and `sizes`, of the training and validation parts, also shape synthetic data.

    `image_fit` is the default of that option, and `centre_share` the part of a picture's shorter
    side that `crop` takes. `augmentation` gives values to the transforms' options that a recipe
    leaves unset. `reads_folders` tells that it heeds `FolderSettings`.
    """

    load: Callable[[Request], ImageData]
    shape: tuple[int, int, int]
    classes: Sequence[str]
    sizes: tuple[int, int]
    pixel_norm: str
    centre_share: float | None = None
    augmentation: Mapping[str, object] = field(default_factory=dict)
    reads_folders: bool = False
    image_fit: str = "squeeze"


def numbered_classes(count: int) -> list[str]:
    return [str(number) for number in range(count)]


def no_test_split(request: Request) -> UserError:
    return UserError(
        f"There is no labelled test split in {request.root}. Put its class folders in "
        f"{request.root / 'test'}, or score the validation split."
    )
