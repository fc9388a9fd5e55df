"""An ONNX model that is written straight from a Keras model's layers."""

from __future__ import annotations

from typing import Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper

from ipu_train.compat import keras, keras_api
from ipu_train.data.resizing import Taps
from ipu_train.model.architecture import Architecture
from ipu_train.results.export.fixed_size import resizing_taps
from ipu_train.results.export.onnx.graph import GraphBuilder, Value
from ipu_train.results.export.onnx.layers import activated, written
from ipu_train.results.familiarity import UNFAMILIAR


def onnx_model(architecture: Architecture, served: keras.Model) -> onnx.ModelProto:
    """Writes what `served_model` gave. Raises `NotWrittenError` for a layer that has no writer."""
    graph = GraphBuilder()
    images = _resized(graph, "images", resizing_taps(architecture.preprocessing))
    values = {id(served.inputs[0]): Value(images)}
    for node in keras_api.graph_nodes(served):
        values[id(node.outputs[0])] = written(graph, node, [values[id(x)] for x in node.inputs])
    scores, *margins = (values[id(x)] for x in served.outputs)
    task = architecture.task
    graph.scope = task.answer_name
    answers = activated(graph, scores, keras.activations.get(task.answer_activation))
    graph.name_output(answers.name, task.answer_name)
    outputs = [_batch_of(task.answer_name, TensorProto.FLOAT, [len(architecture.classes)])]
    for margin in margins:
        flat = graph.add("Reshape", margin.name, graph.integers([-1]))
        graph.name_output(graph.add("Not", graph.add("Greater", flat, 0.0)), UNFAMILIAR)
        outputs.append(_batch_of(UNFAMILIAR, TensorProto.BOOL, []))
    return graph.model([_batch_of("images", TensorProto.FLOAT, architecture.input_shape)], outputs)


def _batch_of(name: str, kind: int, shape: Sequence[int]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, kind, ["batch", *shape])


def _resized(graph: GraphBuilder, images: str, taps_by_axis: Sequence[Taps]) -> str:
    """Adds the terms in the order that `fixed_size` does, which decides how they round."""
    for axis, taps in enumerate(taps_by_axis, 1):
        shape = (-1, 1, 1)[: 4 - axis]
        total = None
        for indices, weights in taps:
            pixels = graph.add("Gather", images, graph.integers(indices), axis=axis)
            term = graph.add("Mul", pixels, np.reshape(weights, shape))
            total = term if total is None else graph.add("Add", total, term)
        images = str(total)
    return graph.add("Clip", graph.add("Round", images), 0.0, 255.0) if taps_by_axis else images
