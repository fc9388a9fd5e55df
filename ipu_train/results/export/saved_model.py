"""A SavedModel that plain TensorFlow serves, with batch norm folded into the kernels."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Sequence

import tensorflow as tf

from ipu_train.compat import keras_api
from ipu_train.model.architecture import logits_of
from ipu_train.results.export.request import Request
from ipu_train.rewrites.folded import folded

# A folder of such a name would pass for a file of that format.
_OTHER_FORMATS = (".onnx", ".tflite")


def accepts(request: Request) -> bool:
    return request.output.suffix.lower() not in _OTHER_FORMATS


def write(request: Request, path: Path) -> None:
    architecture, model = request.model.architecture, folded(request.model.keras_model())
    spec = tf.TensorSpec([None, None, None, architecture.input_shape[-1]], tf.float32, "images")

    @tf.function(input_signature=[spec], autograph=False)
    def serve(images: tf.Tensor) -> dict[str, tf.Tensor]:
        logits = logits_of(model, architecture.preprocessing(images))
        return {"probabilities": tf.nn.softmax(logits)}

    module = tf.Module()
    module.weights, module.serve = list(map(keras_api.tf_variable, model.variables)), serve
    tf.saved_model.save(module, str(path), signatures=serve)
    write_classes(architecture.classes, path)


def write_classes(classes: Sequence[str], folder: Path) -> None:
    (folder / "assets.extra").mkdir()
    (folder / "assets.extra" / "classes.json").write_text(json.dumps(classes))
