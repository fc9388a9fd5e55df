"""Fused chains of elementwise ops against float64 NumPy."""

import numpy as np
import pytest
import tensorflow as tf

from ipu_train.kernels.elementwise_ops import fused
from tests.kernels.test_ops import native


def chain(math, a, b, c, scalar):
    mean = 0.9 * a + scalar * b
    square = math.square(c) / 3 - -math.square(b)
    return [mean / (math.sqrt(square) + 0.5), mean, a, square]


def traced(function, *arrays, threads=1):
    """The fused results, and the types of the ops that they come from."""
    kinds = []

    @tf.function(autograph=False)
    def run(*tensors):
        # A kernel may write over these, since nothing else holds them.
        results = fused(native(threads), function(*(tf.abs(x) * tf.sign(x) for x in tensors)))
        kinds.extend(x.op.type for x in results)
        return results

    return run(*arrays), kinds


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("shape", [(1,), (3, 5), (256,), (2, 3, 131), (1031,)])
def test_a_chain_is_one_op_with_the_same_values(shape, threads):
    generator = np.random.default_rng(shape)
    arrays = [*generator.normal(size=(3, *shape)).astype(np.float32), np.float32(-1.25)]
    results, kinds = traced(lambda *x: chain(tf, *x), *map(tf.constant, arrays), threads=threads)
    assert set(kinds) == {"NativeElementwise"}
    for result, expected in zip(results, chain(np, *map(np.float64, arrays))):
        np.testing.assert_allclose(result, expected, rtol=1e-6, atol=1e-6)


def test_a_sum_is_taken_in_the_order_of_its_terms():
    terms = [tf.fill([20], x) for x in (1e8, 1.0, -1e8, 0.25)]
    (total,), _ = traced(lambda *x: [tf.add_n(x) * 2], *terms)
    assert total.numpy().tolist() == [0.5] * 20


def test_a_division_by_zero_is_as_tensorflows():
    def quotients(a, b):
        return [tf.math.divide_no_nan(a, b), a / b]

    (safe, plain), _ = traced(quotients, tf.constant([1.0, 0, 3]), tf.constant([0.0, 0, 2]))
    np.testing.assert_array_equal([safe, plain], [[0, 0, 1.5], [np.inf, np.nan, 1.5]])


def test_what_is_broadcast_or_reduced_is_left_to_tensorflow():
    def scaled(matrix, row):
        return [(matrix * row + 1) / tf.reduce_sum(matrix * 2), tf.abs(matrix)]

    matrix = np.float32([[1, -2], [3, 4]])
    (first, second), kinds = traced(scaled, tf.constant(matrix), tf.constant([2.0, 3]))
    assert kinds == ["NativeElementwise", "Abs"]
    np.testing.assert_allclose([first, second], [(matrix * [2, 3] + 1) / 12, abs(matrix)], 1e-6)
