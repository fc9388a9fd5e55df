"""Batch norm and activations on our kernels, with their gradients.

Each computes `activation(norm(images) + shortcut)` for images [batch, height, width, channels].
`shortcuts` holds that one shortcut, or none.
"""

from __future__ import annotations

from typing import Sequence

import tensorflow as tf

from ipu_train.compat import keras
from ipu_train.kernels.binding import NativeKernels, WithGradient, shaped, stored
from ipu_train.normalization.batch_norm import BatchNormIPU
from ipu_train.normalization.kernels import values_per_channel
from ipu_train.normalization.pooling import Moments

# In the order of `Kind` in `activation.h`.
ACTIVATIONS = ("linear", "relu", "relu6", "hard_swish", "silu", "gelu", "tanh_gelu")
# The derivatives of these follow from their outputs.
_FROM_OUTPUT = ACTIVATIONS[:3]


def normalize_by_batch(
    kernels: NativeKernels,
    layer: BatchNormIPU,
    images: tf.Tensor,
    shortcuts: Sequence[tf.Tensor] = (),
    activation: str = "linear",
) -> tf.Tensor:
    """The layer in training mode."""
    found = kernels.run("Moments", images.dtype, x=tf.stop_gradient(images))
    mean, variance = (shaped(moment, images.shape[-1:]) for moment in found)
    vectors = (mean, variance, *layer.scale_and_offset())
    outputs = _normalize(kernels, images, vectors, layer.epsilon, shortcuts, activation, False)
    count = values_per_channel(images, (0, 1, 2), tf.float32)
    return layer.defer_moments(outputs, Moments(mean, variance, count))


def normalize_by_statistics(
    kernels: NativeKernels,
    layer: keras.layers.Layer,
    images: tf.Tensor,
    shortcuts: Sequence[tf.Tensor] = (),
    activation: str = "linear",
) -> tf.Tensor:
    """The layer in inference or frozen. Its weights get no gradient."""
    weights = (layer.moving_mean, layer.moving_variance, *gamma_and_beta(layer, images.shape[-1]))
    vectors = [tf.convert_to_tensor(weight) for weight in weights]
    return _normalize(kernels, images, vectors, layer.epsilon, shortcuts, activation, True)


def gamma_and_beta(layer: keras.layers.Layer, channels: int) -> tuple[tf.Tensor, tf.Tensor]:
    """A norm's scale and offset, with ones or zeros for one that it lacks."""
    gamma = layer.gamma if layer.scale else tf.ones(channels)
    beta = layer.beta if layer.center else tf.zeros(channels)
    return gamma, beta


def activate(kernels: NativeKernels, images: tf.Tensor, activation: str) -> tf.Tensor:
    """The activation alone, behind a norm that changes nothing."""
    zeros = tf.zeros(images.shape[-1])
    ones = tf.ones(images.shape[-1])
    return _normalize(kernels, images, (zeros, ones, ones, zeros), 0.0, (), activation, True)


def scale_and_add(
    kernels: NativeKernels, images: tf.Tensor, shortcut: tf.Tensor, kernel: tf.Variable
) -> tf.Tensor:
    """Computes `images * kernel + shortcut`, for the kernel of a depthwise layer of size 1."""
    zeros = tf.zeros(images.shape[-1])
    unchanged = {"mean": zeros, "variance": zeros, "beta": zeros, "epsilon": 1.0, "activation": 0}

    @tf.custom_gradient
    def run(x: tf.Tensor, added: tf.Tensor, w: tf.Tensor) -> WithGradient:
        def backward(dy: tf.Tensor) -> list[tf.Tensor]:
            dy = tf.convert_to_tensor(dy)  # A gather's gradient is sparse.
            window = {"strides": [1, 1], "paddings": [0] * 4, "groups": x.shape[-1]}
            dx, dw = kernels.run("GroupedBackward", x.dtype, x=x, filter=w, dy=dy, **window)
            return [shaped(dx, x.shape), dy, shaped(dw, w.shape)]

        gamma = tf.reshape(w, [-1])
        y = kernels.run("Normalize", x.dtype, x=x, gamma=gamma, shortcuts=[added], **unchanged)
        return shaped(y, x.shape), backward

    return run(images, shortcut, *stored(kernel))


def _normalize(
    kernels: NativeKernels,
    images: tf.Tensor,
    vectors: Sequence[tf.Tensor],
    epsilon: float,
    shortcuts: Sequence[tf.Tensor],
    activation: str,
    frozen: bool,
) -> tf.Tensor:
    """`vectors` are the mean, the variance, gamma and beta."""
    names = ("mean", "variance", "gamma", "beta")
    trained = () if frozen else vectors[2:]
    settings = {"epsilon": epsilon, "activation": ACTIVATIONS.index(activation)}

    @tf.custom_gradient
    def run(x: tf.Tensor, *others: tf.Tensor) -> WithGradient:
        own = others[: len(trained)]
        added = others[len(trained) :]
        arguments = {**dict(zip(names, vectors)), **dict(zip(names[2:], own)), **settings}
        y = shaped(kernels.run("Normalize", x.dtype, x=x, shortcuts=added, **arguments), x.shape)
        # What the backward pass does not need, a later op may overwrite.
        source = y if frozen and activation in _FROM_OUTPUT else x
        kept = [y if activation in _FROM_OUTPUT else z for z in added if activation != "linear"]

        def backward(dy: tf.Tensor) -> list[tf.Tensor]:
            dy = tf.convert_to_tensor(dy)  # A gather's gradient is sparse.
            dx, dgamma, dbeta, passed = kernels.run(
                "NormalizeBackward", x.dtype, x=source, dy=dy, kept=kept, frozen=frozen, **arguments
            )
            found = [dx, *[dgamma, dbeta][: len(own)], *(passed or [dy] * len(added))]
            return [shaped(d, value.shape) for d, value in zip(found, (x, *others))]

        return y, backward

    return run(images, *trained, *shortcuts)
