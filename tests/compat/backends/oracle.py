"""A small network with a shared and a frozen batch norm, and its training in float64 NumPy."""

import functools
from dataclasses import dataclass
from typing import Optional, Union

import numpy as np

MICRO_BATCH, RATE, VELOCITY, MOMENTUM, EPSILON = 4, 0.05, 0.9, 0.6, 1e-3
TRAINED = ("first", "gamma", "beta", "second", "head")


@dataclass(frozen=True)
class Case:
    count: int = 3
    examples: int = 24
    loss_scaling: Union[float, str, None] = None
    #: Whether one of the first update's inputs (0) or targets (1) is infinite.
    spoiled: Optional[int] = None
    global_clipnorm: Optional[float] = None
    weight_decay: float = 0.0
    l2: float = 0.0
    penalty: float = 0.0
    summed: bool = False

    def data(self):
        generator = np.random.default_rng(1)
        offsets = generator.normal(0, 2, (self.examples, 1))
        inputs = generator.normal(1, 1, (self.examples, 3)) * [0.5, 1, 3] + offsets
        data = np.float32(inputs), np.float32(generator.normal(0, 1, (self.examples, 2)))
        if self.spoiled is not None:
            data[self.spoiled][1, 0] = np.inf
        return data


def initial_weights():
    generator = np.random.default_rng(0)
    kernels = {"first": (3, 4), "second": (4, 4), "head": (4, 2)}
    weights = {name: generator.normal(0, 0.7, shape) for name, shape in kernels.items()}
    for name in ("gamma", "beta", "mean", "variance"):
        weights.update({x: generator.uniform(0.5, 1.5, 4) for x in (name, f"frozen_{name}")})
    return {name: np.float64(np.float32(x)) for name, x in weights.items()}


def forward(w, inputs):
    """The outputs, and the inputs of the shared layer's two calls."""

    def normalized(x, mean, variance, prefix=""):
        return (x - mean) / np.sqrt(variance + EPSILON) * w[f"{prefix}gamma"] + w[f"{prefix}beta"]

    first = inputs @ w["first"]
    x = np.tanh(normalized(first, first.mean(0), first.var(0)))
    second = normalized(x, w["frozen_mean"], w["frozen_variance"], "frozen_") @ w["second"]
    return np.tanh(normalized(second, second.mean(0), second.var(0))) @ w["head"], [first, second]


@functools.lru_cache(None)
def trained(case):
    """All the weights after one pass over the data. A last update may be smaller."""
    w, size = initial_weights(), MICRO_BATCH * case.count
    velocities = dict.fromkeys(TRAINED, 0.0)
    for start in range(0 if case.spoiled is None else size, case.examples, size):
        inputs, targets = (np.float64(x[start : start + size]) for x in case.data())
        parts = np.split(inputs, range(MICRO_BATCH, len(inputs), MICRO_BATCH))

        def loss(w, parts=parts, targets=targets):
            outputs = np.concatenate([forward(w, x)[0] for x in parts])
            errors = np.mean((outputs - targets) ** 2, 1)
            penalty = case.penalty * np.sum(w["head"] ** 2)
            return (errors.sum() if case.summed else errors.mean()) + penalty

        gradients = {name: _gradient(loss, w, name) for name in TRAINED}
        calls = [x for part in parts for x in forward(w, part)[1]]
        for values in calls if case.count == 1 else [np.concatenate(calls)]:
            w["mean"] = MOMENTUM * w["mean"] + (1 - MOMENTUM) * values.mean(0)
            w["variance"] = MOMENTUM * w["variance"] + (1 - MOMENTUM) * values.var(0)
        norm = np.sqrt(sum(np.sum(g**2) for g in gradients.values()))
        for name, gradient in gradients.items():
            gradient = gradient * min(1, (case.global_clipnorm or np.inf) / norm)
            w[name] = w[name] * (1 - RATE * case.weight_decay)
            velocities[name] = VELOCITY * velocities[name] - RATE * (gradient + case.l2 * w[name])
            w[name] = w[name] + velocities[name]
    return w


def _gradient(loss, w, name, step=1e-6):
    nudges = np.eye(w[name].size).reshape(-1, *w[name].shape) * step
    slopes = [loss({**w, name: w[name] + x}) - loss({**w, name: w[name] - x}) for x in nudges]
    return np.reshape(slopes, w[name].shape) / (2 * step)
