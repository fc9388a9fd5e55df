"""What a model family declares about each of its networks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import (
    Any,
    Callable,
    Dict,
    Iterable,
    Mapping,
    NamedTuple,
    Optional,
    Sequence,
    TypedDict,
    Union,
)

from ipu_train.errors import UserError
from ipu_train.lazy import keras, np, tf

#: What passes between layers while a model is built: either Keras's symbolic tensor.
Tensor = Union["keras.KerasTensor", "tf.Tensor"]
#: A tensor's sizes, with None for one that varies.
Shape = Sequence[Optional[int]]
#: Arrays by the names of weights, such as `conv1_bn/gamma`.
Weights = Dict[str, "np.ndarray"]

DEFERRED_MOMENTUM = 0.97
#: Ends the name of a family's depthwise layer, whose kernel then has one name with either Keras.
PER_CHANNEL = "_per_channel"
#: The values of `init-from` that ask for a model's published weights.
PUBLISHED = ("pretrained", "imagenet")


class NormLayer(TypedDict, total=False):
    """The value of the option `norm-layer`."""

    name: str
    momentum: float
    num_groups: int
    channels_per_group: int


class NoiseOptions(TypedDict, total=False):
    """The value of `noise-injector` or `noise-multiplier`: the layer's arguments, and `after`."""

    scale: float
    uniform: bool
    absolute: bool
    forwards: bool
    backwards: bool
    after: Sequence[str]


class LayerStatistic(NamedTuple):
    """A share for some layers, which goes in the summary under `key` and in the report.

    `measure` takes the trained model and batches of images, and gives a value for each layer.
    """

    key: str
    title: str
    unit: str
    measure: Callable[[keras.Model, Iterable[tf.Tensor]], Mapping[str, float]]


class WeightsVersion(TypedDict):
    """Which published weights a run began with. `run.json` stores it.

    `revision` is a commit on Hugging Face, or None for a folder. `digest` identifies the
    tensors that were read, however their files divide them.
    """

    source: str
    revision: str | None
    digest: str


class PublishedWeights(NamedTuple):
    """A network's published weights, with the fields that `StartingWeights` explains."""

    source: str
    weights: Weights
    conventions: Mapping[str, object] = {}
    classes: Sequence[str] | None = None
    version: WeightsVersion | None = None


@dataclass(frozen=True)
class ModelSpec:
    """How to build one network, and what a run has to know of it. It loads no TensorFlow.

    Attributes:
        name: The value of `model-name`.
        build: `build(factory, images, num_classes, **parameters)` gives the logits of normalized
            images. The `LayerFactory` makes layers in the run's precision and with its norm.
        head: The name of the layer that makes the logits. None means the last one with weights.
        total_stride: How many times smaller than the image its smallest convolved map is, given
            the parameters.
        size_step: What an image's sides are best multiples of, if that is not the total stride.
        parameters: A dataclass with the one option that holds the family's parameters.
        preprocess: `preprocess(images)` for pixels from 0 to 255, in place of `pixel-norm`.
        pretrained: `pretrained(image_size, parameters)` fetches its published weights.
        implied_options: Gives the options that naming it sets, unless they are given with it.
        first_weights: `first_weights(weights, images)` gives the weights that a new run changes,
            from the random ones by name and from a sample of normalized training images.
        check_norm: Raises a `UserError` for a `norm-layer` that it cannot have.
        statistic: What to measure in the trained model.
        brings_own_layers: Whether it is any Keras model, not made by the factory.
        is_users_code: Whether building it runs code that the user named.
    """

    name: str
    build: Callable[..., Tensor]
    head: str | None
    total_stride: Callable[[Mapping[str, Any]], int]
    parameters: type | None = None
    size_step: int | None = None
    preprocess: Callable[[Tensor], Tensor] | None = None
    pretrained: Callable[[Sequence[int], Mapping[str, Any]], PublishedWeights] | None = None
    implied_options: Callable[[], Mapping[str, object]] = dict
    first_weights: Callable[[Weights, np.ndarray], Weights] | None = None
    check_norm: Callable[[NormLayer], None] = lambda _: None
    statistic: LayerStatistic | None = None
    brings_own_layers: bool = False
    is_users_code: bool = False


def refuse_other_norms(name: str, norm_layer: NormLayer) -> None:
    """Refuses group norm for a model that brings its own norms."""
    if norm_layer["name"] == "group_norm":
        raise UserError(f"{name} brings its own norms: leave norm-layer group_norm out.")
