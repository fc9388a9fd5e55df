"""On every backend and both generations of Keras, training ends where float64 NumPy does."""

import re
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import ipu_train
from ipu_train import BatchConfig, prepare
from ipu_train.compat import keras, keras_api
from ipu_train.compat.common import KERAS_3
from tests.compat.backends.oracle import Case
from tests.compat.backends.programs import (
    BACKEND,
    Norm,
    assert_trained,
    fit,
    layers,
    loop,
    needs_keras_3,
    network,
    prepared,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:After", "ignore:fit (ended|skipped|applied no weight update. It)"
)

CASES = {
    "accumulation, with a short micro-batch": Case(examples=23),
    "one micro-batch, with an overflow": Case(count=1, examples=12, spoiled=1),
    "a static scale and clipping": Case(loss_scaling=512, global_clipnorm=0.1),
    "a dynamic scale and infinite inputs": Case(examples=36, loss_scaling="dynamic", spoiled=0),
    "infinite gradients alone": Case(spoiled=1),
    "decay": Case(l2=0.3, weight_decay=0.5 if KERAS_3 else 0),
    "a summed loss": Case(count=3, examples=11, summed=True),
    "a smaller last update": Case(examples=19, loss_scaling=64),
}


def eagerly():
    """Tracing takes most of a test's time on TensorFlow, and JAX is slower without it."""
    return {"run_eagerly": BACKEND == "tensorflow"}


@pytest.mark.parametrize("train", [fit, loop], ids=["fit", "loop"])
@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_weights_and_statistics(case, train):
    model = prepared(case)
    train(model, *case.data())
    model.optimizer.flush()
    assert_trained(model, case)
    skipped = int(case.spoiled is not None)
    assert int(model.optimizer.skipped_updates) == skipped
    assert (
        int(model.optimizer.iterations.numpy()) == -(-case.examples // (4 * case.count)) - skipped
    )
    if case.loss_scaling == "dynamic":
        assert float(model.optimizer.loss_scale) == 2**14


@pytest.mark.parametrize(("examples", "loss_scaling"), [(12, None), (15, 64)])
def test_a_summed_loss_counts_its_penalties_once(examples, loss_scaling):
    case = Case(examples=examples, loss_scaling=loss_scaling, summed=True, penalty=0.3)
    model = prepared(case, **eagerly())
    fit(model, *case.data())
    model.optimizer.flush()
    assert_trained(model, case)


def penalized(kind=keras.Model, reduction="sum", regularizer="kernel_regularizer", **compiling):
    """One weight of 1, with an L2 of 0.5, a rate of 0.1 and 8 micro-batches of 2 an update."""
    inputs, penalty = keras.Input((1,)), {regularizer: keras.regularizers.L2(0.5)}
    dense = layers.Dense(1, use_bias=False, kernel_initializer="ones", **penalty)
    model = kind(inputs, dense(inputs))
    optimizer = prepare(model, keras.optimizers.SGD(0.1), BatchConfig(2, 1, 8))
    loss = keras.losses.MeanSquaredError(**({"reduction": reduction} if reduction else {}))
    model.compile(optimizer, loss, **compiling)
    return model


def test_flush_counts_the_whole_penalty_of_a_summed_loss():
    model = penalized()
    fit(model, np.zeros((4, 1)), np.zeros((4, 1)), batch_size=2)
    model.optimizer.flush()
    assert model.get_weights()[0] == pytest.approx(0.9)


def test_flush_refuses_a_penalty_on_activations_beside_a_sum_and_loses_nothing():
    model = penalized(regularizer="activity_regularizer", **eagerly())
    fit(model, np.ones((4, 1)), np.ones((4, 1)), batch_size=2)
    with pytest.raises(ValueError, match="still waiting"):
        model.optimizer.flush()
    assert model.optimizer.weight_update.counts().waiting == 2


def test_a_sum_with_penalties_is_refused_in_a_loop_of_ones_own():
    case = Case(summed=True, penalty=0.3)
    with pytest.raises(ValueError, match="once for each micro-batch"):
        loop(prepared(case), *case.data())


@needs_keras_3
def test_a_sum_with_penalties_is_refused_in_an_own_compute_loss_and_the_remedy_works():
    class Own(keras.Model):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs)

    data = np.ones((16, 1)), np.zeros((16, 1))
    with pytest.raises(ValueError, match=r"once for each micro-batch.*loss_weights=\[16\]"):
        fit(penalized(Own, **eagerly()), *data, batch_size=2)
    model = penalized(Own, None, loss_weights=[16], **eagerly())
    fit(model, *data, batch_size=2)
    assert model.get_weights()[0] == pytest.approx(1 - 0.1 * (16 * 2 + 1))


