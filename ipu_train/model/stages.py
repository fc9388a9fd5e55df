"""Cutting a flat functional model into pipeline stages."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np
import tensorflow as tf

from ipu_train.compat import keras
from ipu_train.errors import UserError, suggestion


@dataclass(frozen=True)
class Stage:
    """Consecutive layers, and the symbolic tensors that cross their two borders."""

    layers: Sequence[keras.layers.Layer]
    inputs: Sequence[Any]
    outputs: Sequence[Any]

    def weight_count(self) -> int:
        return sum(int(np.prod(weight.shape)) for layer in self.layers for weight in layer.weights)

    def activations_per_image(self) -> int:
        return sum(int(np.prod(layer.output.shape[1:])) for layer in self.layers)


def split_into_stages(model: keras.Model, splits: Sequence[str]) -> list[Stage]:
    layers = [x for x in model.layers if not isinstance(x, keras.layers.InputLayer)]
    names = [layer.name for layer in layers]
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

    def crossing(border: int) -> list[Any]:
        needed = [x for layer in layers[border:] for x in tf.nest.flatten(layer.input)]
        needed_ids = {id(x) for x in (*needed, *model.outputs)}
        made = (*model.inputs, *(layer.output for layer in layers[:border]))
        return [x for x in made if id(x) in needed_ids]

    ends = [*starts[1:], len(layers)]
    return [Stage(layers[a:b], crossing(a), crossing(b)) for a, b in zip(starts, ends)]
