"""A model's forward pass on a CPU or GPU: its stages, recomputation, kernels and float16."""

from __future__ import annotations

from typing import Any, Sequence

import tensorflow as tf

from ipu_train.compat import keras
from ipu_train.model.noise import Noise
from ipu_train.model.stages import Stage
from ipu_train.runtime.emulation import Float16Rounding
from ipu_train.runtime.fusion import Chain, chains
from ipu_train.runtime.native.kernels import NativeKernels


class Forward:
    """Runs a model stage by stage. Layers that `kernels` cannot take run as they are."""

    def __init__(
        self,
        stages: Sequence[Stage],
        kernels: NativeKernels | None,
        recompute: bool = False,
        rounding: Float16Rounding | None = None,
    ) -> None:
        self._stages = stages
        self._kernels = kernels
        self._recompute = recompute
        self._rounding = rounding

    def __call__(self, images: tf.Tensor, training: bool, key: tf.Tensor = None) -> tf.Tensor:
        """`key` numbers the micro-batch within the run, for the noise layers."""
        tensors = [tf.cast(images, tf.float32)]
        for stage in self._stages:
            run = self._stage_function(stage, training, key)
            # The last stage's backward pass comes at once, so recomputing it would save nothing.
            if self._recompute and stage is not self._stages[-1]:
                run = tf.recompute_grad(run)
            tensors = tf.nest.flatten(run(*tensors))
        return tensors[0]

    def _stage_function(self, stage: Stage, training: bool, key: tf.Tensor) -> Any:
        def fuses(layer: keras.layers.Layer) -> bool:
            # Float16 rounds between layers.
            return not self._rounding and self._normalizes(layer, training)

        def run(*tensors: tf.Tensor) -> Any:
            values = {id(symbol): tensor for symbol, tensor in zip(stage.inputs, tensors)}
            for chain in chains(stage, fuses):
                layer, last = chain.layers[0], chain.layers[-1]
                inputs, shortcuts = tf.nest.map_structure(
                    lambda symbol: values[id(symbol)], (layer.input, chain.shortcuts)
                )
                if self._normalizes(layer, training):
                    result = self._normalize(chain, inputs, shortcuts, training)
                else:
                    result = self._call(layer, inputs, training, key)
                if self._rounding:
                    result = self._rounding.output_of(layer, result)
                values[id(last.output)] = result
            outputs = [values[id(symbol)] for symbol in stage.outputs]
            return outputs if len(outputs) > 1 else outputs[0]

        return run

    def _normalizes(self, layer: keras.layers.Layer, training: bool) -> bool:
        return self._kernels is not None and self._kernels.normalizes(layer, training)

    def _normalize(
        self, chain: Chain, inputs: tf.Tensor, shortcuts: Sequence[tf.Tensor], training: bool
    ) -> tf.Tensor:
        kernels = self._kernels
        assert kernels is not None
        normalize = kernels.normalize_by_batch if training else kernels.normalize_by_statistics
        return normalize(chain.layers[0], inputs, shortcuts, chain.relu)

    def _call(
        self, layer: keras.layers.Layer, inputs: Any, training: bool, key: tf.Tensor
    ) -> tf.Tensor:
        kernels, rounding = self._kernels, self._rounding
        if isinstance(layer, Noise):
            return layer.perturb(inputs, key)
        if kernels and kernels.convolves(layer):
            kernel = rounding(layer.kernel) if rounding else layer.kernel
            images = tf.cast(inputs, layer.compute_dtype)
            return kernels.convolve(images, kernel, layer.strides[0], layer.padding.upper())
        return rounding.call_layer(layer, inputs) if rounding else layer(inputs, training=training)
