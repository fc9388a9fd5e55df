"""Building a network by name: bare, or as the classifier that takes pixels."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, Callable, Mapping, Sequence

import tensorflow as tf

from ipu_train.compat import keras
from ipu_train.errors import UserError, suggestion
from ipu_train.model import networks
from ipu_train.model.parts import Parts, Tensor
from ipu_train.model.spiking_resnet import spiking_resnet

NETWORKS: dict[str, Callable[..., Tensor]] = {
    "toy_model": partial(networks.toy_model, normalized=False),
    "toy_model_bn": partial(networks.toy_model, normalized=True),
    **{
        f"cifar_resnet{6 * blocks + 2}": partial(networks.cifar_resnet, blocks_per_stage=blocks)
        for blocks in (1, 3, 5, 7, 9)
    },
    "resnet18": partial(networks.resnet, blocks=(2, 2, 2, 2), bottleneck=False),
    "resnet34": partial(networks.resnet, blocks=(3, 4, 6, 3), bottleneck=False),
    "resnet50": partial(networks.resnet, blocks=(3, 4, 6, 3), bottleneck=True),
    "spiking_resnet": spiking_resnet,
}
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_DEVIATION = (0.229, 0.224, 0.225)
_GRAPHCORE_FIELDS = ("strided_groups", "first_block_projects")


def build_model(
    name: str,
    input_shape: Sequence[int],
    num_classes: int,
    *,
    norm_layer: Mapping[str, Any] | None = None,
    seed: int | None = None,
    **spiking_params: Any,
) -> keras.Model:
    """A network from normalized, channels-last images to logits, in Keras's global dtype policy.

    `name` and `norm_layer` are as the options `model-name` and `norm-layer`. The other keywords
    are for `spiking_resnet`, as the keys of `spiking-params`.
    """
    if name not in NETWORKS:
        raise UserError(f"Unknown model {name!r}.{suggestion(name, NETWORKS)}")
    if spiking_params and name != "spiking_resnet":
        raise TypeError(f"{name} takes no argument {next(iter(spiking_params))}.")
    policy = keras.mixed_precision.global_policy().name
    parts = Parts(norm_layer or {"name": "custom_batch_norm"}, policy, seed)
    images = keras.Input(tuple(input_shape), name="images")
    logits = NETWORKS[name](parts, images, num_classes, **spiking_params)
    return keras.Model(images, logits, name=name)


def logits_of(classifier: Callable[..., tf.Tensor], images: tf.Tensor) -> tf.Tensor:
    """Inference. A lone image runs twice, since oneDNN has no fast kernel for a batch of one."""
    count = tf.shape(images)[0]
    batch = tf.tile(tf.cast(images, tf.float32), [tf.where(tf.equal(count, 1), 2, 1), 1, 1, 1])
    return classifier(batch, training=False)[:count]


@dataclass(frozen=True)
class Architecture:
    """All that is needed to build a run's classifier again. Run directories store it.

    `pixel_norm` is `unit` (divide by 255), `per_image` or `imagenet`. `symmetric_padding` pads
    strided convolutions on both sides, as weights from PyTorch expect. `centre_share` is the part
    of a picture's shorter side that is classified; None squeezes all of it into the input.
    """

    name: str
    input_shape: Sequence[int]
    classes: Sequence[str]
    norm_layer: Mapping[str, Any]
    pixel_norm: str
    symmetric_padding: bool = False
    centre_share: float | None = None
    spiking_params: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def from_mapping(cls, stored: Mapping[str, Any]) -> Architecture:
        shape, classes = tuple(stored["input_shape"]), tuple(stored["classes"])
        kind = GraphcoreArchitecture if stored.keys() & _GRAPHCORE_FIELDS else Architecture
        return kind(**{**stored, "input_shape": shape, "classes": classes})

    @property
    def conventions(self) -> dict[str, Any]:
        """The fields that trained weights take with them into another run."""
        return {"pixel_norm": self.pixel_norm, **self._layer_conventions()}

    def with_conventions(self, conventions: Mapping[str, Any]) -> Architecture:
        return self.from_mapping({**asdict(self), **conventions})

    def build(
        self, policy: str = "float32", input_dtype: str = "float32", **kwargs: Any
    ) -> keras.Model:
        """A model from pixels in 0-255 to logits. `kwargs` go to `Parts`."""
        parts = Parts(self.norm_layer, policy, **self._layer_conventions(), **kwargs)
        images = keras.Input(tuple(self.input_shape), dtype=input_dtype, name="images")
        network = partial(NETWORKS[self.name], **self.spiking_params)
        logits = network(parts, self._normalized(images), len(self.classes))
        return keras.Model(images, logits, name=self.name)

    def _layer_conventions(self) -> dict[str, Any]:
        return {"symmetric_padding": self.symmetric_padding}

    def _normalized(self, images: Tensor) -> Tensor:
        rescaling = partial(keras.layers.Rescaling, name="rescale_pixels", dtype="float32")
        if self.pixel_norm == "unit":
            return rescaling(1 / 255)(images)
        if self.pixel_norm == "imagenet":
            scale = [1 / (255 * deviation) for deviation in _IMAGENET_DEVIATION]
            offset = [-m / deviation for m, deviation in zip(_IMAGENET_MEAN, _IMAGENET_DEVIATION)]
            return rescaling(scale, offset)(images)
        height, width, channels = self.input_shape
        standardize = keras.layers.LayerNormalization(
            [1, 2, 3],
            epsilon=1 / (height * width * channels),
            center=False,
            scale=False,
            name="standardize_pixels",
            dtype="float32",
        )
        return standardize(rescaling(1.0)(images))


@dataclass(frozen=True)
class GraphcoreArchitecture(Architecture):
    """A network as Graphcore's application builds it, for weights that were trained there.

    `strided_groups` puts channel `c` in group `c % groups` of each group norm.
    `first_block_projects` gives `conv2_block1` of ResNet-18 and ResNet-34 a projection shortcut.
    Only runs of this class store the two, so releases without them can open every other run.
    """

    strided_groups: bool = False
    first_block_projects: bool = False

    def _layer_conventions(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in _GRAPHCORE_FIELDS}
        return {**super()._layer_conventions(), **own}
