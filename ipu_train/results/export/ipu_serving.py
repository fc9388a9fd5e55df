"""Compiling a model into a SavedModel that serves it on IPUs, by the SDK's own export."""

from __future__ import annotations

import logging
from pathlib import Path

import tensorflow as tf

from ipu_train.compat import all_layers
from ipu_train.errors import counted
from ipu_train.model import weights as model_weights
from ipu_train.results.export import metadata
from ipu_train.results.export.request import ExportRequest
from ipu_train.results.export.serving import named_outputs
from ipu_train.results.familiarity import UNFAMILIAR
from ipu_train.runtime.balancing import plan_stages
from ipu_train.runtime.devices import ipu_settings

log = logging.getLogger(__name__)

SUFFIX = ""
# The compiled loop takes this many requests for each stage before the host starts it again.
_REQUESTS_PER_STAGE = 64


def write(request: ExportRequest, folder: Path) -> None:
    architecture = request.model.architecture
    settings = ipu_settings(request.runtime)
    from tensorflow.python import ipu

    from ipu_train.runtime.ipu import config, models

    config.attach_for_compiling(settings)
    size = settings.batch.micro_batch_size
    with ipu.ipu_strategy.IPUStrategy().scope():
        model = models.build(architecture, settings)
        model_weights.load(model, request.model.weights)
        names = [architecture.task.answer_name]
        if request.model.familiarity:
            model = request.model.with_margin_column(model)
            names.append(UNFAMILIAR)
        if settings.pipeline.num_stages > 1:
            models.set_pipeline(model, plan_stages(model, settings, None), settings)
        model.compile(steps_per_execution=_REQUESTS_PER_STAGE * settings.pipeline.num_stages)

        def to_bytes(images: tf.Tensor) -> tf.Tensor:
            resized = architecture.preprocessing(images)
            pixels = tf.cast(tf.round(tf.clip_by_value(resized, 0, 255)), tf.uint8)
            return tf.ensure_shape(pixels, [size, *architecture.input_shape])

        def to_answers(outputs: tf.Tensor) -> list[tf.Tensor]:
            widths = [len(architecture.classes), 1][: len(names)]
            logits, *margins = tf.split(tf.cast(outputs, tf.float32), widths, axis=1)
            task = architecture.task
            named = named_outputs(task, [task.final_layers(logits), *margins])
            return [named[name] for name in names]

        images = tf.TensorSpec([size, None, None, architecture.input_shape[-1]], tf.float32)
        logits = tf.TensorSpec([size, model.output.shape[-1]], model.output.dtype)
        model.export_for_ipu_serving(
            str(folder),
            batch_size=size,
            output_names=names,
            preprocessing_step=to_bytes,
            preprocessing_step_signature=[images],
            postprocessing_step=to_answers,
            postprocessing_step_signature=[logits],
        )
    metadata.write_assets(request, folder)
    precision = settings.precision
    if precision != "32.32" and all(x.compute_dtype != "float16" for x in all_layers(model)):
        log.warning(
            "The model's layers are fixed in float32. If it was opened without its code, name "
            "that with --model-name to get precision %s.",
            precision,
        )
        precision = "32.32"
    log.info(
        "It serves batches of %s on %s, in precision %s. Only IPUs can run it, so "
        "it was not checked against the trained model.",
        counted(size, "image"),
        counted(settings.pipeline.ipus_per_replica, "IPU"),
        precision,
    )
