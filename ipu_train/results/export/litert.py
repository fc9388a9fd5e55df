"""A LiteRT (TensorFlow Lite) file of built-in operations, by TensorFlow's own converter."""

from __future__ import annotations

import contextlib
import io
import re
import warnings
import zipfile
from pathlib import Path
from typing import Iterable, Iterator, Mapping

import numpy as np
import tensorflow as tf

from ipu_train.cpu import usable_cores
from ipu_train.logs import silenced_stderr
from ipu_train.results.export import fixed_size, int8, metadata
from ipu_train.results.export.checking import Classify, check
from ipu_train.results.export.request import ExportRequest
from ipu_train.results.export.serving import served_model
from ipu_train.results.familiarity import UNFAMILIAR

SUFFIX = ".tflite"


def write(request: ExportRequest, path: Path) -> None:
    architecture = request.model.architecture
    model = request.model.keras_model()
    module = fixed_size.traced(architecture, served_model(request.model, model))
    source = str(path.with_name("source"))
    tf.saved_model.save(module, source, module.serve)
    entries = metadata.entries(request)

    def converted(batches: Iterable[np.ndarray] | None = None, quantizes: bool = True) -> bytes:
        try:
            with silenced_stderr():
                converter = tf.lite.TFLiteConverter.from_saved_model(source)
                if quantizes:
                    converter.optimizations = [tf.lite.Optimize.DEFAULT]
                if batches is not None:
                    converter.representative_dataset = lambda: ([x] for x in batches)
                plain = converter.convert()
        except Exception as error:  # The converter's error class is not public.
            raise fixed_size.not_convertible("LiteRT", _reason(error)) from None
        return _with_archive(_labelled(plain, entries), entries)

    content = converted(quantizes=False)
    served = _load(content)
    check(request.model, model, served)
    if request.int8_data:
        # Without ranges, the interpreter measures them for each input.
        methods = [converted, lambda _: converted()]
        content = int8.quantized(request, served, len(content), methods, _load)
    path.write_bytes(content)


def _with_archive(content: bytes, entries: Mapping[str, str]) -> bytes:
    """Appends the metadata as a zip archive, since interpreters give no other access to it."""
    file = io.BytesIO(content)
    with zipfile.ZipFile(file, "a") as archive:
        for name, text in entries.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.json"), text)
    return file.getvalue()


def _reason(error: Exception) -> str:
    unknown = re.search(r"(?:TF Select|Custom) ops: (.*)", str(error))
    if not unknown:
        return fixed_size.first_line(error)
    return f"the converter of TensorFlow {tf.__version__} has no built-in {unknown[1].strip()}"


def _labelled(content: bytes, entries: Mapping[str, str]) -> bytes:
    """Adds the metadata, and names the input and output tensors as the signature does."""
    import flatbuffers
    from tensorflow.lite.python import schema_py_generated as schema

    model = schema.ModelT.InitFromObj(schema.Model.GetRootAsModel(content, 0))
    graph = model.subgraphs[0]
    graph.tensors[graph.inputs[0]].name = "images"
    outputs = sorted(model.signatureDefs[0].outputs, key=lambda x: x.name.decode() == UNFAMILIAR)
    graph.outputs = [output.tensorIndex for output in outputs]
    for output in outputs:
        graph.tensors[output.tensorIndex].name = output.name
    for name, text in entries.items():
        entry = schema.MetadataT()
        buffer = schema.BufferT()
        entry.name = name
        entry.buffer = len(model.buffers)
        buffer.data = np.frombuffer(text.encode(), np.uint8)
        model.metadata.append(entry)
        model.buffers.append(buffer)
    builder = flatbuffers.Builder(len(content))
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def _load(content: bytes) -> Classify:
    with _interpreting():
        interpreter = tf.lite.Interpreter(model_content=content, num_threads=usable_cores())
        runner = interpreter.get_signature_runner()

    def run(images: np.ndarray) -> dict[str, np.ndarray]:
        with _interpreting():
            return runner(images=images)

    return run


@contextlib.contextmanager
def _interpreting() -> Iterator[None]:
    try:
        with silenced_stderr(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It recommends a package that we can do without.
            yield
    except (RuntimeError, ValueError) as error:
        raise fixed_size.not_convertible("LiteRT", fixed_size.first_line(error)) from None
