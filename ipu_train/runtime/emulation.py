"""An IPU's float16 on a CPU or GPU."""

from __future__ import annotations

from functools import partial
from typing import Any

import tensorflow as tf

from ipu_train.compat import keras
from ipu_train.optimizers import float16

# These only select or move values, so float16 values stay float16 values both ways.
_EXACT = (
    keras.layers.Activation,
    keras.layers.Flatten,
    keras.layers.MaxPooling2D,
    keras.layers.ZeroPadding2D,
)


class Float16Rounding:
    """Rounds a tensor, and its gradient on the way back, to float16 values held in float32."""

    def __init__(self, saturate: bool) -> None:
        # XLA makes one pass over memory of the dozen ops that rounding takes.
        self._round = tf.function(
            partial(float16.round_to_nearest, saturate=saturate), jit_compile=True
        )

    def __call__(self, values: tf.Tensor) -> tf.Tensor:
        return tf.custom_gradient(lambda x: (self._round(x), self._round))(
            tf.convert_to_tensor(values)
        )

    def call_layer(self, layer: keras.layers.Layer, inputs: Any) -> tf.Tensor:
        """The layer as float16 hardware runs it: rounded weights and float32 sums."""
        if isinstance(layer, keras.layers.Conv2D):
            return tf.nn.conv2d(inputs, self(layer.kernel), layer.strides, layer.padding.upper())
        if isinstance(layer, keras.layers.Dense):
            return tf.matmul(inputs, self(layer.kernel)) + self(layer.bias)
        return layer(inputs, training=True)

    def output_of(self, layer: keras.layers.Layer, outputs: tf.Tensor) -> tf.Tensor:
        return outputs if isinstance(layer, _EXACT) else self(outputs)
