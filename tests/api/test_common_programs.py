"""What users' programs do to a model, through `prepare` and through `defer_batch_norm`."""

import copy
import pickle
import warnings

import numpy as np
import pytest
import tensorflow as tf

import ipu_train
from ipu_train import BatchConfig, defer_batch_norm, prepare, wrap_optimizer
from ipu_train.compat import all_layers, keras, keras_api
from tests.commands import run_python
from tests.support import (
    assert_all_close,
    examples,
    gradients_of,
    needs_keras_3,
    reseeded,
    small_network,
    take_step,
    varied,
)

pytestmark = pytest.mark.filterwarnings("ignore:After")

layers, SGD = keras.layers, keras.optimizers.SGD
Norm = layers.BatchNormalization
ONE = BatchConfig(4, 1, 1)
# Mean 5 and variance 9.
INPUTS = np.float32([[2], [8], [2], [8]])


def in_place(model, optimizer="sgd", batch=ONE):
    return model, prepare(model, optimizer, batch)


def by_copy(model, optimizer="sgd", batch=ONE):
    model = defer_batch_norm(model)
    return model, wrap_optimizer(model, optimizer, batch)


both_routes = pytest.mark.parametrize("route", [in_place, by_copy])


def fit(model, optimizer, inputs=INPUTS, targets=INPUTS, batch_size=4):
    model.compile(optimizer, "mse", run_eagerly=True)  # Tracing would take most of the time.
    return model.fit(inputs, targets, batch_size=batch_size, shuffle=False, verbose=0)


def statistics(model):
    (norm,) = (x for x in all_layers(model) if isinstance(x, Norm))
    return pytest.approx([norm.moving_mean.numpy().item(), norm.moving_variance.numpy().item()])


def normalizer(*more):
    return reseeded(keras.Sequential([keras.Input((1,)), Norm(momentum=0.0), *more]))


def assert_refused(model):
    with pytest.raises(ValueError, match=r"ipu_train\.prepare"):
        defer_batch_norm(model)


class Preprocessing(keras.Model):
    def __init__(self):
        inputs = keras.Input((1,))
        super().__init__(inputs, Norm(momentum=0.0)(inputs))

    def call(self, inputs, training=None):
        return super().call(inputs / 10, training=training)


class OwnLoss(keras.Sequential):
    def __init__(self):
        super().__init__([keras.Input((1,)), Norm(momentum=0.0)])

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return 7 + super().compute_loss(x, y, y_pred, sample_weight)


@pytest.mark.parametrize("kind", [Preprocessing, pytest.param(OwnLoss, marks=needs_keras_3)])
def test_a_subclass_of_a_graph_model_keeps_its_own_methods(kind):
    (model, optimizer), expected = in_place(kind()), kind()
    assert fit(model, optimizer).history == fit(expected, "sgd").history
    assert_all_close([model(INPUTS)], [expected(INPUTS)])
    assert_refused(kind())
    assert_refused(keras.Sequential([keras.Input((1,)), kind()]))


def test_a_subclass_that_only_constructs_is_still_copied():
    class Named(keras.Sequential):
        def __init__(self):
            super().__init__([keras.Input((1,)), Norm(momentum=0.0)])

    model, optimizer = by_copy(Named())
    fit(model, optimizer)
    assert statistics(model) == [5, 9]


@both_routes
def test_keras_idiom_for_fine_tuning_leaves_the_batch_norms_frozen(route):
    model, _ = route(normalizer(layers.Dense(1)))
    for layer in model.layers:
        layer.trainable = not isinstance(layer, Norm)
    fit(model, (prepare if route is in_place else wrap_optimizer)(model, "sgd", ONE))
    assert statistics(model) == [0, 1]


def test_unfreezing_through_the_users_own_reference():
    base = normalizer()
    base.trainable = False
    model = keras.Sequential([keras.Input((1,)), base, layers.Dense(1)])
    deferred, optimizer = by_copy(model)
    prepare(model, "sgd", ONE)
    base.trainable = True
    fit(*in_place(model))
    assert statistics(model) == [5, 9]
    for use in (lambda: wrap_optimizer(deferred, "sgd", ONE), lambda: fit(deferred, optimizer)):
        with pytest.raises(ValueError, match=r"unfrozen in the original.*ipu_train\.prepare"):
            use()


