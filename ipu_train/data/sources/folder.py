"""A user's own pictures, with a folder for each class."""

from __future__ import annotations

from ipu_train.data.sources.base import Request, Source, numbered_classes
from ipu_train.data.splits import ImageData


def load(request: Request) -> ImageData:
    from ipu_train.data.picture_folders import load_folder

    return load_folder(request)


PHOTOGRAPHS = Source(
    load,
    (224, 224, 3),
    numbered_classes(10),
    (1_000, 200),
    "imagenet",
    centre_share=224 / 256,
    augmentation={"random_crop": True, "flip": True},
)
SOURCES = {"folder": PHOTOGRAPHS}
