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


class Activations(NamedTuple):
    """The left operand of a product: each channel's range, and a sample of its rows."""

    lows: np.ndarray
    highs: np.ndarray
    sample: np.ndarray


_ROWS_KEPT_A_BATCH = 8


def measure(
    model: onnx.ModelProto,
    ranged: Collection[str],
    widths: dict[str, int],
    batches: Iterable[np.ndarray],
) -> tuple[dict[str, Range], dict[str, Activations]]:
    """Runs the model. `ranged` names tensors, and `widths` left operands with their channels."""
    graph = GraphBuilder()
    graph.scope = "measure"
    probes = {}
    for name in ranged:
        probes["low", name] = graph.add("ReduceMin", name, keepdims=0)
        probes["high", name] = graph.add("ReduceMax", name, keepdims=0)
    for name, width in widths.items():
        rows = graph.add("Reshape", name, graph.integers([-1, width]))
        probes["lows", name] = graph.add("ReduceMin", rows, axes=[0], keepdims=0)
        probes["highs", name] = graph.add("ReduceMax", rows, axes=[0], keepdims=0)
        bounds = [0], [37 * _ROWS_KEPT_A_BATCH], [0], [37]
        probes["sample", name] = graph.add("Slice", rows, *map(graph.integers, bounds))
    session = _session_with(model, graph, probes.values())
    results = [session.run(list(probes.values()), {"images": images}) for images in batches]
    found = dict(zip(probes, zip(*results)))
    ranges = {x: Range(float(min(found["low", x])), float(max(found["high", x]))) for x in ranged}

    def rows_of(name: str) -> Activations:
        lows = np.min(found["lows", name], axis=0)
        highs = np.max(found["highs", name], axis=0)
        return Activations(lows, highs, np.concatenate(found["sample", name]))

    return ranges, {name: rows_of(name) for name in widths}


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
