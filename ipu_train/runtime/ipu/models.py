"""Building a model for IPUs, and laying it out over them."""

from __future__ import annotations

from functools import partial
from typing import Sequence

import tensorflow as tf
from tensorflow.python import ipu

from ipu_train.compat import all_layers, keras, keras_api
from ipu_train.errors import UserError
from ipu_train.model.architecture import Architecture
from ipu_train.normalization.batch_norm import BatchNormIPU
from ipu_train.normalization.layer_norm import widen_layer_norms
from ipu_train.rewrites.classifier import deferred_classifier
from ipu_train.rewrites.stages import Stage
from ipu_train.runtime.ipu import config
from ipu_train.runtime.settings import RuntimeSettings

POLICIES = {"32.32": "float32", "16.32": "mixed_float16", "16.16": "float16"}


def build(architecture: Architecture, settings: RuntimeSettings, **kwargs: object) -> keras.Model:
    """Builds the classifier from 8-bit images to logits.

    Its batch norms are deferred for inference too, since Graphcore's stock layer would hold the
    statistics in float16.
    """
    if architecture.norm_layer["name"] == "group_norm":
        try:
            from ipu_tensorflow_addons.keras.layers import GroupNormalization
        except ImportError:
            raise UserError(
                "group_norm on an IPU needs the SDK's ipu_tensorflow_addons wheel: install it."
            ) from None
        # Its default groups every nth channel.
        kwargs["group_norm_class"] = partial(GroupNormalization, strided_channel_grouping=False)
    with keras_api.building_unfused_float16_layer_norms():
        model = deferred_classifier(
            architecture, policy=POLICIES[settings.precision], input_dtype="uint8", **kwargs
        )
    widen_layer_norms(model)
    if settings.batch.dbn_replica_group_size > 1:
        # Poplar pools every fused batch norm over the group, which would mix the images.
        for layer in all_layers(model):
            if isinstance(layer, keras.layers.LayerNormalization):
                keras_api.avoid_fused_batch_norm(layer)
    return model


def check_trainable_pipeline(stages: Sequence[Stage], devices: Sequence[int]) -> None:
    """Refuses splits that part what has to stay together on an IPU."""
    first_stage: dict[int, int] = {}
    for index, stage in enumerate(stages):
        for layer in (inner for outer in stage.layers for inner in all_layers(outer)):
            first = first_stage.setdefault(id(layer), index)
            on_two_ipus = layer.weights and devices[first] != devices[index]
            if on_two_ipus or (first != index and isinstance(layer, BatchNormIPU)):
                raise UserError(
                    f"Layer {layer.name} is called in stages {first} and {index}, but on IPUs its "
                    "calls must stay together. Move the splits, or use --pipeline-stages."
                )
    for stage, device in zip(stages[:-1], devices):
        for layer in stage.layers:
            _check_losses(layer, on_last_ipu=device == devices[-1])


def _check_losses(layer: keras.layers.Layer, on_last_ipu: bool) -> None:
    """Refuses the losses that the SDK cannot compute for a layer before the last stage."""
    # A call's loss is one tensor that the layer keeps. A weight's is computed at each reading.
    losses = layer.losses
    from_calls = any(first is again for first, again in zip(losses, layer.losses))
    if from_calls or any(inner.activity_regularizer for inner in all_layers(layer)):
        raise UserError(
            f"Layer {layer.name} has an activity regularizer or calls add_loss, which the SDK "
            "allows only in a pipeline's last stage. Remove it, or use --pipeline-stages 1."
        )
    if losses and not on_last_ipu:
        raise UserError(
            f"Layer {layer.name} has a weight regularizer, which the SDK allows only on a "
            "pipeline's last IPU. Use l2-regularization in its place, or --pipeline-stages 1."
        )


def set_pipeline(
    model: keras.Model, stages: Sequence[Stage], settings: RuntimeSettings, **options: object
) -> None:
    stage_of = {
        id(node.outputs[0]): index for index, stage in enumerate(stages) for node in stage.nodes
    }
    # PopDist refuses the `PipelineStage` scope, so stages are assigned afterwards.
    assignments = model.get_pipeline_stage_assignment()
    for assignment in assignments:
        outputs = assignment.layer.inbound_nodes[assignment.node_index].outputs
        assignment.pipeline_stage = stage_of[id(tf.nest.flatten(outputs)[0])]
    model.set_pipeline_stage_assignment(assignments)
    model.set_pipelining_options(
        device_mapping=list(settings.pipeline.stage_devices),
        pipeline_schedule=ipu.pipelining_ops.PipelineSchedule[settings.pipeline.pipeline_schedule],
        forward_propagation_stages_poplar_options=config.stage_options(settings),
        **options,
    )
