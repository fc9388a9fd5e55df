"""Compares the speed of `fit` after `prepare` with that of stock Keras, on the same networks.

It runs on the backend that `KERAS_BACKEND` names.
"""

from __future__ import annotations

import argparse
import os
import time
import warnings
from statistics import median
from typing import Callable

# TensorFlow's default leaves oneDNN off with AVX2, which would slow both sides.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

import numpy as np

import ipu_train
from benchmarks.measuring import spread
from ipu_train.compat import keras

_MICRO_BATCH, _IMAGE, _CLASSES = 32, (32, 32, 3), 10


def resnet20() -> keras.Model:
    def normalized(x: keras.KerasTensor, filters: int, size: int, stride: int) -> keras.KerasTensor:
        convolution = keras.layers.Conv2D(filters, size, stride, "same", use_bias=False)
        return keras.layers.BatchNormalization()(convolution(x))

    inputs = keras.Input(_IMAGE)
    x = keras.ops.relu(normalized(inputs, 16, 3, 1))
    for filters in (16, 16, 16, 32, 32, 32, 64, 64, 64):
        stride = filters // x.shape[-1]
        branch = normalized(keras.ops.relu(normalized(x, filters, 3, stride)), filters, 3, 1)
        x = keras.ops.relu(branch + (x if stride == 1 else normalized(x, filters, 1, stride)))
    features = keras.layers.GlobalAveragePooling2D()(x)
    return keras.Model(inputs, keras.layers.Dense(_CLASSES)(features))


def dense() -> keras.Model:
    """Little arithmetic, so that the cost of each step shows."""
    model = keras.Sequential([keras.Input(_IMAGE), keras.layers.Flatten()])
    for _ in range(3):
        model.add(keras.layers.Dense(256, use_bias=False))
        model.add(keras.layers.BatchNormalization())
        model.add(keras.layers.ReLU())
    model.add(keras.layers.Dense(_CLASSES))
    return model


# The network, its accumulation count, and the micro-batches in a round.
CASES: dict[str, tuple[Callable[[], keras.Model], int, int]] = {
    "ResNet-20, 4 micro-batches an update": (resnet20, 4, 8),
    "ResNet-20, 1 micro-batch an update": (resnet20, 1, 8),
    "Three dense layers, 4 micro-batches an update": (dense, 4, 120),
}


def compiled(model: keras.Model, count: int, is_prepared: bool) -> keras.Model:
    steps = None if is_prepared or count == 1 else count
    optimizer = keras.optimizers.SGD(0.01, 0.9, gradient_accumulation_steps=steps)
    if is_prepared:
        batch = ipu_train.BatchConfig(_MICRO_BATCH, gradient_accumulation_count=count)
        optimizer = ipu_train.prepare(model, optimizer, batch)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss)
    return model


def images_per_second(model: keras.Model, steps: int) -> float:
    images = np.random.default_rng(0).normal(size=(_MICRO_BATCH, *_IMAGE)).astype("float32")
    labels = np.arange(steps * _MICRO_BATCH) % _CLASSES
    images = np.tile(images, (steps, 1, 1, 1))
    start = time.perf_counter()
    model.fit(images, labels, _MICRO_BATCH, verbose=0, shuffle=False)
    return steps * _MICRO_BATCH / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    warnings.filterwarnings("ignore", "After .* weight updates")
    print("| Network | Stock, images/s | `prepare`, images/s | Ratio |\n|---|---|---|---|")
    for title, (build, count, steps) in CASES.items():
        models = [compiled(build(), count, is_prepared) for is_prepared in (False, True)]
        for model in models:
            images_per_second(model, 2 * count)
        # In turns, so that a slow spell of the machine hits both alike.
        speeds = [[images_per_second(model, steps) for model in models] for _ in range(rounds)]
        stock, ours = (median(each) for each in zip(*speeds))
        ratios = [b / a for a, b in speeds]
        print(f"| {title} | {stock:,.0f} | {ours:,.0f} | {spread(ratios)} |", flush=True)


if __name__ == "__main__":
    main()
