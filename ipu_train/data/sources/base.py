"""What a data source declares."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Callable, Mapping, Sequence

from ipu_train.data.request import DataRequest
from ipu_train.data.splits import ImageData


@dataclass(frozen=True)
class Source:
    """`classes` and `sizes`, of the training and validation parts, also shape synthetic data.

    `image_fit` is the default of that option, and `centre_share` the part of a picture's shorter
    side that `crop` takes. `augmentation` gives values to the transforms' options that a recipe
    leaves unset. `reads_folders` tells that it heeds `FolderSettings`.
    """

    load: Callable[[DataRequest], ImageData]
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
