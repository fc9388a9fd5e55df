"""Summing the results of micro-batches, in lanes that run side by side."""

from __future__ import annotations

from typing import Callable, Sequence

import tensorflow as tf

from ipu_train.kernels.binding import shaped

Step = Callable[..., Sequence[tf.Tensor]]


def run_lane(step: Step, batches: tf.data.Iterator, count: int) -> Sequence[tf.Tensor]:
    """The sums of `step`, a `tf.function`, over the next `count` batches, one after another."""
    if count == 1:
        return step(*next(batches))
    outputs = step.get_concrete_function(*batches.element_spec).outputs  # type: ignore[attr-defined]

    def add_next(taken: tf.Tensor, totals: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        values = step(*next(batches))
        return taken + 1, [total + value for total, value in zip(totals, values)]

    # A zero of full size would cost two more passes over each gradient.
    zeros = [tf.zeros((), output.dtype) for output in outputs]
    shapes = (tf.TensorShape(()), [tf.TensorShape(None)] * len(outputs))
    _, totals = tf.while_loop(
        lambda taken, _: taken < count, add_next, (0, zeros), shapes, parallel_iterations=1
    )
    return [shaped(total, output.shape) for total, output in zip(totals, outputs)]


class Packing:
    """Joins the vectors among some tensors, since each costs more to handle than to add."""

    def __init__(self, shapes: Sequence[Sequence[int]]) -> None:
        self._is_vector = [len(shape) == 1 for shape in shapes]
        self._lengths = [shape[0] for shape in shapes if len(shape) == 1]

    def pack(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        vectors = [x for x, is_vector in zip(tensors, self._is_vector) if is_vector]
        others = [x for x, is_vector in zip(tensors, self._is_vector) if not is_vector]
        return [tf.concat(vectors, 0), *others]

    def unpack(self, packed: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        vectors = iter(tf.split(packed[0], self._lengths))
        others = iter(packed[1:])
        return [next(vectors if is_vector else others) for is_vector in self._is_vector]
