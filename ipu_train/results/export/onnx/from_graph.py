"""An ONNX model that tf2onnx converts from TensorFlow's graph, for layers that we do not write."""

from __future__ import annotations

import numpy as np
import onnx
import tensorflow as tf
import tf2onnx
from tf2onnx.graph import Graph, Node

from ipu_train.results.export.onnx.graph import OPSET
from ipu_train.results.familiarity import UNFAMILIAR


def onnx_model(function: tf.types.experimental.ConcreteFunction) -> onnx.ModelProto:
    """Converts a function from `images` to named outputs, of which the answers come first."""
    # A function's outputs are in the order of their names.
    tensors = dict(zip(sorted(function.structured_outputs), (x.name for x in function.outputs)))
    names = sorted(tensors, key=UNFAMILIAR.__eq__)
    inputs = [function.inputs[0].name]
    outputs = [tensors[name] for name in names]
    # `convert.from_function` would take a captured constant, as in `Normalization`, for an input.
    converted, _ = tf2onnx.convert.from_graph_def(
        tf2onnx.tf_loader.from_function(function, inputs, outputs),
        "classifier",
        inputs,
        outputs,
        OPSET,
        custom_op_handlers={"Erfc": (_erfc, [])},
        tensors_to_rename={inputs[0]: "images", **dict(zip(outputs, names))},
    )
    unknown = {x.op_type for x in converted.graph.node if not onnx.defs.has(x.op_type)}
    if unknown:
        raise ValueError(f"tf2onnx does not know {', '.join(sorted(unknown))}")
    for value in (*converted.graph.input, *converted.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    return converted


def _erfc(graph: Graph, node: Node, name: str, _: object) -> None:
    """Writes `Erfc`, which the exact GELU uses and tf2onnx does not know, as 1 less `Erf`."""
    one = graph.make_const(f"{name}/one", np.ones((), np.float32))
    erf = graph.make_node("Erf", list(node.input))
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], erf.output[0]])
