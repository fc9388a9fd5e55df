"""A user's own images, labelled by their folders or by a table."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

from ipu_train.data.discovery.names import TRAIN, plain_split
from ipu_train.data.examples import Examples
from ipu_train.data.request import DataRequest
from ipu_train.data.sources.base import Source, numbered_classes
from ipu_train.errors import UserError


def load(request: DataRequest) -> Examples:
    from ipu_train.data.discovery.build import read_folder

    return read_folder(request)


def refuse_own_images(root: Path, instead: str, only_if_arranged: bool = False) -> None:
    """Refuses a `dataset-path` with images that the data set `instead` would pass over.

    With `only_if_arranged`, it may be a parent of many data sets, or the working directory.
    """
    from ipu_train.data.images.formats import SUFFIXES

    def holds_images(folder: Path, levels: float = 0) -> bool:
        for path, folders, files in os.walk(folder):
            if any(os.path.splitext(name)[1].lower() in SUFFIXES for name in files):
                return True
            is_deep = len(Path(path).parts) - len(folder.parts) >= levels
            folders[:] = [] if is_deep else [x for x in folders if not x.startswith(".")]
        return False

    if not only_if_arranged:
        found = holds_images(root, 5) or any(holds_images(x, 4) for x in root.glob("[!.]*"))
    else:
        inner = [] if root.resolve() == Path.cwd() else list(root.glob("[!.]*"))
        splits = (x for x in inner if plain_split(x.name) == TRAIN)
        found = sum(map(holds_images, inner)) > 1 or any(holds_images(x, 2) for x in splits)
    if found:
        raise UserError(
            f"{root} holds images of your own, but the run would train on {instead}. To train on "
            f"yours:\n  ipu-train --config finetune --dataset-path {shlex.quote(str(root))}\n"
            "With another recipe, add --dataset folder."
        )


# Nothing is known of what gives a user's image its class, so none of it is cut off or mirrored.
PHOTOGRAPHS = Source(
    load,
    (224, 224, 3),
    numbered_classes(10),
    (1_000, 200),
    "imagenet",
    centre_share=224 / 256,
    reads_folders=True,
)
SOURCES = {"folder": PHOTOGRAPHS}
