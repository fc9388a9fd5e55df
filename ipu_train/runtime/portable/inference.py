"""Classifying on a CPU or GPU, with the work that depends only on the weights done once."""

from __future__ import annotations

import collections
import contextlib
import functools
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Callable, Iterable, Iterator, Sequence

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
        self._traced = functools.lru_cache(maxsize=None)(self._trace)

    def load(self, weights: model_weights.Weights) -> None:
        model_weights.load(self._model, weights)
        self._filters = prepared_filters(self._model, self._kernels, backward=False)

    def over(
        self, batches: Iterable[Sequence[tf.Tensor]], threads: int
    ) -> Iterator[tuple[np.ndarray, ...]]:
        """Yields each batch in order, with the model's outputs in place of its first tensor.

        Each thread runs one batch at a time.
        """

        def run(function: Callable[..., tf.Tensor], *batch: tf.Tensor) -> tuple[np.ndarray, ...]:
            return tuple(x.numpy() for x in (function(batch[0], self._filters), *batch[1:]))

        running: collections.deque[Future[tuple[np.ndarray, ...]]] = collections.deque()
        with ThreadPoolExecutor(threads) as pool:
            for images, *others in batches:
                spec = tf.TensorSpec(images.shape, images.dtype)
                running.append(pool.submit(run, self._traced(spec), images, *others))
                if len(running) > threads:
                    yield running.popleft().result()
            yield from (future.result() for future in running)

    def _trace(self, images: tf.TensorSpec) -> Callable[..., tf.Tensor]:
        function = tf.function(self._logits, autograph=False)
        return function.get_concrete_function(images, self._filters)

    def _logits(self, images: tf.Tensor, filters: Filters) -> tf.Tensor:
        with self._kernels.sharing(filters) if self._kernels else contextlib.nullcontext():
            return logits_of(self._forward, images)
