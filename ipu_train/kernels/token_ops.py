"""Dense layers, layer norm and attention on our kernels, with their gradients.

Channels are the last axis, and all axes but the first must be known.
"""

from __future__ import annotations

from typing import Sequence

import tensorflow as tf

from ipu_train.kernels.binding import NativeKernels, WithGradient, shaped, stored
from ipu_train.kernels.norm_ops import ACTIVATIONS


def dense(
    kernels: NativeKernels,
    inputs: tf.Tensor,
    kernel: tf.Tensor,
    bias: tf.Tensor | None,
    activation: str = "linear",
    needs_both: bool = True,
) -> tf.Tensor:
    """`activation(inputs @ kernel + bias)`, in float32.

    `needs_both` is a hint that the gradients of the inputs and of the kernel will both be used.
    """
    kind, keeps_slopes = ACTIVATIONS.index(activation), kernels.is_training

    @tf.custom_gradient
    def run(x: tf.Tensor, w: tf.Tensor, *biases: tf.Tensor) -> WithGradient:
        def forward(backward: bool) -> Sequence[tf.Tensor]:
            arguments = {"biases": biases, "activation": kind, "backward": backward}
            return kernels.run("Dense", x.dtype, x=x, filter=w, **arguments)

        y, slopes = forward(keeps_slopes)

        def backward(dy: tf.Tensor) -> list[tf.Tensor]:
            kept = [slopes if keeps_slopes else forward(True)[1]] if kind else []
            dx, dw, dbias, *_ = kernels.gradients(
                "DenseBackward", needs_both, x=x, filter=w, dy=dy, slopes=kept
            )
            return [shaped(d, of.shape) for d, of in zip((dx, dw, dbias), (x, w, *biases))]

        return shaped(y, [*x.shape[:-1], w.shape[1]]), backward

    return run(inputs, *stored(kernel, bias))


def layer_norm(
    kernels: NativeKernels, inputs: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, epsilon: float
) -> tf.Tensor:
    """Normalizes the last axis."""

    @tf.custom_gradient
    def run(x: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor) -> WithGradient:
        arguments = {"x": x, "gamma": scale, "epsilon": epsilon}

        def backward(dy: tf.Tensor) -> list[tf.Tensor]:
            found = kernels.run("LayerNormBackward", x.dtype, **arguments, dy=dy)
            return [shaped(d, of.shape) for d, of in zip(found, (x, scale, offset))]

        y = kernels.run("LayerNorm", x.dtype, **arguments, beta=offset)
        return shaped(y, x.shape), backward

    return run(inputs, *stored(gamma, beta))


def attend(kernels: NativeKernels, heads: Sequence[tf.Tensor], scale: float) -> tf.Tensor:
    """`softmax(scale * query @ key.T) @ value` for each head, where `scale` is positive.

    `heads` are the query, the key and the value. They and the result are [batch, tokens, heads,
    width].
    """
    query, key, value = heads

    @tf.custom_gradient
    def run(*inputs: tf.Tensor) -> WithGradient:
        arguments = {**dict(zip(("query", "key", "value"), inputs)), "scale": scale}

        def backward(dy: tf.Tensor) -> list[tf.Tensor]:
            found = kernels.run("AttendBackward", query.dtype, **arguments, dy=dy)
            return [shaped(d, of.shape) for d, of in zip(found, inputs)]

        y = kernels.run("Attend", query.dtype, **arguments)
        return shaped(y, [*query.shape[:-1], value.shape[-1]]), backward

    return run(query, key, value)
