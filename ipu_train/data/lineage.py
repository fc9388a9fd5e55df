"""What some weights have been trained on, through all the runs that led to them."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from ipu_train.data.discovery.names import TRAIN
from ipu_train.data.examples import SELECTION, Examples
from ipu_train.data.grouping import copies
from ipu_train.data.images.descriptors import THUMBNAIL_SIDE
from ipu_train.data.images.store import FolderImages


def _no_digests() -> np.ndarray:
    return np.zeros(0, "u8")


def _no_thumbnails() -> np.ndarray:
    return np.zeros((0, THUMBNAIL_SIDE, THUMBNAIL_SIDE), np.uint8)


@dataclass(frozen=True, eq=False)
class Lineage:
    """The images that weights have seen, and those that were kept from them. By default, none.

    Attributes:
        trained: The digests of all that the weights were trained on or selected by.
        held_out: The digests of those that were only ever scored.
        thumbnails: Of the folders' trained images, by which near copies of them are known.
        has_unknown_origin: Whether the first run began with weights of unknown training images.
    """

    trained: np.ndarray = field(default_factory=_no_digests)
    held_out: np.ndarray = field(default_factory=_no_digests)
    thumbnails: np.ndarray = field(default_factory=_no_thumbnails)
    has_unknown_origin: bool = False

    def after(self, examples: Examples) -> Lineage:
        """The lineage of these weights once a run has trained them on `examples`."""
        if examples.images.is_synthetic:
            return self
        seen = examples.subset(np.isin(examples.splits, [TRAIN, SELECTION]))
        trained = np.union1d(self.trained, seen.all_digests)
        scored = np.union1d(self.held_out, examples.validation.all_digests)
        new = _thumbnails(seen.subset(~seen.are_among(self.trained)))
        thumbnails = np.concatenate([self.thumbnails, new])
        return Lineage(trained, np.setdiff1d(scored, trained), thumbnails, self.has_unknown_origin)

    def has_seen(self, examples: Examples) -> np.ndarray:
        """Whether the weights were trained on each image, or on a near copy under any label."""
        is_seen = examples.are_among(self.trained)
        new = np.flatnonzero(~is_seen & ~examples.are_among(self.held_out))
        thumbnails = _thumbnails(examples.subset(new))
        if len(thumbnails) and len(self.thumbnails):
            is_seen[new] = copies.have_copies(thumbnails, self.thumbnails)
        return is_seen


def _thumbnails(examples: Examples) -> np.ndarray:
    if not isinstance(examples.images, FolderImages):
        return _no_thumbnails()
    return examples.images.facts["thumbnail"][examples.rows]
