"""Cheap descriptions of what images look like, by which copies and subjects are recognized."""

from __future__ import annotations

import numpy as np
from PIL import Image

THUMBNAIL_SIDE = 16
_SIDE = 64
PREVIEW_SHAPE = _SIDE, _SIDE, 3

_QUANTILES = np.array([0.03, 0.25, 0.5, 0.75, 0.97])
_STEPS = (1, 2, 4, 8)
#: `thumbnail` is grey. `colour` and `texture` hardly change when the view shifts.
FIELDS = [
    ("thumbnail", "u1", (THUMBNAIL_SIDE, THUMBNAIL_SIDE)),
    ("colour", "f2", 3 * len(_QUANTILES)),
    ("texture", "f2", 4 * len(_STEPS) + len(_QUANTILES)),
]


def preview_of(image: Image.Image) -> np.ndarray:
    """Squeezes an RGB image to `PREVIEW_SHAPE`."""
    return np.asarray(image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, None, 3))


def describe(previews: np.ndarray) -> dict[str, np.ndarray]:
    """Gives the `FIELDS` of a batch of previews."""
    # Pillow converts and resizes a batch fastest as one tall image.
    tall = Image.fromarray(previews.reshape(-1, _SIDE, 3)).convert("L")
    grey = np.asarray(tall).reshape(-1, _SIDE, _SIDE)
    return {"thumbnail": _thumbnails(grey), "colour": _colour(previews), "texture": _texture(grey)}


def _thumbnails(grey: np.ndarray) -> np.ndarray:
    """Shrinks grey previews with the weights of Pillow's `BILINEAR`."""
    identity = Image.fromarray(np.eye(_SIDE, dtype=np.float32))
    weights = np.asarray(identity.resize((_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR))
    return np.rint(weights @ grey.astype(np.float32) @ weights.T)


def _colour(previews: np.ndarray) -> np.ndarray:
    """Quantiles of the brightness, and of two differences between the channels."""
    red, green, blue = (previews[:, ::3, ::3, x].astype(np.float32) for x in range(3))
    planes = (red + green + blue) / 3, red - green, (red + green) / 2 - blue
    return np.concatenate([_quantiles(plane) for plane in planes], axis=1)


def _texture(grey: np.ndarray) -> np.ndarray:
    """How much the brightness changes, over several distances and in four directions."""
    grey = grey.astype(np.int16)
    means = []
    for step in _STEPS:
        top, bottom = grey[:, :-step:2], grey[:, step::2]
        left, right = slice(None, -step), slice(step, None)
        pairs = (
            (top, bottom),
            (top[..., left], top[..., right]),
            (top[..., left], bottom[..., right]),
            (top[..., right], bottom[..., left]),
        )
        means += [np.abs(one - other).mean((1, 2), np.float32) for one, other in pairs]
    corner = grey[:, :-1:3, :-1:3]
    gradients = np.abs(corner - grey[:, 1::3, :-1:3]) + np.abs(corner - grey[:, :-1:3, 1::3])
    return np.log1p(np.c_[np.transpose(means), _quantiles(gradients)])


def _quantiles(planes: np.ndarray) -> np.ndarray:
    ordered = np.sort(planes.reshape(len(planes), -1), axis=1)
    return ordered[:, (_QUANTILES * ordered.shape[1]).astype(int)]
