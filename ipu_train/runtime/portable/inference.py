"""Classifying on a CPU or GPU, with the work that depends only on the weights done once."""

from __future__ import annotations

import contextlib
from typing import Callable

import tensorflow as tf

from ipu_train.compat import keras
from ipu_train.kernels.binding import Filters, NativeKernels
from ipu_train.model import weights as model_weights
from ipu_train.model.architecture import logits_of
from ipu_train.rewrites.accelerated import accelerated, prepared_filters


class Inference:
    """Rewrites `model`, which has stock batch norms."""

    def __init__(self, model: keras.Model, kernels: NativeKernels | None) -> None:
        self._model, self._kernels = model, kernels
        self._forward = accelerated(model, kernels, training=False)
        self._filters = prepared_filters(model, kernels, backward=False)
        self._compiled = tf.function(self._logits, autograph=False)

    def load(self, weights: model_weights.Weights) -> None:
        model_weights.load(self._model, weights)
        self._filters = prepared_filters(self._model, self._kernels, backward=False)

    def __call__(self, images: tf.Tensor) -> tf.Tensor:
        return self._logits(images, self._filters)

    def traced(self, images: tf.TensorSpec) -> Callable[[tf.Tensor], tf.Tensor]:
        """The same as a graph, which several threads may run at once."""
        function = self._compiled.get_concrete_function(images, self._filters)
        return lambda batch: function(batch, self._filters)

    def _logits(self, images: tf.Tensor, filters: Filters) -> tf.Tensor:
        with self._kernels.sharing(filters) if self._kernels else contextlib.nullcontext():
            return logits_of(self._forward, images)
