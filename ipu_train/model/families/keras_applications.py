"""`keras:NAME`: a network of `keras.applications`, with its own preprocessing."""

from __future__ import annotations

import inspect
import sys
from functools import partial
from typing import TYPE_CHECKING, Callable

from ipu_train.errors import UserError, suggestion
from ipu_train.lazy import keras, np
from ipu_train.model.families.published import in_colour
from ipu_train.model.spec import ModelSpec, PublishedWeights, Tensor, refuse_other_norms

if TYPE_CHECKING:
    from ipu_train.model.layers.factory import LayerFactory

PREFIX = "keras:"


def spec(name: str) -> ModelSpec:
    return ModelSpec(
        name,
        partial(_build, name),
        head=None,
        total_stride=lambda _: 32,
        preprocess=partial(_preprocess, name),
        pretrained=partial(_imagenet_weights, name),
        check_norm=partial(refuse_other_norms, name),
        brings_own_layers=True,
    )


def _application(name: str) -> Callable[..., keras.Model]:
    known = {x: getattr(keras.applications, x) for x in dir(keras.applications) if x[0].isupper()}
    wanted = name[len(PREFIX) :]
    for spelling, application in known.items():
        if spelling.lower() == wanted.lower():
            return application
    from ipu_train.compat.common import KERAS_3

    newer = "" if KERAS_3 else " Newer networks need Keras 3."
    hint = suggestion(wanted, known) or f"{newer} It has {', '.join(known)}."
    raise UserError(f"model-name: this Keras has no keras.applications.{wanted}.{hint}")


def _build(name: str, factory: LayerFactory, images: Tensor, num_classes: int) -> Tensor:
    application = _application(name)
    with factory.building_own_layers():
        try:
            network = application(
                weights=None, input_shape=tuple(images.shape[1:]), classes=num_classes
            )
        except ValueError as error:
            height, width, _ = images.shape[1:]
            raise UserError(
                f"{name} cannot take images of {height}x{width}: {str(error).splitlines()[0]} "
                "Give another --image-size."
            ) from None
        return network(images)


def _preprocess(name: str, images: Tensor) -> Tensor:
    """Redoes the network's `preprocess_input` in layers: a scale, a shift, and perhaps BGR."""
    module = sys.modules[inspect.unwrap(_application(name)).__module__]
    # Black, and then each colour at its brightest.
    probes = 255 * np.eye(4, 3, -1, np.float32).reshape(4, 1, 1, 3)
    offset, *lit = np.float64(module.preprocess_input(probes)).reshape(4, 3)
    gains = (lit - offset) / 255
    x = in_colour(images)
    if images.shape[-1] == 3 and not gains[0, 0]:
        x = x[..., ::-1]
    scale = gains.sum(axis=0).tolist()
    return keras.layers.Rescaling(scale, offset.tolist(), name="rescale_pixels", dtype="float32")(x)


def _imagenet_weights(name: str, *_: object) -> PublishedWeights:
    from ipu_train.compat import keras_api
    from ipu_train.model import weights as model_weights

    application = _application(name)
    try:
        with keras_api.building_afresh(None):
            network = application(weights="imagenet")
    except Exception as error:  # Keras raises a plain Exception for a failed download.
        raise UserError(
            f"Cannot get Keras's ImageNet weights for {name} ({str(error).splitlines()[0][:200]}). "
            "Fetch them on a connected machine, and copy its ~/.keras/models to this one."
        ) from None
    weights = model_weights.read(model_weights.named_variables(network))
    for layer, following in zip(network.layers, network.layers[1:]):
        # EfficientNet has this Rescaling only with ImageNet's weights.
        if (type(layer).__name__, type(following).__name__) == ("Normalization", "Rescaling"):
            weights[f"{layer.name}/variance"] /= np.square(following.get_config()["scale"])
    return PublishedWeights("imagenet", weights)
