"""An IPU recipe's forward pass on a CPU or GPU: its stages, recomputation and float16."""

from __future__ import annotations

from functools import partial
from typing import Any, Sequence

import tensorflow as tf

from ipu_train.compat import keras
from ipu_train.model.noise import Noise
from ipu_train.model.stages import Stage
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
        """The layer as float16 hardware runs it: rounded weights and results, float32 sums."""
        if isinstance(layer, keras.layers.Conv2D):
            outputs = tf.nn.conv2d(inputs, self(layer.kernel), layer.strides, layer.padding.upper())
        elif isinstance(layer, keras.layers.Dense):
            outputs = tf.matmul(inputs, self(layer.kernel)) + self(layer.bias)
        else:
            outputs = layer(inputs, training=True)
        return outputs if isinstance(layer, _EXACT) else self(outputs)


class Forward:
    """Runs a model stage by stage, in training mode."""

    def __init__(
        self, stages: Sequence[Stage], recompute: bool, rounding: Float16Rounding | None
    ) -> None:
        self._stages = stages
        self._recompute = recompute
        self._rounding = rounding

    def __call__(self, images: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
        """`key` numbers the micro-batch within the run."""
        tensors = [tf.cast(images, tf.float32)]
        for stage in self._stages:
            run = self._stage_function(stage, key)
            # The last stage's backward pass comes at once, so recomputing it would save nothing.
            if self._recompute and stage is not self._stages[-1]:
                run = tf.recompute_grad(run)
            tensors = tf.nest.flatten(run(*tensors))
        return tensors[0]

    def _stage_function(self, stage: Stage, key: tf.Tensor) -> Any:
        def run(*tensors: tf.Tensor) -> Any:
            values = {id(symbol): tensor for symbol, tensor in zip(stage.inputs, tensors)}
            for layer in stage.layers:
                inputs = tf.nest.map_structure(lambda symbol: values[id(symbol)], layer.input)
                values[id(layer.output)] = self._call(layer, inputs, key)
            outputs = [values[id(symbol)] for symbol in stage.outputs]
            return outputs if len(outputs) > 1 else outputs[0]

        return run

    def _call(self, layer: keras.layers.Layer, inputs: Any, key: tf.Tensor) -> tf.Tensor:
        if isinstance(layer, Noise):
            outputs = layer.perturb(inputs, key)
            return self._rounding(outputs) if self._rounding else outputs
        if self._rounding:
            return self._rounding.call_layer(layer, inputs)
        return layer(inputs, training=True)
