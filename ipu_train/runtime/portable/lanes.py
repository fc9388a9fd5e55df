"""Summing the results of micro-batches, in lanes that run side by side."""

from __future__ import annotations

from typing import Callable, Sequence

import tensorflow as tf

from ipu_train.kernels import sum_ops
from ipu_train.kernels.binding import NativeKernels, shaped

#: Takes a micro-batch, and gives its results.
Step = Callable[..., Sequence[tf.Tensor]]
#: Takes the totals so far and a micro-batch, and gives the new totals.
AddingStep = Callable[..., Sequence[tf.Tensor]]


def adding(step: Step) -> AddingStep:
    """Adds the results of a compiled step with TensorFlow's ops."""
    return lambda totals, *batch: [total + x for total, x in zip(totals, step(*batch))]


def adding_natively(
    step: Step,
    kernels: NativeKernels,
    results: Sequence[tf.TensorSpec],
    batch: Sequence[tf.TensorSpec],
) -> AddingStep:
    """Compiles a step together with its sums, which our kernels take."""

    def run(totals: Sequence[tf.Tensor], *tensors: tf.Tensor) -> list[tf.Tensor]:
        values = step(*tensors)
        sum_ops.take_over_sums(kernels, values[0].graph)
        return sum_ops.accumulated(kernels, totals, values)

    totals = [tf.TensorSpec(None, x.dtype) for x in results]
    return tf.function(run, input_signature=[totals, *batch], autograph=False)


def run_lane(
    step: AddingStep, results: Sequence[tf.TensorSpec], batches: tf.data.Iterator, count: int
) -> list[tf.Tensor]:
    """Sums the results of the next `count` batches, one after another."""

    def add_next(taken: tf.Tensor, totals: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        return taken + 1, list(step(totals, *next(batches)))

    # A zero of full size would cost two more passes over each gradient.
    zeros = [tf.zeros((), x.dtype) for x in results]
    if count == 1:
        totals = step(zeros, *next(batches))
    else:
        shapes = (tf.TensorShape(()), [tf.TensorShape(None)] * len(results))
        _, totals = tf.while_loop(
            lambda taken, _: taken < count, add_next, (0, zeros), shapes, parallel_iterations=1
        )
    return [shaped(total, x.shape) for total, x in zip(totals, results)]


class Packing:
    """Joins the vectors among some tensors, since each costs more to handle than to add."""

    def __init__(self, specs: Sequence[tf.TensorSpec]) -> None:
        self._is_vector = [x.shape.rank == 1 for x in specs]
        self._lengths = [x.shape[0] for x in specs if x.shape.rank == 1]
        others = [x for x in specs if x.shape.rank != 1]
        #: Of the tensors that `pack` gives.
        self.specs = [tf.TensorSpec([sum(self._lengths)]), *others]

    def pack(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        vectors = [x for x, is_vector in zip(tensors, self._is_vector) if is_vector]
        others = [x for x, is_vector in zip(tensors, self._is_vector) if not is_vector]
        return [tf.concat(vectors, 0), *others]

    def unpack(self, packed: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        vectors = iter(tf.split(packed[0], self._lengths))
        others = iter(packed[1:])
        return [next(vectors if is_vector else others) for is_vector in self._is_vector]
