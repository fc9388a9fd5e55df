"""Exporting a run as a SavedModel that plain TensorFlow serves, or one for IPUs."""

from __future__ import annotations

import json
import os
import shutil
from pathlib import Path

import numpy as np
import tensorflow as tf

from ipu_train.compat import keras
from ipu_train.config.recipes import Given, Layer
from ipu_train.config.resolve import resolve
from ipu_train.config.settings import Settings
from ipu_train.errors import RunError, UserError
from ipu_train.files import reporting_write_errors
from ipu_train.model.catalog import Architecture, logits_of
from ipu_train.model.weights import Weights, named_variables, write
from ipu_train.normalization.td_batch_norm import TdBatchNorm
from ipu_train.runtime.devices import ipu_settings
from ipu_train.training.evaluation import framing_of
from ipu_train.training.run_directory import RunDirectory
from ipu_train.training.starting_weights import read_run


def export(run: Path, output: Path, flags: Layer) -> None:
    """`flags` may ask for `device: ipu`, and then change how the run is laid out on IPUs."""
    if os.path.lexists(output) and not (output.is_dir() and not any(output.iterdir())):
        raise UserError(f"--output {output} exists already. Name a new or empty folder.")
    directory = RunDirectory(run)
    architecture, weights = read_run(directory)
    settings = _serving_settings(directory, flags)
    target = output.resolve()
    partial = target.with_name(f".partial-{os.getpid()}-{target.name}")
    try:
        with reporting_write_errors(output):
            partial.mkdir(parents=True)
            if settings:
                from ipu_train.runtime.ipu.serving import export_for_serving

                framed = framing_of(architecture).framed
                export_for_serving(architecture, weights, settings, framed, partial)
            else:
                _write_saved_model(architecture, weights, partial)
            (partial / "assets.extra").mkdir()
            (partial / "assets.extra" / "classes.json").write_text(json.dumps(architecture.classes))
            partial.replace(target)
    except tf.errors.OpError as error:
        raise RunError(f"Cannot write {output}: {error.message}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _serving_settings(directory: RunDirectory, flags: Layer) -> Settings | None:
    """The run's own settings with the flags over them, if the export is for IPUs."""
    stored = directory.stored_settings()
    here = {"device": "cpu", "training": "false", "validation": "true"}
    here.update({"dbn-replica-group-size": "1", "num-replicas": "1"})
    here["gradient-accumulation-count"] = "1"
    if stored.precision == "bf16.32":
        here["precision"] = "auto"
    if stored.ipus_per_replica == 1 and stored.num_stages > 1:
        here["pipeline-stages"] = "1"  # Such stages only serve recomputation.
    own = {name: Given(value, "export") for name, value in here.items()}
    settings = resolve([*directory.stored_recipe(), own, flags])
    if settings.device == "ipu":
        return ipu_settings(settings)
    if settings.device == "ipu-model":
        raise UserError("The IPU Model cannot serve. Use --device ipu, which needs no hardware.")
    for name in set(flags) - {"device"}:
        raise UserError(f"--{name} shapes an export for IPUs: add --device ipu, or leave it out.")
    return None


def _write_saved_model(architecture: Architecture, weights: Weights, folder: Path) -> None:
    model, framing = folded_model(architecture, weights), framing_of(architecture)
    spec = tf.TensorSpec([None, None, None, architecture.input_shape[-1]], tf.float32, "images")

    @tf.function(input_signature=[spec], autograph=False)
    def serve(images: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"probabilities": tf.nn.softmax(logits_of(model, framing.framed(images)))}

    module = tf.Module()
    module.weights, module.serve = list(named_variables(model).values()), serve
    tf.saved_model.save(module, str(folder), signatures=serve)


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
