"""Recovering moments that travelled as gradients, from a step that has computed with them."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import tensorflow as tf

from ipu_train.normalization import pooling
from ipu_train.normalization.pooling import Shifted

# What the rounding of a shared layer's sum of gradients may change.
_TOLERANCE = 1e-5


class Sent(NamedTuple):
    """What one call of a layer did in one backward pass."""

    graph: tf.Graph | None
    own: Shifted
    with_later_calls: Shifted
    gradient: tf.Tensor


def repair(carried: Shifted, sent: Sequence[Sent], layer_name: str) -> Shifted:
    """`carried` if it is what one backward pass gave, and else all the sent moments, pooled."""
    if _is_scaled(carried.second, sent):
        raise ValueError(
            f"This step clips or scales the gradients of layer {layer_name!r}, but those of its "
            "moving statistics are its moments, which would also distort a global norm. Use "
            "ipu_train.prepare(model, optimizer, batch_config), or the optimizer's clipnorm."
        )
    if _source(carried.second) is sent[-1].gradient:
        return carried
    is_intact = tf.reduce_any([_agree(carried, x.with_later_calls) for x in sent])
    calls = {id(x.own): pooling.to_sums(x.own) for x in sent}.values()
    first, second, count = (tf.add_n(list(x)) for x in zip(*calls))
    pooled = (first / tf.maximum(count, 1), second / tf.maximum(count, 1), count)
    return Shifted(*(tf.where(is_intact, tf.cast(x, y.dtype), y) for x, y in zip(carried, pooled)))


def _agree(carried: Shifted, sent: Shifted) -> tf.Tensor:
    first = tf.abs(carried.first - sent.first) <= _TOLERANCE * tf.sqrt(sent.second)
    return tf.reduce_all(first & (tf.abs(carried.second - sent.second) <= _TOLERANCE * sent.second))


def _is_scaled(second: tf.Tensor, sent: Sequence[Sent]) -> bool:
    if tf.executing_eagerly():
        # No sum or mean of second moments is below the least of them, and no penalty lowers one.
        least = tf.reduce_min([x.own.second for x in sent], axis=0)
        return bool(tf.reduce_all(second < 0.999 * least))
    # Values are not known yet, and XLA would drop an assertion on them.
    operation = _source(second).op
    return operation.type in ("Mul", "RealDiv") and (
        "clip_by" in operation.name
        or any(_source(x) is each.gradient for x in operation.inputs for each in sent)
    )


def _source(tensor: tf.Tensor) -> tf.Tensor:
    while not tf.executing_eagerly() and hasattr(tensor, "op") and tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor
