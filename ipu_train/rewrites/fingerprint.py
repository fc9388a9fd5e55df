"""Telling whether the user's function still builds the model that a run began with.

Its name cannot tell, since the file may have been edited, or the function may close over a
parameter of a search. So we compare what it builds: the ops of its training pass, and the size of
its initial weights. Both may change with TensorFlow or Keras, so we also keep its outputs for fixed
weights and images, which do not.
"""

from __future__ import annotations

import hashlib
import math
from typing import Any, Iterable, Mapping

import numpy as np
import tensorflow as tf

from ipu_train.compat import all_layers, keras
from ipu_train.model import weights as model_weights
from ipu_train.model.architecture import Architecture
from ipu_train.model.families.users_code import explaining_errors
from ipu_train.model.randomness import KeyedDraws
from ipu_train.normalization.batch_norm import BatchNormIPU
from ipu_train.rewrites.classifier import flat_classifier

# These differ from one trace of the same code to the next.
_PASSING_ATTRIBUTES = ("shared_name", "config_proto", "token")
# Shares of the largest output: what an edit must move, and what rounding may.
_EDIT = 1e-3
_ROUNDING = 1e-4
_MOST_OUTPUTS = 16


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
    squares = [float(np.sum(np.float64(x.numpy()) ** 2)) for x in model.weights]
    return {
        "versions": f"TensorFlow {tf.__version__}, Keras {keras.__version__}",
        "graph": digest.hexdigest(),
        "initial_squares": squares,
        "outputs": _fixed_outputs(model, architecture.name),
    }


def is_same_model(stored: Mapping[str, Any] | None, built: Mapping[str, Any]) -> bool:
    """Whether two fingerprints agree, so that the model is known to train as it did."""
    if stored is None:
        return True
    sizes = stored["initial_squares"], built["initial_squares"]
    return stored["graph"] == built["graph"] and all(
        math.isclose(before, now, rel_tol=1e-4) for before, now in zip(*sizes)
    )


def gives_same_answers(stored: Mapping[str, Any] | None, built: Mapping[str, Any]) -> bool | None:
    """Whether trained weights mean in the built model what they did, or None if that is unknown."""
    if stored is None or is_same_model(stored, built):
        return True
    if stored["versions"] == built["versions"]:
        return False
    before = stored.get("outputs")
    now = built["outputs"]
    if before is None or now is None:
        return None
    return len(before) == len(now) and _are_close(np.array(before), np.array(now), _EDIT)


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


def _fixed_outputs(model: keras.Model, name: str) -> list[float] | None:
    """Overwrites the weights, and runs two images. Gives None if chance or rounding has a say."""
    variables = model_weights.named_variables(model)
    floats = {key: x for key, x in variables.items() if x.dtype.is_floating}
    model_weights.load(
        model, {key: _fixed_weight(key, tuple(x.shape)) for key, x in floats.items()}
    )
    # Unlike NumPy's newer generators, this one keeps its numbers from release to release.
    generator = np.random.RandomState(0)
    images = generator.uniform(0, 255, (2, *model.input.shape[1:]))
    images[1] /= 4
    nudged = images * generator.normal(1, 1e-6, images.shape)
    with explaining_errors(name, "on a batch of images"), tf.device("CPU:0"):
        outputs, again = (
            np.array(model(tf.constant(x, tf.float32), training=False), float)[:, :_MOST_OUTPUTS]
            for x in (images, nudged)
        )
    is_steady = np.isfinite(outputs).all() and _are_close(outputs, again, _ROUNDING)
    return outputs.ravel().tolist() if is_steady else None


def _fixed_weight(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Gives values under which a signal keeps about its size from layer to layer."""
    values = np.random.RandomState(1).normal(size=shape)
    if len(shape) < 2:
        is_added = model_weights.short_name(name).endswith(("bias", "beta", "mean"))
        return values / 10 if is_added else np.exp(values / 10)
    is_depthwise = len(shape) == 4 and shape[-1] == 1
    return values / math.sqrt(math.prod(shape[:2] if is_depthwise else shape[:-1]))


def _are_close(first: np.ndarray, second: np.ndarray, share: float) -> bool:
    return bool(np.abs(first - second).max() <= share * np.abs(first).max())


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