class Block(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.norm = Norm(momentum=0.0)

    def call(self, inputs, training=None):
        return self.norm(inputs, training=training)


class Imperative(keras.Model):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def call(self, inputs, training=None):
        return self.block(inputs, training=training)


@pytest.mark.parametrize(
    "make",
    [
        lambda: keras.Sequential([keras.Input((2, 1)), Block()]),
        lambda: keras.Sequential([keras.Input((2, 1)), layers.TimeDistributed(Norm(momentum=0.0))]),
        Imperative,
    ],
    ids=["block", "TimeDistributed", "imperative"],
)
def test_a_batch_norm_inside_other_code(make):
    model, inputs = make(), np.stack([INPUTS, INPUTS], 1)
    assert_refused(model)
    fit(*in_place(model), inputs, inputs)
    assert statistics(model) == [5, 9]


class Tied(layers.Layer):
    def __init__(self, dense=None, **kwargs):
        super().__init__(**kwargs)
        self.dense = dense or layers.Dense(1)

    def call(self, inputs):
        return self.dense(inputs)

    def get_config(self):
        return {"name": self.name}


@pytest.mark.parametrize(
    "tie",
    [
        Tied,
        layers.TimeDistributed,
        lambda dense: layers.Lambda(lambda x: x + dense.bias, output_shape=(1, 1)),
    ],
    ids=["attribute", "wrapper", "closure"],
)
def test_tied_weights(tie):
    dense, inputs = layers.Dense(1), keras.Input((1, 1))
    model = keras.Model(inputs, tie(dense)(dense(Norm()(inputs))))
    assert_refused(model)
    fit(*in_place(model), INPUTS[:, None], INPUTS[:, None])
    assert len(model.trainable_weights) == 4


@needs_keras_3
@both_routes
def test_a_frozen_variable(route):
    model = normalizer(layers.Dense(1))
    model.layers[0].gamma.trainable = model.layers[1].kernel.trainable = False
    before = model.get_weights()
    model, optimizer = route(model)
    fit(model, optimizer)
    same = [np.array_equal(*pair) for pair in zip(model.get_weights(), before)]
    assert same == [True, False, False, False, True, False]


class Scaled(layers.Layer):
    def __init__(self, factor=1.0, activation="linear", **kwargs):
        super().__init__(**kwargs)
        self.factor, self.dense = factor, layers.Dense(1, activation)

    def call(self, inputs):
        return self.factor * self.dense(inputs)

    def get_config(self):
        return {"name": self.name}


@both_routes
def test_a_layers_argument_that_its_config_omits(route):
    original = normalizer(Scaled(3.0))
    expected = original(INPUTS)
    assert_all_close([route(original)[0](INPUTS)], [expected])
    assert_refused(normalizer(Scaled(activation="tanh")))


class Boosted(SGD):
    def __init__(self, rate, boost=1.0):
        super().__init__(rate)
        self.rate, self.gain = rate, boost

    def update_step(self, gradient, variable, learning_rate):
        super().update_step(self.gain * gradient, variable, learning_rate)

    def _resource_apply_dense(self, grad, var, apply_state=None):
        return super()._resource_apply_dense(self.gain * grad, var, apply_state)


@both_routes
def test_an_optimizers_argument_that_its_config_omits(route):
    model, optimizer = route(small_network(Norm), Boosted(0.01, boost=5.0))
    expected = small_network(Norm)
    take_step(model, optimizer, *examples(4))
    take_step(expected, SGD(0.05), *examples(4))
    assert_all_close(model.get_weights(), expected.get_weights())


def clipped(model, loss):
    return tf.clip_by_global_norm(gradients_of(model, loss), 0.1)[0]


def two_losses(model, loss):
    with tf.GradientTape(persistent=True) as tape:
        first = loss()
        second = tf.sqrt(first)
    gradients = (tape.gradient(x, model.trainable_variables) for x in (first, second))
    return [a + b for a, b in zip(*gradients)]


def penalized(model, loss):
    def total():
        return loss() + 0.1 * sum(tf.reduce_sum(tf.square(w - 1)) for w in model.trainable_weights)

    return gradients_of(model, total)


@pytest.mark.parametrize(
    "compiled",
    [lambda f: f, pytest.param(tf.function, marks=pytest.mark.slow)],
    ids=["eager", "graph"],
)
@pytest.mark.parametrize("gradients", [clipped, two_losses, penalized])
@pytest.mark.parametrize("route", [in_place, by_copy, lambda x: in_place(defer_batch_norm(x))])
def test_a_step_that_computes_with_its_gradients(route, gradients, compiled):
    def train(model, optimizer):
        def step(x):
            found = gradients(model, lambda: tf.reduce_mean((model(x, training=True) - x) ** 2))
            optimizer.apply_gradients(zip(found, model.trainable_variables))

        compiled(step)(tf.constant(INPUTS))
        return model.get_weights()

    model, optimizer = route(normalizer(layers.Dense(1)))
    assert_all_close(train(model, optimizer), train(normalizer(layers.Dense(1)), SGD()))
    assert statistics(model) == [5, 9]


@both_routes
def test_a_short_micro_batch_counts_by_its_examples(route):
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1)])
    model, optimizer = route(model, SGD(0.5), BatchConfig(8, 1, 2))
    fit(model, optimizer, np.zeros((10, 1)), np.float32([0] * 8 + [10] * 2), 8)
    assert model.get_weights()[1] == pytest.approx(2)


