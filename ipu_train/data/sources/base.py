"""What a data source declares."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Callable, Mapping, Sequence

from ipu_train.data.examples import Examples
from ipu_train.data.request import DataRequest


@dataclass(frozen=True)
class Source:
    """A data set that `--dataset` names: how to load it, and its defaults.

    `classes` and `sizes`, of the training and validation parts, also shape synthetic data.
    `centre_share` is the part of an image's shorter side that `image-fit crop` takes.
    `augmentation` fills the transforms' unset options. With `reads_folders`, it heeds
    `FolderSettings`.
    """

    load: Callable[[DataRequest], Examples]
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
