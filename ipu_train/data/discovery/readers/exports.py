"""What files' names claim: the source image from which a tool made altered copies."""

from __future__ import annotations

import re
from typing import Mapping

from ipu_train.data.discovery.claims import Subjects
from ipu_train.data.discovery.names import stem

_ALTERED = re.compile(
    r"(.+?)(?:_[a-z]{3,4})?\.rf\.\w+"  # Roboflow
    r"|.+?_original_(.+)\.\w+_[0-9a-f-]{36}"  # Augmentor
    r"|(?:aug|augmented|copy of)[ _-](.+)"
    r"|(.+?)(?:[ _-]+(?:aug|augmented|[hv]?flip|flipped|mirror|rot|rotated|crop|cropped|copy)"
    r"[\d ()_-]*)+",
    re.IGNORECASE,
)


def source_images(labels: Mapping[str, int]) -> Subjects:
    """Groups altered copies with their source image, by name and within the class in `labels`."""
    matches = {path: _ALTERED.fullmatch(stem(path)) for path in labels}
    sources = {x: f"{labels[x]}/{y[y.lastindex or 0]}" for x, y in matches.items() if y}
    originals = {path: f"{labels[path]}/{stem(path)}" for path in labels} if sources else {}
    named = set(sources.values())
    keys = {**{path: key for path, key in originals.items() if key in named}, **sources}
    return Subjects("their source image's name", keys)
