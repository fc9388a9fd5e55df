"""Finding the layers after a batch norm that one kernel can run along with it."""

from __future__ import annotations

import collections
from dataclasses import dataclass
from typing import Any, Callable

import tensorflow as tf

from ipu_train.compat import keras
from ipu_train.model.stages import Stage


@dataclass(frozen=True)
class Chain:
    """A layer, then perhaps a sum with a shortcut, then perhaps a ReLU."""

    layers: tuple[keras.layers.Layer, ...]
    shortcuts: tuple[Any, ...] = ()
    relu: bool = False


def chains(stage: Stage, fuses: Callable[[keras.layers.Layer], bool]) -> list[Chain]:
    """All the stage's layers, in an order to run them in. Only one that `fuses` takes others on."""
    readers = collections.defaultdict(list)
    for layer in stage.layers:
        for symbol in tf.nest.flatten(layer.input):
            readers[id(symbol)].append(layer)
    for symbol in stage.outputs:
        readers[id(symbol)].append(None)

    found: list[Chain] = []
    taken: set[str] = set()

    def sole_reader(layer: keras.layers.Layer) -> keras.layers.Layer | None:
        first, *others = readers[id(layer.output)]
        return None if others or first is None or first.name in taken else first

    for layer in stage.layers:
        if layer.name not in taken:
            found.append(_grown(layer, sole_reader) if fuses(layer) else Chain((layer,)))
            taken.update(member.name for member in found[-1].layers)
    # A chain waits for its last layer's turn, by when its shortcut is computed.
    turns = {layer.name: turn for turn, layer in enumerate(stage.layers)}
    return sorted(found, key=lambda chain: turns[chain.layers[-1].name])


def _grown(first: keras.layers.Layer, sole_reader: Callable[[keras.layers.Layer], Any]) -> Chain:
    chain, following = Chain((first,)), sole_reader(first)
    if isinstance(following, keras.layers.Add) and len(following.input) == 2:
        shortcuts = tuple(symbol for symbol in following.input if symbol is not first.output)
        chain, following = Chain((first, following), shortcuts), sole_reader(following)
    if isinstance(following, keras.layers.Activation) and following.activation.__name__ == "relu":
        chain = Chain((*chain.layers, following), chain.shortcuts, relu=True)
    return chain
