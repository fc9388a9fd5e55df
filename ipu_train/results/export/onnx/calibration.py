"""Measuring the ranges of an ONNX model's tensors, without keeping the tensors."""

from __future__ import annotations

from typing import Collection, Iterable, NamedTuple

import numpy as np
import onnx
import onnxruntime

from ipu_train.results.export.onnx.graph import GraphBuilder
from ipu_train.results.onnx_session import open_session


class Range(NamedTuple):
    """The least and the greatest value of a whole tensor."""

    low: float
    high: float


class RowSizes(NamedTuple):
    """For the left operand of a product: each channel's largest magnitude, and a sample of rows."""

    peaks: np.ndarray
    sample: np.ndarray


_ROWS_KEPT_A_BATCH = 8


def measure(
    model: onnx.ModelProto,
    ranged: Collection[str],
    widths: dict[str, int],
    batches: Iterable[np.ndarray],
) -> tuple[dict[str, Range], dict[str, RowSizes]]:
    """Runs the model. `ranged` names tensors, and `widths` left operands with their channels."""
    graph = GraphBuilder()
    graph.scope = "measure"
    probes = {}
    for name in ranged:
        probes["low", name] = graph.add("ReduceMin", name, keepdims=0)
        probes["high", name] = graph.add("ReduceMax", name, keepdims=0)
    for name, width in widths.items():
        rows = graph.add("Reshape", name, graph.integers([-1, width]))
        probes["peaks", name] = graph.add("ReduceMax", graph.add("Abs", rows), axes=[0], keepdims=0)
        bounds = [0], [37 * _ROWS_KEPT_A_BATCH], [0], [37]
        probes["sample", name] = graph.add("Slice", rows, *map(graph.integers, bounds))
    session = _session_with(model, graph, probes.values())
    results = [session.run(list(probes.values()), {"images": images}) for images in batches]
    found = dict(zip(probes, zip(*results)))
    ranges = {x: Range(float(min(found["low", x])), float(max(found["high", x]))) for x in ranged}
    sizes = {
        x: RowSizes(np.max(found["peaks", x], axis=0), np.concatenate(found["sample", x]))
        for x in widths
    }
    return ranges, sizes


def _session_with(
    model: onnx.ModelProto, probes: GraphBuilder, outputs: Iterable[str]
) -> onnxruntime.InferenceSession:
    probed = onnx.ModelProto()
    probed.CopyFrom(model)
    probed.graph.node.extend(probes.nodes)
    probed.graph.initializer.extend(probes.constants)
    probed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    content = probed.SerializeToString()
    del probed
    return open_session(content, keeps_memory=False)