class Towers(keras.Model):
    def __init__(self):
        super().__init__()
        self.tower = layers.Dense(1)

    def call(self, inputs):
        return self.tower(inputs)


@pytest.mark.parametrize("compiled", [lambda f: f, tf.function], ids=["eager", "graph"])
@pytest.mark.parametrize("is_subclassed", [False, True])
def test_a_short_micro_batch_counts_so_in_a_loop_that_calls_only_a_part(is_subclassed, compiled):
    inner = keras.Sequential([keras.Input((1,)), layers.Dense(1)])
    model = Towers() if is_subclassed else keras.Sequential([keras.Input((1,)), inner])
    part = model.tower if is_subclassed else inner
    model(INPUTS)
    optimizer = prepare(model, SGD(0.5), BatchConfig(8, 1, 2))

    @compiled
    def step(y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((part(tf.zeros_like(y)) - y) ** 2)
        variables = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))

    step(tf.zeros((8, 1)))
    step(tf.fill((2, 1), 10.0))
    assert model.get_weights()[1] == pytest.approx(2)


@both_routes
@pytest.mark.parametrize(
    ("examples", "count", "batch_size", "notice"),
    [
        (np.ones((28, 1)), 8, 4, "no weight update.*7 of the 8"),
        (np.ones((12, 1)), 2, 4, "fit ended with 1 of the 2"),
        (np.full((16, 1), np.nan), 2, 4, "all 2 were skipped"),
        (np.float32([[np.inf]] + [[1]] * 15), 2, 4, "skipped 1 of its 2"),
        (np.ones((64, 1)), 2, 32, "batch size of 32.*micro_batch_size=4"),
        (np.ones((14, 1)), 2, 4, None),
    ],
    ids=[
        "too short",
        "left over",
        "skipped",
        "some skipped",
        "batch size",
        "a short last micro-batch",
    ],
)
def test_what_fit_says_at_its_end(route, examples, count, batch_size, notice):
    model, optimizer = route(normalizer(), "sgd", BatchConfig(4, 1, count))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(model, optimizer, examples, examples, batch_size)
    ours = [x for x in caught if str(x.message).startswith("fit ")]
    assert [x.filename for x in ours] == [__file__] * bool(notice)
    if notice:
        with pytest.raises(UserWarning, match=notice):
            raise ours[0].message


@both_routes
def test_fit_says_how_much_of_the_initial_statistics_remains(route):
    with pytest.warns(UserWarning, match="50% of the initial statistics"):
        fit(*route(keras.Sequential([keras.Input((1,)), Norm(momentum=0.5)])))


@pytest.mark.parametrize("wrap", [prepare, wrap_optimizer])
def test_an_optimizer_that_has_taken_steps_goes_on(wrap):
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
    models = small_network(None), small_network(None)
    optimizers = [keras.optimizers.Adam(schedule) for _ in models]
    for seed in range(4):
        if seed == 2:
            original, optimizers[0] = optimizers[0], wrap(models[0], optimizers[0], ONE)
        for model, optimizer in zip(models, optimizers):
            take_step(model, optimizer, *examples(4, seed))
    assert_all_close(models[0].get_weights(), models[1].get_weights(), 1e-6)
    assert int(original.iterations.numpy()) == 2


def test_state_for_other_variables_is_dropped_with_a_warning():
    optimizer, model = SGD(0.1, 0.9), normalizer()
    take_step(small_network(None), optimizer, *examples(4))
    with pytest.warns(UserWarning, match="state is dropped"):
        take_step(model, prepare(model, optimizer, ONE), INPUTS, INPUTS)


