"""An ONNX file, checked in ONNX Runtime."""

from __future__ import annotations

import importlib.util
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ipu_train.compat import keras
from ipu_train.errors import UserError
from ipu_train.logs import silenced_stderr
from ipu_train.results.export import fixed_size, int8, metadata
from ipu_train.results.export.checking import Classify, check
from ipu_train.results.export.request import ExportRequest
from ipu_train.results.export.serving import served_model
from ipu_train.results.onnx_session import open_session

if TYPE_CHECKING:
    from onnx import ModelProto

SUFFIX = ".onnx"


def write(request: ExportRequest, path: Path) -> None:
    if not all(map(_is_installed, ("onnx", "onnxruntime", "tf2onnx"))):
        raise UserError(_missing_extra())
    import onnx

    from ipu_train.results.export.onnx.quantizing import Extent, quantized

    trained = request.model.keras_model()
    try:
        with silenced_stderr():
            model = _converted(request, trained)
            onnx.helper.set_model_props(model, metadata.entries(request))
            content = model.SerializeToString()
            served = _load(content)
    except Exception as error:  # Neither library has a class for its errors.
        raise fixed_size.not_convertible("ONNX", fixed_size.first_line(error)) from None
    check(request.model, trained, served)
    if request.int8_data:
        methods = [partial(quantized, model, extent) for extent in reversed(Extent)]
        content = int8.quantized(request, served, len(content), methods, _load)
    path.write_bytes(content)


def _converted(request: ExportRequest, trained: keras.Model) -> ModelProto:
    from ipu_train.results.export.onnx import from_layers, layers

    architecture = request.model.architecture
    served = served_model(request.model, trained)
    try:
        return from_layers.onnx_model(architecture, served)
    except layers.NotWrittenError:
        from ipu_train.results.export.onnx import from_graph

        serve = fixed_size.traced(architecture, served).serve
        return from_graph.onnx_model(serve.get_concrete_function())


def _load(content: bytes) -> Classify:
    session = open_session(content, keeps_memory=False)
    names = [output.name for output in session.get_outputs()]

    def run(images: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(names, session.run(names, {"images": images})))

    return run


def _is_installed(name: str) -> bool:
    return bool(sys.modules[name] if name in sys.modules else importlib.util.find_spec(name))


def _missing_extra() -> str:
    if sys.version_info < (3, 11):
        return (
            "ONNX export needs onnxruntime and tf2onnx, which need a newer NumPy and protobuf than "
            "the Poplar SDK allows. Export this run with Python 3.11 or later, after "
            'pip install ".[onnx]" in the checkout.'
        )
    return 'ONNX export needs an extra: pip install ".[onnx]" in the checkout.'
