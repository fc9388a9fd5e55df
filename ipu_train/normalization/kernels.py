"""Normalizing a batch: by the fused kernel where it applies, by plain ops elsewhere."""

from __future__ import annotations

from typing import Sequence

from ipu_train.compat import Array, backend, ops
from ipu_train.lazy import tf
from ipu_train.normalization.pooling import Moments, biased


def fused_training(
    inputs: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, epsilon: float
) -> tuple[tf.Tensor, Moments]:
    """Normalizes channels-last images by their own moments, and returns those too, in float32.

    XLA computes in the dtype of `gamma`, to which it first converts all the images.
    """
    nothing, images = tf.zeros([0], gamma.dtype), _as_images(inputs)
    result = tf.raw_ops.FusedBatchNormV3(
        x=images, scale=gamma, offset=beta, mean=nothing, variance=nothing, epsilon=epsilon
    )
    count = values_per_channel(images, (0, 1, 2), tf.float32)
    mean, variance = (tf.cast(x, tf.float32) for x in (result.batch_mean, result.batch_variance))
    # The kernel reports the variance with Bessel's correction.
    variance = biased(variance, count)
    return _shaped_like(result.y, inputs), Moments(mean, variance, count)


def fused_inference(
    inputs: tf.Tensor,
    mean: tf.Tensor,
    variance: tf.Tensor,
    gamma: tf.Tensor,
    beta: tf.Tensor,
    epsilon: float,
) -> tf.Tensor:
    result = tf.raw_ops.FusedBatchNormV3(
        x=_as_images(inputs),
        scale=gamma,
        offset=beta,
        mean=mean,
        variance=variance,
        epsilon=epsilon,
        is_training=False,
    )
    return _shaped_like(result.y, inputs)


def float16_inference(
    inputs: tf.Tensor, mean: tf.Tensor, scale: tf.Tensor, beta: tf.Tensor
) -> tf.Tensor:
    """Computes `(inputs - mean) * scale + beta` in float16, from float32 vectors."""
    rounded_mean = tf.cast(mean, tf.float16)
    offset = beta + (tf.cast(rounded_mean, tf.float32) - mean) * scale
    return (inputs - rounded_mean) * tf.cast(scale, tf.float16) + tf.cast(offset, tf.float16)


def moments(
    values: tf.Tensor, axes: Sequence[int], mask: tf.Tensor | None, across_replicas: bool
) -> Moments:
    """Returns the moments over `axes`, which keep a length of 1, with this replica's own count."""
    if mask is None:
        kept, count = None, values_per_channel(values, axes, values.dtype)
    else:
        kept = tf.cast(spread_mask(mask, values), tf.bool)
        count = tf.reduce_max(tf.reduce_sum(tf.cast(kept, values.dtype), axes))

    def average(terms: tf.Tensor) -> tf.Tensor:
        if kept is not None:
            terms = tf.where(kept, terms, tf.zeros_like(terms))
        sums = [tf.reduce_sum(terms, axes, True), count]
        if across_replicas:
            sums = backend.sum_over_replicas(sums)
        return sums[0] / tf.maximum(sums[1], 1)

    mean = average(values)
    return Moments(mean, average(tf.square(values - tf.stop_gradient(mean))), count)


def spread_mask(mask: Array, values: Array) -> Array:
    """Returns the mask, with an entry for every value."""
    mask = ops.convert_to_tensor(mask)
    while len(mask.shape) < len(values.shape):
        mask = mask[..., None]
    return ops.broadcast_to(mask, ops.shape(values))


def with_finite_padding(values: Array, mask: Array) -> Array:
    """Puts 0 for NaN and infinity at masked positions, from where they would reach every sum."""
    kept = ops.cast(spread_mask(mask, values), "bool") | ops.isfinite(values)
    return ops.where(kept, values, ops.zeros_like(values))


def _as_images(inputs: tf.Tensor) -> tf.Tensor:
    """Folds a fifth axis, of time or depth, into the batch, or adds the axes that are missing."""
    if inputs.shape.rank < 4:
        return tf.reshape(inputs, [-1, 1, 1, inputs.shape[-1]])
    return inputs if inputs.shape.rank == 4 else tf.reshape(inputs, [-1, *inputs.shape[2:]])


def _shaped_like(images: tf.Tensor, inputs: tf.Tensor) -> tf.Tensor:
    return images if inputs.shape.rank == 4 else tf.reshape(images, [-1, *inputs.shape[1:]])


def values_per_channel(values: tf.Tensor, axes: Sequence[int], dtype: tf.DType) -> tf.Tensor:
    known = tf.TensorShape([values.shape[axis] for axis in axes]).num_elements()
    if known is not None:
        return tf.constant(known, dtype)
    return tf.reduce_prod(tf.cast(tf.gather(tf.shape(values), list(axes)), dtype))
