"""The training forward pass on a CPU or GPU: which rewrites it gets, and recomputation."""

from __future__ import annotations

import contextlib
from typing import Callable, ContextManager, Sequence

import tensorflow as tf

from ipu_train.compat import keras
from ipu_train.kernels.binding import NativeKernels
from ipu_train.model.randomness import KeyedDraws
from ipu_train.rewrites.accelerated import accelerated
from ipu_train.rewrites.float16 import Float16Rounding, in_float16
from ipu_train.rewrites.prepared import prepared_filters
from ipu_train.rewrites.stages import Stage, without_shared_layers
from ipu_train.runtime import objective


class Forward:
    """The training pass of a model. It rewrites the model, so make only one for each.

    Of several `recomputed` stages, each but the last keeps only its inputs for the backward pass.
    """

    def __init__(
        self,
        model: keras.Model,
        seed: int,
        kernels: NativeKernels | None,
        recomputed: Sequence[Stage] = (),
        rounding: Float16Rounding | None = None,
    ) -> None:
        stages = without_shared_layers(recomputed)
        segments = [stage.as_model(f"stage_{index}") for index, stage in enumerate(stages)]
        # Float16 rounds between layers, so it leaves them apart.
        self._segments = [accelerated(x, kernels, True, not rounding) for x in segments or [model]]
        if rounding:
            in_float16(model, rounding)
        self._seed = seed
        self._model = model
        self._kernels = kernels

    def with_fixed_weights(self) -> ContextManager[None]:
        """The calls inside share the work that depends only on the weights."""
        filters = prepared_filters(self._model, self._kernels, backward=True)
        if self._kernels is None:
            return contextlib.nullcontext()
        return self._kernels.sharing(filters, is_training=True)

    def __call__(self, images: tf.Tensor, key: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """The logits and the model's own losses. `key` numbers the micro-batch within the run."""
        tensors = [tf.cast(images, tf.float32)]
        losses = []
        draws = KeyedDraws(self._seed, key)
        for segment in self._segments:
            run = _function_of(segment, draws)
            # The last stage's backward pass comes at once, so recomputing it would save nothing.
            if segment is not self._segments[-1]:
                run = tf.recompute_grad(run)
            results = tf.nest.flatten(run(*tensors))
            tensors = results[: len(segment.outputs)]
            losses += results[len(segment.outputs) :]
        return tensors[0], losses


def _function_of(
    segment: keras.Model, draws: KeyedDraws
) -> Callable[..., tf.Tensor | list[tf.Tensor]]:
    first_draw = draws.count

    def run(*tensors: tf.Tensor) -> tf.Tensor | list[tf.Tensor]:
        draws.count = first_draw  # A recomputation repeats the draws.
        with draws.in_force(segment):
            inputs = list(tensors) if len(tensors) > 1 else tensors[0]
            results = tf.nest.flatten(segment(inputs, training=True))
        losses = segment.losses
        results += [objective.total(losses)] if losses else []
        return results if len(results) > 1 else results[0]

    return run
