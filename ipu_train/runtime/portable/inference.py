"""Classifying on a CPU or GPU, with the work that depends only on the weights done once."""

from __future__ import annotations

import collections
import contextlib
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Callable, Iterator

import numpy as np
import tensorflow as tf

from ipu_train.compat import keras
from ipu_train.kernels.binding import Filters, NativeKernels
from ipu_train.model import weights as model_weights
from ipu_train.model.architecture import logits_of
from ipu_train.rewrites.accelerated import accelerated, prepared_filters


class Inference:
    """Runs a model with stock batch norms on our kernels, for which it rewrites the model."""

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
        """Returns the same computation as a graph, which several threads may run at once."""
        function = self._compiled.get_concrete_function(images, self._filters)
        return lambda batch: function(batch, self._filters)

    def over(
        self, batches: tf.data.Dataset, threads: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the outputs and the labels of each batch in order, with a batch on each thread."""
        classify = self.traced(batches.element_spec[0])
        running: collections.deque[Future[tuple[np.ndarray, np.ndarray]]] = collections.deque()
        with ThreadPoolExecutor(threads) as pool:
            for batch in batches:
                running.append(pool.submit(lambda x, y: (classify(x).numpy(), y.numpy()), *batch))
                if len(running) > threads:
                    yield running.popleft().result()
            yield from (future.result() for future in running)

    def _logits(self, images: tf.Tensor, filters: Filters) -> tf.Tensor:
        with self._kernels.sharing(filters) if self._kernels else contextlib.nullcontext():
            return logits_of(self._forward, images)
