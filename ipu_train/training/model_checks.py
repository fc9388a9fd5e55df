"""Checking that a model of the user's keeps to what the engine relies on."""

from __future__ import annotations

import logging

import numpy as np
import tensorflow as tf

from ipu_train.compat import keras_api
from ipu_train.errors import UserError
from ipu_train.model.architecture import Architecture
from ipu_train.model.randomness import UNKEYED_OPS
from ipu_train.rewrites.classifier import deferred_classifier
from ipu_train.rewrites.fingerprint import training_graph
from ipu_train.rewrites.flattened import last_operation

log = logging.getLogger(__name__)

_WRITES = ("Assign", "ResourceScatter", "ResourceStridedSliceAssign")
_BOUNDED = ("Exp", "Relu", "Relu6", "Sigmoid", "Softmax", "Softplus", "Tanh")


def check_forward_pass(architecture: Architecture) -> None:
    """Refuses a model with state that training would not save, or would write out of order."""
    _check_outputs(architecture)
    (nodes, constants), (_, other_constants) = (_traced(architecture, seed) for seed in (0, 1))
    if constants != other_constants:
        raise UserError(
            f"{architecture.name} holds random values that are no weights of the model. They "
            "would not be saved, and the trained model would get others. Make them with "
            "add_weight(trainable=False), or draw them from a generator with a fixed seed."
        )
    for node in nodes:
        layer = node.name.partition("/")[2].rpartition("/")[0] or node.name
        if node.op.startswith(_WRITES):
            raise UserError(
                f"{architecture.name} writes a variable in its forward pass, in {layer}. "
                "Micro-batches run side by side, so the result would depend on their order. Only "
                "batch norms and random layers may keep state."
            )
        if node.op in UNKEYED_OPS:
            log.warning(
                "%s draws by the op %s, which the seed does not fix. The run will not repeat or "
                "resume bit for bit.",
                layer,
                node.op,
            )


def _check_outputs(architecture: Architecture) -> None:
    """Refuses outputs that cannot take every value, where the task has no way to undo that."""
    task = architecture.task
    if task.takes_log_probabilities:
        return
    operation = last_operation(deferred_classifier(architecture))
    if operation in _BOUNDED:
        raise UserError(
            f"{architecture.name} ends in {operation}, but for {task.name} its outputs must take "
            "any value, also below 0. Leave the last activation out: the run adds its own."
        )


def _traced(
    architecture: Architecture, seed: int
) -> tuple[list[tf.compat.v1.NodeDef], list[bytes]]:
    """The ops of a training pass, and the values other than weights that it computes with."""
    model = deferred_classifier(architecture, seed=seed)
    traced = training_graph(model, architecture.name)
    known = set(map(keras_api.variable_key, model.variables))
    unlisted = [x for x in traced.variables if keras_api.variable_key(x) not in known]
    variable = next((x for x in unlisted if x.trainable), None)
    if variable is not None:
        raise UserError(
            f"{architecture.name} uses the variable {variable.name}, which is no weight of the "
            "model, and so would be neither trained nor saved. Make it with add_weight."
        )
    graph = traced.as_graph_def()
    nodes = [*graph.node, *(x for f in graph.library.function for x in f.node_def)]
    tensors = [*unlisted, *(x for x in traced.external_captures if x.dtype != tf.resource)]
    values = [np.asarray(x.numpy()) for x in tensors]
    values += [tf.make_ndarray(x.attr["value"].tensor) for x in nodes if x.op == "Const"]
    # One or two integers may be a random layer's seed.
    kept = (x for x in values if x.dtype.kind == "f" or (x.dtype.kind in "biu" and x.size > 2))
    return nodes, sorted(x.tobytes() for x in kept)
