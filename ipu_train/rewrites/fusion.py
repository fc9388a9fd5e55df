"""Running neighbouring layers as one kernel: a batch norm with the sum and the activation that
follow it, and a convolution or a max pool with the padding before it."""

from __future__ import annotations

import collections
from typing import Callable, Sequence

import tensorflow as tf

from ipu_train.compat import Node, keras, keras_api
from ipu_train.rewrites.graph import Readers, is_plain_call, rebuilt
from ipu_train.rewrites.native_layers import NativeCall, absorbs_padding, activation_of
from ipu_train.rewrites.swapping import anything, equals, understands

_PADDING = {"padding": anything, "data_format": equals("channels_last")}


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


class FusedPadding(keras.layers.Layer):
    """Takes the input of `padding`, and gives the output of the `node` that reads it."""

    def __init__(self, padding: keras.layers.Layer, node: Node, native: NativeCall) -> None:
        super().__init__(name=node.operation.name, dtype=node.operation.dtype_policy)
        self.layer = node.operation
        self._run = lambda images: native(images, tf.nest.flatten(padding.padding))
        self._image_shape = tuple(node.outputs[0].shape[1:])
        self.built = True

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return self._run(inputs)

    def compute_output_shape(self, input_shape: tf.TensorShape) -> tf.TensorShape:
        return (input_shape[0], *self._image_shape)


def fused(
    model: keras.Model,
    takes_norm: Callable[[keras.layers.Layer], bool],
    normalize: Callable[..., tf.Tensor],
    native_call: Callable[[keras.layers.Layer], NativeCall | None],
) -> keras.Model:
    """A new model that shares the layers of `model`."""
    nodes = keras_api.graph_nodes(model)
    readers, calls = Readers(model, nodes), collections.Counter(id(x.operation) for x in nodes)
    # A chain takes its last node's turn, by when its shortcut is computed.
    replaced: dict[int, Node | None] = {}

    def follower(node: Node) -> Node | None:
        reader = readers.sole_reader(node)
        if reader is None or id(reader) in replaced or not is_plain_call(reader):
            return None
        policy = getattr(reader.operation, "compute_dtype", None)
        return reader if policy == node.operation.compute_dtype else None

    def replace(chain: Sequence[Node], layer: keras.layers.Layer, inputs: object) -> None:
        replaced.update(dict.fromkeys(map(id, chain)))
        flat = tf.nest.flatten(inputs)
        replaced[id(chain[-1])] = Node(layer, [inputs], {}, flat, chain[-1].outputs)

    for node in filter(is_plain_call, nodes):
        if calls[id(node.operation)] == 1 and takes_norm(node.operation):
            chain, inputs, following = [node], list(node.inputs), follower(node)
            add = last = None
            if following and _adds_a_shortcut(following):
                inputs += [x for x in following.inputs if x is not node.outputs[0]]
                chain, add, following = [node, following], following.operation, follower(following)
            if following and activation_of(following.operation):
                chain, last = [*chain, following], following.operation
            if len(chain) > 1:
                replace(chain, FusedNorm(node.operation, add, last, normalize), inputs)
        elif understands(node.operation, keras.layers.ZeroPadding2D, _PADDING):
            following = follower(node)
            if following and calls[id(following.operation)] == 1 and _has_fixed_size(node):
                native = absorbs_padding(following.operation) and native_call(following.operation)
                if native:
                    layer = FusedPadding(node.operation, following, native)
                    replace([node, following], layer, node.inputs[0])
    if not replaced:
        return model
    kept = (replaced.get(id(node), node) for node in nodes)
    return rebuilt(model, nodes=[node for node in kept if node is not None])


def _adds_a_shortcut(node: Node) -> bool:
    shapes = {tuple(x.shape[1:]) for x in node.inputs}
    is_sum = understands(node.operation, keras.layers.Add, {})
    # A constant operand is no input.
    return is_sum and len(tf.nest.flatten(node.args)) == len(node.inputs) == 2 and len(shapes) == 1


def _has_fixed_size(node: Node) -> bool:
    return None not in tuple(node.inputs[0].shape[1:])
