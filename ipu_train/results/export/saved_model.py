"""A SavedModel that plain TensorFlow serves, with batch norm folded into the kernels."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import tensorflow as tf

from ipu_train.errors import UserError
from ipu_train.model.architecture import logits_of
from ipu_train.results.export import metadata
from ipu_train.results.export.checking import check
from ipu_train.results.export.decoding import decoded
from ipu_train.results.export.request import ExportRequest
from ipu_train.results.export.serving import named_outputs, served_model

SUFFIX = ""


def write(request: ExportRequest, path: Path) -> None:
    architecture = request.model.architecture
    trained = request.model.keras_model()
    model = served_model(request.model, trained)
    shape = list(architecture.input_shape)
    task = architecture.task
    any_size = tf.TensorSpec([None, None, None, shape[-1]], tf.float32, "images")

    @tf.function(input_signature=[tf.TensorSpec([None, *shape])], autograph=False)
    def classify(images: tf.Tensor) -> dict[str, tf.Tensor]:
        return named_outputs(task, logits_of(model, images))

    @tf.function(input_signature=[any_size], autograph=False)
    def serve(images: tf.Tensor) -> dict[str, tf.Tensor]:
        return classify(architecture.preprocessing(images))

    def read(file: tf.Tensor) -> tf.Tensor:
        return architecture.preprocessing(decoded(file, shape[-1], architecture.pixel_range))

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "image_bytes")], autograph=False)
    def serve_bytes(image_bytes: tf.Tensor) -> dict[str, tf.Tensor]:
        return classify(tf.map_fn(read, image_bytes, fn_output_signature=tf.TensorSpec(shape)))

    _refuse_python_calls(classify.get_concrete_function().graph)
    signatures = {"serving_default": serve, "serving_bytes": serve_bytes}
    tf.saved_model.save(module_of(serve), str(path), signatures)
    metadata.write_assets(request, path)

    loaded = tf.saved_model.load(str(path))

    def from_pixels(images: np.ndarray) -> dict[str, np.ndarray]:
        return loaded.signatures["serving_default"](images=tf.constant(images))

    def from_files(images: np.ndarray) -> dict[str, np.ndarray]:
        files = tf.stack([tf.io.encode_png(x) for x in images.astype(np.uint8)])
        return loaded.signatures["serving_bytes"](image_bytes=files)

    check(request.model, trained, from_pixels, from_files)


def module_of(serve: tf.types.experimental.PolymorphicFunction) -> tf.Module:
    """Holds the `tf.function` and each variable that it reads, whether Keras tracks that or not."""
    module = tf.Module()
    module.weights = list(serve.get_concrete_function().variables)
    module.serve = serve
    return module


def _refuse_python_calls(graph: tf.Graph) -> None:
    """Refuses a graph that calls Python, which works only in this process."""
    definition = graph.as_graph_def()
    inner = (node for function in definition.library.function for node in function.node_def)
    if any("PyFunc" in node.op for node in (*definition.node, *inner)):
        raise UserError(
            "This model calls Python through tf.py_function or tf.numpy_function, which no export "
            "can hold. Write that step in TensorFlow's operations."
        )
