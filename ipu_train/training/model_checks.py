"""Checking that a model of the user's keeps to what the engine relies on."""

from __future__ import annotations

import logging

from ipu_train.compat import keras_api
from ipu_train.errors import UserError
from ipu_train.model.architecture import Architecture
from ipu_train.model.randomness import UNKEYED_OPS
from ipu_train.rewrites.classifier import deferred_classifier
from ipu_train.rewrites.fingerprint import training_graph

log = logging.getLogger(__name__)

_WRITES = ("Assign", "ResourceScatter", "ResourceStridedSliceAssign")


def check_forward_pass(architecture: Architecture) -> None:
    model = deferred_classifier(architecture)
    traced = training_graph(model, architecture.name)
    graph, known = traced.as_graph_def(), set(map(keras_api.variable_key, model.variables))
    for variable in traced.trainable_variables:
        if keras_api.variable_key(variable) not in known:
            raise UserError(
                f"{architecture.name} uses the variable {variable.name}, which is no weight of the "
                "model, and so would be neither trained nor saved. Make it with add_weight."
            )
    for node in (*graph.node, *(x for f in graph.library.function for x in f.node_def)):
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
