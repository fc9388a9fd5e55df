"""Pairs of images that belong together, and the groups that they form."""

from __future__ import annotations

from typing import Hashable, Iterable

import numpy as np
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

#: Two rows of indices, with a pair in each column.
ImagePairs = np.ndarray


def pairs_by_key(keys: Iterable[Hashable]) -> ImagePairs:
    """Pairs each image with the first that has the same key. An empty key pairs with nothing."""
    first: dict[Hashable, int] = {}
    pairs = ((first.setdefault(key, index), index) for index, key in enumerate(keys) if key)
    return np.array([x for x in pairs if x[0] != x[1]], int).reshape(-1, 2).T


def components(count: int, pairs: ImagePairs) -> np.ndarray:
    """Numbers each of `count` images so that all which `pairs` connect share a number."""
    graph = coo_matrix((np.ones(pairs.shape[1], bool), tuple(pairs)), (count, count))
    return connected_components(graph, directed=False)[1] if count else np.zeros(0, int)
