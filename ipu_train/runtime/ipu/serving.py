"""Compiling a model into a SavedModel that serves it on IPUs, by the SDK's own export."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path
from typing import Callable

import tensorflow as tf
from tensorflow.python import ipu

from ipu_train.config.settings import Settings
from ipu_train.model.catalog import Architecture
from ipu_train.model.weights import Weights, named_variables, write
from ipu_train.runtime.balancing import plan_stages
from ipu_train.runtime.ipu import config as ipu_config
from ipu_train.runtime.ipu import models

log = logging.getLogger(__name__)

# The compiled loop takes this many requests for each stage before the host starts it again.
_REQUESTS_PER_STAGE = 64


def export_for_serving(
    architecture: Architecture,
    weights: Weights,
    settings: Settings,
    preprocess: Callable[[tf.Tensor], tf.Tensor],
    folder: Path,
) -> None:
    """`preprocess` runs on the host, and brings a batch of images to the model's input size."""
    _attach(settings)
    size = settings.micro_batch_size
    with ipu.ipu_strategy.IPUStrategy().scope():
        model = models.build(architecture, settings)
        write(named_variables(model), weights)
        if settings.num_stages > 1:
            models.set_pipeline(model, plan_stages(model, settings, None), settings)
        model.compile(steps_per_execution=_REQUESTS_PER_STAGE * settings.num_stages)

        def to_bytes(images: tf.Tensor) -> tf.Tensor:
            pixels = tf.cast(tf.round(tf.clip_by_value(preprocess(images), 0, 255)), tf.uint8)
            return tf.ensure_shape(pixels, [size, *architecture.input_shape])

        def to_probabilities(logits: tf.Tensor) -> tf.Tensor:
            return tf.nn.softmax(tf.cast(logits, tf.float32))

        images = tf.TensorSpec([size, None, None, architecture.input_shape[-1]], tf.float32)
        logits = tf.TensorSpec([size, len(architecture.classes)], model.output.dtype)
        model.export_for_ipu_serving(
            str(folder),
            batch_size=size,
            output_names="probabilities",
            preprocessing_step=to_bytes,
            preprocessing_step_signature=[images],
            postprocessing_step=to_probabilities,
            postprocessing_step_signature=[logits],
        )
    log.info(
        "It serves batches of %d image(s) on %d IPU(s), in precision %s.",
        size,
        settings.ipus_per_replica,
        settings.precision,
    )


def _attach(settings: Settings) -> None:
    """Compiling needs to know the chip, but not to have one."""
    settings = replace(settings, compile_only=False)
    config = ipu_config.make_config(settings, training=False)
    try:
        ipu_config.attach(config, settings, 1, settings.ipus_per_replica)
    except ipu_config.NoIpuError:
        log.info("No IPU is attached, so it is compiled for ipu-version %s.", settings.ipu_version)
        config.device_connection.type = ipu.config.DeviceConnectionType.NEVER
        config.device_connection.version = settings.ipu_version
        ipu_config.attach(config, settings, 1, settings.ipus_per_replica)
