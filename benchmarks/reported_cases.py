"""Prints what stock Keras and ipu-train each do on failures that people have reported."""

from __future__ import annotations

import tempfile
import warnings
from typing import Any, Callable, Sequence

import numpy as np
import tensorflow as tf

import ipu_train
from ipu_train.compat import keras, keras_api

SGD = keras.optimizers.SGD


class Ours:
    batch_norm: Any = ipu_train.BatchNormIPU
    wrap = staticmethod(ipu_train.wrap_optimizer)

    def optimizer(
        self, model: Any, kind: type = SGD, count: int = 1, scaled: bool = False, **settings: Any
    ) -> Any:
        batch = ipu_train.BatchConfig(2, tf.distribute.get_strategy().num_replicas_in_sync, count)
        return self.wrap(model, kind(**settings), batch, "dynamic" if scaled else None)


class Prepared(Ours):
    batch_norm = keras.layers.BatchNormalization
    wrap = staticmethod(ipu_train.prepare)


class Stock(Ours):
    batch_norm = keras.layers.BatchNormalization

    def optimizer(
        self, model: Any, kind: type = SGD, count: int = 1, scaled: bool = False, **settings: Any
    ) -> Any:
        optimizer = kind(gradient_accumulation_steps=None if count == 1 else count, **settings)
        return keras.optimizers.LossScaleOptimizer(optimizer) if scaled else optimizer


def normalizer(kit: Ours, momentum: float = 0.0, **optimizer: Any) -> keras.Model:
    model = keras.Sequential([keras.Input((1,)), kit.batch_norm(momentum=momentum)])
    model.compile(kit.optimizer(model, **optimizer), "mse")
    return model


def fit(model: keras.Model, values: Sequence[float], batch_size: int = 2) -> None:
    inputs = np.array(values, np.float32)[:, None]
    model.fit(inputs, np.zeros_like(inputs), batch_size=batch_size, shuffle=False, verbose=0)


def statistics(layer: Any) -> str:
    mean, variance = (float(x[0]) for x in layer.get_weights()[2:])
    return f"mean {mean:.4g}, variance {variance:.4g}"


def step(layer: Any, optimizer: Any, loss: Callable[[], tf.Tensor]) -> None:
    with tf.GradientTape() as tape:
        value = loss()
    variables = layer.trainable_variables
    optimizer.apply_gradients(zip(tape.gradient(value, variables), variables))


def two_replicas() -> tf.distribute.Strategy:
    # With collectives, stock Keras would fail on a clash between one case's keys and the next's.
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice())


def accumulated(kit: Ours) -> str:
    """Momentum 0; micro-batches [0, 0] and [6, 6], accumulated"""
    model = normalizer(kit, count=2)
    fit(model, [0, 0, 6, 6])
    return statistics(model.layers[0])


def replicated(kit: Ours) -> str:
    """The same on two replicas, read from each and from the saved file"""
    strategy = two_replicas()
    with strategy.scope():
        model = normalizer(kit)
    fit(model, [0, 0, 6, 6], batch_size=4)
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/{keras_api.MODEL_FILE}")
        saved = ipu_train.load_model(f"{folder}/{keras_api.MODEL_FILE}", compile=False)
    copies = [
        strategy.experimental_local_results(keras_api.tf_variable(weight))
        for weight in model.weights[2:]
    ]
    seen = [f"mean {float(m[0]):.4g}, variance {float(v[0]):.4g}" for m, v in zip(*copies)]
    return "; ".join(dict.fromkeys([*seen, statistics(saved.layers[0])]))


def infinite_input(kit: Ours) -> str:
    """Loss scaling, momentum 0.5; one `inf` input, then [2, 6]"""
    model = normalizer(kit, momentum=0.5, scaled=True)
    fit(model, [np.inf, 0, 2, 6])
    return statistics(model.layers[0])


def schedule(kit: Ours) -> str:
    """A rate falling from 1 to 0 over 8 updates of 4 micro-batches, after 2 updates"""
    falling = keras.optimizers.schedules.PolynomialDecay(1.0, 8, 0.0)
    model = normalizer(kit, count=4, learning_rate=falling)
    fit(model, range(16))
    rate = model.optimizer.learning_rate
    return f"{float(rate(model.optimizer.iterations) if callable(rate) else rate):.4g}"


def recomputed(kit: Ours) -> str:
    """Momentum 0.5; [2, 6] inside `tf.recompute_grad`"""
    model = normalizer(kit, momentum=0.5)
    forward = tf.recompute_grad(lambda x: model(x, training=True))
    step(model, model.optimizer, lambda: tf.reduce_sum(forward(tf.constant([[2.0], [6.0]]))))
    return statistics(model.layers[0])


