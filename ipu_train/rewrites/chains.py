"""The chains of layers that have one kernel. Each function is a `Pattern` for `fused`."""

from __future__ import annotations

from functools import partial
from typing import Callable, Sequence

import tensorflow as tf

from ipu_train.compat import Node, keras
from ipu_train.kernels import token_ops
from ipu_train.kernels.binding import NativeKernels
from ipu_train.rewrites.fusion import Chain, FusedCall, Neighbours
from ipu_train.rewrites.native_layers import NativeCall, absorbs_padding, activation_of
from ipu_train.rewrites.native_tokens import Shortcut, is_plain_attention, is_plain_dense
from ipu_train.rewrites.swapping import anything, equals, is_off, understands

layers = keras.layers

_PADDING = {"padding": anything, "data_format": equals("channels_last")}
_HEADS_FIRST = {"dims": equals((2, 1, 3))}
_SCALING = {"scale": lambda x: isinstance(x, float) and x > 0, "offset": is_off}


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
    nodes, inputs, following = [node], list(node.inputs), graph.after(node)
    add = last = None
    if following and _adds_a_shortcut(following):
        inputs += [x for x in following.inputs if x is not node.outputs[0]]
        nodes, add, following = [node, following], following.operation, graph.after(following)
    if following and activation_of(following.operation):
        nodes, last = [*nodes, following], following.operation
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
    native, zeros = native_call(last.operation), tf.nest.flatten(node.operation.padding)
    if native is None:
        return None
    layer = FusedCall(last.operation, last, lambda images: native(images, zeros))
    return Chain([node, last], layer, node.inputs[0])


def dense_with_activation(
    token_call: Callable[[keras.layers.Layer], Shortcut | None], graph: Neighbours, node: Node
) -> Chain | None:
    """A `Dense` on pixels or tokens, and the activation layer after it."""
    dense = node.operation
    if not (is_plain_dense(dense) and dense.activation is keras.activations.linear):
        return None
    last, native = graph.after(node), token_call(dense)
    activation = activation_of(last.operation) if last else None
    if not (last and activation and native and graph.is_only_call(node)):
        return None
    if not _has_fixed_size(node) or len(node.inputs[0].shape) < 3:
        return None
    layer = FusedCall(dense, last, partial(native, then=activation))
    return Chain([node, last], layer, node.inputs[0])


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


def _adds_a_shortcut(node: Node) -> bool:
    shapes = {tuple(x.shape[1:]) for x in node.inputs}
    is_sum = understands(node.operation, keras.layers.Add, {})
    # A constant operand is no input.
    return is_sum and len(tf.nest.flatten(node.args)) == len(node.inputs) == 2 and len(shapes) == 1


def _has_fixed_size(node: Node) -> bool:
    return None not in tuple(node.inputs[0].shape[1:])
