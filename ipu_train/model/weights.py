"""A model's weights by name, such as `conv1_bn/gamma`: the same with either Keras."""

from __future__ import annotations

import contextlib
import itertools
from typing import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from ipu_train.compat import all_layers, keras, keras_api, override, sublayers
from ipu_train.model.layers.noise import Noise
from ipu_train.model.spec import PER_CHANNEL, Weights


def short_name(weight_name: str) -> str:
    return weight_name.rpartition("/")[2].partition(":")[0]


def weight_name(layer_path: str, keras_name: str) -> str:
    name = f"{layer_path}/{short_name(keras_name)}"
    return name.replace(f"{PER_CHANNEL}/depthwise_kernel", f"{PER_CHANNEL}/kernel")


def own_weights(layer: keras.layers.Layer) -> list[keras.Variable]:
    """Lists a layer's weights, without those of the layers inside it."""
    inner = {id(weight) for sublayer in sublayers(layer) for weight in sublayer.weights}
    return [weight for weight in layer.weights if id(weight) not in inner]


def named_variables(model: keras.Model) -> dict[str, tf.Variable]:
    """Gives each weight once, by its name. One in a nested layer is named by the path to it."""
    named: dict[str, tf.Variable] = {}
    seen = set()
    for path, layer in _paths(model, ""):
        # A run never uses the noise layers' counters.
        for weight in () if isinstance(layer, Noise) else own_weights(layer):
            if id(weight) not in seen:
                seen.add(id(weight))
                name = weight_name(path, weight.name)
                names = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(1)))
                named[next(x for x in names if x not in named)] = keras_api.tf_variable(weight)
    return named


def head_of(model: keras.Model, name: str | None) -> keras.layers.Layer | None:
    """Finds the head by its name, or else as the last layer to run with a weight for each class."""
    if name is not None:
        return model.get_layer(name)
    layers = [x for _, x in _paths(model, "") if own_weights(x) and not isinstance(x, Noise)]

    def makes_logits(layer: keras.layers.Layer) -> bool:
        shapes = (weight.shape for weight in own_weights(layer))
        return any(len(x) > 1 and x[-1] == model.output.shape[-1] for x in shapes)

    return _last_called(model, list(filter(makes_logits, layers)) or layers) if layers else None


def _last_called(model: keras.Model, layers: list[keras.layers.Layer]) -> keras.layers.Layer:
    """Finds which layer runs last. A subclassed model lists them only as they were made."""
    outermost = set(map(id, model.layers))
    if len(layers) == 1 or all(id(layer) in outermost for layer in layers):
        return layers[-1]
    images = tf.TensorSpec((2, *model.input.shape[1:]), model.input.dtype)
    with recorded_calls(layers) as calls:
        forward = tf.function(lambda x: model(x, training=False), autograph=False)
        forward.get_concrete_function(images)
    return calls[-1][0] if calls else layers[-1]


@contextlib.contextmanager
def recorded_calls(
    layers: Iterable[keras.layers.Layer],
) -> Iterator[list[tuple[keras.layers.Layer, tf.Tensor]]]:
    """Yields a list that gets each call of one of these layers, with the call's first input."""
    calls = []

    def record(
        layer: keras.layers.Layer,
        call: Callable[..., object],
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> object:
        calls.append((layer, tf.nest.flatten([args, kwargs])[0]))
        return call(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.callback(override(layer, "call", record))
        yield calls


def head_names(model: keras.Model, name: str | None) -> list[str]:
    head = head_of(model, name)
    variables = {id(keras_api.tf_variable(x)) for x in (own_weights(head) if head else ())}
    return [name for name, variable in named_variables(model).items() if id(variable) in variables]


def hidden_kernels(model: keras.Model, head_name: str | None) -> list[keras.Variable]:
    """The kernels that mix channels, less the head's. Each has its outputs on its last axis."""
    head, layers = head_of(model, head_name), keras.layers
    kinds = (layers.Conv1D, layers.Conv2D, layers.Conv3D, layers.SeparableConv2D, layers.Dense)
    # Keras 2.6 derives these from the others, but their outputs are on another axis.
    transposed = (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)
    return [
        weight
        for layer in all_layers(model)
        if isinstance(layer, kinds) and not isinstance(layer, transposed) and layer is not head
        for weight in own_weights(layer)
        if short_name(weight.name) in ("kernel", "pointwise_kernel")
    ]


def freeze_all_but(model: keras.Model, head: keras.layers.Layer | None) -> None:
    for layer in sublayers(model):
        if layer is not head and any(inner is head for inner in all_layers(layer)):
            keras_api.freeze_own_weights(layer)
            freeze_all_but(layer, head)
        elif layer is not head:
            layer.trainable = False


def freeze_batch_norms(model: keras.Model) -> None:
    for layer in all_layers(model):
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.trainable = False


def read(variables: Mapping[str, tf.Variable]) -> Weights:
    return {name: np.array(variable.numpy()) for name, variable in variables.items()}


def write(variables: Mapping[str, tf.Variable], values: Mapping[str, np.ndarray]) -> None:
    for name, variable in variables.items():
        variable.assign(np.asarray(values[name], variable.dtype.as_numpy_dtype))


def load(model: keras.Model, values: Mapping[str, np.ndarray]) -> None:
    """Sets those of the model's weights that `values` has."""
    write({name: x for name, x in named_variables(model).items() if name in values}, values)
    for layer in all_layers(model):
        # Such a layer, as `Normalization`, computes with a copy of its weights.
        if hasattr(layer, "finalize_state") and layer.weights:
            layer.finalize_state()


def _paths(layer: keras.layers.Layer, prefix: str) -> Iterator[tuple[str, keras.layers.Layer]]:
    for inner in layer.layers if isinstance(layer, keras.Model) else sublayers(layer):
        yield prefix + inner.name, inner
        yield from _paths(inner, f"{prefix}{inner.name}/")
