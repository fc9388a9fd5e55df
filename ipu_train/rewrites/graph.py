"""Running a functional model's nodes again on symbolic tensors, to get a changed graph."""

from __future__ import annotations

import collections
from typing import Callable, Mapping, Sequence

import tensorflow as tf

from ipu_train.compat import Node, keras, keras_api

# Takes a node and its arguments in the new graph, and gives its outputs there.
Apply = Callable[[Node, Sequence[tf.Tensor], Mapping[str, object]], tf.Tensor]


def call_operation(node: Node, args: Sequence[object], kwargs: Mapping[str, object]) -> tf.Tensor:
    return node.operation(*args, **kwargs)


def run_nodes(
    nodes: Sequence[Node],
    inputs: Sequence[tf.Tensor],
    values: Sequence[tf.Tensor],
    outputs: Sequence[tf.Tensor],
    apply: Apply = call_operation,
) -> list[tf.Tensor]:
    """What `outputs` become when `values` take the place of `inputs`."""
    table = {id(symbol): value for symbol, value in zip(inputs, values)}
    for node in nodes:
        args, kwargs = tf.nest.map_structure(
            lambda x: table[id(x)] if keras_api.is_symbolic(x) else x, (node.args, node.kwargs)
        )
        table.update(zip(map(id, node.outputs), tf.nest.flatten(apply(node, args, kwargs))))
    return [table[id(symbol)] for symbol in outputs]


def model_of(
    nodes: Sequence[Node],
    inputs: Sequence[tf.Tensor],
    outputs: Sequence[tf.Tensor],
    name: str,
    apply: Apply = call_operation,
) -> keras.Model:
    """A new model of these nodes. It shares their layers."""
    fresh = [
        keras.Input(tuple(x.shape[1:]), dtype=x.dtype, name=f"images_{i}" if i else "images")
        for i, x in enumerate(inputs)
    ]
    results = run_nodes(nodes, inputs, fresh, outputs, apply)
    return keras.Model(_unwrapped(fresh), _unwrapped(results), name=name)


def rebuilt(
    model: keras.Model, apply: Apply = call_operation, nodes: Sequence[Node] | None = None
) -> keras.Model:
    nodes = keras_api.graph_nodes(model) if nodes is None else nodes
    return model_of(nodes, model.inputs, model.outputs, model.name, apply)


class Readers:
    """Who reads each tensor of a model."""

    def __init__(self, model: keras.Model, nodes: Sequence[Node]) -> None:
        self._readers: dict[int, list[Node | None]] = collections.defaultdict(list)
        for node in nodes:
            for symbol in node.inputs:
                self._readers[id(symbol)].append(node)
        for symbol in model.outputs:
            self._readers[id(symbol)].append(None)

    def all_readers(self, node: Node) -> list[Node]:
        """The nodes that read this one's only output, or none if it is an output of the model."""
        readers = self._readers[id(node.outputs[0])]
        nodes = [x for x in readers if x is not None]
        return nodes if len(node.outputs) == 1 and len(nodes) == len(readers) else []

    def sole_reader(self, node: Node) -> Node | None:
        """The node that alone reads this one's only output, and reads it once."""
        readers = self._readers[id(node.outputs[0])]
        return readers[0] if len(node.outputs) == len(readers) == 1 else None


def is_plain_call(node: Node) -> bool:
    """Whether the node is just its layer on its tensors, with no mode, mask or penalty."""
    has_arguments = any(value is not None for value in tf.nest.flatten(node.kwargs))
    regularizer = getattr(node.operation, "activity_regularizer", None)
    return len(node.args) == 1 and not has_arguments and regularizer is None


def _unwrapped(tensors: list[tf.Tensor]) -> tf.Tensor | list[tf.Tensor]:
    return tensors[0] if len(tensors) == 1 else tensors
