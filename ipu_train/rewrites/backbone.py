"""A classifier without its head."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import numpy as np

from ipu_train.compat import keras, keras_api
from ipu_train.model.weights import Weights, head_names, head_of, named_variables, read
from ipu_train.rewrites.graph import model_of


@dataclass(frozen=True)
class Backbone:
    """`model` goes from pixels to what the head takes, and shares the classifier's layers.

    `widths` are those of the features' parts, which are several where a `Concatenate` joins them.
    `head` has the head's kernel and any bias by name, if the logits are just linear in them.
    """

    model: keras.Model
    widths: Sequence[int]
    head: Weights | None

    @classmethod
    def of(cls, classifier: keras.Model, head_name: str | None) -> Backbone | None:
        """None unless the head is one layer of the classifier's graph, and is called once."""
        nodes, head = keras_api.graph_nodes(classifier), head_of(classifier, head_name)
        calls = [place for place, node in enumerate(nodes) if node.operation is head]
        if len(calls) != 1:
            return None
        before, after = nodes[: calls[0]], nodes[calls[0] :]
        features = after[0].inputs[0]
        widths = [int(np.prod(features.shape[1:]))]
        for node in before if len(features.shape) == 2 else ():
            if node.outputs[0] is features and type(node.operation) is keras.layers.Concatenate:
                widths = [x.shape[-1] for x in node.inputs]
        variables = named_variables(classifier)
        weights = read({name: variables[name] for name in head_names(classifier, head_name)})
        made = {id(features), *(id(x) for node in after for x in node.outputs)}
        is_linear = all(id(x) in made for node in after for x in node.inputs) and _is_linear(
            model_of(after, [features], classifier.outputs, "head"), weights
        )
        model = model_of(before, classifier.inputs, [features], "backbone")
        return cls(model, widths, weights if is_linear else None)


def _is_linear(head: keras.Model, weights: Weights) -> bool:
    kernel, *bias = weights.values()
    features = np.random.default_rng(0).normal(0, 1, (4, *head.input.shape[1:])).astype(np.float32)
    if len(bias) > 1 or features[0].size * head.output.shape[-1] != kernel.size:
        return False
    expected = features.reshape(4, -1) @ kernel.reshape(features[0].size, -1) + sum(bias)
    return bool(np.allclose(expected, head(features, training=False), 1e-3, 1e-3))
