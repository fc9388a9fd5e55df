"""Running a chain of neighbouring layers as one kernel."""

from __future__ import annotations

import collections
from typing import Callable, NamedTuple, Optional, Sequence

import tensorflow as tf

from ipu_train.compat import Node, keras, keras_api
from ipu_train.rewrites.graph import Readers, is_plain_call, rebuilt


class Chain(NamedTuple):
    """`layer`, called on `inputs`, gives what the last of the `nodes` gives."""

    nodes: Sequence[Node]
    layer: keras.layers.Layer
    inputs: tf.Tensor | list[tf.Tensor]


class Neighbours:
    """Finds the nodes that can join a chain: plain calls in one precision, each in one chain."""

    def __init__(self, model: keras.Model) -> None:
        self.nodes = keras_api.graph_nodes(model)
        self.replaced: dict[int, Node | None] = {}
        self._readers = Readers(model, self.nodes)
        self._writers = {id(x): node for node in self.nodes for x in node.outputs}
        self._calls = collections.Counter(id(node.operation) for node in self.nodes)

    def is_only_call(self, node: Node) -> bool:
        return self._calls[id(node.operation)] == 1

    def after(self, node: Node) -> Node | None:
        """The node that alone reads this one's output."""
        return self._joining(self._readers.sole_reader(node), node)

    def readers(self, node: Node) -> list[Node]:
        """The nodes that read this one's output, in order, or none unless all of them can join."""
        found = self._readers.all_readers(node)
        return found if all(self._joining(x, node) for x in found) else []

    def before(self, node: Node, symbol: tf.Tensor) -> Node | None:
        """The node that gives this input to this node alone."""
        writer = self._joining(self._writers.get(id(symbol)), node)
        return writer if writer and self._readers.sole_reader(writer) is node else None

    def _joining(self, other: Node | None, node: Node) -> Node | None:
        if other is None or id(other) in self.replaced or not is_plain_call(other):
            return None
        policy = getattr(other.operation, "compute_dtype", None)
        return other if policy == node.operation.compute_dtype else None


# Gives the chain around a node, if there is one.
Pattern = Callable[[Neighbours, Node], Optional[Chain]]


class FusedCall(keras.layers.Layer):
    """Computes `run(inputs)` in the name of `layer`, whose weights and penalties it keeps.

    Its output has the shape of the `last` node's.
    """

    def __init__(
        self, layer: keras.layers.Layer, last: Node, run: Callable[..., tf.Tensor | None]
    ) -> None:
        super().__init__(name=layer.name, dtype=layer.dtype_policy)
        self.layer = layer
        self.supports_masking = last.operation.supports_masking
        self._run = run
        self._shape = tuple(last.outputs[0].shape[1:])
        self.built = True

    def call(self, inputs: tf.Tensor | Sequence[tf.Tensor]) -> tf.Tensor:
        return self._run(inputs)

    def compute_output_shape(self, input_shape: object) -> tuple[int | None, ...]:
        return (None, *self._shape)


def fused(model: keras.Model, patterns: Sequence[Pattern]) -> keras.Model:
    """A new model that shares the layers of `model`, with one node for each chain."""
    graph = Neighbours(model)
    for node in filter(is_plain_call, graph.nodes):
        chains = (pattern(graph, node) for pattern in patterns if id(node) not in graph.replaced)
        chain = next(filter(None, chains), None)
        if chain:
            # A chain takes its last node's turn, by when all its inputs are computed.
            last = chain.nodes[-1]
            inputs = tf.nest.flatten(chain.inputs)
            graph.replaced.update(dict.fromkeys(map(id, chain.nodes)))
            graph.replaced[id(last)] = Node(chain.layer, [chain.inputs], {}, inputs, last.outputs)
    if not graph.replaced:
        return model
    kept = (graph.replaced.get(id(node), node) for node in graph.nodes)
    return rebuilt(model, nodes=[node for node in kept if node is not None])
