"""What the library has to know of the Poplar SDK, without ever importing it."""

from __future__ import annotations

import collections
from typing import NamedTuple

from ipu_train.compat.common import all_layers, keras
from ipu_train.lazy import tf


class SdkAccumulation(NamedTuple):
    """How many micro-batches the SDK accumulates, and whether it sums or averages them."""

    count: int  # type: ignore[assignment]
    sums: bool


def is_ipu_strategy(strategy: tf.distribute.Strategy | None = None) -> bool:
    """Whether this strategy, or else the one in scope, is one of the SDK's."""
    if keras.backend.backend() != "tensorflow":
        return False
    names = [cls.__name__ for cls in type(strategy or tf.distribute.get_strategy()).__mro__]
    return any(name.startswith(("IPUStrategy", "PopDistStrategy")) for name in names)


def is_pipelined(model: keras.Model) -> bool:
    return hasattr(model, "_is_pipelined") and model._is_pipelined()


def layers_in_several_stages(model: keras.Model) -> list[keras.layers.Layer]:
    """Returns the layers that are called in more than one stage of a pipeline."""
    stages: dict[keras.layers.Layer, set[int]] = collections.defaultdict(set)
    pending = list(model.get_pipeline_stage_assignment()) if is_pipelined(model) else []
    while pending:
        assignment = pending.pop()
        if assignment.is_nested_model:
            pending += assignment.pipeline_stage_assignments
        else:
            for layer in all_layers(assignment.layer):
                stages[layer].add(assignment.pipeline_stage)
    return [layer for layer, own in stages.items() if len(own) > 1]


def sdk_accumulation(model: keras.Model) -> SdkAccumulation | None:
    """Returns how the SDK's `fit` is set to accumulate, for which the SDK has no getter."""
    if not hasattr(model, "_gradient_accumulation_reduction_method"):
        return None
    if is_pipelined(model):
        count = model._pipelining_gradient_accumulation_steps_per_replica
    else:
        count = model._gradient_accumulation_steps_per_replica
    return SdkAccumulation(count or 1, model._gradient_accumulation_reduction_method.name == "SUM")


def fused_batch_norm_takes_float16() -> bool:
    """Whether the fused kernel takes a float16 scale and offset, as only Graphcore's does."""
    with tf.Graph().as_default():
        images, vector = tf.zeros([1, 1, 1, 1], tf.float16), tf.zeros([1], tf.float16)
        try:
            tf.raw_ops.FusedBatchNormV3(
                x=images, scale=vector, offset=vector, mean=vector, variance=vector
            )
        except TypeError:
            return False
    return True
