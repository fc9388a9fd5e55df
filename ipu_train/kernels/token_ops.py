"""Dense layers, layer norm and attention on our kernels, with their gradients.

Channels are the last axis, and all axes but the first must be known.
"""

from __future__ import annotations

from typing import Sequence

import tensorflow as tf

from ipu_train.kernels.binding import NativeKernels, WithGradient, filter_key, shaped, stored
from ipu_train.kernels.norm_ops import ACTIVATIONS
from ipu_train.kernels.window_ops import prepare_filter

#: As `kDeepest` in `quantized.h`.
DEEPEST_SCALED = 65536


def prepare_kernel(
    kernels: NativeKernels, dtype: tf.DType | str, matrix: tf.Tensor, backward: bool
) -> tf.Tensor:
    """Lays a dense layer's kernel out for one direction, and inputs of this type."""
    pointwise = tf.reshape(matrix, (1, 1, *matrix.shape))
    return prepare_filter(kernels, dtype, pointwise, (1, 1), backward)


def quantize_kernel(kernels: NativeKernels, dtype: tf.DType | str, matrix: tf.Tensor) -> tf.Tensor:
    """Gives what `dense` takes in place of the forward layout, to multiply in int8."""
    return kernels.run("QuantizeKernel", dtype, filter=matrix)


def pair_kernel(kernels: NativeKernels, matrix: tf.Tensor) -> tf.Tensor:
    """Gives what `dense` takes in place of the forward layout, for the method of `paired.h`."""
    return kernels.run("PairKernel", tf.float32, filter=matrix)


def dense(
    kernels: NativeKernels,
    inputs: tf.Tensor,
    kernel: tf.Tensor,
    bias: tf.Tensor | None,
    activation: str = "linear",
    needs_both: bool = True,
) -> tf.Tensor:
    """Computes `activation(inputs @ kernel + bias)`. The kernel is reshaped to fit the inputs.

    `needs_both` is a hint that the gradients of the inputs and of the kernel will both be used.
    """
    kind = ACTIVATIONS.index(activation)
    keeps_slopes = kernels.is_training
    shared = kernels.filters

    def prepared(w: tf.Tensor, backward: bool) -> tf.Tensor:
        found = shared.get(filter_key(kernel, backward))
        return prepare_kernel(kernels, inputs.dtype, w, backward) if found is None else found

    @tf.custom_gradient
    def run(x: tf.Tensor, w: tf.Tensor, *biases: tf.Tensor) -> WithGradient:
        def forward(backward: bool) -> Sequence[tf.Tensor]:
            arguments = {"biases": biases, "activation": kind, "backward": backward}
            return kernels.run(
                "Dense", x.dtype, x=x, filter=w, prepared=prepared(w, False), **arguments
            )

        y, slopes = forward(keeps_slopes)

        def backward(dy: tf.Tensor) -> list[tf.Tensor]:
            kept = [slopes if keeps_slopes else forward(True)[1]] if kind else []
            dx, dw, dbias, *_ = kernels.gradients(
                "DenseBackward",
                needs_both,
                x=x,
                filter=w,
                prepared=prepared(w, True),
                dy=dy,
                earlier=0.0,
                slopes=kept,
            )
            return [shaped(d, of.shape) for d, of in zip((dx, dw, dbias), (x, w, *biases))]

        return shaped(y, [*x.shape[:-1], w.shape[1]]), backward

    matrix, *biases = stored(kernel, bias)
    if matrix.shape[:-1] != inputs.shape[-1:]:
        matrix = tf.reshape(matrix, (inputs.shape[-1], -1))
    return run(inputs, matrix, *(tf.reshape(x, [-1]) if x.shape.rank > 1 else x for x in biases))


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
