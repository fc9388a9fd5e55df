"""The native ops as differentiable functions, and which layers they can stand in for."""

from __future__ import annotations

import functools
import logging
from pathlib import Path
from typing import Any, Sequence

import tensorflow as tf

from ipu_train.compat import keras
from ipu_train.errors import UserError
from ipu_train.normalization.batch_norm import BatchNormIPU
from ipu_train.normalization.pooling import Moments
from ipu_train.runtime.native import build
from ipu_train.runtime.onednn import cpu_has_bfloat16

log = logging.getLogger(__name__)

# Channels come in whole cache lines, so every CPU takes the same layers.
_CHANNEL_MULTIPLE = 16
# We multiply in float32. In wider layers, bfloat16 instructions have more to offer.
_WIDEST_AGAINST_BFLOAT16 = 64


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

    def convolves(self, layer: keras.layers.Layer) -> bool:
        """For the convolutions of `Parts`, which are square, ungrouped and linear."""
        if type(layer) is not keras.layers.Conv2D or layer.use_bias:
            return False
        wide = layer.filters > _WIDEST_AGAINST_BFLOAT16
        if wide and layer.compute_dtype == "bfloat16" and cpu_has_bfloat16():
            return False
        return layer.filters % _CHANNEL_MULTIPLE == 0

    def normalizes(self, layer: keras.layers.Layer, training: bool) -> bool:
        if training:
            known = type(layer) is BatchNormIPU and layer.trainable
        else:
            known = type(layer) is keras.layers.BatchNormalization
        return known and layer.output.shape[-1] % _CHANNEL_MULTIPLE == 0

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

        return run(images, tf.convert_to_tensor(kernel))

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

        outputs = run(images, *layer._affine(), *shortcuts)
        count = tf.constant(images.shape[:-1].num_elements(), tf.float32)
        return layer._defer(outputs, Moments(mean, variance, count))

    def normalize_by_statistics(
        self, layer: Any, images: tf.Tensor, shortcuts: Sequence[tf.Tensor], relu: bool
    ) -> tf.Tensor:
        """As `normalize_by_batch`, for inference. It has no gradient."""
        weights = (layer.moving_mean, layer.moving_variance, layer.gamma, layer.beta)
        outputs = self._ops.native_normalize(
            images,
            *map(tf.convert_to_tensor, weights),
            shortcuts,
            epsilon=layer.epsilon,
            relu=relu,
            threads=self._threads,
        )
        return _shaped(outputs, images.shape)


@functools.lru_cache(maxsize=None)
def _load(library: Path) -> Any:
    try:
        return tf.load_op_library(str(library))
    except tf.errors.OpError as error:
        raise build.BuildError(f"{error.message} (if {library} is damaged, delete it)") from None


def _shaped(tensor: tf.Tensor, shape: Any) -> tf.Tensor:
    tensor.set_shape(shape)
    return tensor
