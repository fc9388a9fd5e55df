"""Exporting a run as a SavedModel that plain TensorFlow serves."""

from __future__ import annotations

import json
import os
import shutil
from pathlib import Path

import numpy as np
import tensorflow as tf

from ipu_train.compat import keras
from ipu_train.errors import RunError, UserError
from ipu_train.files import reporting_write_errors
from ipu_train.model.catalog import Architecture, logits_of
from ipu_train.model.weights import Weights, named_variables, write
from ipu_train.normalization.td_batch_norm import TdBatchNorm
from ipu_train.training.evaluation import framing_of
from ipu_train.training.run_directory import RunDirectory
from ipu_train.training.starting_weights import read_run


def export(run: Path, output: Path) -> None:
    if os.path.lexists(output) and not (output.is_dir() and not any(output.iterdir())):
        raise UserError(f"--output {output} exists already. Name a new or empty folder.")
    architecture, weights = read_run(RunDirectory(run))
    model, framing = folded_model(architecture, weights), framing_of(architecture)
    spec = tf.TensorSpec([None, None, None, architecture.input_shape[-1]], tf.float32, "images")

    @tf.function(input_signature=[spec], autograph=False)
    def serve(images: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"probabilities": tf.nn.softmax(logits_of(model, framing.framed(images)))}

    module = tf.Module()
    module.weights, module.serve = list(named_variables(model).values()), serve
    target = output.resolve()
    partial = target.with_name(f".partial-{os.getpid()}-{target.name}")
    try:
        with reporting_write_errors(output):
            (partial / "assets.extra").mkdir(parents=True)
            (partial / "assets.extra" / "classes.json").write_text(json.dumps(architecture.classes))
            tf.saved_model.save(module, str(partial), signatures=serve)
            partial.replace(target)
    except tf.errors.OpError as error:
        raise RunError(f"Cannot write {output}: {error.message}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def folded_model(architecture: Architecture, weights: Weights) -> keras.Model:
    """The classifier with each batch norm merged into the convolution before it."""
    stock = architecture.build(stock=True)
    norms = [
        x for x in stock.layers if isinstance(x, (keras.layers.BatchNormalization, TdBatchNorm))
    ]
    model = architecture.build(folded=True) if norms else stock
    producers = {id(layer.output): layer.name for layer in stock.layers}
    folded = dict(weights)
    for norm in norms:
        convolution = producers[id(norm.input)]
        gamma, beta, mean, variance = (
            weights[f"{norm.name}/{name}"].astype(np.float64)
            for name in ("gamma", "beta", "moving_mean", "moving_variance")
        )
        gain = norm.alpha * norm.threshold if isinstance(norm, TdBatchNorm) else 1
        scale = gain * gamma / np.sqrt(variance + norm.epsilon)
        folded[f"{convolution}/kernel"] = weights[f"{convolution}/kernel"] * scale
        folded[f"{convolution}/bias"] = beta - mean * scale
    write(named_variables(model), folded)
    return model
