"""An ONNX file, converted by tf2onnx and checked in ONNX Runtime."""

from __future__ import annotations

import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Iterable

import numpy as np
import tensorflow as tf

from ipu_train.errors import UserError
from ipu_train.logs import silenced_stderr
from ipu_train.results.export import fixed_size, int8, metadata
from ipu_train.results.export.checking import Classify, check
from ipu_train.results.export.request import ExportRequest

if TYPE_CHECKING:
    from onnx import ModelProto
    from tf2onnx.graph import Graph, Node

SUFFIX = ".onnx"
_OPSET = 17


def write(request: ExportRequest, path: Path) -> None:
    try:
        import onnx
        import onnxruntime  # noqa: F401
        import tf2onnx  # noqa: F401
    except ImportError:
        raise UserError(_missing_extra()) from None

    architecture, model = request.model.architecture, request.model.keras_model()
    serve = fixed_size.traced(architecture, model).serve
    try:
        with silenced_stderr():
            converted = _converted(serve.get_concrete_function(), architecture.task.answer_name)
            for value in (*converted.graph.input, *converted.graph.output):
                value.type.tensor_type.shape.dim[0].dim_param = "batch"
            onnx.helper.set_model_props(converted, metadata.entries(architecture))
            content = converted.SerializeToString()
            served = _load(content)
    except Exception as error:  # Neither library has a class for its errors.
        raise fixed_size.not_convertible("ONNX", fixed_size.first_line(error)) from None
    check(architecture, model, served)
    if request.int8_data:
        content = int8.quantized(request, content, partial(_quantize, content, path), _load)
    path.write_bytes(content)


def _load(content: bytes) -> Classify:
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return lambda images: session.run(None, {"images": images})[0]


def _quantize(content: bytes, path: Path, batches: Iterable[np.ndarray] | None) -> bytes:
    """Quantizes to unsigned bytes by channel. ONNX Runtime's defaults lose far more accuracy."""
    from onnxruntime import quantization

    source, unsigned = path.with_name("float32.onnx"), quantization.QuantType.QUInt8
    source.write_bytes(content)
    shared = {"per_channel": True, "weight_type": unsigned}
    with silenced_stderr():
        if batches is None:
            quantization.quantize_dynamic(source, path, ["MatMul", "Gemm"], **shared)
        else:
            feeds = ({"images": images} for images in batches)
            reader = SimpleNamespace(get_next=lambda: next(feeds, None))
            kinds = ["Conv", "MatMul", "Gemm"]
            quantization.quantize_static(
                source, path, reader, activation_type=unsigned, op_types_to_quantize=kinds, **shared
            )
    return path.read_bytes()


def _converted(function: tf.types.experimental.ConcreteFunction, output_name: str) -> ModelProto:
    import onnx
    import tf2onnx

    # `convert.from_function` would take a captured constant, as in `Normalization`, for an input.
    inputs, outputs = [function.inputs[0].name], [function.outputs[0].name]
    converted, _ = tf2onnx.convert.from_graph_def(
        tf2onnx.tf_loader.from_function(function, inputs, outputs),
        "classifier",
        inputs,
        outputs,
        _OPSET,
        custom_op_handlers={"Erfc": (_erfc, [])},
        tensors_to_rename={inputs[0]: "images", outputs[0]: output_name},
    )
    unknown = {x.op_type for x in converted.graph.node if not onnx.defs.has(x.op_type)}
    if unknown:
        raise ValueError(f"tf2onnx does not know {', '.join(sorted(unknown))}")
    return converted


def _missing_extra() -> str:
    if sys.version_info < (3, 11):
        return (
            "ONNX export needs onnxruntime and tf2onnx, which need a newer NumPy and protobuf than "
            "the Poplar SDK allows. Export this run with Python 3.11 or later, after "
            'pip install ".[onnx]" in the checkout.'
        )
    return 'ONNX export needs an extra: pip install ".[onnx]" in the checkout.'


def _erfc(graph: Graph, node: Node, name: str, _: object) -> None:
    """Writes `Erfc`, which the exact GELU uses and tf2onnx does not know, as 1 less `Erf`."""
    one = graph.make_const(f"{name}/one", np.ones((), np.float32))
    erf = graph.make_node("Erf", list(node.input))
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], erf.output[0]])
