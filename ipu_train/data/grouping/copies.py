"""Finding near copies: one image resized, recompressed, brightened, flipped or turned.

A hash proposes pairs, and thumbnails decide. The cost grows as that of sorting does.
"""

from __future__ import annotations

import numpy as np

from ipu_train.data.grouping.components import ImagePairs, components, set_sizes
from ipu_train.data.images.descriptors import THUMBNAIL_SIDE

_PIXELS = THUMBNAIL_SIDE**2
# Each image meets its neighbours in this many orders of the hashes, each by shuffled bits.
_ORDERS = 24
_NEIGHBOURS = 2
_BITS = 64
_MOST_DIFFERENT_BITS = 14
_BITS_IN_BYTE = np.array([bin(byte).count("1") for byte in range(256)], np.uint8)
# A thumbnail whose grey levels spread less than this shows nothing to recognize.
_LEAST_SPREAD = 2.0
# A distance is the root mean square difference of two standardized thumbnails. Up to the first,
# a pair is a copy. Different garments on a plain ground come as near as the others, so up to
# those, copies also have to stand apart from all else by this factor.
_CERTAIN = 0.05
_LIKELY = (0.08, 0.13, 0.2)
_APART = 2.0
_LABEL_BITS = np.uint64(20)
_AT_ONCE = 4096
# More near copies than this, which make up over this share of the images, show a fixed scene.
_MOST_COPIES = 8
_SCENE_SHARE = 0.2


def _orientations() -> np.ndarray:
    """For each of the eight ways to flip and turn a thumbnail, where its pixels come from."""
    grid = np.arange(_PIXELS).reshape(THUMBNAIL_SIDE, THUMBNAIL_SIDE)
    return np.array([np.rot90(x, turns).ravel() for x in (grid, grid.T) for turns in range(4)])


_ORIENTATIONS = _orientations()
# The sets of pixels that flips and turns move into each other.
_ORBITS = np.unique(np.sort(_ORIENTATIONS.T, axis=1), axis=0)


def near_copies(thumbnails: np.ndarray, labels: np.ndarray) -> ImagePairs:
    """Finds the pairs of images that show one image, and have one label.

    With another label, a likeness cannot raise a score: it is a mirrored sign, or a small defect.
    """
    thumbnails = thumbnails.reshape(-1, _PIXELS)
    hashes, has_detail = _hashes(thumbnails)
    shown = np.flatnonzero(has_detail)
    pairs = shown[_candidates(hashes[shown], labels[shown])]
    chunks = np.array_split(pairs, pairs.shape[1] // _AT_ONCE + 1, axis=1)
    distances = np.concatenate([_distances(*thumbnails[chunk]) for chunk in chunks])
    are_copies = distances < _CERTAIN
    for limit in _LIKELY:
        inner = components(len(labels), pairs[:, distances < limit])
        first, second = inner[pairs[:, distances < _APART * limit]]
        crowded = np.r_[first[first != second], second[first != second]]
        are_copies |= (distances < limit) & ~np.isin(inner[pairs[0]], crowded)
    return pairs[:, are_copies]


def have_copies(thumbnails: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Whether each image has a near copy among the `others`, whatever their labels."""
    both = np.concatenate([thumbnails, others])
    labels = np.zeros(len(both), int)
    sets = components(len(both), near_copies(both, labels))
    sizes = set_sizes(sets)
    shows_scene = (sizes > _MOST_COPIES) & (sizes > _SCENE_SHARE * len(both))
    return (np.isin(sets, sets[len(thumbnails) :]) & ~shows_scene)[: len(thumbnails)]


def _standardized(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gives rows of mean 0 and root mean square 1, and the spread that each had."""
    values = thumbnails - thumbnails.mean(1, np.float32, keepdims=True)
    spreads = np.sqrt(np.einsum("np,np->n", values, values) / _PIXELS)
    values /= np.maximum(spreads, _LEAST_SPREAD)[:, None]
    return values, spreads


def _hashes(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Hashes thumbnails by random projections, in a way that no flip or turn changes.

    Also tells which of them show enough to be recognized.
    """
    # NumPy never changes this generator's numbers.
    directions = np.float32(np.random.RandomState(0).normal(size=(_ORBITS.size, _BITS)))
    projections = np.zeros((len(thumbnails), _BITS), np.float32)
    spreads = np.zeros(len(thumbnails), np.float32)
    for start in range(0, len(thumbnails), _AT_ONCE):
        part = slice(start, start + _AT_ONCE)
        values, spreads[part] = _standardized(thumbnails[part])
        folded = np.sort(values[:, _ORBITS], axis=2)
        projections[part] = folded.reshape(len(folded), -1) @ directions
    bits = projections > np.median(projections, axis=0) if len(thumbnails) else projections > 0
    return np.packbits(bits, axis=1), spreads >= _LEAST_SPREAD


def _candidates(hashes: np.ndarray, labels: np.ndarray) -> ImagePairs:
    """Finds pairs whose hashes differ in few bits, by sorting in many orders (Charikar, 2002)."""
    count = len(hashes)
    bits = np.unpackbits(hashes, axis=1)
    generator = np.random.RandomState(0)
    classes = labels.astype(np.uint64) << (np.uint64(_BITS) - _LABEL_BITS)
    found = []
    for _ in range(_ORDERS):
        shuffled = np.packbits(bits.take(generator.permutation(_BITS), axis=1), axis=1)
        # The label takes the place of the highest bits, so that one sort serves.
        order = np.argsort(shuffled.view("<u8")[:, 0] >> _LABEL_BITS | classes, kind="stable")
        for step in range(1, _NEIGHBOURS + 1):
            one = order[:-step]
            other = order[step:]
            differing = _BITS_IN_BYTE[hashes[one] ^ hashes[other]].sum(1)
            is_near = (differing <= _MOST_DIFFERENT_BITS) & (labels[one] == labels[other])
            found.append((np.minimum(one, other) * count + np.maximum(one, other))[is_near])
    return np.array(np.divmod(np.unique(np.concatenate(found)), max(count, 1)))


def _distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Measures how far each pair of thumbnails is apart, at their nearest flip or turn."""
    one, _ = _standardized(first)
    other = _standardized(second)[0].reshape(-1, THUMBNAIL_SIDE, THUMBNAIL_SIDE)
    one = one.reshape(other.shape)
    transposed = np.ascontiguousarray(other.transpose(0, 2, 1))
    mirrored = np.ascontiguousarray(one[:, :, ::-1])
    products = [
        np.einsum("nij,nij->n", left, right[:, ::direction])
        for left in (one, mirrored)
        for right in (other, transposed)
        for direction in (1, -1)
    ]
    return np.sqrt(2 - 2 * np.minimum(np.max(products, axis=0) / _PIXELS, 1))
