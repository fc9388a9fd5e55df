"""What `tf.distribute` and the Poplar SDK do to a micro-batch on its way to the update."""

from __future__ import annotations

import warnings
from typing import Sequence

from ipu_train.batch_config import BatchConfig
from ipu_train.compat import backend, keras
from ipu_train.compat.poplar import layers_in_several_stages, sdk_accumulation
from ipu_train.errors import counted
from ipu_train.lazy import tf
from ipu_train.normalization.carriers import carries_moments
from ipu_train.optimizers.update import MicroBatch


def over_replicas(own: MicroBatch, overwritten: Sequence[bool]) -> tuple[MicroBatch, tf.Tensor]:
    """Sums the replicas' micro-batches, and also returns the factor that a mean loss needs."""
    in_sync = backend.replicas_in_sync()

    def in_own_row(gradient: tf.Tensor) -> tf.Tensor:
        # There is no all-reduce for a maximum.
        row = tf.one_hot(tf.distribute.get_replica_context().replica_id_in_sync_group, in_sync)
        return tf.tensordot(tf.cast(row, gradient.dtype), gradient, axes=0)

    gradients = [in_own_row(g) if by_row else g for g, by_row in zip(own.gradients, overwritten)]
    weights = [] if isinstance(own.weight, float) else [own.weight]
    parts = [tf.ones(()), gradients, own.moments, weights]
    summed = backend.sum_over_replicas(tf.nest.flatten(parts))
    replicas, gradients, moments, weights = tf.nest.pack_sequence_as(parts, summed)
    gradients = [tf.reduce_max(g, 0) if by_row else g for g, by_row in zip(gradients, overwritten)]
    total = MicroBatch(gradients, moments, weights[0] / replicas if weights else 1.0)
    # Keras has divided the loss by `num_replicas_in_sync`, which IPUStrategy puts at 1 whatever
    # its replicas. Counting them covers both cases.
    return total, in_sync / replicas


def for_sdk_accumulation(
    gradients: list[tf.Tensor], model: keras.Model, batch: BatchConfig
) -> list[tf.Tensor]:
    """Checks how the SDK is set up, and divides the gradients if it is about to sum them.

    Each of the SDK's setters puts its reduction back to a sum, unless it is told otherwise.
    """
    accumulation = sdk_accumulation(model)
    if accumulation is None:
        return gradients
    for layer in layers_in_several_stages(model):
        if carries_moments(layer) and layer.trainable:
            raise ValueError(
                f"Layer {layer.name!r} is called in several pipeline stages, so its calls "
                "cannot be pooled. Put them in one stage, or give each call its own layer."
            )
    if accumulation.count != batch.gradient_accumulation_count:
        warnings.warn(
            f"The SDK is set to accumulate {counted(accumulation.count, 'step')}, but the "
            f"BatchConfig has {batch.gradient_accumulation_count}. Give both the same.",
            stacklevel=2,
        )
    if not accumulation.sums or accumulation.count == 1:
        return gradients
    return [tf.convert_to_tensor(gradient) / accumulation.count for gradient in gradients]
