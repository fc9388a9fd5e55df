"""Reading subjects from files' paths: by a user's pattern, or by a tool's source image."""

from __future__ import annotations

import os
import re
from typing import Collection, Mapping, Sequence

from ipu_train.data.discovery.names import stem
from ipu_train.data.discovery.reports import Subjects
from ipu_train.errors import UserError

SOURCE_IMAGES = "their source image's name"

# These tools' alterations may leave no likeness, and their names are beyond doubt.
_ALTERED = re.compile(
    r"(.+?)(?:_[a-z]{3,4})?\.rf\.\w+"  # Roboflow
    r"|.+?_original_(.+)\.\w+_[0-9a-f-]{36}",  # Augmentor
    re.IGNORECASE,
)


def source_images(labels: Mapping[str, str]) -> Subjects:
    """Groups a tool's altered copies with their source image, within the class in `labels`."""
    matches = {path: _ALTERED.fullmatch(stem(path)) for path in labels}
    sources = {x: f"{labels[x]}/{y[y.lastindex or 0]}" for x, y in matches.items() if y}
    originals = {path: f"{labels[path]}/{stem(path)}" for path in labels} if sources else {}
    named = set(sources.values())
    keys = {**{path: key for path, key in originals.items() if key in named}, **sources}
    return Subjects(SOURCE_IMAGES, keys, is_certain=False, is_likely=True)


def by_pattern(
    pattern: str, roots: Sequence[str], paths: Collection[str], is_required: bool
) -> Subjects:
    """Takes each image's subject from the first group of `pattern`, in its path below its root."""
    compiled = re.compile(pattern)
    matches = {path: compiled.search(_below(roots, path)) for path in paths}
    keys = {path: match[1] for path, match in matches.items() if match and match[1]}
    if is_required and not keys:
        raise UserError(
            f"group-pattern {pattern} is in no image's path, such as {_below(roots, min(paths))}. "
            "Correct it, and put it in quotation marks."
        )
    return Subjects(f"the pattern {pattern}", keys)


def _below(roots: Sequence[str], path: str) -> str:
    # The validation folder comes last, and may lie in the training folder.
    root = next((x for x in reversed(roots) if path.startswith(os.path.join(x, ""))), roots[0])
    return os.path.relpath(path, root).replace(os.sep, "/")
