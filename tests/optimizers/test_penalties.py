"""L1L2Avg, Confidence and LookupSchedule, against float64 NumPy."""

import json

import numpy as np
import pytest
import tensorflow as tf

from ipu_train import Confidence, L1L2Avg, LookupSchedule
from ipu_train.compat import keras
from ipu_train.optimizers.rule_optimizer import RuleOptimizer
from ipu_train.optimizers.rules.sgd import SGD
from tests.support import (
    assert_all_close,
    examples,
    input_gradient,
    numerical_gradient,
    small_network,
    variable,
    varied,
)


def average_penalty(values):
    return 0.3 * np.mean(np.abs(values)) + 0.02 * np.mean(np.float64(values) ** 2)


def mean_confidence(logits):
    odds = np.exp(np.float64(logits) - logits.max(-1, keepdims=True))
    even = 1 / logits.shape[-1]
    return np.mean((odds.max(-1) / odds.sum(-1) - even) / (1 - even))


def through_json(kind, value):
    return kind.deserialize(json.loads(json.dumps(kind.serialize(value))))


@pytest.mark.parametrize(
    "values",
    [varied((3, 4, 2)), varied((7,)) * np.float32(1e19), np.float16([6e4, -300]), np.zeros(2)],
    ids=["plain", "squares overflow", "float16", "zeros"],
)
def test_l1l2_avg(values):
    regularizer = through_json(keras.regularizers, L1L2Avg(0.3, 0.02))
    assert float(regularizer(values)) == pytest.approx(average_penalty(np.float64(values)), 1e-5)


def test_l1l2_avg_has_the_gradient_of_its_value_in_a_loss_and_in_a_recipes_update():
    values = varied((3, 4))
    expected = numerical_gradient(average_penalty, np.float64(values))
    in_loss = input_gradient(lambda x, training: L1L2Avg(0.3, 0.02)(x), values, 1.0)
    kernel, bias = variable(values), variable(values[0])
    optimizer = RuleOptimizer(SGD(), 1.0, kernel_penalty={"l1": 0.3, "l2": 0.02})
    optimizer.apply_gradients([(tf.zeros((3, 4)), kernel), (tf.zeros(4), bias)])
    assert_all_close([in_loss, values - kernel.numpy()], [expected, expected])
    assert (bias.numpy() == values[0]).all()


@pytest.mark.parametrize("spread", [0, 1, 1e30])
def test_confidence(spread):
    logits = varied((6, 4)) * np.float32(spread)
    penalty = through_json(keras.losses, Confidence(0.25, from_logits=True))
    expected = mean_confidence(logits)
    assert float(penalty(np.zeros(6), logits)) == pytest.approx(0.25 * expected, abs=1e-6)
    assert float(Confidence()(None, tf.nn.softmax(logits))) == pytest.approx(expected, abs=1e-6)


def test_confidence_has_a_true_gradient():
    logits = varied((6, 4))
    actual = input_gradient(lambda x, training: Confidence(1, True)(None, x), logits, 1.0)
    assert_all_close([actual], [numerical_gradient(mean_confidence, np.float64(logits))])


def test_confidence_as_a_metric():
    model, (inputs, targets) = small_network(None), examples(12)
    model.compile("sgd", "mse", metrics=[Confidence(from_logits=True)])
    logs = model.evaluate(inputs, targets, batch_size=4, verbose=0, return_dict=True)
    assert logs["confidence"] == pytest.approx(mean_confidence(model(inputs).numpy()), 1e-5)


@pytest.mark.parametrize("lerp", [False, True])
@pytest.mark.parametrize(("rates", "length"), [([0.1, 1, 0.25, 0], 3), ([2], 5), ([1, 3], 2**25)])
def test_lookup_schedule(rates, length, lerp):
    schedule = through_json(keras.optimizers.schedules, LookupSchedule(rates, length, lerp))
    steps = np.array([*range(14), length - 1, length, 2**40])
    expected = np.interp(steps / length if lerp else steps // length, range(len(rates)), rates)
    assert_all_close([[schedule(step) for step in steps]], [expected], 1e-6)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("rates", lambda: LookupSchedule([], 1)),
        ("rates", lambda: LookupSchedule([0.1, -1], 1)),
        ("updates_per_epoch", lambda: LookupSchedule([0.1], 0)),
        ("l1", lambda: L1L2Avg(-1)),
        ("l2", lambda: L1L2Avg(0, np.inf)),
        ("weight", lambda: Confidence(np.nan)),
        ("classes", lambda: Confidence()(None, np.ones((3, 1)))),
    ],
)
def test_a_bad_setting_is_refused_by_name(name, make):
    with pytest.raises(ValueError, match=name):
        make()
