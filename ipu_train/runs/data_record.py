"""Which images a run trained on and which it held out, by their content."""

from __future__ import annotations

import hashlib
import io
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterable, NamedTuple, Sequence

from ipu_train.errors import UserError
from ipu_train.files import write_bytes
from ipu_train.lazy import np
from ipu_train.runs.formats import as_archive

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

#: For a record whose label is inside it, and so covered by its digest.
UNREAD_LABEL = -1
THUMBNAIL_SIDE = 16
#: The fields by which near copies of an image are known. `label` is a digest of its class's name.
LIKENESS = [
    ("thumbnail", "u1", (THUMBNAIL_SIDE, THUMBNAIL_SIDE)),
    ("hash", "<u8"),
    ("label", "<u8"),
]


def no_likenesses() -> np.ndarray:
    return np.zeros(0, LIKENESS)


def digest(chunks: Iterable[Any]) -> int:
    """The first 64 bits of the SHA-256 of some buffers."""
    state = hashlib.sha256()
    for chunk in chunks:
        state.update(chunk)
    return int.from_bytes(state.digest()[:8], "big")


class Contents(NamedTuple):
    """The digests and the label of each image of a split, in its order.

    `digests` are of the stored bytes, which no release of a decoder changes. `pixel_digests` are
    the same for copies in other formats or with other metadata.
    """

    digests: np.ndarray
    pixel_digests: np.ndarray
    labels: np.ndarray

    @classmethod
    def of(cls, digests: ArrayLike, pixel_digests: ArrayLike, labels: ArrayLike) -> Contents:
        return cls(*map(np.asarray, (digests, pixel_digests, labels), ("u8", "u8", "i4")))

    @classmethod
    def joined(cls, parts: Sequence[Contents]) -> Contents:
        return cls(*map(np.concatenate, zip(*parts)))

    def take(self, indices: np.ndarray) -> Contents:
        return Contents(*(column[indices] for column in self))

    @property
    def all_digests(self) -> np.ndarray:
        return np.union1d(self.digests, self.pixel_digests)

    def are_among(self, digests: np.ndarray) -> np.ndarray:
        return np.isin(self.digests, digests) | np.isin(self.pixel_digests, digests)


def fingerprint(classes: Sequence[str], train: Contents, validation: Contents) -> str:
    """Returns a digest of the images with their classes and splits, whatever their order."""
    state = hashlib.sha256(json.dumps([list(classes), len(train.labels)]).encode())
    for part in (train, validation):
        order = np.lexsort((part.labels, part.digests))
        state.update(part.digests[order].astype("<u8").tobytes())
        state.update(part.labels[order].astype("<i4").tobytes())
    return state.hexdigest()


@dataclass(frozen=True)
class DataRecord:
    """The images that a run trained on and held out, and those of the runs before it.

    `is_held_out` tells that the run drew its validation images from its training images.

    `trained_before` and `held_out_before` are digests from the runs that it started from. With
    `has_unknown_origin`, the first of them began with weights whose training images are unknown.
    `starting_weights` is a digest of those that `init-from` gave this run, or 0. `likenesses` are
    those of the folders' images that the weights were ever trained on.
    """

    train: Contents
    validation: Contents
    is_held_out: bool
    trained_before: np.ndarray
    held_out_before: np.ndarray
    has_unknown_origin: bool = False
    starting_weights: int = 0
    likenesses: np.ndarray = field(default_factory=no_likenesses)

    @property
    def trained(self) -> np.ndarray:
        """The digests of all that the weights were ever trained on."""
        return np.union1d(self.train.all_digests, self.trained_before)

    @property
    def held_out(self) -> np.ndarray:
        scored = np.union1d(self.validation.all_digests, self.held_out_before)
        return np.setdiff1d(scored, self.trained)

    @property
    def checksum(self) -> str:
        """A digest of which images are on which side, and in which order."""
        parts = (self.train.digests, self.validation.digests, self.trained_before)
        return hashlib.sha256(b"/".join(x.astype("<u8").tobytes() for x in parts)).hexdigest()

    def has_fingerprint(self, wanted: str, classes: Sequence[str]) -> bool:
        """Whether these are the images of a fingerprint, taken before or after holding out."""
        whole = Contents.joined([self.train, self.validation]), Contents.of([], [], [])
        return any(
            fingerprint(classes, *x) == wanted for x in (whole, (self.train, self.validation))
        )

    def to_bytes(self) -> bytes:
        arrays = {name: x for name, x in vars(self).items() if not isinstance(x, Contents)}
        arrays["starting_weights"] = np.uint64(self.starting_weights)
        for split in ("train", "validation"):
            arrays.update({f"{split}/{k}": x for k, x in getattr(self, split)._asdict().items()})
        return as_archive(arrays)

    @classmethod
    def from_bytes(cls, data: bytes) -> DataRecord:
        with np.load(io.BytesIO(data), allow_pickle=False) as stored:
            train, validation = (
                Contents.of(*(stored[f"{split}/{name}"] for name in Contents._fields))
                for split in ("train", "validation")
            )
            before = stored["trained_before"], stored["held_out_before"]
            origin = bool(stored.get("has_unknown_origin")), int(stored.get("starting_weights", 0))
            likenesses = stored.get("likenesses", no_likenesses()).astype(LIKENESS)
            return cls(train, validation, bool(stored["is_held_out"]), *before, *origin, likenesses)

    def write(self, path: Path) -> None:
        write_bytes(path, self.to_bytes())

    @classmethod
    def read(cls, path: Path) -> DataRecord:
        try:
            return cls.from_bytes(path.read_bytes())
        except Exception:  # A damaged archive fails in any of a dozen ways.
            raise UserError(
                f"{path} is missing or damaged, so it is unknown which images the run was trained "
                "on. Restore it. The run can still predict and export."
            ) from None