def test_a_loop_with_a_mean_of_its_own_ignores_the_compiled_reduction():
    model, case = prepared(Case(examples=19, summed=True), **eagerly()), Case(examples=19)
    model.evaluate(*case.data(), verbose=0)
    loop(model, *case.data(), loss=keras.losses.MeanSquaredError())
    model.optimizer.flush()
    assert_trained(model, case)


def test_a_sum_beside_a_mean_is_refused():
    inputs = keras.Input((1,))
    model = keras.Model(inputs, [layers.Dense(1)(inputs) for _ in range(2)])
    losses = [keras.losses.MeanSquaredError(reduction="sum"), "mse"]
    model.compile(prepare(model, "sgd", BatchConfig(4, 1, 2)), losses, **eagerly())
    with pytest.raises(ValueError, match="same reduction"):
        fit(model, np.ones((8, 1)), [np.ones((8, 1))] * 2)


@pytest.mark.parametrize("how", ["fit", "flush"])
def test_a_file_saved_partway_through_an_accumulation(tmp_path, how):
    case, path = (
        Case(examples=24 if how == "fit" else 20, loss_scaling=8),
        tmp_path / keras_api.MODEL_FILE,
    )
    model, (inputs, targets) = prepared(case, **eagerly()), case.data()
    fit(model, inputs[:20], targets[:20])
    model.save(str(path))
    loaded = ipu_train.load_model(path)
    for each in (model, loaded):
        if how == "fit":
            each.run_eagerly = model.run_eagerly
            fit(each, inputs[20:], targets[20:])
        each.optimizer.flush()
    assert_trained(loaded, case)
    np.testing.assert_equal(loaded.get_weights(), model.get_weights())


def test_flush_skips_what_is_not_finite_and_training_goes_on():
    case = Case(spoiled=0)
    model, (inputs, targets) = prepared(case), case.data()
    loop(model, inputs[:4], targets[:4])
    model.optimizer.flush()
    model.optimizer.flush()
    loop(model, inputs[12:], targets[12:])
    assert int(model.optimizer.skipped_updates) == 1
    assert_trained(model, case)


@pytest.mark.parametrize(
    ("policy", "tolerance"),
    [("mixed_float16", 5e-3), pytest.param("mixed_bfloat16", 3e-2, marks=needs_keras_3)],
)
def test_mixed_precision(policy, tolerance):
    keras.mixed_precision.set_global_policy(policy)
    case = Case(examples=12, loss_scaling=128)
    model = prepared(case, **eagerly())
    fit(model, *case.data())
    assert_trained(model, case, tolerance)


def pooled(layer, inputs, *before):
    """The statistics after one update of three micro-batches, of a model that is not built yet."""
    model = keras.Sequential([*before, layer])
    model.compile(
        prepare(model, keras.optimizers.SGD(0.0), BatchConfig(4, 1, 3)), "mse", **eagerly()
    )
    fit(model, inputs, np.zeros_like(inputs))
    return layer.get_weights()[-2:]


@needs_keras_3
@pytest.mark.parametrize("axis", [1, -1])
def test_images_whose_mean_dwarfs_their_spread(axis):
    inputs = np.float32(np.random.default_rng(0).normal(1000, 1, (12, 2, 2, 2)))
    values = np.float64(np.moveaxis(inputs, axis, -1).reshape(-1, 2))
    found = pooled(Norm(axis, momentum=0.0, center=False), inputs)
    np.testing.assert_allclose(found, [values.mean(0), values.var(0)], 1e-4)


