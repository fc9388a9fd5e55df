"""Where a classifier's backbone ends and its head begins."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Mapping, Sequence

import numpy as np

from ipu_train.compat import Node, keras, keras_api
from ipu_train.model.spec import Tensor
from ipu_train.model.weights import Weights, head_names, head_of, named_variables, read
from ipu_train.rewrites.graph import model_of


@dataclass(frozen=True)
class LinearHead:
    """A head whose logits are linear in the features, with its kernel and any bias by name.

    `widths` are those of the features' parts, which are several where a `Concatenate` joins them.
    """

    weights: Weights
    widths: Sequence[int]

    @classmethod
    def of(cls, classifier: keras.Model, head_name: str | None) -> LinearHead | None:
        """Finds a classifier's head, or returns None if that is not linear."""
        features = features_in(classifier, head_name)
        if features is None:
            return None
        nodes = keras_api.graph_nodes(classifier)
        head = head_of(classifier, head_name)
        after = list(itertools.dropwhile(lambda node: node.operation is not head, nodes))
        made = {id(features), *(id(x) for node in after for x in node.outputs)}
        if any(id(x) not in made for node in after for x in node.inputs):
            return None
        variables = named_variables(classifier)
        weights = read({name: variables[name] for name in head_names(classifier, head_name)})
        if not _is_linear(model_of(after, [features], classifier.outputs, "head"), weights):
            return None
        return cls(weights, part_widths(classifier, features))

    def logits(self, features: np.ndarray) -> np.ndarray:
        kernel, *bias = self.weights.values()
        return features @ kernel.reshape(features.shape[1], -1) + sum(bias)

    def within(self, weights: Weights) -> LinearHead:
        """Gives this head with the values that it has in a model's `weights`."""
        return replace(self, weights={name: weights[name] for name in self.weights})

    def times(self, factor: float) -> LinearHead:
        return self.within({name: x * np.float32(factor) for name, x in self.weights.items()})


def features_in(classifier: keras.Model, head_name: str | None) -> Tensor | None:
    """What the head takes, if it is one layer of the classifier's graph and is called once."""
    head = head_of(classifier, head_name)
    calls = [node for node in keras_api.graph_nodes(classifier) if node.operation is head]
    return calls[0].inputs[0] if len(calls) == 1 else None


def part_widths(classifier: keras.Model, features: Tensor) -> list[int]:
    """Gives the widths of the features' parts, which are several where a layer joins them."""
    return _widths(features, {id(x.outputs[0]): x for x in keras_api.graph_nodes(classifier)})


def _widths(features: Tensor, makers: Mapping[int, Node]) -> list[int]:
    maker = makers.get(id(features))
    if len(features.shape) == 2 and maker and type(maker.operation) is keras.layers.Concatenate:
        return [width for part in maker.inputs for width in _widths(part, makers)]
    return [int(np.prod(features.shape[1:]))]


def _is_linear(head: keras.Model, weights: Weights) -> bool:
    kernel, *bias = weights.values()
    features = np.random.default_rng(0).normal(0, 1, (4, *head.input.shape[1:])).astype(np.float32)
    if len(bias) > 1 or features[0].size * head.output.shape[-1] != kernel.size:
        return False
    expected = features.reshape(4, -1) @ kernel.reshape(features[0].size, -1) + sum(bias)
    return bool(np.allclose(expected, head(features, training=False), 1e-3, 1e-3))
