"""The recipes' optimizers, schedules and rounding, against float64 NumPy."""

import numpy as np
import pytest
import tensorflow as tf

from ipu_train.optimizers import float16
from ipu_train.optimizers.rule_optimizer import RuleOptimizer
from ipu_train.optimizers.rules.adamw import AdamW
from ipu_train.optimizers.rules.lars import LARS
from ipu_train.optimizers.rules.muon import Muon
from ipu_train.optimizers.rules.rmsprop import RMSprop
from ipu_train.optimizers.rules.sgd import SGD
from ipu_train.optimizers.schedules import RecipeSchedule
from tests.support import assert_all_close, variable, varied

RATE, L2, DECAY = 0.1, 0.03, 0.2


def sgd(w, g, state, step):
    state["v"] = 0.9 * state.get("v", 0) - RATE * g
    return state["v"]


def nesterov(w, g, state, step):
    return 0.9 * sgd(w, g, state, step) - RATE * g


def lars(w, g, state, step):
    if w.ndim == 1:
        return sgd(w, g, state, step)
    trust = 0.01 * np.linalg.norm(w) / (np.linalg.norm(g) + 0.05 * np.linalg.norm(w) + 1e-3)
    return sgd(w, trust * (g + 0.05 * w), state, step)


def adam(w, g, state, step):
    state["m"] = 0.8 * state.get("m", 0) + 0.2 * g
    state["v"] = 0.9 * state.get("v", 0) + 0.1 * g * g
    return -RATE * state["m"] / (1 - 0.8**step) / np.sqrt(state["v"] / (1 - 0.9**step))


def rmsprop(w, g, state, step):
    state["s"] = 0.7 * state.get("s", 0) + 0.3 * g * g
    return sgd(w, g / np.sqrt(state["s"] + 0.01), state, step)


RULES = {
    sgd: (SGD, {"momentum": 0.9}),
    nesterov: (SGD, {"momentum": 0.9, "nesterov": True}),
    lars: (LARS, {"momentum": 0.9, "eeta": 0.01, "weight_decay": 0.05, "epsilon": 1e-3}),
    adam: (AdamW, {"beta_1": 0.8, "beta_2": 0.9, "epsilon": 0.0}),
    rmsprop: (RMSprop, {"rho": 0.7, "momentum": 0.9, "epsilon": 0.01}),
}


@pytest.mark.parametrize("shape", [(4,), (3, 4)])
@pytest.mark.parametrize("oracle", RULES, ids=lambda x: x.__name__)
def test_rule_with_l2_and_decoupled_decay(oracle, shape):
    kind, settings = RULES[oracle]
    optimizer = RuleOptimizer(kind(**settings), RATE, l2=L2, decoupled_decay=DECAY)
    weight, expected, state = variable(varied(shape)), np.float64(varied(shape)), {}
    for step in range(1, 6):
        gradient = varied(shape, step)
        optimizer.apply_gradients([(tf.constant(gradient), weight)])
        expected += (
            oracle(expected, gradient + L2 * expected, state, step) - RATE * DECAY * expected
        )
    assert_all_close([weight.numpy()], [expected])


@pytest.mark.parametrize("shape", [(3, 3, 4, 8), (5, 12)])
@pytest.mark.parametrize(("nesterov", "renormalize"), [(True, True), (False, False)])
def test_muon_orthogonalizes_hidden_kernels_and_no_other_weight(shape, nesterov, renormalize):
    own = {"momentum": 0.6, "steps": 3, "sgd_momentum": 0.8, "sgd_rate_ratio": 0.5}
    optimizer = RuleOptimizer(Muon(nesterov=nesterov, renormalize=renormalize, **own), RATE, l2=L2)
    weights = [variable(varied(shape)) for _ in range(2)]
    optimizer.set_hidden_kernels(weights[:1])
    expected, velocities = [np.float64(varied(shape))] * 2, [0, 0]
    for step in range(1, 5):
        optimizer.apply_gradients([(tf.constant(varied(shape, step)), x) for x in weights])
        directions = []
        for index, momentum in enumerate((0.6, 0.8)):
            gradient = varied(shape, step) + L2 * expected[index]
            velocities[index] = velocity = momentum * velocities[index] + gradient
            directions.append(gradient + momentum * velocity if nesterov else velocity)
        u, s, v = np.linalg.svd(directions[0].reshape(-1, shape[-1]), full_matrices=False)
        s /= np.linalg.norm(s)
        for _ in range(3):
            s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
        scale = np.sqrt(shape[-1]) / np.linalg.norm(expected[0]) if renormalize else 1
        length = RATE * np.sqrt(max(1, shape[-1] / len(u)))
        expected[0] = scale * expected[0] - length * (u * s @ v).reshape(shape)
        expected[1] = expected[1] - RATE * 0.5 * directions[1]
    assert_all_close([x.numpy() for x in weights], expected, 1e-4)


