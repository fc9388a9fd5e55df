"""Opening a model's nested models into one graph that ends in logits."""

from __future__ import annotations

import itertools
from typing import Mapping, Sequence

import numpy as np
import tensorflow as tf

from ipu_train.compat import Node, keras, keras_api, sublayers
from ipu_train.model.layers.noise import BEFORE_HEAD, NoisePlacer
from ipu_train.rewrites.graph import (
    Apply,
    Readers,
    call_operation,
    is_plain_call,
    rebuilt,
    run_nodes,
)
from ipu_train.rewrites.swapping import equals, understands

_SMALLEST_PROBABILITY = 1e-30
# These leave each image's classes as they are, once it has one value for each.
_RESHAPES = (keras.layers.Flatten, keras.layers.Reshape)


def flattened(model: keras.Model) -> keras.Model:
    """The model as one graph, as pipelines and fusion need. A subclassed model stays one node.

    The layers are shared with `model`. One whose name is taken gets a number after it.
    """
    owners: dict[str, keras.layers.Layer | None] = {"images": None}

    def apply(node: Node, args: Sequence[object], kwargs: Mapping[str, object]) -> tf.Tensor:
        operation = node.operation
        if not _can_open(operation, args, kwargs):
            numbered = (f"{operation.name}_{n}" for n in itertools.count(2))
            names = itertools.chain([operation.name], numbered)
            name = next(x for x in names if owners.setdefault(x, operation) is operation)
            keras_api.rename(operation, name)
            return operation(*args, **kwargs)

        def in_mode(inner: Node, args: Sequence[object], own: Mapping[str, object]) -> tf.Tensor:
            inherits = own.get("training") is None and keras_api.takes_training(inner.operation)
            mode = {"training": kwargs.get("training")} if inherits else {}
            return apply(inner, args, {**own, **{k: v for k, v in mode.items() if v is not None}})

        nodes = keras_api.graph_nodes(operation)
        values = tf.nest.flatten(args)
        return run_nodes(nodes, operation.inputs, values, operation.outputs, in_mode)

    return rebuilt(model, apply)


def with_noise(model: keras.Model, noise: NoisePlacer, head: keras.layers.Layer) -> keras.Model:
    def apply(node: Node, args: Sequence[object], kwargs: Mapping[str, object]) -> tf.Tensor:
        if node.operation is head:
            args = [noise.after(args[0], BEFORE_HEAD), *args[1:]]
        return noise.after(call_operation(node, args, kwargs), node.operation.name)

    return rebuilt(model, apply)


def giving_logits(
    model: keras.Model, undoes_sigmoid: bool = True, takes_logarithm: bool = True
) -> keras.Model:
    """Drops a final softmax or sigmoid. It `takes_logarithm` of other probabilities, if told."""
    nodes = keras_api.graph_nodes(model)
    readers = Readers(model, nodes)
    last = nodes[-1]
    for node in reversed(nodes[:-1]):
        if type(last.operation) in _RESHAPES and readers.sole_reader(node) is last:
            last = node
    layer = last.operation
    is_called_once = sum(node.operation is layer for node in nodes) == 1
    if is_plain_call(last) and last.outputs[0].shape[-1] == model.output.shape[-1]:
        if understands(layer, keras.layers.Softmax, {"axis": equals(-1)}):
            return rebuilt(
                model, lambda x, *a: a[0][0] if x is last else call_operation(x, *a), nodes
            )
        activated = (keras.layers.Activation, keras.layers.Dense, keras.layers.Conv2D)
        if type(layer) in activated and is_called_once:
            activation = layer.activation
            kinds = keras.activations
            if activation is kinds.softmax or (undoes_sigmoid and activation is kinds.sigmoid):
                layer.activation = kinds.linear
            # An activation that only casts may follow the one that matters.
            if layer.weights or activation is not kinds.linear or not undoes_sigmoid:
                return model
    if not takes_logarithm:
        return model
    if _gives_probabilities(model) or (undoes_sigmoid and last_operation(model) == "Sigmoid"):
        return rebuilt(model, _logarithm_after(nodes[-1]), nodes)
    return model


def _can_open(
    operation: keras.layers.Layer, args: Sequence[object], kwargs: Mapping[str, object]
) -> bool:
    if not keras_api.is_plain_graph_model(operation) or len(args) != 1:
        return False
    given = {key for key, value in kwargs.items() if value is not None}
    values = tf.nest.flatten(args)
    # The model would cast, reshape or reorder inputs that are not quite those it was made for.
    takes_as_given = not isinstance(args[0], dict) and [
        (len(x.shape), tf.as_dtype(x.dtype).is_floating) for x in values
    ] == [(len(x.shape), True) for x in operation.inputs]
    # A mode that is given to the model has to reach each of its layers.
    passes_mode = not given or all(
        keras_api.takes_training(layer) or not sublayers(layer) for layer in operation.layers
    )
    return takes_as_given and given <= {"training"} and passes_mode


def _gives_probabilities(model: keras.Model) -> bool:
    images = np.random.default_rng(0).integers(0, 256, (2, *model.input.shape[1:]))
    with tf.device("CPU:0"):
        outputs = np.float64(model(tf.constant(images, model.input.dtype), training=False))
    return bool((outputs >= 0).all() and np.allclose(outputs.sum(axis=1), 1, atol=0.02))


def last_operation(model: keras.Model) -> str:
    """The type of the last of TensorFlow's ops that changes the values of the outputs."""
    images = tf.TensorSpec((2, *model.input.shape[1:]), model.input.dtype)
    forward = tf.function(lambda x: model(x, training=False), autograph=False)
    operation = forward.get_concrete_function(images).outputs[0].op
    while operation.type in ("Identity", "Cast", "Reshape", "Squeeze"):
        operation = operation.inputs[0].op
    return str(operation.type)


def _logarithm_after(last: Node) -> Apply:
    def apply(node: Node, args: Sequence[object], kwargs: Mapping[str, object]) -> tf.Tensor:
        outputs = call_operation(node, args, kwargs)
        if node is not last:
            return outputs
        floor = keras.layers.Rescaling(
            1.0, _SMALLEST_PROBABILITY, name="probability_floor", dtype="float32"
        )
        return keras_api.logarithm(floor(outputs))

    return apply
