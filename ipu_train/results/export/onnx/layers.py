"""Keras's layers as ONNX nodes, in the forms that runtimes fuse, with every shape a constant."""

from __future__ import annotations

import functools
import math
from typing import Callable, Mapping, NamedTuple, Sequence

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from ipu_train.compat import Node, keras, keras_api
from ipu_train.model.layers.noise import NoiseInjector, NoiseMultiplier
from ipu_train.results.export.onnx.graph import GraphBuilder, Value
from ipu_train.rewrites.swapping import (
    BATCH_NORM,
    Check,
    any_of,
    equals,
    is_off,
    normalizes_last_axis,
    understands,
    weight_entries,
)

layers = keras.layers

_MOST_COLOURS = 4


class NotWrittenError(Exception):
    """The model has a layer, or a use of one, that this module does not know."""


class Call(NamedTuple):
    """A layer on its inputs, whose `shapes` have the channels last and leave out the batch."""

    graph: GraphBuilder
    layer: keras.layers.Layer
    inputs: Sequence[Value]
    shapes: Sequence[Sequence[int]]
    output_shape: Sequence[int]

    def input(self, channels_first: bool = False) -> str:
        return self.graph.laid_out(self.inputs[0], channels_first)

    def elementwise(self, op: str, value: Value, operand: np.ndarray) -> Value:
        """Applies `op` with a number, or with one for each channel."""
        if operand.ndim > 1:
            value = Value(self.graph.laid_out(value))
        elif operand.ndim and (value.channels_first or self._has_colours()):
            value = Value(self.graph.laid_out(value, True), True)
            operand = operand.reshape(-1, 1, 1)
        return value._replace(name=self.graph.add(op, value.name, operand))

    def _has_colours(self) -> bool:
        """Whether the channels are so few that a runtime would be slow to loop over them."""
        return len(self.output_shape) == 3 and self.output_shape[-1] <= _MOST_COLOURS


def written(graph: GraphBuilder, node: Node, inputs: Sequence[Value]) -> Value:
    """Adds what one call of a layer computes in inference, or raises `NotWrittenError`."""
    layer = node.operation
    write, entries = _WRITERS.get(type(layer), (None, {}))
    shapes = [tuple(x.shape[1:]) for x in (*node.inputs, *node.outputs)]
    is_plain = (
        not any(x is not None and x is not False for x in tf.nest.flatten(node.kwargs))
        and len(tf.nest.flatten(node.args)) == len(node.inputs)
        and len(node.outputs) == 1
        and not any(None in shape for shape in shapes)
    )
    if not (write and is_plain and (entries is None or understands(layer, type(layer), entries))):
        raise NotWrittenError(layer.name)
    if layer.compute_dtype != "float32":
        raise NotWrittenError(layer.name)
    graph.scope = layer.name
    return write(Call(graph, layer, inputs, shapes[:-1], shapes[-1]))


def activated(graph: GraphBuilder, value: Value, function: object) -> Value:
    """Applies one of `keras.activations`."""
    known = (x for x in _ACTIVATIONS if function is getattr(keras.activations, x, None))
    name = next(known, None)
    if name is None:
        raise NotWrittenError(str(function))
    if name == "softmax":
        value = Value(graph.laid_out(value))
    return value._replace(name=_ACTIVATIONS[name](graph, value.name))


def _gelu(graph: GraphBuilder, x: str) -> str:
    doubled_share = graph.add("Add", graph.add("Erf", graph.add("Div", x, math.sqrt(2))), 1.0)
    return graph.add("Mul", graph.add("Mul", x, doubled_share), 0.5)


_ACTIVATIONS: Mapping[str, Callable[[GraphBuilder, str], str]] = {
    "linear": lambda graph, x: x,
    "relu": lambda graph, x: graph.add("Relu", x),
    "relu6": lambda graph, x: graph.add("Clip", x, 0.0, 6.0),
    "sigmoid": lambda graph, x: graph.add("Sigmoid", x),
    "softmax": lambda graph, x: graph.add("Softmax", x, axis=-1),
    "tanh": lambda graph, x: graph.add("Tanh", x),
    "exponential": lambda graph, x: graph.add("Exp", x),
    "silu": lambda graph, x: graph.add("Mul", x, graph.add("Sigmoid", x)),
    "hard_silu": lambda graph, x: graph.add("HardSwish", x),
    "gelu": _gelu,
}


