"""The chains of layers that have one kernel. Each function is a `Pattern` for `fused`."""

from __future__ import annotations

from functools import partial
from typing import Callable, Mapping, Sequence

import tensorflow as tf

from ipu_train.compat import Node, keras, keras_api
from ipu_train.kernels import norm_ops, token_ops
from ipu_train.kernels.binding import NativeKernels
from ipu_train.model.layers.factory import TANH_GELU_FACTOR
from ipu_train.rewrites.fusion import Chain, FusedCall, Neighbours
from ipu_train.rewrites.native_layers import (
    NativeCall,
    absorbs_padding,
    activation_of,
    is_layer_scale,
)
from ipu_train.rewrites.native_tokens import Shortcut, is_plain_attention, is_plain_dense
from ipu_train.rewrites.swapping import anything, equals, is_off, understands

layers = keras.layers

_PADDING = {"padding": anything, "data_format": equals("channels_last")}
_HEADS_FIRST = {"dims": equals((2, 1, 3))}
_SCALING = {"scale": lambda x: isinstance(x, float) and x > 0, "offset": is_off}
# As `LayerFactory` spells it. Each product is of the activation's input and the layer before.
_TANH_GELU: Sequence[tuple[type, Mapping[str, Callable[[object], bool]]]] = (
    (layers.Multiply, {}),
    (layers.Rescaling, {name: equals(x) for name, x in TANH_GELU_FACTOR.items()}),
    (layers.Multiply, {}),
    (layers.Activation, {"activation": equals("sigmoid")}),
    (layers.Multiply, {}),
)


class FusedNorm(keras.layers.Layer):
    """Takes the norm's input, and then any shortcut. `add` and `last` are the layers of the sum and
    of the activation, or None.

    `normalize(norm, training, images, shortcuts, activation)` gives None in a mode that it cannot
    run.
    """

    def __init__(
        self,
        norm: keras.layers.Layer,
        add: keras.layers.Layer,
        last: keras.layers.Layer,
        normalize: Callable[..., tf.Tensor],
    ) -> None:
        super().__init__(name=norm.name, dtype=norm.dtype_policy)
        self.norm = norm
        self.add = add
        self.last = last
        self.activation = "linear" if last is None else activation_of(last)
        self.normalize = normalize
        self.built = True

    def call(
        self,
        inputs: Sequence[tf.Tensor],
        training: bool | None = None,
        mask: tf.Tensor | None = None,
    ) -> tf.Tensor:
        images, *shortcuts = inputs
        # The symbolic graph need not show a mask, or a shortcut that all images share.
        is_masked = any(x is not None for x in tf.nest.flatten(mask))
        if not is_masked and all(tuple(x.shape) == tuple(images.shape) for x in shortcuts):
            outputs = self.normalize(self.norm, training, images, shortcuts, self.activation)
            if outputs is not None:
                return outputs
        outputs = self.norm(images, training=training)
        outputs = outputs if self.add is None else self.add([outputs, *shortcuts])
        return outputs if self.last is None else self.last(outputs)

    def compute_mask(self, inputs: object, mask: object = None) -> None:
        """Where there is one, the layers inside have put it on the output."""

    def compute_output_shape(self, input_shape: Sequence[tf.TensorShape]) -> tf.TensorShape:
        return input_shape[0]


def norm_with_sum_and_activation(
    takes_norm: Callable[[keras.layers.Layer], bool],
    normalize: Callable[..., tf.Tensor],
    graph: Neighbours,
    node: Node,
) -> Chain | None:
    """A batch norm, and either or both of a shortcut's sum and an activation."""
    if not (graph.is_only_call(node) and takes_norm(node.operation)):
        return None
    nodes = [node]
    inputs = list(node.inputs)
    following = graph.after(node)
    add = last = None
    if following and _adds_a_shortcut(following):
        inputs += [x for x in following.inputs if x is not node.outputs[0]]
        nodes = [node, following]
        add = following.operation
        following = graph.after(following)
    if following and activation_of(following.operation):
        nodes = [*nodes, following]
        last = following.operation
    if len(nodes) == 1:
        return None
    return Chain(nodes, FusedNorm(node.operation, add, last, normalize), inputs)


def padding_with_window(
    native_call: Callable[[keras.layers.Layer], NativeCall | None], graph: Neighbours, node: Node
) -> Chain | None:
    """Zeros, and the convolution or max pool that reads them."""
    if not (understands(node.operation, layers.ZeroPadding2D, _PADDING) and _has_fixed_size(node)):
        return None
    last = graph.after(node)
    if not (last and graph.is_only_call(last) and absorbs_padding(last.operation)):
        return None
    native = native_call(last.operation)
    zeros = tf.nest.flatten(node.operation.padding)
    if native is None:
        return None
    layer = FusedCall(last.operation, last, lambda images: native(images, zeros))
    return Chain([node, last], layer, node.inputs[0])


