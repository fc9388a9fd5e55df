"""A LiteRT (TensorFlow Lite) file of built-in operations, by TensorFlow's own converter."""

from __future__ import annotations

import re
import warnings
import zipfile
from pathlib import Path
from typing import Mapping

import numpy as np
import tensorflow as tf

from ipu_train.logs import silenced_stderr
from ipu_train.results.export import fixed_size, metadata
from ipu_train.results.export.checking import check
from ipu_train.results.export.request import Request

SUFFIX = ".tflite"


def write(request: Request, path: Path) -> None:
    architecture, model = request.model.architecture, request.model.keras_model()
    module, source = fixed_size.traced(architecture, model), str(path.with_name("source"))
    tf.saved_model.save(module, source, module.serve)
    try:
        with silenced_stderr():
            converted = tf.lite.TFLiteConverter.from_saved_model(source).convert()
    except Exception as error:  # The converter's error class is not public.
        raise fixed_size.not_convertible("LiteRT", _reason(error)) from None
    entries = metadata.entries(architecture)
    path.write_bytes(_labelled(converted, entries))
    # Interpreters give no access to metadata, so LiteRT's convention is an archive at the end.
    with zipfile.ZipFile(path, "a") as archive:
        for name, text in entries.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.json"), text)
    check(architecture, model, lambda images: _run(path.read_bytes(), images))


def _reason(error: Exception) -> str:
    unknown = re.search(r"(?:TF Select|Custom) ops: (.*)", str(error))
    if not unknown:
        return fixed_size.first_line(error)
    return f"the converter of TensorFlow {tf.__version__} has no built-in {unknown[1].strip()}"


def _labelled(content: bytes, entries: Mapping[str, str]) -> bytes:
    """With the metadata, and with the signature's names on the tensors too."""
    import flatbuffers
    from tensorflow.lite.python import schema_py_generated as schema

    model = schema.ModelT.InitFromObj(schema.Model.GetRootAsModel(content, 0))
    graph = model.subgraphs[0]
    graph.tensors[graph.inputs[0]].name = "images"
    graph.tensors[graph.outputs[0]].name = "probabilities"
    for name, text in entries.items():
        entry, buffer = schema.MetadataT(), schema.BufferT()
        entry.name, entry.buffer = name, len(model.buffers)
        buffer.data = np.frombuffer(text.encode(), np.uint8)
        model.metadata.append(entry)
        model.buffers.append(buffer)
    builder = flatbuffers.Builder(len(content))
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def _run(content: bytes, images: np.ndarray) -> np.ndarray:
    try:
        with silenced_stderr(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It recommends a package that we can do without.
            interpreter = tf.lite.Interpreter(model_content=content)
            return interpreter.get_signature_runner()(images=images)["probabilities"]
    except (RuntimeError, ValueError) as error:
        raise fixed_size.not_convertible("LiteRT", fixed_size.first_line(error)) from None