def _activation(call: Call) -> Value:
    return activated(call.graph, call.inputs[0], call.layer.activation)


def _relu(call: Call) -> Value:
    (x,) = call.inputs
    most = call.layer.max_value
    bounds = () if most is None else (0.0, float(most))
    return x._replace(name=call.graph.add("Clip" if bounds else "Relu", x.name, *bounds))


def _softmax(call: Call) -> Value:
    axis, *others = tf.nest.flatten(call.layer.axis)
    if others:
        raise NotWrittenError(call.layer.name)
    return Value(call.graph.add("Softmax", call.input(), axis=axis))


def _affine(call: Call, scale: ArrayLike, offset: ArrayLike) -> Value:
    (x,) = call.inputs
    for op, operand, neutral in (("Mul", scale, 1), ("Add", offset, 0)):
        if np.any(np.not_equal(operand, neutral)):
            x = call.elementwise(op, x, np.asarray(operand, np.float32))
    return x


def _rescaling(call: Call) -> Value:
    return _affine(call, call.layer.scale, call.layer.offset)


def _normalization(call: Call) -> Value:
    mean, variance = (np.squeeze(x) for x in (call.layer.mean, call.layer.variance))
    scale = 1 / np.maximum(np.sqrt(variance), keras.backend.epsilon())
    return _affine(call, scale, -mean * scale)


def _batch_norm(call: Call) -> Value:
    layer = call.layer
    if not normalizes_last_axis(layer):
        raise NotWrittenError(layer.name)
    scale = (layer.gamma.numpy() if layer.scale else 1) / np.sqrt(
        layer.moving_variance.numpy() + layer.epsilon
    )
    offset = (layer.beta.numpy() if layer.center else 0) - layer.moving_mean.numpy() * scale
    return _affine(call, scale, offset)


def _layer_norm(call: Call) -> Value:
    layer = call.layer
    (shape,) = call.shapes
    axes = sorted(x % (len(shape) + 1) for x in tf.nest.flatten(layer.axis))
    if axes != list(range(axes[0], len(shape) + 1)):
        raise NotWrittenError(layer.name)
    normalized = shape[-len(axes) :]
    gamma = layer.gamma.numpy() if layer.scale else np.ones(normalized)
    beta = layer.beta.numpy() if layer.center else np.zeros(normalized)
    attributes = {"axis": -len(axes), "epsilon": float(layer.epsilon)}
    return Value(call.graph.add("LayerNormalization", call.input(), gamma, beta, **attributes))


def _dense(call: Call) -> Value:
    layer = call.layer
    y = call.graph.add("MatMul", call.input(), layer.kernel.numpy())
    if layer.use_bias:
        y = call.graph.add("Add", y, layer.bias.numpy())
    return activated(call.graph, Value(y), layer.activation)


def _positions(call: Call) -> Value:
    return _affine(call, call.layer.kernel.numpy(), call.layer.bias.numpy())


