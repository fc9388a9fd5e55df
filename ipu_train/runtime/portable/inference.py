"""Classifying on a CPU or GPU, with the work that depends only on the weights done once."""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Callable, Iterable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from ipu_train.compat import keras, keras_api, releasing_gradients
from ipu_train.cpu import has_bfloat16, has_int8, has_spare_adders, usable_cores
from ipu_train.kernels.binding import Filters, open_kernels
from ipu_train.model import weights as model_weights
from ipu_train.model.architecture import doubled_if_alone
from ipu_train.rewrites.accelerated import accelerated
from ipu_train.rewrites.prepared import prepared_filters, quantized_filters
from ipu_train.runtime.host import has_gpu

log = logging.getLogger(__name__)

# How far int8 may move a network's outputs, as a share of their root mean square.
_MOST_INT8_ERROR = 0.1
_PROBES = 2
_PROBE_SIDE = 12


class Inference:
    """Runs a classifier with stock batch norms, on our kernels where they apply.

    `build` makes the model for a policy of Keras, which is float32. With `fastest`, a CPU uses
    bfloat16 if it has those instructions, and int8 for the wide dense layers if that leaves the
    outputs close.
    """

    def __init__(
        self,
        build: Callable[[str], keras.Model],
        cpu_kernels: str,
        fastest: bool = False,
    ) -> None:
        on_gpu = has_gpu()
        fastest = fastest and not on_gpu
        in_bfloat16 = fastest and has_bfloat16() and keras_api.TRAINS_IN_BFLOAT16
        policy = "mixed_bfloat16" if in_bfloat16 else "float32"
        self.model = build(policy)
        self._kernels = None if on_gpu else open_kernels(cpu_kernels, 1, in_bfloat16)
        self._tries_int8 = fastest and has_int8()
        self._threads = 1 if on_gpu else usable_cores()
        self._forward = accelerated(self.model, self._kernels, training=False)
        self._filters = self._prepared()

    def load(self, weights: model_weights.Weights) -> None:
        model_weights.load(self.model, weights)
        self._filters = self._prepared()

    def over(
        self, batches: Iterable[Sequence[tf.Tensor | np.ndarray]]
    ) -> Iterator[tuple[np.ndarray, ...]]:
        """Yields each batch in order, with the model's outputs in place of its first tensor.

        Each core runs one batch at a time.
        """
        function = self._function

        def run(images: tf.Tensor, *others: tf.Tensor) -> tuple[np.ndarray, ...]:
            return tuple(map(np.asarray, (function(images, self._filters), *others)))

        running: collections.deque[Future[tuple[np.ndarray, ...]]] = collections.deque()
        with ThreadPoolExecutor(self._threads) as pool:
            for batch in batches:
                running.append(pool.submit(run, *batch))
                if len(running) > self._threads:
                    yield running.popleft().result()
            yield from (future.result() for future in running)

    def _prepared(self) -> Filters:
        filters = prepared_filters(
            self.model, self._kernels, backward=False, in_pairs=has_spare_adders()
        )
        self._keys = list(filters)
        if self._kernels is None or not self._tries_int8:
            return filters
        quantized = quantized_filters(self.model, self._kernels)
        if not quantized:
            return filters
        quantized = {**filters, **quantized}
        run = functools.partial(self._function, _probe_images(self.model.input.shape[1:]))
        with ThreadPoolExecutor(self._threads) as pool:
            exact, rounded = pool.map(run, (filters, quantized))
        if np.linalg.norm(rounded - exact) <= _MOST_INT8_ERROR * np.linalg.norm(exact):
            return quantized
        log.info("This network does without int8, which moves its outputs too far.")
        return filters

    @functools.cached_property
    def _function(self) -> Callable[[tf.Tensor, Filters], np.ndarray]:
        """One graph for any number of images, and for weights in any of their layouts."""
        images = tf.TensorSpec((None, *self.model.input.shape[1:]))
        filters = dict.fromkeys(self._keys, tf.TensorSpec(None))
        logits = tf.function(self._logits, autograph=False)
        with releasing_gradients():
            graph = logits.get_concrete_function(images, filters)
        uses_onednn = _has_convolutions(graph.graph)

        def run(images: tf.Tensor | np.ndarray, filters: Filters) -> np.ndarray:
            pixels = tf.constant(np.asarray(images, np.float32))
            batch = doubled_if_alone(pixels) if uses_onednn else pixels
            return graph(batch, filters).numpy()[: len(pixels)]

        return run

    def _logits(self, images: tf.Tensor, filters: Filters) -> tf.Tensor:
        with self._kernels.sharing(filters) if self._kernels else contextlib.nullcontext():
            return tf.cast(self._forward(images, training=False), tf.float32)


def _has_convolutions(graph: tf.Graph) -> bool:
    """Whether TensorFlow's own are in it, or may be, in a function that it calls."""
    return any("Conv2" in op.type or op.type.endswith("Call") for op in graph.get_operations())


def _probe_images(shape: Sequence[int]) -> tf.Tensor:
    """Smooth blotches with some grain. They are fixed, so no choice depends on a user's images."""
    rng = np.random.default_rng(0)
    blotches = rng.uniform(16, 240, (_PROBES, _PROBE_SIDE, _PROBE_SIDE, shape[-1]))
    return tf.image.resize(blotches, shape[:2]) + rng.uniform(-16, 16, (_PROBES, *shape))
