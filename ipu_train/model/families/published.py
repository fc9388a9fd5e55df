"""What the families that start from published weights have in common."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Dict, Mapping, Sequence

from ipu_train.errors import UserError
from ipu_train.lazy import keras
from ipu_train.model.spec import (
    ModelSpec,
    PublishedWeights,
    Tensor,
    Weights,
    WeightsVersion,
    refuse_other_norms,
)
from ipu_train.model.starting import hub
from ipu_train.model.starting.repository import Prefixes, Repository

HEAD = "predictions"
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
HALVES = (0.5, 0.5, 0.5)

#: Gives our weights from the maker's tensors, for images of a height and width.
WeightConversion = Callable[[Weights, Sequence[int]], Weights]
#: A model's `config.json`.
Config = Mapping[str, Any]
#: Keyword arguments for a family's function, as `hf-params` holds them.
Parameters = Dict[str, Any]


class UnsupportedModelError(Exception):
    """A config describes a network that no family builds. The message says what sets it apart."""


def published_spec(
    name: str,
    build: Callable[..., Tensor],
    stride: int,
    source: str,
    convert: WeightConversion,
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
    skipped: Prefixes = (),
) -> ModelSpec:
    """A built-in network, whose weights are at `OWNER/NAME@COMMIT` on Hugging Face."""

    def pretrained(image_size: Sequence[int], _: object) -> PublishedWeights:
        return published_weights(hub.locate(source), convert, image_size, skipped)

    return ModelSpec(
        name,
        build,
        HEAD,
        lambda _: stride,
        preprocess=lambda images: normalized(in_colour(images), mean, std),
        pretrained=pretrained,
        check_norm=partial(refuse_other_norms, name),
    )


def published_weights(
    files: hub.ModelFolder | Repository,
    convert: WeightConversion,
    image_size: Sequence[int],
    skipped: Prefixes = (),
) -> PublishedWeights:
    """Reads a model's tensors from the hub or a folder, and converts them to our weights."""
    tensors = hub.read_tensors(files, skipped)
    version = WeightsVersion(
        source=files.name, revision=files.revision, digest=hub.digest_of(tensors)
    )
    try:
        return PublishedWeights(files.name, convert(tensors, image_size), version=version)
    except (KeyError, ValueError) as error:
        raise UserError(f"The weights of {files.name} do not fit its config ({error}).") from None


def ordered_for(found: PublishedWeights, classes: Sequence[str]) -> PublishedWeights:
    """Puts a head's outputs in the order of `classes`, if it was trained on just those."""
    if found.classes is None or sorted(found.classes) != sorted(classes):
        return found
    places = {name: place for place, name in enumerate(found.classes)}
    order = [places[name] for name in classes]
    head = {
        name: x[..., order]
        for name, x in found.weights.items()
        if name.startswith(f"{HEAD}/") and x.shape[-1] == len(order)
    }
    return found._replace(weights={**found.weights, **head}, classes=tuple(classes))


def in_colour(images: Tensor) -> Tensor:
    """Casts pixels to float32, and repeats a grey channel three times."""
    x = keras.layers.Rescaling(1.0, name="cast_pixels", dtype="float32")(images)
    if x.shape[-1] == 1:
        x = keras.layers.Concatenate(name="grey_to_colour", dtype="float32")([x] * 3)
    return x


def normalized(images: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """Standardizes each colour by its `mean` and `std`, which are shares of 255."""
    scale = [1 / (255 * x) for x in std]
    offset = [-m / s for m, s in zip(mean, std)]
    return keras.layers.Rescaling(scale, offset, name="rescale_pixels", dtype="float32")(images)
