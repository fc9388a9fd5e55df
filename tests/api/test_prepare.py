"""`prepare` pools any model's statistics, and weights its micro-batches, however it is run."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from ipu_train import BatchConfig, BatchNormIPU, prepare, recalibrate
from ipu_train.compat import all_layers, keras, keras_api
from ipu_train.compat.common import KERAS_3
from tests.support import (
    assert_all_close,
    examples,
    gradients_of,
    mean_squared_error,
    needs_keras_2,
    needs_keras_3,
    reseeded,
    small_network,
    take_step,
    two_replicas,
    varied,
)

pytestmark = pytest.mark.filterwarnings("ignore:After")

layers, SGD = keras.layers, keras.optimizers.SGD
Norm = layers.BatchNormalization
IMAGES, TARGETS = varied((27, 3, 3, 2)), examples(27)[1]
TOLERANCES = {"float32": 1e-5, "mixed_float16": 5e-3, "mixed_bfloat16": 3e-2}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def fit(model, *data, batch_size=4, **arguments):
    model.fit(*data, batch_size=batch_size, shuffle=False, verbose=0, **arguments)


def assert_statistics(layer, *parts, tolerance=2e-5):
    values = np.concatenate([np.float64(x).reshape(-1, x.shape[-1]) for x in parts])
    unbiased = not KERAS_3 and parts[0].ndim == 4
    expected = [values.mean(0), values.var(0, ddof=int(unbiased))]
    assert_all_close(
        [layer.moving_mean.numpy(), layer.moving_variance.numpy()], expected, tolerance
    )


def step(model, optimizer, loss):
    optimizer.apply_gradients(zip(gradients_of(model, loss), model.trainable_variables))


def image_network():
    body = [layers.Dense(3, use_bias=False), Norm(momentum=0.5), layers.Flatten()]
    head = layers.Dense(3, dtype="float32")
    return reseeded(keras.Sequential([keras.Input((3, 3, 2)), *body, head]))


@functools.lru_cache(None)
def trained_by_hand():
    """Two updates in stock Keras, from micro-batches of 4, 4, 4, 4 and of 4, 4, 3."""
    model, optimizer = image_network(), SGD(0.1, 0.9)
    dense, norm = model.layers[:2]
    for parts in (np.split(np.arange(16), 4), np.array_split(np.arange(16, 27), 3)):
        before = np.float64(norm.get_weights()[2:])
        hidden = np.float64(dense(IMAGES[np.concatenate(parts)])).reshape(-1, 3)

        def loss(parts=parts):
            errors = [
                mean_squared_error(TARGETS[x], model(IMAGES[x], training=True)) for x in parts
            ]
            return sum(len(x) * error for x, error in zip(parts, errors)) / sum(map(len, parts))

        step(model, optimizer, loss)
        moments = np.stack([hidden.mean(0), hidden.var(0, ddof=int(not KERAS_3))])
        norm.set_weights([*norm.get_weights()[:2], *(before + moments) / 2])
    return model.get_weights()


@pytest.mark.parametrize(
    ("mode", "replicas", "policy"),
    [
        ("eager", 1, "float32"),
        ("graph", 1, "float32"),
        ("graph", 2, "float32"),
        slow("xla", 1, "float32"),
        slow("graph", 1, "mixed_float16"),
        slow("eager", 2, "float32"),
        slow("xla", 1, "mixed_float16"),
        slow("graph", 2, "mixed_float16"),
        slow("graph", 1, "mixed_bfloat16"),
    ],
)
@pytest.mark.parametrize("driver", ["fit", slow("loop")])
def test_every_way_to_train_ends_at_the_same_weights(driver, mode, replicas, policy):
    if not KERAS_3 and (policy == "mixed_bfloat16" or (mode, driver) == ("xla", "fit")):
        pytest.skip("Keras 2.6 has no bfloat16 on a CPU, and no jit_compile in fit")
    expected = trained_by_hand()
    keras.mixed_precision.set_global_policy(policy)
    strategy = two_replicas() if replicas == 2 else tf.distribute.get_strategy()
    with strategy.scope():
        model = image_network()
        scale = 64 if policy == "mixed_float16" else None
        optimizer = prepare(model, SGD(0.1, 0.9), BatchConfig(4, replicas, 4 // replicas), scale)
        jit = {"jit_compile": mode == "xla"} if KERAS_3 else {}
        model.compile(optimizer, "mse", run_eagerly=mode == "eager", **jit)
    # The last micro-batch is empty, and the one before it is short.
    parts = [np.arange(27)[first : first + 4] for first in range(0, 32, 4)]
    signature = (tf.TensorSpec((None, 3, 3, 2)), tf.TensorSpec((None, 3)))
    dataset = tf.data.Dataset.from_generator(
        lambda: ((IMAGES[x], TARGETS[x]) for x in parts), output_signature=signature
    )
    if replicas == 2:
        dataset = strategy.distribute_datasets_from_function(lambda _: dataset)
    if driver == "fit":
        model.fit(dataset, steps_per_epoch=8 // replicas, verbose=0, shuffle=False)
    else:

        def run(batch):
            strategy.run(lambda x, y: take_step(model, optimizer, x, y, replicas), batch)

        run = run if mode == "eager" else tf.function(run, jit_compile=mode == "xla")
        for batch in dataset:
            run(batch)
    assert int(optimizer.iterations.numpy()) == 2
    assert_all_close(model.get_weights(), expected, TOLERANCES[policy])


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
@pytest.mark.parametrize("jit_compile", [False, True])
def test_one_micro_batch_an_update_is_stock_training_that_skips_overflows(jit_compile, policy):
    keras.mixed_precision.set_global_policy(policy)
    ours, stock, plain = image_network(), image_network(), SGD(0.1)
    optimizer = prepare(ours, SGD(0.1), BatchConfig(4, 1, 1), 1)
    take = tf.function(take_step, jit_compile=jit_compile)
    for first in range(0, 12, 4):
        inputs, targets = IMAGES[first : first + 4], TARGETS[first : first + 4]
        take(ours, optimizer, inputs, targets * np.float32(np.inf))
        take(ours, optimizer, inputs, targets)
        take_step(stock, plain, inputs, targets)
    assert_all_close(ours.get_weights(), stock.get_weights(), TOLERANCES[policy])


def test_the_model_keeps_its_classes_layers_weights_and_config():
    def description():
        weights = model.weights, model.trainable_weights, model.non_trainable_weights
        return [(id(x), type(x)) for x in all_layers(model)], [list(map(id, x)) for x in weights]

    model = small_network(Norm)
    before, config = description(), model.to_json()
    take_step(model, prepare(model, "sgd", BatchConfig(4, 1, 2)), *examples(4))
    assert (description(), model.to_json()) == (before, config)


@pytest.mark.parametrize("norm", [Norm, BatchNormIPU])
@pytest.mark.parametrize("count", [1, 2])
def test_an_overflow_leaves_no_trace(norm, count):
    models = small_network(norm, momentum=0.5), small_network(norm, momentum=0.5)
    batch = BatchConfig(4, 1, count)
    optimizers = [prepare(x, keras.optimizers.Adam(0.1), batch, "dynamic") for x in models]
    for spoiled in range(2):  # The statistics of the first, and only the gradients of the second.
        for index in range(count):
            data = examples(4)
            data[spoiled][0, 0] += np.inf if index == 0 else 0
            models[0](examples(4, 5)[0], training=True)
            take_step(models[0], optimizers[0], *data)
            assert_all_close(models[0].get_weights(), models[1].get_weights(), 0)
    for seed in range(count):
        for model, optimizer in zip(models, optimizers):
            take_step(model, optimizer, *examples(4, seed))
    assert int(optimizers[0].skipped_updates) == 2
    assert_all_close(models[0].get_weights(), models[1].get_weights(), 0)


def test_a_skipped_update_does_not_undo_the_loading_of_weights():
    model, (inputs, targets) = small_network(Norm), examples(4)
    optimizer = prepare(model, "sgd", BatchConfig(4, 1, 1))
    model(inputs, training=True)
    loaded = [x + 1 for x in model.get_weights()]
    model.set_weights(loaded)
    take_step(model, optimizer, inputs, targets * np.inf)
    assert_all_close(model.get_weights(), loaded, 0)


CALLS = {
    "recomputed": lambda f, a, b: tf.recompute_grad(f)(a) + f(b),
    "recomputed twice": lambda f, a, b: tf.recompute_grad(f)(a) + tf.recompute_grad(f)(b),
    "cond": lambda f, a, b: f(a) + tf.cond(b[0, 0] < 99, lambda: f(b), lambda: f(100 * b)),
    "map_fn": lambda f, a, b: tf.map_fn(f, tf.stack([a, b])),
    "function": lambda f, a, b: sum(map(tf.function(f), (a, b))),
    "unused": lambda f, a, b: (f(a), f(b))[0],
}


@pytest.mark.parametrize("compiled", [lambda f: f, tf.function], ids=["eager", "graph"])
@pytest.mark.parametrize("how", CALLS)
@pytest.mark.parametrize("count", [slow(1), 2])
def test_each_call_counts_once(count, how, compiled):
    layer, parts = Norm(), [varied((4, 2), seed) for seed in range(2)]
    layer.build((None, 2))
    optimizer = prepare(layer, SGD(0.0), BatchConfig(4, 1, count), bn_momentum=0.5)

    @compiled
    def update(a, b):
        step(layer, optimizer, lambda: CALLS[how](lambda x: layer(x, training=True), a, b))

    for _ in range(count):
        update(*map(tf.constant, parts))
    expected = np.float64([[0, 0], [1, 1]])
    for values in parts if count == 1 else [np.concatenate(parts)]:
        expected = (expected + np.stack([values.mean(0), values.var(0)])) / 2
    assert_all_close(layer.get_weights()[2:], expected)


class Traced(keras.Model):
    def __init__(self):
        super().__init__()
        self.norm = Norm(momentum=0.0)
        self.norm.build((None, 2))

    @tf.function
    def call(self, inputs, training=None):
        return self.norm(inputs, training=training)


def test_a_call_that_was_traced_before_the_model_was_prepared():
    model, parts = Traced(), [tf.constant(varied((4, 2), seed)) for seed in range(2)]
    model(parts[0], training=True)
    optimizer = prepare(model, SGD(0.0), BatchConfig(4, 1, 2))
    for part in parts:
        step(model, optimizer, lambda x=part: model(x, training=True))
    assert_statistics(model.norm, *parts)


def test_statistics_are_accurate_when_the_mean_dwarfs_the_spread():
    inputs = np.float32(np.random.default_rng(0).normal(1000, 1, (16, 2)))
    model = keras.Sequential([keras.Input((2,)), Norm(momentum=0.0)])
    model.compile(prepare(model, "sgd", BatchConfig(4, 1, 4)), "mse")
    fit(model, inputs, inputs)
    assert_statistics(model.layers[0], inputs, tolerance=1e-4)


class Ghost(Norm):
    """Normalizes each half of its doubled input by itself."""

    def call(self, inputs, training=None):
        call = super().call
        return tf.concat([call(2 * x, training=training) for x in tf.split(inputs, 2)], 0)


class AlwaysFrozen(Norm):
    def call(self, inputs, training=None):
        return super().call(inputs, training=False)


class MakesItsNormLate(layers.Layer):
    def build(self, input_shape):
        self.norm = Norm(momentum=0.0)

    def call(self, inputs, training=None):
        return self.norm(inputs, training=training)


class MakesItsBlockLate(keras.Model):
    def build(self, input_shape):
        self.block = MakesItsNormLate()

    def call(self, inputs, training=None):
        return self.block(inputs, training=training)


def pooled_by(model, inputs):
    """The model is not built yet."""
    model.compile(prepare(model, SGD(0.0), BatchConfig(4, 1, 3)), "mse")
    fit(model, inputs, inputs)
    return next(x for x in all_layers(model) if isinstance(x, keras_api.BATCH_NORM_BASE))


@pytest.mark.parametrize(
    "make",
    [
        lambda: keras.Sequential([Norm(momentum=0.0, center=False, scale=False), layers.Dense(3)]),
        lambda: keras.Sequential([layers.TimeDistributed(Norm(momentum=0.0))]),
        lambda: keras.Sequential([MakesItsNormLate()]),
        MakesItsBlockLate,
    ],
    ids=["no weights", "TimeDistributed", "made in build", "made in build, twice over"],
)
def test_batch_norms_anywhere_in_an_unbuilt_model(make):
    inputs = varied((12, 2, 3))
    assert_statistics(pooled_by(make(), inputs), inputs)


def test_subclasses_keep_their_own_call():
    inputs = varied((12, 3))
    ghost = pooled_by(keras.Sequential([Ghost(momentum=0.0)]), inputs)
    assert type(ghost) is Ghost
    assert_statistics(ghost, 2 * inputs)
    assert_all_close([ghost(inputs, training=True)], [Ghost()(inputs, training=True)])
    frozen = pooled_by(keras.Sequential([AlwaysFrozen(momentum=0.0)]), inputs)
    assert_all_close(frozen.get_weights()[2:], [np.zeros(3), np.ones(3)])


class OwnArithmetic(Norm):
    def call(self, inputs, training=None):
        self.moving_mean.assign(tf.reduce_mean(inputs, 0))
        return inputs + self.beta * self.gamma


@pytest.mark.parametrize("make", [OwnArithmetic, lambda: Norm(renorm=True)], ids=["own", "renorm"])
def test_a_layer_that_cannot_be_pooled_is_named(make):
    with pytest.warns(UserWarning, match="keeps its statistics itself"):
        pooled_by(keras.Sequential([make()]), varied((12, 3)))


@pytest.mark.slow
def test_a_synchronized_layer():
    inputs, strategy = varied((16, 3)), two_replicas()
    with strategy.scope():
        kind = Norm if KERAS_3 else layers.experimental.SyncBatchNormalization
        layer = kind(momentum=0.0, **({"synchronized": True} if KERAS_3 else {}))
        model = keras.Sequential([keras.Input((3,)), layer])
        model.compile(prepare(model, "sgd", BatchConfig(4, 2, 2)), "mse")
    fit(model, inputs, inputs, batch_size=8)
    assert_statistics(layer, inputs)


def test_two_optimizers_over_one_model_move_the_statistics_once():
    model, parts = small_network(Norm, momentum=0.5), [examples(4, seed) for seed in range(2)]
    kernel, bias = model.get_layer("hidden").get_weights()
    optimizers = [prepare(model, SGD(rate), BatchConfig(4, 1, 2)) for rate in (0.1, 0.01)]
    for inputs, targets in parts:
        loss = functools.partial(
            lambda x, y: mean_squared_error(y, model(x, training=True)), inputs, targets
        )
        pairs = list(zip(gradients_of(model, loss), model.trainable_variables))
        optimizers[0].apply_gradients(pairs[4:])
        optimizers[1].apply_gradients(pairs[:4])
    hidden = np.concatenate([x for x, _ in parts]) @ kernel + bias
    assert_all_close(model.get_weights()[4:6], [hidden.mean(0) / 2, (hidden.var(0) + 1) / 2])


def test_one_optimizer_over_two_models():
    norms, optimizer = [Norm(momentum=0.0), Norm(momentum=0.0)], SGD(0.0)
    both = keras.Sequential([keras.Input((2,)), *norms])
    for norm in norms:
        optimizer = prepare(norm, optimizer, BatchConfig(4, 1, 2))
    parts = [varied((4, 2), seed) for seed in range(2)]
    for part in parts:
        step(both, optimizer, lambda x=part: sum(norm(x, training=True) for norm in norms))
    for norm in norms:
        assert_statistics(norm, *parts)


@pytest.mark.parametrize("replicas", [1, slow(2)])
def test_a_plain_optimizer_still_moves_a_prepared_models_statistics(replicas):
    results = []
    for is_prepared in (False, True):
        with (two_replicas() if replicas == 2 else tf.distribute.get_strategy()).scope():
            model = small_network(Norm, momentum=0.5, beta_constraint="non_neg")
            if is_prepared:
                prepare(model, "sgd", BatchConfig(4, replicas, 2))
            model.compile(SGD(0.1), "mse")
        fit(model, *examples(12))
        results.append(model.get_weights())
    assert_all_close(*results)


def test_preparing_again_after_unfreezing_keeps_the_optimizers_state():
    model, expected = small_network(Norm), small_network(Norm)
    ours, stock = SGD(0.1, 0.9), SGD(0.1, 0.9)
    if KERAS_3:
        stock.build(expected.trainable_variables)
    for trainable in (False, True):
        for each in (model, expected):
            each.get_layer("hidden").trainable = each.get_layer("norm").trainable = trainable
        ours = prepare(model, ours, BatchConfig(4, 1, 1))
        for seed in range(2):
            take_step(model, ours, *examples(4, seed))
            take_step(expected, stock, *examples(4, seed))
    assert int(ours.iterations.numpy()) == 4
    assert_all_close(model.get_weights(), expected.get_weights())


def sequence_model():
    table = layers.Embedding(9, 4, mask_zero=True)
    return reseeded(keras.Sequential([keras.Input((3,), dtype="int32"), table, layers.Dense(3)]))


WORDS = np.int32([[1, 2, 3], [4, 5, 6], [7, 8, 1], [2, 3, 0], [4, 0, 0], [5, 0, 0]])
SHARES = np.float32([0.1, 5, 1, 2, 7, 3])
Entropy = functools.partial(keras.losses.SparseCategoricalCrossentropy, from_logits=True)


@pytest.mark.parametrize(
    ("loss", "sample_weight"),
    [
        (Entropy, None),
        slow(lambda: [Entropy()], None),
        slow(Entropy, SHARES[:, None] * np.ones(3)),
        pytest.param(
            lambda: Entropy(ignore_class=1), None, marks=[needs_keras_3, pytest.mark.slow]
        ),
        pytest.param(
            lambda: Entropy(reduction="mean_with_sample_weight"),
            SHARES[:, None] * np.ones(3),
            marks=[needs_keras_3, pytest.mark.slow],
        ),
    ],
    ids=["masked", "in a list", "sample weights", "ignore_class", "mean_with_sample_weight"],
)
def test_uneven_micro_batches_step_as_their_whole_batch(loss, sample_weight):
    results = []
    for size in (6, 4):
        model = sequence_model()
        optimizer = SGD(1.0) if size == 6 else prepare(model, SGD(1.0), BatchConfig(4, 1, 2))
        model.compile(optimizer, loss())
        fit(model, WORDS, WORDS % 3, batch_size=size, sample_weight=sample_weight)
        results.append(model.get_weights())
    assert_all_close(*results)


@pytest.mark.parametrize("training", [True, False])
def test_a_micro_batchs_size_is_that_of_the_call_that_trains(training):
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1)])
    optimizer = prepare(model, SGD(0.5), BatchConfig(8, 1, 2))

    def loss(targets):
        error = mean_squared_error(targets, model(0 * targets, training=training))
        if training:
            model(tf.zeros((50, 1)), training=False)
        return error

    for targets in (tf.zeros((8, 1)), tf.fill((2, 1), 10.0)):
        step(model, optimizer, functools.partial(loss, targets))
    assert model.get_weights()[1] == pytest.approx(2)


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_summed_losses_add_up(reduction):
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1, kernel_initializer="zeros")])
    loss = keras.losses.MeanSquaredError(reduction=reduction)
    model.compile(prepare(model, SGD(0.5), BatchConfig(8, 1, 2)), loss)
    fit(model, np.zeros((10, 1)), np.float32([1] * 8 + [10] * 2), batch_size=8)
    assert model.get_weights()[1] == pytest.approx(8 + 20)


def test_flush_counts_the_whole_penalty_of_a_summed_loss_on_replicas():
    with two_replicas().scope():
        penalty = keras.regularizers.L2(0.5)
        dense = layers.Dense(1, kernel_initializer="ones", kernel_regularizer=penalty)
        model = keras.Sequential([keras.Input((1,)), dense])
        loss = keras.losses.MeanSquaredError(reduction="sum")
        model.compile(prepare(model, SGD(0.1), BatchConfig(2, 2, 4)), loss)
    with pytest.warns(UserWarning, match="1 of the 4"):
        fit(model, np.zeros((4, 1)), np.zeros((4, 1)), batch_size=4)
    model.optimizer.flush()
    assert model.get_weights()[0] == pytest.approx(0.9)


@needs_keras_2
def test_a_step_written_for_keras_2s_loss_scale_optimizer():
    model, expected, (inputs, targets) = small_network(Norm), small_network(Norm), examples(4)
    optimizer = prepare(model, SGD(0.1), BatchConfig(4, 1, 1), 1024)

    def loss():
        return optimizer.get_scaled_loss(mean_squared_error(targets, model(inputs, training=True)))

    gradients = optimizer.get_unscaled_gradients(gradients_of(model, loss))
    optimizer.apply_gradients(zip(gradients, model.trainable_variables))
    take_step(expected, SGD(0.1), inputs, targets)
    assert_all_close(model.get_weights(), expected.get_weights())


def test_recalibration_reaches_into_a_subclassed_model_and_leaves_nothing_recorded():
    model, parts = MakesItsBlockLate(), [varied((4, 2), seed) for seed in range(3)]
    model(parts[0])
    recalibrate(model, parts[:2])
    assert_statistics(model.block.norm, *parts[:2])
    optimizer = prepare(model, SGD(0.0), BatchConfig(4, 1, 2))
    recalibrate(model, parts[1:])
    assert_statistics(model.block.norm, *parts[1:])
    for _ in range(2):
        step(model, optimizer, lambda: model(parts[0], training=True))
    assert_statistics(model.block.norm, parts[0])
