"""What a layer's config leaves out: carrying it over to a copy, or finding that it is lost."""

from __future__ import annotations

import inspect
import numbers
from typing import Iterable, Iterator, Tuple

import numpy as np
import tensorflow as tf

from ipu_train.compat import Node, all_layers, is_keras_own, keras, keras_api

Pairs = Iterable[Tuple[keras.layers.Layer, keras.layers.Layer]]
# A subclass that defines only these is a plain model under another name.
_CONSTRUCTION = {"build", "get_config", "from_config", "get_build_config", "build_from_config"}


def own_methods(model: keras.Model) -> list[str]:
    """The methods of Keras's that the model's class replaces. A copy of its graph lacks them."""
    replaced = {
        name
        for kind in type(model).__mro__
        # The SDK extends every model that is made in its scope, and so the copy too.
        if issubclass(kind, keras.Model) and not is_keras_own(kind)
        for name, value in vars(kind).items()
        if hasattr(keras.Model, name) and (callable(value) or isinstance(value, property))
    }
    return sorted(x for x in replaced - _CONSTRUCTION if x == "__call__" or not x.startswith("__"))


def carry_attributes(original: keras.layers.Layer, copy: keras.layers.Layer) -> None:
    """Gives an unbuilt copy of a user's layer the arguments that its config has left out."""
    for source, target in zip(all_layers(original), all_layers(copy)):
        if type(source) is type(target) and not is_keras_own(type(source)):
            for name in _argument_names(type(source)):
                for attribute in {name, f"_{name}"} & vars(source).keys() & vars(target).keys():
                    if _is_plain(vars(source)[attribute]):
                        setattr(target, attribute, vars(source)[attribute])


def difference(original: keras.layers.Layer, copy: keras.layers.Layer) -> str | None:
    """How a built copy of a layer fails to be the same, beyond the values of its weights."""
    sources, targets = all_layers(original), all_layers(copy)
    if [type(x) for x in sources] != [type(x) for x in targets]:
        return "its config gives other inner layers"
    if _shapes(original) != _shapes(copy):
        return "its config gives other weights"
    for source, target in zip(sources[1:], targets[1:]):
        if is_keras_own(type(source)) and _settings(source) != _settings(target):
            return f"its config gives its inner layer {source.name!r} other arguments"
    return None


def tied_weight(everything: Pairs, rebuilt: Pairs) -> object | None:
    """A weight that several layers use, and that their copies would no longer share.

    Each pair is a layer and its copy. `rebuilt` are those that got new weights from a config.
    """
    owners: dict[int, keras.layers.Layer] = {}
    for original, _ in rebuilt:
        for weight in original.weights:
            if owners.setdefault(id(weight), original) is not original:
                return weight
    for _, copy in everything:
        held = [copy.weights, *(list(vars(layer).values()) for layer in all_layers(copy))]
        if keras_api.is_graph_model(copy):
            held = [(node.args, node.kwargs) for node in _nodes(copy)]
        for weight in _weights_behind(held):
            if id(weight) in owners:
                return weight
    return None


def _nodes(model: keras.Model) -> list[Node]:
    return [] if isinstance(model, keras.Sequential) else keras_api.graph_nodes(model)


def _weights_behind(value: object, follow: bool = True) -> Iterator[object]:
    """What a value holds, with the weights of its layers and whatever its functions refer to."""
    if isinstance(value, (list, tuple, dict)):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _weights_behind(each, follow)
    elif isinstance(value, keras.layers.Layer):
        yield from value.weights
    elif inspect.isfunction(value) and follow:
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        names = [value.__globals__.get(name) for name in value.__code__.co_names]
        yield from _weights_behind([cells, names, value.__defaults__], follow=False)
    else:
        yield value


def _argument_names(kind: type) -> set[str]:
    own = [x for x in kind.__mro__ if not is_keras_own(x) and "__init__" in vars(x)][:-1]
    names = {name for x in own for name in inspect.signature(vars(x)["__init__"]).parameters}
    return names - {"name", "dtype", "trainable"}


def _is_plain(value: object) -> bool:
    atoms = (type(None), numbers.Number, str, np.ndarray, np.generic, tf.Tensor)
    return all(
        isinstance(x, atoms) or (callable(x) and not isinstance(x, keras.layers.Layer))
        for x in tf.nest.flatten(value)
    )


def _shapes(layer: keras.layers.Layer) -> list[tuple[int, ...]]:
    return [tuple(weight.shape) for weight in layer.weights]


def _settings(layer: keras.layers.Layer) -> dict[str, str]:
    """The numbers and texts in its config. An inner layer is compared by itself."""
    return {
        name: repr(value)
        for name, value in layer.get_config().items()
        if name not in ("name", "trainable", "seed") and isinstance(value, (numbers.Number, str))
    }