def test_muon_leaves_a_zero_kernel_without_a_gradient_at_zero():
    weight = variable(np.zeros((2, 2), np.float32))
    optimizer = RuleOptimizer(Muon(renormalize=True), 0.5)
    optimizer.set_hidden_kernels([weight])
    optimizer.apply_gradients([(tf.zeros((2, 2)), weight)])
    assert (weight.numpy() == 0).all()


def test_lars_trusts_a_zero_weight_fully():
    weight = variable(np.zeros((2, 2), np.float32))
    RuleOptimizer(LARS(), 0.5).apply_gradients([(tf.ones((2, 2)), weight)])
    assert (weight.numpy() == -0.5).all()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"kind": "const"}, [8, 8, 8, 8, 8, 8]),
        ({"kind": "cosine", "decay_steps": 3}, [8, 6, 2, 0, 0, 0]),
        (
            {"kind": "polynomial", "decay_steps": 2, "power": 2, "end_ratio": 0.5},
            [8, 5, 4, 4, 4, 4],
        ),
        ({"kind": "stepped", "rates": [8, 4, 1], "boundaries": [2, 3]}, [8, 8, 4, 1, 1, 1]),
        ({"kind": "cosine", "decay_steps": 3, "warmup_steps": 3}, [2, 4, 6, 8, 6, 2]),
        (
            {"kind": "cosine", "decay_steps": 3, "warmup_steps": 3, "shifts": False},
            [2, 3, 1.5, 0, 0, 0],
        ),
        ({"kind": "const", "warmup_steps": 3, "hold_steps": 2}, [2, 2, 6, 6, 8, 8]),
    ],
    ids=str,
)
def test_schedule(arguments, expected):
    schedule = RecipeSchedule(**{"rates": [8], **arguments})
    assert [float(schedule(step)) for step in range(6)] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_nearest_rounding_is_numpys_float16_down_to_the_subnormals(jit_compile):
    generator = np.random.default_rng(0)
    values = np.float32(
        generator.uniform(-1, 1, 50_000) * 2.0 ** generator.integers(-28, 16, 50_000)
    )
    values[:3] = 1 + 2.0**-11, 1 + 3 * 2.0**-11, 2.0**-25  # Ties.
    rounded = tf.function(float16.round_to_nearest, jit_compile=jit_compile)(values, True)
    np.testing.assert_array_equal(rounded, np.float16(values))


def test_overflow_saturates_or_gives_nan():
    values = tf.constant([65519.0, 65520.0, -1e9, np.inf, np.nan])
    saturated, nan = float16.round_to_nearest(values, True), float16.round_to_nearest(values, False)
    np.testing.assert_array_equal(saturated, [65504, 65504, -65504, 65504, np.nan])
    np.testing.assert_array_equal(nan, [65504, np.nan, np.nan, np.nan, np.nan])


@pytest.mark.parametrize("value", [1.0003, -0.33333, 2047.3, 1e-8, -7.7e-6])
def test_stochastic_rounding_is_unbiased(value):
    draws = 200_000
    rounded = np.float64(float16.round_stochastically(tf.fill([draws], value), (1, 2), True))
    below, above = np.unique(rounded)
    assert below < value < above == np.nextafter(np.float16(below), np.float16(np.inf))
    assert abs(rounded.mean() - np.float32(value)) < 4 * (above - below) / 2 / np.sqrt(draws)


def test_stochastic_rounding_keeps_small_updates_that_nearest_loses():
    means = {}
    for rounding in ("nearest", "stochastic"):
        weight, optimizer = (
            variable(np.ones(2000, np.float32)),
            RuleOptimizer(SGD(), 1e-4, rounding=rounding),
        )
        for _ in range(100):
            optimizer.apply_gradients([(-tf.ones(2000), weight)])
        np.testing.assert_array_equal(weight.numpy(), np.float16(weight.numpy()))
        means[rounding] = weight.numpy().mean()
    assert means == {"nearest": 1.0, "stochastic": pytest.approx(1.01, abs=3e-4)}
