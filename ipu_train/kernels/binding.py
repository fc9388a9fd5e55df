"""The native ops as differentiable functions, and the widths that they take."""

from __future__ import annotations

import functools
import logging
from pathlib import Path
from typing import Any, Sequence

import tensorflow as tf

from ipu_train.compat import keras_api
from ipu_train.cpu import has_bfloat16
from ipu_train.errors import UserError
from ipu_train.kernels import build
from ipu_train.normalization.batch_norm import BatchNormIPU
from ipu_train.normalization.kernels import values_per_channel
from ipu_train.normalization.pooling import Moments

log = logging.getLogger(__name__)

# Channels come in whole cache lines, so every CPU takes the same layers.
_CHANNEL_MULTIPLE = 16
# We multiply in float32. In wider layers, bfloat16 instructions have more to offer.
_WIDEST_AGAINST_BFLOAT16 = 64
_DTYPES = ("float32", "bfloat16")


def open_kernels(choice: str, threads: int) -> NativeKernels | None:
    """By the option `cpu-kernels`. None stands for TensorFlow's own."""
    if not build.wanted(choice):
        return None
    try:
        return NativeKernels(build.in_background().result(), threads)
    except build.BuildError as error:
        if choice == "native":
            raise UserError(f"cpu-kernels: the native kernels cannot be built: {error}.") from None
        log.warning("Using TensorFlow's slower kernels, since ours cannot be built: %s.", error)
        return None


class NativeKernels:
    """Activations are float32 or bfloat16. Weights and all arithmetic are float32."""

    def __init__(self, library: Path, threads: int) -> None:
        self._library = library
        self._ops = _load(library)
        self._threads = threads

    def with_threads(self, threads: int) -> NativeKernels:
        return NativeKernels(self._library, threads)

    def convolves(self, filters: int, dtype: str) -> bool:
        """For a square, ungrouped and undilated convolution."""
        if filters > _WIDEST_AGAINST_BFLOAT16 and dtype == "bfloat16" and has_bfloat16():
            return False
        return dtype in _DTYPES and filters % _CHANNEL_MULTIPLE == 0

    def normalizes(self, channels: int, dtype: str) -> bool:
        return dtype in _DTYPES and channels % _CHANNEL_MULTIPLE == 0

    def convolve(self, images: tf.Tensor, kernel: Any, stride: int, padding: str) -> tf.Tensor:
        """As `tf.nn.conv2d`."""
        settings = {"stride": stride, "same_padding": padding == "SAME", "threads": self._threads}

        @tf.custom_gradient
        def run(x: tf.Tensor, w: tf.Tensor) -> Any:
            def backward(dy: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                whole = w.shape[2] % _CHANNEL_MULTIPLE == 0
                dx, dw = self._ops.native_convolve_backward(
                    x, w, dy, input_gradient=whole, **settings
                )
                if not whole:  # The first layer's, which is pruned as unused.
                    dx = tf.compat.v1.nn.conv2d_backprop_input(
                        tf.shape(x), tf.cast(w, x.dtype), dy, [1, stride, stride, 1], padding
                    )
                return _shaped(dx, x.shape), _shaped(dw, w.shape)

            margin = 0 if padding == "SAME" else w.shape[0] - 1
            extent = [-(-(length - margin) // stride) for length in x.shape[1:3]]
            y = self._ops.native_convolve(x, w, **settings)
            return _shaped(y, [x.shape[0], *extent, w.shape[3]]), backward

        # Inside a layer's call, Keras would hand over a copy in the compute dtype.
        return run(images, tf.convert_to_tensor(keras_api.stored_value(kernel)))

    def normalize_by_batch(
        self, layer: BatchNormIPU, images: tf.Tensor, shortcuts: Sequence[tf.Tensor], relu: bool
    ) -> tf.Tensor:
        """The layer in training mode, then the sum with up to one shortcut, then the ReLU."""
        settings = {"epsilon": layer.epsilon, "relu": relu, "threads": self._threads}
        channels = images.shape[-1:]
        mean, variance = (
            _shaped(moment, channels)
            for moment in self._ops.native_moments(tf.stop_gradient(images), threads=self._threads)
        )

        @tf.custom_gradient
        def run(x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, *added: tf.Tensor) -> Any:
            y = self._ops.native_normalize(x, mean, variance, gamma, beta, added, **settings)

            def backward(dy: tf.Tensor) -> list[tf.Tensor]:
                *own, others = self._ops.native_normalize_backward(
                    x, mean, variance, gamma, y, dy, N=len(added), **settings
                )
                inputs = (x, gamma, beta, *added)
                return [_shaped(d, value.shape) for d, value in zip((*own, *others), inputs)]

            return _shaped(y, x.shape), backward

        outputs = run(images, *layer.scale_and_offset(), *shortcuts)
        count = values_per_channel(images, (0, 1, 2), tf.float32)
        return layer.defer_moments(outputs, Moments(mean, variance, count))

    def normalize_by_statistics(
        self, layer: Any, images: tf.Tensor, shortcuts: Sequence[tf.Tensor], relu: bool
    ) -> tf.Tensor:
        """As `normalize_by_batch`, in inference or frozen. The layer's weights get no gradient."""
        channels = images.shape[-1]
        gamma = layer.gamma if layer.scale else tf.ones(channels)
        beta = layer.beta if layer.center else tf.zeros(channels)
        weights = (layer.moving_mean, layer.moving_variance, gamma, beta)
        mean, variance, gamma, beta = map(tf.convert_to_tensor, weights)
        settings = {"epsilon": layer.epsilon, "relu": relu, "threads": self._threads}

        @tf.custom_gradient
        def run(x: tf.Tensor, *added: tf.Tensor) -> Any:
            y = self._ops.native_normalize(x, mean, variance, gamma, beta, added, **settings)

            def backward(dy: tf.Tensor) -> list[tf.Tensor]:
                dy = tf.raw_ops.ReluGrad(gradients=dy, features=y) if relu else dy
                scale = gamma * tf.math.rsqrt(variance + layer.epsilon)
                return [tf.cast(tf.cast(dy, tf.float32) * scale, x.dtype), *[dy] * len(added)]

            return _shaped(y, x.shape), backward

        return run(images, *shortcuts)


@functools.lru_cache(maxsize=None)
def _load(library: Path) -> Any:
    try:
        return tf.load_op_library(str(library))
    except tf.errors.OpError as error:
        raise build.BuildError(error.message) from None


def _shaped(tensor: tf.Tensor, shape: Any) -> tf.Tensor:
    tensor.set_shape(shape)
    return tensor
