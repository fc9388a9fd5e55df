"""The images as points, near each other where they look alike, in several respects."""

from __future__ import annotations

import numpy as np

from ipu_train.data.examples import Examples
from ipu_train.data.grouping.components import Partition, components, crossed, joined, set_sizes
from ipu_train.data.images.store import FolderImages

#: The respects in which images are compared. The last one combines the others but the layout.
RESPECTS = ("colour", "texture", "layout", "overall")
_MATCHING_COSINE = 0.8
_MATCHED_SHARE = 0.8
_MOST_MATCHED = 2_000


def points(examples: Examples, respect: str) -> np.ndarray:
    """Gives a row for each image, centred, and with a mean squared length of 1."""
    assert isinstance(examples.images, FolderImages)
    facts = examples.images.facts
    rows = examples.rows
    if respect == "overall":
        parts = [points(examples, "colour"), points(examples, "texture")]
        return np.concatenate([*parts, _scaled(np.log(facts["size"][rows], dtype=np.float32))], 1)
    if respect != "layout":
        return _scaled(facts[respect][rows].astype(np.float32))
    thumbnails = facts["thumbnail"][rows]
    halved = sum(thumbnails[:, y::2, x::2].astype(np.float32) for y in (0, 1) for x in (0, 1))
    values = np.reshape(halved, (len(rows), -1))
    values -= values.mean(1, keepdims=True)
    return values / (np.linalg.norm(values, axis=1, keepdims=True) + 8)


def nearness(queries: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Gives a row for each query, in which nearer points have greater values."""
    products = queries @ others.T
    products -= np.square(others).sum(1) / 2
    return products


def shared_look(examples: Examples, sets: Partition) -> float:
    """How far each set looks the same in all its classes: near 1 for a camera, and else near 0."""
    cells = crossed(sets, examples.labels)
    offsets = _offsets(examples, cells)
    owners = np.zeros(len(offsets), int)
    owners[cells] = crossed(sets)
    counts = np.bincount(owners)
    squares = np.bincount(owners, np.square(offsets).sum(1))
    sums = _means(offsets, owners) * counts[:, None]
    products = np.square(sums).sum() - squares.sum()
    return float(products / max((counts - 1) @ squares, 1e-9))


def matched_across_classes(examples: Examples, sets: Partition) -> Partition | None:
    """Merges the sets of different classes that look the same, if nearly all have such a match."""
    cells = crossed(sets, examples.labels)
    is_member = set_sizes(cells) > 1
    large, firsts = np.unique(cells[is_member], return_index=True)
    if not 1 < len(large) <= _MOST_MATCHED:
        return None
    offsets = _offsets(examples, cells)[large]
    offsets /= np.linalg.norm(offsets, axis=1, keepdims=True) + 1e-3
    labels = examples.labels[is_member][firsts]
    matches = (offsets @ offsets.T > _MATCHING_COSINE) & (labels[:, None] != labels)
    if np.isin(cells[is_member], large[matches.any(1)]).mean() < _MATCHED_SHARE:
        return None
    return components(cells.max() + 1, large[np.array(np.nonzero(matches))])[cells]


def merged_across_classes(examples: Examples, sets: Partition) -> Partition:
    """Joins the sets that match across classes, unless that merges any within a class."""
    matched = matched_across_classes(examples, sets)
    if matched is None:
        return sets
    merged = joined(sets, matched)
    before, after = (crossed(x, examples.labels).max() for x in (sets, merged))
    return merged if before == after else sets


def relative_spreads(examples: Examples, sets: Partition, respect: str) -> np.ndarray:
    """For each image, the variance of its set's images in its class, over that within a class."""
    values = points(examples, respect)

    def variances(parts: Partition) -> np.ndarray:
        squares = np.square(centred(values, parts)).sum(1)
        return np.bincount(parts, squares)[parts] / np.maximum(set_sizes(parts) - 1, 1)

    return variances(crossed(sets, examples.labels)) / (variances(examples.labels).mean() + 1e-9)


def centred(values: np.ndarray, sets: Partition) -> np.ndarray:
    """Subtracts from each image's point the mean of its set."""
    return values - _means(values, sets).astype(np.float32)[sets]


def _offsets(examples: Examples, cells: Partition) -> np.ndarray:
    """How the mean look of each cell, which lies in one class, differs from that of its class."""
    values = np.c_[points(examples, "overall"), points(examples, "layout")]
    return _means(centred(values, examples.labels), cells)


def _means(values: np.ndarray, sets: Partition) -> np.ndarray:
    sums = np.stack([np.bincount(sets, column) for column in values.T], axis=1)
    return sums / np.maximum(np.bincount(sets), 1)[:, None]


def _scaled(values: np.ndarray) -> np.ndarray:
    """Standardizes each column, but does not magnify one that hardly varies."""
    values = values - values.mean(0)
    variances = np.square(values).mean(0)
    values /= np.sqrt(variances + 0.05 * variances.mean() + 1e-6)
    return values / np.sqrt(np.float32(values.shape[1]))