def _window(call: Call, size: Sequence[int]) -> dict[str, object]:
    """Gives the attributes of a window. An odd padding has its extra pixel at the end."""
    strides = call.layer.strides
    axes = zip(call.shapes[0], call.output_shape, size, strides)
    totals = [max((outputs - 1) * step + own - length, 0) for length, outputs, own, step in axes]
    pads = [*(x // 2 for x in totals), *(x - x // 2 for x in totals)]
    return {"kernel_shape": list(size), "strides": list(strides), "pads": pads}


def _convolution(call: Call) -> Value:
    layer = call.layer
    kernel, *bias = layer.get_weights()
    groups = layer.groups if type(layer) is layers.Conv2D else kernel.shape[2]
    kernel = kernel.reshape(*kernel.shape[:2], -1, call.output_shape[-1])
    if kernel.size == groups == call.output_shape[-1] and tuple(layer.strides) == (1, 1):
        return activated(call.graph, _affine(call, kernel.ravel(), sum(bias)), layer.activation)
    window = _window(call, kernel.shape[:2])
    weights = kernel.transpose(3, 2, 0, 1)
    y = call.graph.add("Conv", call.input(True), weights, *bias, group=groups, **window)
    return activated(call.graph, Value(y, True), layer.activation)


def _pool(op: str, call: Call) -> Value:
    return Value(call.graph.add(op, call.input(True), **_window(call, call.layer.pool_size)), True)


def _global_pool(op: str, call: Call) -> Value:
    (x,) = call.inputs
    keeps = call.layer.keepdims
    axes = [2, 3] if x.channels_first else [1, 2]
    pooled = call.graph.add(op, x.name, axes=axes, keepdims=int(keeps))
    return Value(pooled, keeps and x.channels_first)


def _zero_padding(call: Call) -> Value:
    (x,) = call.inputs
    pads = [(0, 0), *call.layer.padding]
    pads.insert(1 if x.channels_first else 3, (0, 0))
    ends = call.graph.integers(np.transpose(pads).ravel())
    return x._replace(name=call.graph.add("Pad", x.name, ends))


def _cropping(call: Call) -> Value:
    (x,) = call.inputs
    starts = [before for before, _ in call.layer.cropping]
    ends = np.add(starts, call.output_shape[:2])
    axes = [2, 3] if x.channels_first else [1, 2]
    bounds = map(call.graph.integers, (starts, ends, axes))
    return x._replace(name=call.graph.add("Slice", x.name, *bounds))


def _resizing(call: Call) -> Value:
    # A runtime rounds each scaled size down, so a scale must not fall short.
    scales = np.divide(call.output_shape[:2], call.shapes[0][:2]).astype(np.float32)
    all_scales = [1, 1, *np.nextafter(scales, np.float32(np.inf))]
    return Value(call.graph.add("Resize", call.input(True), "", all_scales, mode="linear"), True)


def _reshape(call: Call) -> Value:
    shape = call.graph.integers([-1, *call.output_shape])
    return Value(call.graph.add("Reshape", call.input(), shape))


def _permute(call: Call) -> Value:
    return Value(call.graph.add("Transpose", call.input(), perm=[0, *call.layer.dims]))


def _in_one_layout(call: Call) -> tuple[list[str], bool]:
    """Gives the inputs' names in the layout of the largest, and whether that has channels first."""
    if len({len(shape) for shape in call.shapes}) > 1:
        raise NotWrittenError(call.layer.name)
    largest = int(np.argmax([math.prod(shape) for shape in call.shapes]))
    channels_first = call.inputs[largest].channels_first
    return [call.graph.laid_out(x, channels_first) for x in call.inputs], channels_first


def _merge(op: str, call: Call) -> Value:
    names, channels_first = _in_one_layout(call)
    return Value(functools.reduce(functools.partial(call.graph.add, op), names), channels_first)


def _concatenate(call: Call) -> Value:
    names, channels_first = _in_one_layout(call)
    axis = call.layer.axis % (len(call.output_shape) + 1)
    axis = (0, 2, 3, 1)[axis] if channels_first else axis
    return Value(call.graph.add("Concat", *names, axis=axis), channels_first)


def _attention(call: Call) -> Value:
    graph = call.graph
    query, value, key = map(graph.laid_out, (*call.inputs, call.inputs[-1])[:3])
    *leading, tokens, width = range(len(call.output_shape) + 1)
    scores = graph.add("MatMul", query, graph.add("Transpose", key, perm=[*leading, width, tokens]))
    return Value(graph.add("MatMul", graph.add("Softmax", scores, axis=-1), value))


def _unchanged(call: Call) -> Value:
    return call.inputs[0]


_CHANNELS_LAST = {"data_format": equals("channels_last")}
_WINDOW = {**_CHANNELS_LAST, **any_of("strides"), "padding": equals("same", "valid")}
_PRODUCT = {**weight_entries("kernel", "bias"), "quantization_config": is_off}
_CONVOLUTION = {
    **_WINDOW,
    **_PRODUCT,
    **weight_entries("depthwise"),
    **any_of("filters", "kernel_size", "use_bias", "activation", "groups", "depth_multiplier"),
    "dilation_rate": equals((1, 1)),
}
_POOL = {**_WINDOW, **any_of("pool_size")}
_GLOBAL_POOL = {**_CHANNELS_LAST, **any_of("keepdims")}
_POSITIONS = {
    **_PRODUCT,
    **any_of("output_shape"),
    "equation": equals("brtc,c->brtc"),
    "bias_axes": equals("tc"),
    "activation": equals("linear"),
}
_LAYER_NORM = {
    **any_of("axis", "epsilon", "center", "scale"),
    **weight_entries("gamma", "beta"),
    "rms_scaling": is_off,
}
_RESIZING = {
    **_CHANNELS_LAST,
    **any_of("height", "width", "fill_mode", "fill_value"),
    **dict.fromkeys(("crop_to_aspect_ratio", "pad_to_aspect_ratio", "antialias"), is_off),
    "interpolation": equals("bilinear"),
}
_NORMALIZATION = {**any_of("mean", "variance"), "axis": equals((-1,), (3,)), "invert": is_off}
_ATTENTION = {**any_of("seed", "dropout"), "use_scale": is_off, "score_mode": equals("dot")}
_RELU = {**any_of("max_value"), "negative_slope": is_off, "threshold": is_off}

# For each class, its writer and the checks of its config, or None if no entry matters.
_WRITERS: Mapping[type, tuple[Callable[[Call], Value], Mapping[str, Check] | None]] = {
    layers.Conv2D: (_convolution, _CONVOLUTION),
    layers.DepthwiseConv2D: (_convolution, _CONVOLUTION),
    layers.Dense: (_dense, {**_PRODUCT, **any_of("units", "activation", "use_bias")}),
    keras_api.EINSUM_DENSE: (_positions, _POSITIONS),
    layers.Attention: (_attention, _ATTENTION),
    layers.BatchNormalization: (_batch_norm, BATCH_NORM),
    layers.LayerNormalization: (_layer_norm, _LAYER_NORM),
    layers.Normalization: (_normalization, _NORMALIZATION),
    layers.Rescaling: (_rescaling, any_of("scale", "offset")),
    layers.Activation: (_activation, any_of("activation")),
    layers.ReLU: (_relu, _RELU),
    layers.Softmax: (_softmax, any_of("axis")),
    layers.MaxPooling2D: (functools.partial(_pool, "MaxPool"), _POOL),
    layers.AveragePooling2D: (functools.partial(_pool, "AveragePool"), _POOL),
    layers.GlobalMaxPooling2D: (functools.partial(_global_pool, "ReduceMax"), _GLOBAL_POOL),
    layers.GlobalAveragePooling2D: (functools.partial(_global_pool, "ReduceMean"), _GLOBAL_POOL),
    layers.ZeroPadding2D: (_zero_padding, {**_CHANNELS_LAST, **any_of("padding")}),
    layers.Cropping2D: (_cropping, {**_CHANNELS_LAST, **any_of("cropping")}),
    layers.Resizing: (_resizing, _RESIZING),
    layers.Reshape: (_reshape, any_of("target_shape")),
    layers.Flatten: (_reshape, _CHANNELS_LAST),
    layers.Permute: (_permute, any_of("dims")),
    layers.Add: (functools.partial(_merge, "Add"), {}),
    layers.Subtract: (functools.partial(_merge, "Sub"), {}),
    layers.Multiply: (functools.partial(_merge, "Mul"), {}),
    layers.Concatenate: (_concatenate, any_of("axis")),
    layers.Dropout: (_unchanged, None),
    layers.SpatialDropout2D: (_unchanged, None),
    NoiseInjector: (_unchanged, None),
    NoiseMultiplier: (_unchanged, None),
}
