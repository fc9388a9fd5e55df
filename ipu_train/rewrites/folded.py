"""Merging each batch norm into the layer before it, for inference."""

from __future__ import annotations

from typing import Mapping, Sequence

import numpy as np
import tensorflow as tf

from ipu_train.compat import Node, keras, keras_api
from ipu_train.normalization.batch_norm import BatchNormIPU
from ipu_train.normalization.td_batch_norm import TdBatchNorm
from ipu_train.rewrites.graph import Readers, call_operation, is_plain_call, rebuilt
from ipu_train.rewrites.swapping import (
    BATCH_NORM,
    anything,
    equals,
    is_off,
    normalizes_last_axis,
    understands,
    weight_entries,
)

_NORMS = {
    keras.layers.BatchNormalization: BATCH_NORM,
    BatchNormIPU: BATCH_NORM,
    TdBatchNorm: {**BATCH_NORM, "alpha": anything, "threshold": anything},
}
_KERNELS = (keras.layers.Conv2D, keras.layers.DepthwiseConv2D, keras.layers.Dense)
# Whatever their geometry, each output channel is linear in its own part of the kernel.
_LINEAR = {
    **dict.fromkeys(("filters", "units", "kernel_size", "strides", "padding"), anything),
    **dict.fromkeys(("dilation_rate", "groups", "depth_multiplier", "use_bias"), anything),
    **weight_entries("kernel", "depthwise", "bias"),
    "data_format": equals("channels_last"),
    "activation": equals("linear"),
    "quantization_config": is_off,
}


def folded(model: keras.Model) -> keras.Model:
    """A new model. It shares with `model` the layers that it leaves as they are."""
    nodes = keras_api.graph_nodes(model)
    readers = Readers(model, nodes)
    norm_after: dict[int, Node] = {}
    for node in nodes:
        following = readers.sole_reader(node)
        # A shared layer would need a copy, and a name, for each of its calls.
        is_called_once = sum(x.operation is node.operation for x in nodes) == 1
        if following and is_called_once and _is_linear(node) and _is_norm(following):
            norm_after[id(node)] = following
    merged = {id(norm) for norm in norm_after.values()}

    def apply(node: Node, args: Sequence[object], kwargs: Mapping[str, object]) -> tf.Tensor:
        if id(node) in norm_after:
            return _with_norm(node.operation, norm_after[id(node)].operation, args[0])
        return args[0] if id(node) in merged else call_operation(node, args, kwargs)

    return rebuilt(model, apply, nodes)


def _is_linear(node: Node) -> bool:
    kind = type(node.operation)
    is_known = kind in _KERNELS or vars(kind).get("folds_like_conv2d", False)
    return is_known and is_plain_call(node) and understands(node.operation, kind, _LINEAR)


def _is_norm(node: Node) -> bool:
    layer = node.operation
    return (
        type(layer) in _NORMS
        and understands(layer, type(layer), _NORMS[type(layer)])
        and is_plain_call(node._replace(kwargs={**node.kwargs, "training": None}))
        and not node.kwargs.get("training")
        and normalizes_last_axis(layer)
    )


def _with_norm(layer: keras.layers.Layer, norm: keras.layers.Layer, inputs: tf.Tensor) -> tf.Tensor:
    if isinstance(norm, BatchNormIPU):
        gamma, beta = norm.scale_and_offset()
    else:
        gamma, beta = (norm.gamma if norm.scale else 1.0), (norm.beta if norm.center else 0.0)
    gamma, beta, mean, variance = (
        np.float64(x.numpy() if hasattr(x, "numpy") else x)
        for x in (gamma, beta, norm.moving_mean, norm.moving_variance)
    )
    scale = gamma / np.sqrt(variance + norm.epsilon)
    kernel, *bias = layer.get_weights()
    copy = type(layer).from_config({**layer.get_config(), "use_bias": True})
    outputs = copy(inputs)
    # A depthwise kernel's output channels span its last two axes.
    shape = kernel.shape[-2:] if type(layer) is keras.layers.DepthwiseConv2D else -1
    copy.set_weights([kernel * scale.reshape(shape), beta + (sum(bias) - mean) * scale])
    return outputs
