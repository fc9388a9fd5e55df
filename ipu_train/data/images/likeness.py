"""Finding near copies: the same picture resized, recompressed, brightened or mirrored.

A perceptual hash proposes pairs, and thumbnails decide. The cost grows as that of sorting does.
"""

from __future__ import annotations

import imagehash
import numpy as np
from PIL import Image

from ipu_train.data.components import ImagePairs, components
from ipu_train.runs.data_record import THUMBNAIL_SIDE

_SIZE = THUMBNAIL_SIDE, THUMBNAIL_SIDE
# Each image meets its neighbours in this many orders of the hashes, each by shuffled bits.
_ORDERS, _NEIGHBOURS = 24, 2
_MOST_DIFFERENT_BITS = 14
_BITS_IN_BYTE = np.array([bin(byte).count("1") for byte in range(256)], np.uint8)
# A thumbnail whose grey levels spread less than this shows nothing to recognize.
_LEAST_SPREAD = 2.0
# A distance is the root mean square difference of two standardized thumbnails. Up to the first,
# a pair is a copy. Different garments on a plain ground come as near as the others, so up to
# those, copies also have to stand apart from all else by this factor.
_CERTAIN, _LIKELY, _APART = 0.05, (0.08, 0.13, 0.2), 2.0
_PAIRS_AT_ONCE = 4096


def thumbnail_of(image: Image.Image) -> np.ndarray:
    small = image.convert("L").resize(_SIZE, Image.Resampling.BILINEAR)
    return np.frombuffer(small.tobytes(), np.uint8).reshape(_SIZE)


def hashes_of(thumbnails: np.ndarray) -> np.ndarray:
    """Hashes each thumbnail, folded down the middle so that its mirror image gets the same hash."""
    half = THUMBNAIL_SIDE // 2
    left, right = thumbnails[..., :half], thumbnails[..., : half - 1 : -1]
    folded = np.concatenate([np.maximum(left, right), np.minimum(left, right)[..., ::-1]], axis=2)
    images = (Image.frombytes("L", _SIZE, x.tobytes()) for x in folded)
    bits = [imagehash.phash(image, highfreq_factor=2).hash for image in images]
    return np.packbits(bits).view(">u8")


def near_copies(thumbnails: np.ndarray, hashes: np.ndarray, labels: np.ndarray) -> ImagePairs:
    """Finds the pairs of images that show one picture, and have one label.

    With another label, a likeness cannot raise a score: it is a mirrored sign, or a small defect.
    """
    pairs = _candidates(hashes, labels)
    chunks = np.array_split(pairs, pairs.shape[1] // _PAIRS_AT_ONCE + 1, axis=1)
    distances = np.concatenate([_distances(*thumbnails[chunk]) for chunk in chunks])
    are_copies = distances < _CERTAIN
    for limit in _LIKELY:
        inner = components(len(labels), pairs[:, distances < limit])
        first, second = inner[pairs[:, distances < _APART * limit]]
        crowded = np.r_[first[first != second], second[first != second]]
        are_copies |= (distances < limit) & ~np.isin(inner[pairs[0]], crowded)
    return pairs[:, are_copies]


def _candidates(hashes: np.ndarray, labels: np.ndarray) -> ImagePairs:
    """Finds pairs whose hashes differ in few bits, by sorting in many orders (Charikar, 2002)."""
    hashes, count = hashes.astype("<u8"), len(hashes)
    bits = np.unpackbits(hashes.view(np.uint8).reshape(-1, 8), axis=1)
    classes = np.unique(labels, return_inverse=True)[1].astype(np.uint64)
    generator, found = np.random.RandomState(0), []  # NumPy never changes this one's numbers.
    for _ in range(_ORDERS):
        keys = np.ascontiguousarray(np.packbits(bits[:, generator.permutation(64)], axis=1))
        order = np.lexsort((keys.view("<u8")[:, 0], classes))
        for step in range(1, _NEIGHBOURS + 1):
            one, other = order[:-step], order[step:]
            differing = _BITS_IN_BYTE[(hashes[one] ^ hashes[other]).view(np.uint8)].reshape(-1, 8)
            is_near = (differing.sum(1) <= _MOST_DIFFERENT_BITS) & (labels[one] == labels[other])
            found.append((np.minimum(one, other) * count + np.maximum(one, other))[is_near])
    return np.array(np.divmod(np.unique(np.concatenate(found)), max(count, 1)))


def _distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Measures how far each pair of thumbnails is apart, mirrored if that brings them nearer."""

    def products(one: np.ndarray, other: np.ndarray) -> np.ndarray:
        return np.einsum("nij,nij->n", one, other) / THUMBNAIL_SIDE**2

    first, second = (x - x.mean((1, 2), np.float32, keepdims=True) for x in (first, second))
    spreads = np.sqrt([products(first, first), products(second, second)])
    shared = np.maximum(products(first, second), products(first, second[:, :, ::-1]))
    correlations = np.minimum(shared / np.maximum(spreads, _LEAST_SPREAD).prod(0), 1)
    return np.where(spreads.min(0) < _LEAST_SPREAD, np.inf, np.sqrt(2 - 2 * correlations))