def accumulated_on_replicas(kit: Ours) -> str:
    """Accumulation under `MirroredStrategy`; [0, 0, 6, 6] and [6, 6, 0, 0]"""
    with two_replicas().scope():
        model = normalizer(kit, count=2)
    fit(model, [0, 0, 6, 6, 6, 6, 0, 0], batch_size=4)
    return statistics(model.layers[0])


def clipped(kit: Ours) -> str:
    """Replica gradients +10 and -9, with `clipvalue=1` and rate 1: the step"""
    strategy = two_replicas()
    with strategy.scope():
        layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        layer.build((None, 1))
        optimizer = kit.optimizer(layer, learning_rate=1.0, clipvalue=1.0)
    gradients = strategy.experimental_distribute_values_from_function(
        lambda replica: tf.constant([[(10.0, -9.0)[replica.replica_id_in_sync_group]]])
    )
    strategy.run(lambda g: optimizer.apply_gradients([(g, layer.kernel)]), (gradients,))
    return f"{layer.get_weights()[0].item():.4g}"


def adam_with_decay(kit: Ours) -> str:
    """No batch norm; batches of 12 against 4 x 3, with Adam and weight decay"""
    kind = getattr(keras.optimizers, "AdamW", keras.optimizers.Adam)
    results = []
    for count in (1, 4):
        model = keras.Sequential(
            [keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")]
        )
        model.compile(kit.optimizer(model, kind, count, learning_rate=0.1), "mse")
        fit(model, np.linspace(-1, 3, 36).tolist(), batch_size=12 // count)
        results.append(np.concatenate([w.ravel() for w in model.get_weights()]))
    return "the same weights" if np.allclose(results[0], results[1], 0, 1e-6) else "other weights"


def shared(kit: Ours) -> str:
    """Momentum 0; one layer called on [0, 0] and on [6, 6], in each of two micro-batches"""
    model = normalizer(kit, count=2)
    branches = tf.constant([[[0.0], [0.0]], [[6.0], [6.0]]])
    for _ in range(2):
        step(model, model.optimizer, lambda: sum(model(x, training=True) for x in branches))
    return statistics(model.layers[0])


def frozen(kit: Ours) -> str:
    """Momentum 0; a layer frozen after its optimizer was made; [2, 6]"""
    model = keras.Sequential(
        [keras.Input((1,)), kit.batch_norm(momentum=0.0), keras.layers.Dense(1)]
    )
    optimizer = kit.optimizer(model)
    model.layers[0].trainable = False
    model.compile(optimizer, "mse")
    fit(model, [2, 6])
    return statistics(model.layers[0])


def never_finite(kit: Ours) -> str:
    """Gradients that are never finite, for 200 updates"""
    try:
        fit(normalizer(kit, scaled=True), [np.nan] * 400)
    except (tf.errors.InvalidArgumentError, FloatingPointError) as error:
        stated = "50 weight updates in a row were skipped" in str(error)
        return "stops after 50 skips, and says why" if stated else "stops"
    return "runs to the end"


def short_run(kit: Ours) -> str:
    """Momentum 0.99 and 50 updates in all"""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(normalizer(kit, momentum=0.99), range(100))
    warned = any("60% of the initial statistics remain" in str(w.message) for w in caught)
    return "warns that 60% of the initial statistics remain" if warned else "says nothing"


def no_accumulation_steps(kit: Ours) -> str:
    """An accumulation count of 0"""
    try:
        normalizer(kit, count=0)
    except ValueError as error:
        return "refused by name" if "gradient_accumulation" in str(error) else "refused"
    return "accepted"


CASES: dict[Callable[[Ours], str], str] = {
    accumulated: "mean 3, variance 9",
    replicated: "mean 3, variance 9",
    infinite_input: "mean 2, variance 2.5",
    schedule: "0.75",
    recomputed: "mean 2, variance 2.5",
    accumulated_on_replicas: "mean 3, variance 9",
    clipped: "-1",
    adam_with_decay: "the same weights",
    shared: "mean 3, variance 9",
    frozen: "mean 0, variance 1",
    never_finite: "stops after 50 skips, and says why",
    short_run: "warns that 60% of the initial statistics remain",
    no_accumulation_steps: "refused by name",
}


def main() -> None:
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    warnings.simplefilter("ignore")
    print(f"| Input | Right | Keras {keras.__version__} | `prepare` | `wrap_optimizer` |")
    print("|---|---|---|---|---|")
    for case, right in CASES.items():
        cells = [str(case.__doc__), right]
        for kit in (Stock(), Prepared(), Ours()):
            try:
                result = case(kit)
            except Exception as error:
                result = f"`{type(error).__name__}`"
            cells.append("right" if result == right else f"**{result}**")
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
