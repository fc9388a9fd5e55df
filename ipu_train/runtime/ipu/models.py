"""Building a model for IPUs, and laying it out over them."""

from __future__ import annotations

from functools import partial
from typing import Any, Sequence

import tensorflow as tf
from tensorflow.python import ipu

from ipu_train.compat import all_layers, generation, keras
from ipu_train.config.settings import Settings
from ipu_train.errors import UserError
from ipu_train.model.catalog import Architecture
from ipu_train.model.stages import Stage
from ipu_train.runtime.ipu import config

_POLICIES = {"32.32": "float32", "16.32": "mixed_float16", "16.16": "float16"}


def build(architecture: Architecture, settings: Settings, **kwargs: Any) -> keras.Model:
    """From 8-bit images to logits.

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
    model = architecture.build(_POLICIES[settings.precision], "uint8", **kwargs)
    if settings.dbn_replica_group_size > 1:
        # Poplar pools every fused batch norm over the group, which would mix the images.
        for layer in all_layers(model):
            if isinstance(layer, keras.layers.LayerNormalization):
                generation.avoid_fused_batch_norm(layer)
    return model


def set_pipeline(
    model: keras.Model, stages: Sequence[Stage], settings: Settings, **options: Any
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
        device_mapping=list(settings.stage_devices),
        pipeline_schedule=ipu.pipelining_ops.PipelineSchedule[settings.pipeline_schedule],
        forward_propagation_stages_poplar_options=config.stage_options(settings),
        **options,
    )
