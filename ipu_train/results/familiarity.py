"""Telling whether an image is like those that a model was trained on.

The measure is the correlation of the image's features with the nearest of a few prototypes. Each
prototype is the mean of several training images, and their number has a fixed limit.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Sequence

from ipu_train.errors import UserError
from ipu_train.lazy import keras, np, scipy
from ipu_train.runs.formats import ARCHIVE_ERRORS, as_archive

if TYPE_CHECKING:
    from ipu_train.model.spec import Tensor

#: The name of `predict`'s column, and of an export's output.
UNFAMILIAR = "unfamiliar"
#: A fit takes about this many training images at most.
MOST_IMAGES = 2_000

_MOST_PROTOTYPES = 64
_MOST_VALUES = 2**20
_IMAGES_PER_PROTOTYPE = 5
_FEWEST_IN_A_PROTOTYPE = 3
_ROUNDS = 10
_FOLDS = 5
_REJECTED_SHARE = 0.01
# A stray image among the unseen ones must not lower the limit.
_LUCK = 0.01
_EPSILON = 1e-12
# Rounding must not reject a copy of a prototype.
_SLACK = 1e-3


@dataclass(frozen=True)
class Familiarity:
    """An image is familiar if it correlates by more than `limit` with one of the `prototypes`.

    Its features are first multiplied by `scales`, which give each of their parts the same weight.
    """

    scales: np.ndarray
    prototypes: np.ndarray
    limit: float

    @classmethod
    def fit(cls, features: np.ndarray, widths: Sequence[int], groups: np.ndarray) -> Familiarity:
        """Sets the limit so that 1% of the images fail beside prototypes made without them.

        `widths` are those of the features' parts. The images of a group stay in one fold.
        """
        parts = np.split(features, np.cumsum(widths)[:-1], axis=1)
        sizes = [np.sqrt(np.square(part).sum(axis=1).mean()) for part in parts]
        scales = np.repeat(1 / np.maximum(sizes, _EPSILON), widths).astype(np.float32)
        directions = _directions(features * scales)
        folds = _folds(groups)
        similarities = [
            (directions[folds == fold] @ _prototypes(directions[folds != fold]).T).max(axis=1)
            for fold in np.unique(folds)
        ]
        return cls(scales, _prototypes(directions), _limit(np.concatenate(similarities)))

    @classmethod
    def read(cls, path: Path) -> Familiarity:
        try:
            with np.load(path) as file:
                return cls(file["scales"], file["prototypes"], float(file["limit"]))
        except ARCHIVE_ERRORS:
            raise UserError(
                f"{path} is damaged. Restore it, or delete it to do without `{UNFAMILIAR}`."
            ) from None

    def admitting(self, unseen: np.ndarray) -> Familiarity:
        """Lowers the limit to that of some unseen images' features, if clearly over 1% fail it.

        A network maps the images that it has memorized closer together than new ones.
        """
        margins = self.margins(np.nan_to_num(unseen))
        failing = np.count_nonzero(margins <= 0)
        if not failing or scipy.special.bdtrc(failing - 1, len(margins), _REJECTED_SHARE) > _LUCK:
            return self
        return replace(self, limit=min(self.limit, _limit(margins + self.limit)))

    def to_bytes(self) -> bytes:
        return as_archive(asdict(self))

    def margins(self, features: np.ndarray) -> np.ndarray:
        """Gives by how much each image passes the limit. It is familiar only above 0."""
        directions = _directions(features.reshape(len(features), -1) * self.scales)
        return (directions @ self.prototypes.T).max(axis=1) - self.limit

    def margin_layers(self, features: Tensor) -> Tensor:
        """Computes `margins` in stock Keras layers, as a column."""
        layers = keras.layers
        count, width = self.prototypes.shape

        def named(name: str) -> dict[str, str]:
            return {"name": f"familiarity_{name}", "dtype": "float32"}

        x = layers.Flatten(**named("features"))(features)
        x = layers.Rescaling(self.scales.tolist(), **named("scales"))(x)
        x = layers.LayerNormalization(-1, _EPSILON, False, False, **named("directions"))(x)
        correlations = layers.Dense(count, kernel_initializer="zeros", **named("prototypes"))
        x = layers.Reshape((1, count, 1), **named("row"))(correlations(x))
        correlations.set_weights([self.prototypes.T / np.sqrt(width), np.full(count, -self.limit)])
        return layers.GlobalMaxPooling2D(**named("margin"))(x)


def spliced(images: np.ndarray) -> np.ndarray:
    """Joins each image's left half with the right half of the one before it in the batch.

    No network has memorized these, so they can stand for unseen images where a run has none.
    """
    middle = images.shape[2] // 2
    return np.concatenate([images[:, :, :middle], np.roll(images, 1, 0)[:, :, middle:]], axis=2)


def _directions(features: np.ndarray) -> np.ndarray:
    """Centres each row and gives it a length of 1, so that a dot product is a correlation."""
    centred = features - features.mean(axis=1, keepdims=True)
    variances = np.square(centred).mean(axis=1, keepdims=True)
    return (centred / np.sqrt((variances + _EPSILON) * features.shape[1])).astype(np.float32)


def _prototypes(directions: np.ndarray) -> np.ndarray:
    """Runs k-means on the sphere, and drops each cluster that would describe too few images."""
    images, width = directions.shape
    count = max(min(_MOST_PROTOTYPES, images // _IMAGES_PER_PROTOTYPE, _MOST_VALUES // width), 1)
    centres = directions[np.random.default_rng(0).permutation(images)[:count]]
    for _ in range(_ROUNDS):
        nearest = (directions @ centres.T).argmax(axis=1)
        is_member = nearest == np.arange(len(centres))[:, None]
        is_kept = is_member.sum(axis=1) >= min(_FEWEST_IN_A_PROTOTYPE, images)
        centres = _directions(is_member[is_kept].astype(np.float32) @ directions)
    return centres


def _folds(groups: np.ndarray) -> np.ndarray:
    """Deals the groups out, largest first. A lone group is cut, since nothing else is left."""
    _, numbers, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) == 1:
        return np.arange(len(groups)) % _FOLDS
    return np.argsort(np.argsort(-sizes, kind="stable"))[numbers] % _FOLDS


def _limit(similarities: np.ndarray) -> float:
    limit = np.quantile(similarities, _REJECTED_SHARE)
    # Under a hundred images do not reach the lowest hundredth, so the limit lies beyond them.
    unseen = max(1 - len(similarities) * _REJECTED_SHARE, 0)
    return float(limit - unseen * (np.median(similarities) - limit) - _SLACK)