def dense_with_activation(
    token_call: Callable[[keras.layers.Layer], Shortcut | None], graph: Neighbours, node: Node
) -> Chain | None:
    """A `Dense` on pixels or tokens, and the layers of the activation after it."""
    dense = node.operation
    if not (is_plain_dense(dense) and dense.activation is keras.activations.linear):
        return None
    native = token_call(dense)
    activation, following = _activation_after(graph, node)
    if not (activation and native and graph.is_only_call(node)):
        return None
    if not _has_fixed_size(node) or len(node.inputs[0].shape) < 3:
        return None
    layer = FusedCall(dense, following[-1], partial(native, then=activation))
    return Chain([node, *following], layer, node.inputs[0])


def scale_with_sum(kernels: NativeKernels, graph: Neighbours, node: Node) -> Chain | None:
    """A weight for each channel, as a depthwise layer of size 1 has, and a shortcut's sum."""
    layer = node.operation
    if not (is_layer_scale(layer, kernels) and graph.is_only_call(node) and _has_fixed_size(node)):
        return None
    last = graph.after(node)
    if not (last and _adds_a_shortcut(last)):
        return None
    shortcut = next(x for x in last.inputs if x is not node.outputs[0])

    def run(inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        if tuple(inputs[0].shape) != tuple(inputs[1].shape):  # All images may share the shortcut.
            return last.operation([layer(inputs[0]), inputs[1]])
        kernel = getattr(layer, keras_api.DEPTHWISE_KERNEL)
        return norm_ops.scale_and_add(kernels, inputs[0], inputs[1], kernel)

    return Chain([node, last], FusedCall(layer, last, run), [node.inputs[0], shortcut])


def attention_by_head(kernels: NativeKernels, graph: Neighbours, node: Node) -> Chain | None:
    """An `Attention` between permutations that put the heads first, and its query's scale."""
    layer = node.operation
    if not is_plain_attention(layer) or layer.dropout or not kernels.takes(layer.compute_dtype):
        return None
    sources = [graph.before(node, x) for x in node.inputs]
    scalings = [
        x for x in sources[:1] if x and understands(x.operation, layers.Rescaling, _SCALING)
    ]
    for scaling in scalings:
        sources[0] = graph.before(scaling, scaling.inputs[0])
    permutations = [
        x
        for x in (*sources, graph.after(node))
        if x and understands(x.operation, layers.Permute, _HEADS_FIRST) and _has_fixed_size(x)
    ]
    if len(permutations) != 4 or len({x.inputs[0].shape[2] for x in permutations[:3]}) > 1:
        return None
    query, value, key, last = permutations
    scale = scalings[0].operation.scale if scalings else 1.0
    call = FusedCall(layer, last, lambda x: token_ops.attend(kernels, x, scale))
    inputs = [x.inputs[0] for x in (query, key, value)]
    return Chain([query, value, key, *scalings, node, last], call, inputs)


def _activation_after(graph: Neighbours, node: Node) -> tuple[str | None, list[Node]]:
    """Gives the name of the activation that alone reads a node's output, and its nodes."""
    last = graph.after(node)
    if last:
        return activation_of(last.operation), [last]
    readers = graph.readers(node)
    nodes = readers[:1]
    while nodes and len(nodes) < len(_TANH_GELU) and (following := graph.after(nodes[-1])):
        nodes.append(following)
    if len(nodes) < len(_TANH_GELU) or not {*map(id, readers)} <= {*map(id, nodes)}:
        return None, []
    x = node.outputs[0]
    previous = [x, *(step.outputs[0] for step in nodes)]
    for step, before, (kind, entries) in zip(nodes, previous, _TANH_GELU):
        inputs = [x, before] if kind is layers.Multiply else [before]
        has_inputs = [*map(id, tf.nest.flatten(step.args))] == [*map(id, inputs)]
        if not (has_inputs and understands(step.operation, kind, entries)):
            return None, []
    return "tanh_gelu", nodes


def _adds_a_shortcut(node: Node) -> bool:
    shapes = {tuple(x.shape[1:]) for x in node.inputs}
    is_sum = understands(node.operation, keras.layers.Add, {})
    # A constant operand is no input.
    return is_sum and len(tf.nest.flatten(node.args)) == len(node.inputs) == 2 and len(shapes) == 1


def _has_fixed_size(node: Node) -> bool:
    return None not in tuple(node.inputs[0].shape[1:])
