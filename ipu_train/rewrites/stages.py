"""Cutting a flat functional model into pipeline stages."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import tensorflow as tf

from ipu_train.compat import Node, keras, keras_api
from ipu_train.errors import UserError, suggestion
from ipu_train.rewrites.graph import model_of


@dataclass(frozen=True)
class Stage:
    """Consecutive nodes, and the symbolic tensors that cross their two borders."""

    nodes: Sequence[Node]
    inputs: Sequence[tf.Tensor]
    outputs: Sequence[tf.Tensor]

    @property
    def layers(self) -> list[keras.layers.Layer]:
        return [node.operation for node in self.nodes]

    def as_model(self, name: str) -> keras.Model:
        """It shares the layers of the whole model."""
        return model_of(self.nodes, self.inputs, self.outputs, name)


def split_into_stages(model: keras.Model, splits: Sequence[str]) -> list[Stage]:
    """`splits` names the layers whose first calls start the second and later stages."""
    nodes = keras_api.graph_nodes(model)
    names = [node.operation.name for node in nodes]
    for split in splits:
        if split not in names:
            hint = suggestion(split, names) or f" Its layers run from {names[0]} to {names[-1]}."
            raise UserError(f"pipeline-splits: {model.name} has no layer {split}.{hint}")
    starts = [0, *map(names.index, splits)]
    if 0 in starts[1:]:
        raise UserError(f"pipeline-splits: {names[0]} is the first layer; split at a later one.")
    if starts != sorted(starts):
        ordered = " ".join(sorted(splits, key=names.index))
        raise UserError(f"pipeline-splits must follow the model's order: {ordered}.")
    crossing = crossing_tensors(model, nodes)
    ends = [*starts[1:], len(nodes)]
    return [Stage(nodes[a:b], crossing[a], crossing[b]) for a, b in zip(starts, ends)]


def without_shared_layers(stages: Sequence[Stage]) -> list[Stage]:
    """Joins the stages between the first and the last call of each layer that has weights."""
    last = {id(x): index for index, stage in enumerate(stages) for x in stage.layers}
    joined: list[Stage] = []
    reach = -1
    for index, stage in enumerate(stages):
        if index <= reach:
            first = joined.pop()
            stage = Stage([*first.nodes, *stage.nodes], first.inputs, stage.outputs)
        joined.append(stage)
        reach = max([reach, *(last[id(x)] for x in stage.layers if getattr(x, "weights", None))])
    return joined


def crossing_tensors(model: keras.Model, nodes: Sequence[Node]) -> list[list[tf.Tensor]]:
    """The tensors that are made before each node and still needed, and then the outputs."""
    last_read = {id(x): index for index, node in enumerate(nodes) for x in node.inputs}
    last_read.update({id(x): len(nodes) for x in model.outputs})
    crossing = [list(model.inputs)]
    for index, node in enumerate(nodes):
        made = (*crossing[-1], *node.outputs)
        crossing.append([x for x in made if last_read.get(id(x), -1) > index])
    return crossing
