"""Telling whether the user's function still builds the model that a run began with.

Its name cannot tell, since the file may have been edited, or the function may close over a
parameter of a search. So we compare what it builds: the ops of its training pass, and the size of
its initial weights.
"""

from __future__ import annotations

import hashlib
import math
from typing import Any, Iterable, Mapping

import numpy as np
import tensorflow as tf

from ipu_train.compat import all_layers, keras
from ipu_train.model.architecture import Architecture
from ipu_train.model.families.users_code import explaining_errors
from ipu_train.model.randomness import KeyedDraws
from ipu_train.normalization.batch_norm import BatchNormIPU
from ipu_train.rewrites.classifier import flat_classifier

# These differ from one trace of the same code to the next.
_PASSING_ATTRIBUTES = ("shared_name", "config_proto", "token")


def fingerprint(architecture: Architecture) -> dict[str, Any]:
    model = flat_classifier(architecture, seed=0)
    digest = hashlib.sha256(repr([tuple(x.shape) for x in model.trainable_weights]).encode())
    for weight in model.trainable_weights:
        constraint = weight.constraint
        config = constraint.get_config() if hasattr(constraint, "get_config") else {}
        digest.update(repr((type(constraint).__name__, config)).encode())
    # A deferred batch norm's momentum is in no op of the forward pass.
    momenta = [layer.momentum for layer in all_layers(model) if isinstance(layer, BatchNormIPU)]
    digest.update(repr(momenta).encode())
    graph = training_graph(model, architecture.name).as_graph_def()
    _add_nodes(digest, graph.node)
    inner = [_add_nodes(hashlib.sha256(), x.node_def) for x in graph.library.function]
    digest.update("".join(sorted(inner)).encode())
    return {
        "versions": f"TensorFlow {tf.__version__}, Keras {keras.__version__}",
        "graph": digest.hexdigest(),
        "initial_squares": [float(np.sum(np.float64(x.numpy()) ** 2)) for x in model.weights],
    }


def is_same_model(stored: Mapping[str, Any] | None, built: Mapping[str, Any]) -> bool:
    """Whether two fingerprints agree. Those of other versions of TensorFlow or Keras pass."""
    if stored is None or stored["versions"] != built["versions"]:
        return True
    sizes = stored["initial_squares"], built["initial_squares"]
    return stored["graph"] == built["graph"] and all(
        math.isclose(before, now, rel_tol=1e-4) for before, now in zip(*sizes)
    )


def training_graph(model: keras.Model, name: str) -> tf.Graph:
    """The graph of a training forward pass with the model's own losses. It is not run."""

    def forward(images: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
        with KeyedDraws(0, key).in_force(model):
            return model(images, training=True), model.losses

    images = tf.TensorSpec((2, *model.input.shape[1:]), model.input.dtype)
    with explaining_errors(name, "in training mode"):
        traced = tf.function(forward, autograph=False).get_concrete_function(
            images, tf.TensorSpec((), tf.int64)
        )
    return traced.graph


def _add_nodes(digest: hashlib._Hash, nodes: Iterable[tf.compat.v1.NodeDef]) -> str:
    """Digests each op's type, attributes and inputs, but not its name, which counts upwards."""
    places = {node.name: place for place, node in enumerate(nodes)}
    for node in nodes:
        inputs = [places.get(x.partition(":")[0]) for x in node.input if not x.startswith("^")]
        digest.update(repr((node.op, inputs)).encode())
        for key, value in sorted(node.attr.items()):
            is_function = value.HasField("func") or value.list.func
            if not (is_function or key.startswith(("_", "seed")) or key in _PASSING_ATTRIBUTES):
                digest.update(value.SerializeToString(deterministic=True))
    return digest.hexdigest()
