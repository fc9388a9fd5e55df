"""The sums of a training step on our kernels, against float64."""

import numpy as np
import pytest
import tensorflow as tf

from ipu_train.kernels import sum_ops, token_ops
from tests.kernels.test_ops import assert_close, draw, exact, native
from tests.support import needs_keras_3


def once(dense, x, w):
    return dense(x, w)


def twice(dense, x, w):
    return dense(dense(x, w), w)


def halved(dense, x, w):
    return dense(x, 0.5 * w)


@pytest.mark.parametrize(
    ("network", "copies", "makers"),
    [
        (once, 1, ["NativeDenseBackward"]),
        (once, 2, ["NativeAdd", "NativeAdd"]),
        (twice, 1, ["NativeAdd"]),
        (halved, 1, ["NativeAdd"]),
    ],
)
def test_a_dense_layer_adds_to_the_total_only_if_the_gradient_is_its_own(network, copies, makers):
    rng = np.random.default_rng(0)
    kernels = native(2)
    w, batches = draw(rng, (37, 37)), [draw(rng, (5, 37)) for _ in range(3)]

    def gradient(dense, x, w):
        with tf.GradientTape() as tape:
            tape.watch(w)
            loss = tf.reduce_sum(tf.square(network(dense, x, w)))
        return tape.gradient(loss, w)

    @tf.function(input_signature=[[tf.TensorSpec(None)] * copies, tf.TensorSpec((5, 37))])
    def step(totals, x):
        found = gradient(lambda x, w: token_ops.dense(kernels, x, w, None), x, w)
        results = sum_ops.accumulated(kernels, totals, [found] * copies)
        assert [x.op.type for x in results] == makers
        return results

    totals = [0.0] * copies
    for x in batches:
        totals = step(totals, x)
    expected = sum(gradient(tf.matmul, exact(x), tf.constant(exact(w))) for x in batches)
    for total in totals:
        assert_close(total, expected.numpy())


@needs_keras_3
def test_sums_in_bfloat16_are_taken_over_unless_they_broadcast():
    rng = np.random.default_rng(1)
    a, b, c = (draw(rng, (3, 41), "bfloat16") for _ in range(3))

    @tf.function(autograph=False)
    def run(a, b, c):
        results = [tf.identity(x) for x in (tf.add_n([a, b, c]) + a, a + b[0])]
        sum_ops.take_over_sums(native(), results[0].graph)
        assert [x.op.inputs[0].op.type for x in results] == ["NativeBfloat16Add", "AddV2"]
        return results

    summed, broadcast = run(a, b, c)
    assert_close(summed, 2 * exact(a) + exact(b) + exact(c), roundings=2)
    assert_close(broadcast, exact(a) + exact(b)[0])