@needs_keras_3
@both_routes
def test_nan_at_masked_positions(route):
    model, optimizer = route(keras.Sequential([keras.Input((2, 1)), Norm(momentum=0.0)]))
    inputs, mask = np.stack([INPUTS, INPUTS * np.nan], 1), np.array([[True, False]] * 4)

    def valid_outputs():
        return model.layers[0](inputs, training=True, mask=tf.constant(mask))[:, 0]

    assert_all_close([valid_outputs()], [(INPUTS - 5) / 3], 1e-3)
    optimizer.apply_gradients(zip(gradients_of(model, valid_outputs), model.trainable_variables))
    assert statistics(model) == [5, 9]


@needs_keras_3
@pytest.mark.parametrize("wrap", [prepare, wrap_optimizer])
def test_a_variable_that_is_overwritten_with_its_gradient_takes_the_largest(wrap):
    layer = layers.Layer()
    weight = layer.add_weight((2,), "zeros", overwrite_with_gradient=True)
    optimizer = wrap(layer, "sgd", BatchConfig(1, 1, 2))
    for gradient in ([1.0, 6.0], [4.0, 2.0]):
        optimizer.apply([tf.constant(gradient)], [weight])
    assert weight.numpy().tolist() == [4, 6]


def nested(seed=0):
    inner = keras.Sequential([keras.Input((3,)), Norm(), layers.Dense(3), Norm()], name="inner")
    model = keras.Sequential([keras.Input((3,)), inner, Norm()])
    generator = np.random.default_rng(seed)
    model.set_weights([generator.uniform(0.5, 2, x.shape) for x in model.get_weights()])
    return model


@both_routes
def test_weights_files_go_to_and_from_the_stock_model(route, tmp_path):
    path, inputs = str(tmp_path / "model.weights.h5"), varied((4, 3))
    for source, target in [
        (route(nested(1))[0], nested()),
        (nested(2), route(nested())[0]),
        (route(nested(3))[0], route(nested())[0]),
    ]:
        source.save_weights(path)
        target.load_weights(path)
        assert_all_close([target(inputs)], [source(inputs)])


@both_routes
def test_the_older_h5_format_loads_into_a_nested_model(route, tmp_path):
    path, inputs = str(tmp_path / "model.h5"), varied((4, 3))
    for source in (nested(1), route(nested(2))[0]):
        source.save(path)
        target = route(nested())[0]
        target.load_weights(path)
        assert_all_close([target(inputs)], [source(inputs)])


@pytest.mark.parametrize("duplicate", [lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy])
@both_routes
def test_a_pickled_optimizer_goes_on_partway_through_an_accumulation(route, duplicate):
    results = []
    for duplicated in (False, True):
        adam = ipu_train.add_l2_regularization(keras.optimizers.Adam, 0.1)(0.1)
        model, optimizer = route(small_network(Norm), adam, BatchConfig(4, 1, 2))
        for seed in range(4):
            if duplicated and seed == 3:
                optimizer = duplicate(optimizer)
                if route is in_place:
                    with pytest.raises(ValueError, match=r"ipu_train\.prepare"):
                        duplicate(optimizer).apply_gradients([(tf.ones(3), model.weights[-1])])
                    optimizer = prepare(model, optimizer, BatchConfig(4, 1, 2))
            take_step(model, optimizer, *examples(4, seed))
        results.append(model.get_weights())
    assert_all_close(*results, 0)


LOAD = """
import sys, numpy as np, ipu_train
assert "tensorflow" not in sys.modules
from tensorflow import keras
for path in sys.argv[1:]:
    model = keras.models.load_model(path)
    inputs = np.float32([[2], [2], [2], [2], [8], [8], [8], [8]])
    model.fit(inputs, inputs, batch_size=4, shuffle=False, verbose=0)
    print(*(round(x.item(), 4) for x in model.get_weights()[2:]))
"""


@pytest.mark.slow
def test_keras_own_load_model_after_a_mere_import(tmp_path):
    paths = [tmp_path / f"{route.__name__}_{keras_api.MODEL_FILE}" for route in (in_place, by_copy)]
    for route, path in zip((in_place, by_copy), paths):
        model, optimizer = route(normalizer(), "sgd", BatchConfig(4, 1, 2))
        model.compile(optimizer, "mse")
        model.save(str(path))
    assert run_python(LOAD, *paths).split() == ["5.0", "9.0"] * 2
