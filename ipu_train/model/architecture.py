"""Building a network by name: bare, or as the classifier that takes pixels."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Callable, Mapping, Sequence

import tensorflow as tf

from ipu_train.compat import keras
from ipu_train.data.images.pixel_range import PixelRange
from ipu_train.data.preprocessing import Preprocessing
from ipu_train.errors import UserError, suggestion
from ipu_train.model.families import BUILT_IN, blend, published, spec_of
from ipu_train.model.layers.factory import LayerFactory
from ipu_train.model.spec import ModelSpec, NormLayer, Tensor
from ipu_train.runs.legacy.preprocessing import PREPROCESSINGS
from ipu_train.tasks import DEFAULT_TASK, Task, task_from_mapping

# Only a run that uses one of these stores it.
_RARE_CONVENTIONS = ("strided_groups", "first_block_projects")
_OPTIONAL = (
    *_RARE_CONVENTIONS,
    "undoes_sigmoid",
    "pixel_range",
    "pixels_of_format",
    "task",
    "working_size",
    "members",
)


def build_model(
    name: str,
    input_shape: Sequence[int],
    num_classes: int,
    *,
    norm_layer: NormLayer | None = None,
    seed: int | None = None,
    **parameters: object,
) -> keras.Model:
    """Builds one of our networks, from normalized images to logits, in Keras's global policy.

    Args:
        name: A built-in value of the option `model-name`.
        input_shape: The height, width and channels of one image.
        num_classes: The number of logits.
        norm_layer: As the option `norm-layer`. The default is `BatchNormIPU`.
        seed: Fixes the initial weights.
        **parameters: The family's own, such as the keys of `spiking-params`.

    Example:
        model = ipu_train.build_model("cifar_resnet20", (32, 32, 3), 10)
    """
    if name not in BUILT_IN:
        raise UserError(f"Unknown model {name!r}.{suggestion(name, BUILT_IN)}")
    if parameters and not BUILT_IN[name].parameters:
        raise TypeError(f"{name} takes no argument {next(iter(parameters))}.")
    policy = keras.mixed_precision.global_policy().name
    factory = LayerFactory(norm_layer or {"name": "custom_batch_norm"}, policy, seed)
    images = keras.Input(tuple(input_shape), name="images")
    logits = BUILT_IN[name].build(factory, images, num_classes, **parameters)
    return keras.Model(images, logits, name=name)


def doubled_if_alone(images: tf.Tensor) -> tf.Tensor:
    """Repeats a batch of one image, for which oneDNN has only a very slow convolution."""
    if images.shape[0] not in (None, 1):
        return images
    return tf.tile(images, [tf.where(tf.equal(tf.shape(images)[0], 1), 2, 1), 1, 1, 1])


def logits_of(classifier: Callable[..., tf.Tensor], images: tf.Tensor) -> tf.Tensor:
    """Runs a model in inference mode, and gives its outputs in float32."""
    count = tf.shape(images)[0]
    outputs = classifier(doubled_if_alone(tf.cast(images, tf.float32)), training=False)
    return tf.nest.map_structure(lambda x: tf.cast(x[:count], tf.float32), outputs)


@dataclass(frozen=True)
class Architecture:
    """All that is needed to build a run's classifier again. Run directories store it.

    `pixel_norm` is `unit` (divide by 255), `per_image`, `imagenet`, or `none` for a network that
    preprocesses for itself. `centre_share` is as in `Preprocessing`. `parameters` are the family's.
    `pixel_range` brings images of more than 8 bits into 0-255. `pixels_of_format` is set for a
    run that goes on with the preprocessing of an older stored format.

    The flags are conventions of weights from elsewhere. `symmetric_padding` pads strided
    convolutions on both sides, as PyTorch does. As in Graphcore's application, `strided_groups`
    puts channel `c` in group `c % groups` of each group norm, and `first_block_projects` gives
    `conv2_block1` of ResNet-18 and ResNet-34 a projection shortcut.

    With `undoes_sigmoid`, a final sigmoid is taken off the user's model, as a softmax always is.
    `classes` names the outputs, which the `task` may take for tags or for columns of numbers.

    With a `working_size`, the model's first layer resizes the images to that height and width.
    A blend has `members`, whose features its head takes. One that `gives_features` is built
    without its head, and is never stored.
    """

    name: str
    input_shape: Sequence[int]
    classes: Sequence[str]
    norm_layer: NormLayer
    pixel_norm: str
    symmetric_padding: bool = False
    centre_share: float | None = None
    parameters: Mapping[str, object] = field(default_factory=dict)
    strided_groups: bool = False
    first_block_projects: bool = False
    undoes_sigmoid: bool = False
    pixel_range: PixelRange | None = None
    pixels_of_format: int | None = None
    task: Task = DEFAULT_TASK
    working_size: Sequence[int] | None = None
    members: Sequence[Architecture] = ()
    gives_features: bool = False

    @classmethod
    def from_mapping(cls, stored: Mapping[str, Any], source: object) -> Architecture:
        """Reads what `to_mapping` stored. `source` names the file in an error."""
        try:
            fields = {x.name: stored[x.name] for x in dataclasses.fields(cls) if x.name in stored}
            fields.update({key: tuple(stored[key]) for key in ("input_shape", "classes")})
            for key in filter(fields.get, ("pixel_range", "working_size")):
                fields[key] = tuple(fields[key])
            members = (cls.from_mapping({**stored, **x}, source) for x in fields.get("members", ()))
            fields["members"] = tuple(member._as_member() for member in members)
            if "task" in fields:
                fields["task"] = task_from_mapping(fields["task"])
            parameters = stored.get(_parameters_key(spec_of(stored["name"])), {})
            return cls(**fields, parameters=parameters)
        except (AttributeError, KeyError, TypeError):
            raise UserError(f"{source} is damaged. Restore it, or use another run.") from None

    def to_mapping(self) -> dict[str, Any]:
        stored = {x.name: getattr(self, x.name) for x in dataclasses.fields(self)}
        parameters = stored.pop("parameters")
        del stored["gives_features"]
        stored["members"] = [member._member_mapping() for member in self.members]
        stored["task"] = None if self.task.is_implied else self.task.to_mapping()
        if self.spec.parameters:
            stored[_parameters_key(self.spec)] = parameters
        return {key: x for key, x in stored.items() if x or key not in _OPTIONAL}

    def blending(self, members: Sequence[Architecture]) -> Architecture:
        """Gives a blend of `members`, for the same images and task as this."""
        own = tuple(member._as_member() for member in members)
        return dataclasses.replace(self.with_network(blend.NAME), members=own)

    def with_network(self, name: str) -> Architecture:
        """Gives a built-in network with no conventions, for the same images and task as this."""
        kept = ("input_shape", "classes", "norm_layer", "centre_share", "pixel_range", "task")
        return Architecture(name, pixel_norm="none", **{x: getattr(self, x) for x in kept})

    def with_network_of(self, other: Architecture) -> Architecture:
        """Gives the layers of `other`, for the same images and task as this."""
        network = dataclasses.replace(
            self.with_network(other.name), parameters=other.parameters, **other.conventions
        )
        members = [network.with_network_of(member) for member in other.members]
        return network.blending(members) if members else network

    def with_task(self, task: Task) -> Architecture:
        return dataclasses.replace(self, task=task)

    def uncalibrated(self) -> Architecture:
        """Drops the task's calibration, which belongs to one set of weights."""
        return self.with_task(self.task.uncalibrated())

    @property
    def spec(self) -> ModelSpec:
        return spec_of(self.name)

    @property
    def preprocessing(self) -> Preprocessing:
        height, width, channels = self.input_shape
        kind = PREPROCESSINGS[self.pixels_of_format] if self.pixels_of_format else Preprocessing
        return kind(height, width, self.centre_share, channels, self.pixel_range)

    @property
    def conventions(self) -> dict[str, Any]:
        """The fields that trained weights take with them into another run."""
        own = {"pixel_norm": self.pixel_norm, "working_size": self.working_size}
        return {**own, **self._layer_conventions()}

    def build(self, input_dtype: str = "float32", **kwargs: Any) -> keras.Model:
        """Builds the family's model, from pixels in 0-255. `kwargs` go to the factory."""
        images = keras.Input(tuple(self.input_shape), dtype=input_dtype, name="images")
        logits = self.logits(self.factory(**kwargs), images)
        return keras.Model(
            images, logits, name=self.name if self.name in BUILT_IN else "classifier"
        )

    def factory(self, **kwargs: Any) -> LayerFactory:
        return LayerFactory(self.norm_layer, **self._layer_conventions(), **kwargs)

    def logits(self, factory: LayerFactory, images: Tensor) -> Tensor:
        """Applies new layers of the family's network to pixels in 0-255."""
        normalized = self._normalized(images)
        return self.spec.build(factory, normalized, len(self.classes), **self.parameters)

    def normalizer(self) -> keras.Model:
        """Builds the model from pixels in 0-255 to what the family's network takes."""
        images = keras.Input(tuple(self.input_shape))
        return keras.Model(images, self._normalized(images))

    def _as_member(self) -> Architecture:
        return dataclasses.replace(self, task=DEFAULT_TASK, norm_layer={})

    def _member_mapping(self) -> dict[str, Any]:
        """What sets a member apart from its blend."""
        return {"name": self.name, **self.conventions, "members": []}

    def _layer_conventions(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("symmetric_padding", *_RARE_CONVENTIONS)}

    def _normalized(self, images: Tensor) -> Tensor:
        if self.working_size:
            cast = keras.layers.Rescaling(1.0, name="pixels_to_resize", dtype="float32")
            resize = keras.layers.Resizing(*self.working_size, name="resize", dtype="float32")
            images = resize(cast(images))
        if self.spec.preprocess:
            return self.spec.preprocess(images)
        rescaling = partial(keras.layers.Rescaling, name="rescale_pixels", dtype="float32")
        if self.pixel_norm == "none":
            return rescaling(1.0, name="pixels_as_float")(images)
        if self.pixel_norm == "unit":
            return rescaling(1 / 255)(images)
        if self.pixel_norm == "imagenet":
            return published.normalized(images, published.IMAGENET_MEAN, published.IMAGENET_STD)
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


def _parameters_key(spec: ModelSpec) -> str:
    """Gives the key under which a family's parameters are stored: the name of its option."""
    return dataclasses.fields(spec.parameters)[0].name if spec.parameters else ""