@needs_keras_3
def test_masked_positions_are_not_counted():
    inputs = np.float32(np.random.default_rng(0).normal(3, 2, (12, 3, 2)))
    inputs[:7, 1:] = 0
    values = np.float64(inputs[inputs.any(-1)])
    found = pooled(Norm(momentum=0.0), inputs, layers.Masking())
    np.testing.assert_allclose(found, [values.mean(0), values.var(0)], 1e-5)


def test_a_plain_optimizer_still_moves_a_prepared_models_statistics():
    case = Case(examples=8)
    models = [keras.Sequential([keras.Input((3,)), Norm(momentum=0.5)]) for _ in range(2)]
    prepare(models[0], "sgd", BatchConfig(4, 1, 2))
    for model in models:
        model.compile("sgd", "mse", **eagerly())
        fit(model, case.data()[0], case.data()[0])
    np.testing.assert_allclose(*(x.get_weights() for x in models), 1e-5, 1e-6)


def test_recalibration():
    model, inputs = keras.Sequential([keras.Input((3,)), Norm()]), Case().data()[0]
    ipu_train.recalibrate(model, [inputs[:5], inputs[5:]])
    np.testing.assert_allclose(model.get_weights()[2:], [inputs.mean(0), inputs.var(0)], 1e-5)


def test_the_model_keeps_its_weights_and_config():
    def description():
        return [list(map(id, x)) for x in (model.weights, model.trainable_weights)], model.to_json()

    model = network(Case())
    before = description()
    prepare(model, "sgd", BatchConfig(4, 1, 2)).build(model.trainable_variables)
    assert description() == before


@pytest.mark.parametrize(("decay_steps", "is_named"), [(12, True), (4, False)])
def test_a_schedule_over_micro_batches_is_named_before_the_first_step(decay_steps, is_named):
    class Stop(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            raise InterruptedError

    model = network(Case())
    adam = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.01, decay_steps))
    model.compile(prepare(model, adam, BatchConfig(4, 1, 3)), "mse")
    with warnings.catch_warnings(record=True) as caught, pytest.raises(InterruptedError):
        warnings.simplefilter("always")
        fit(model, *Case().data(), epochs=2, callbacks=[Stop()])
    notices = [str(x.message) for x in caught if "schedule" in str(x.message)]
    assert ["after 4 updates" in x for x in notices] == ([True] if is_named else [])


def test_gradients_that_are_never_finite_stop_training():
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1)])
    model.compile(prepare(model, "sgd", BatchConfig(1, 1, 1)), "mse")
    with pytest.raises(Exception, match="50 weight updates in a row"):
        fit(model, np.full((60, 1), np.nan), np.zeros((60, 1)), batch_size=1)


@pytest.mark.skipif(BACKEND == "tensorflow", reason="JAX and PyTorch only")
def test_what_needs_tensorflow_says_so_and_nothing_imports_it():
    for use in (lambda: ipu_train.BatchNormIPU(), lambda: ipu_train.LIF):
        with pytest.raises(ImportError, match=r"(BatchNormIPU|LIF) needs.*KERAS_BACKEND"):
            use()
    assert "tensorflow" not in sys.modules


@pytest.mark.skipif(BACKEND == "tensorflow", reason="JAX and PyTorch only")
def test_the_manuals_loop():
    page = (Path(__file__).parents[3] / "docs" / "library.md").read_text("utf-8")
    phrase = {"jax": "jax.jit", "torch": "zero_grad"}[BACKEND]
    (code,) = (x for x in re.findall("```python\n(.*?)```", page, re.DOTALL) if phrase in x)
    case = Case(count=1, examples=4, loss_scaling=8)
    model, (x, y) = prepared(case), case.data()
    names = {"model": model, "optimizer": model.optimizer, "loss_function": model.loss}
    names.update({BACKEND: sys.modules[BACKEND], "x": x, "y": y, "dataset": [(x, y)]})
    exec(code, names)
    for variables, values in zip(names.get("lists", ()), names.get("state", ())):
        for variable, value in zip(variables, values):
            variable.assign(value)
    assert_trained(model, case)
