"""Convolutions and pooling on our kernels, with their gradients.

Images are [batch, height, width, channels], and all but the batch must be known.
"""

from __future__ import annotations

from typing import NamedTuple, Sequence

import tensorflow as tf

from ipu_train.kernels.binding import NativeKernels, WithGradient, filter_key, shaped, stored

# The number of the tap that wins a max pool is kept in a byte.
MOST_POOLED_TAPS = 255
# A convolution of so few channels is probably a model's first, whose images need no gradient.
_IMAGE_CHANNELS = 4


class Window(NamedTuple):
    """`size` and `strides` are down and across. `paddings` are top, bottom, left and right."""

    size: Sequence[int]
    strides: Sequence[int]
    paddings: Sequence[int] = (0, 0, 0, 0)

    def padded_the_same(self, images: tf.Tensor) -> Window:
        """As TensorFlow's padding `SAME` does."""
        paddings: list[int] = []
        for length, size, stride in zip(images.shape[1:3], self.size, self.strides):
            missing = max(size - 1 - (length - 1) % stride, 0)
            paddings += [missing // 2, missing - missing // 2]
        return self._replace(paddings=paddings)

    def result(self, images: tf.Tensor, channels: int) -> list[int | None]:
        added = (sum(self.paddings[:2]), sum(self.paddings[2:]))
        axes = zip(images.shape[1:3], added, self.size, self.strides)
        extent = [(length + more - size) // stride + 1 for length, more, size, stride in axes]
        return [images.shape[0], *extent, channels]

    @property
    def attributes(self) -> dict[str, list[int]]:
        return {"strides": list(self.strides), "paddings": list(self.paddings)}


def prepare_filter(
    kernels: NativeKernels,
    dtype: tf.DType | str,
    kernel: tf.Variable,
    strides: Sequence[int],
    backward: bool,
) -> tf.Tensor:
    """Lays the kernel out as `filter.h` describes, for one direction and images of this type."""
    values = tf.stop_gradient(*stored(kernel))
    arguments = {"filter": values, "strides": list(strides), "backward": backward}
    return shaped(kernels.run("PrepareFilter", dtype, **arguments), [None])


def convolve(
    kernels: NativeKernels,
    images: tf.Tensor,
    kernel: tf.Variable,
    bias: tf.Variable | None,
    window: Window,
    needs_both: bool = True,
) -> tf.Tensor:
    """As `tf.nn.conv2d` and the sum with `bias`, which may be None.

    `needs_both` is a hint that the gradients of the images and of the kernel will both be used.
    """
    shared = kernels.filters

    def prepared(w: tf.Tensor, backward: bool) -> tf.Tensor:
        found = shared.get(filter_key(kernel, backward, window.strides))
        if found is not None:
            return found
        return prepare_filter(kernels, images.dtype, w, window.strides, backward)

    @tf.custom_gradient
    def run(x: tf.Tensor, w: tf.Tensor, *biases: tf.Tensor) -> WithGradient:
        arguments = {"x": x, "filter": w, **window.attributes}

        def backward(dy: tf.Tensor) -> list[tf.Tensor]:
            at_once = needs_both and w.shape[2] > _IMAGE_CHANNELS
            dx, dw = kernels.gradients(
                "ConvolveBackward", at_once, **arguments, prepared=prepared(w, True), dy=dy
            )
            return [shaped(dx, x.shape), shaped(dw, w.shape), *_dbiases(kernels, biases, dy)]

        y = kernels.run(
            "Convolve", x.dtype, **arguments, prepared=prepared(w, backward=False), biases=biases
        )
        return shaped(y, window.result(x, w.shape[3])), backward

    return run(images, *stored(kernel, bias))


def convolve_groups(
    kernels: NativeKernels,
    images: tf.Tensor,
    kernel: tf.Variable,
    bias: tf.Variable | None,
    window: Window,
    groups: int,
) -> tf.Tensor:
    """A grouped convolution and the sum with `bias`. The kernel may also be a depthwise layer's."""

    @tf.custom_gradient
    def run(x: tf.Tensor, w: tf.Tensor, *biases: tf.Tensor) -> WithGradient:
        arguments = {"x": x, "filter": w, "groups": groups, **window.attributes}

        def backward(dy: tf.Tensor) -> list[tf.Tensor]:
            dx, dw = kernels.run("GroupedBackward", x.dtype, **arguments, dy=dy)
            return [shaped(dx, x.shape), shaped(dw, w.shape), *_dbiases(kernels, biases, dy)]

        y = kernels.run("Grouped", x.dtype, **arguments, biases=biases)
        return shaped(y, window.result(x, w.shape[2] * w.shape[3] * groups // x.shape[3])), backward

    return run(images, *stored(kernel, bias))


def max_pool(
    kernels: NativeKernels, images: tf.Tensor, window: Window, pads_with_zeros: bool = False
) -> tf.Tensor:
    """The padding is left out, unless it is made of zeros."""
    dtype = images.dtype
    shape = images.shape
    attributes = {"size": list(window.size), **window.attributes}

    @tf.custom_gradient
    def run(x: tf.Tensor) -> WithGradient:
        y, winners = kernels.run(
            "MaxPool", dtype, x=x, pads_with_zeros=pads_with_zeros, **attributes
        )

        def backward(dy: tf.Tensor) -> tf.Tensor:
            arguments = {"dy": dy, "winners": winners, "extent": list(shape[1:3]), **attributes}
            return shaped(kernels.run("MaxPoolBackward", dtype, **arguments), shape)

        return shaped(y, window.result(x, shape[3])), backward

    return run(images)


def average_pool(kernels: NativeKernels, images: tf.Tensor, window: Window) -> tf.Tensor:
    """The padding is left out."""
    dtype = images.dtype
    shape = images.shape
    attributes = {"size": list(window.size), **window.attributes}

    def backward(dy: tf.Tensor) -> tf.Tensor:
        arguments = {"dy": dy, "extent": list(shape[1:3]), **attributes}
        return shaped(kernels.run("AveragePoolBackward", dtype, **arguments), shape)

    @tf.custom_gradient
    def run(x: tf.Tensor) -> WithGradient:
        y = kernels.run("AveragePool", dtype, x=x, **attributes)
        return shaped(y, window.result(x, shape[3])), backward

    return run(images)


def _dbiases(kernels: NativeKernels, biases: Sequence[tf.Tensor], dy: tf.Tensor) -> list[tf.Tensor]:
    return [shaped(kernels.run("SumPixels", dy.dtype, x=dy), bias.shape) for bias in biases]
