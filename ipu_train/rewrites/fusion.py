"""Running a batch norm as one kernel with the sum and the ReLU that follow it."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import tensorflow as tf

from ipu_train.compat import Node, keras, keras_api
from ipu_train.rewrites.graph import Readers, is_plain_call, rebuilt
from ipu_train.rewrites.swapping import equals, is_off, understands

_RELUS = {
    keras.layers.Activation: {"activation": equals("relu")},
    keras.layers.ReLU: {"max_value": equals(None), "negative_slope": is_off, "threshold": is_off},
}


class FusedNorm(keras.layers.Layer):
    """Takes the norm's input, and then any shortcut.

    `normalize(norm, training, images, shortcuts, relu)` gives None in a mode that it cannot run.
    """

    def __init__(self, norm: Any, relu: bool, normalize: Callable[..., Any]) -> None:
        super().__init__(name=norm.name, dtype=norm.dtype_policy)
        self.norm = norm
        self.relu = relu
        self.normalize = normalize
        self.built = True

    def call(self, inputs: Sequence[tf.Tensor], training: Any = None) -> tf.Tensor:
        images, *shortcuts = inputs
        outputs = self.normalize(self.norm, training, images, shortcuts, self.relu)
        if outputs is not None:
            return outputs
        outputs = tf.add_n([self.norm(images, training=training), *shortcuts])
        return tf.nn.relu(outputs) if self.relu else outputs

    def compute_output_shape(self, input_shape: Sequence[Any]) -> Any:
        return input_shape[0]


def fused(
    model: keras.Model, takes_norm: Callable[[Any], bool], normalize: Callable[..., Any]
) -> keras.Model:
    """A new model that shares the layers of `model`."""
    nodes = keras_api.graph_nodes(model)
    readers = Readers(model, nodes)
    # A chain takes its last node's turn, by when its shortcut is computed.
    replaced: dict[int, Node | None] = {}

    def follower(node: Node) -> Node | None:
        reader = readers.sole_reader(node)
        if reader is None or id(reader) in replaced or not is_plain_call(reader):
            return None
        policy = getattr(reader.operation, "compute_dtype", None)
        return reader if policy == node.operation.compute_dtype else None

    for node in nodes:
        is_called_once = sum(x.operation is node.operation for x in nodes) == 1
        if not (is_called_once and is_plain_call(node) and takes_norm(node.operation)):
            continue
        chain, inputs, following = [node], list(node.inputs), follower(node)
        if following and _adds_a_shortcut(following):
            inputs += [x for x in following.inputs if x is not node.outputs[0]]
            chain, following = [node, following], follower(following)
        relu = following is not None and _is_relu(following.operation)
        if following and relu:
            chain.append(following)
        if len(chain) > 1:
            replaced.update(dict.fromkeys(map(id, chain)))
            layer = FusedNorm(node.operation, relu, normalize)
            replaced[id(chain[-1])] = Node(layer, [inputs], {}, inputs, chain[-1].outputs)
    if not replaced:
        return model
    kept = (replaced.get(id(node), node) for node in nodes)
    return rebuilt(model, nodes=[node for node in kept if node is not None])


def _adds_a_shortcut(node: Node) -> bool:
    shapes = {tuple(x.shape[1:]) for x in node.inputs}
    return understands(node.operation, keras.layers.Add, {}) and (
        len(node.inputs),
        len(shapes),
    ) == (2, 1)


def _is_relu(layer: Any) -> bool:
    return any(understands(layer, kind, entries) for kind, entries in _RELUS.items())
