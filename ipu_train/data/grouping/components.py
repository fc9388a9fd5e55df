"""Pairs and keys of images that belong together, and the groups that they form."""

from __future__ import annotations

from typing import Hashable, Iterable

import numpy as np
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

#: Two rows of indices, with a pair in each column.
ImagePairs = np.ndarray
#: A number from 0 for each image, which the images of one set share.
Partition = np.ndarray


def by_key(keys: Iterable[Hashable]) -> Partition:
    """Puts the images with one key in one set. An image with an empty key is a set by itself."""
    first: dict[Hashable, int] = {}
    leaders = [first.setdefault(key, index) if key else index for index, key in enumerate(keys)]
    return np.array(leaders, int)


def components(count: int, pairs: ImagePairs) -> Partition:
    """Numbers each of `count` images so that all which `pairs` connect share a number."""
    graph = coo_matrix((np.ones(pairs.shape[1], bool), tuple(pairs)), (count, count))
    return connected_components(graph, directed=False)[1] if count else np.zeros(0, int)


def joined(first: Partition, second: Partition) -> Partition:
    """The smallest sets that cut no set of either partition."""
    offset = first.max(initial=0) + 1
    return components(offset + second.max(initial=0) + 1, np.array([first, second + offset]))[first]


def crossed(*columns: np.ndarray) -> Partition:
    """A set for each combination of the columns' whole numbers."""
    sets = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        sets = np.unique(sets * (column.max(initial=0) + 1) + column, return_inverse=True)[1]
    return sets


def without(sets: Partition, is_dropped: np.ndarray) -> Partition:
    """Makes each dropped image a set by itself."""
    return crossed(np.where(is_dropped, sets.max(initial=0) + 1 + np.arange(len(sets)), sets))


def set_sizes(sets: Partition) -> np.ndarray:
    """The size of each image's set."""
    return np.bincount(sets)[sets]
