import numpy as np
import pytest

from ipu_train import BatchNormIPU, defer_batch_norm, recalibrate, to_stock_batch_norm
from ipu_train.compat import all_layers, keras
from tests.support import assert_all_close, small_network, varied

layers = keras.layers
Stock = layers.BatchNormalization


def sequential():
    return keras.Sequential([keras.Input((4,)), layers.Dense(3), Stock(momentum=0.7, center=False)])


def nested_and_shared():
    norm, scaler = Stock(name="shared"), layers.Normalization()
    scaler.adapt(varied((16, 4)))
    inner = keras.Sequential([keras.Input((4,)), layers.Dense(4), Stock(), norm], name="inner")
    inner.trainable = False
    inner.layers[0].trainable = norm.trainable = True
    inputs = keras.Input((4,), name="features")
    x = layers.Lambda(lambda x: x * np.pi)(scaler(inputs))
    return keras.Model(
        inputs, inner(x, training=False) + norm(Stock(trainable=False)(x)), name="outer"
    )


def application():
    model = keras.applications.MobileNet(
        (32, 32, 3), alpha=0.25, weights=None, classes=3, dropout=0
    )
    model.get_layer("conv_dw_1_bn").trainable = False
    return model


def description(model):
    kept = [x for x in all_layers(model) if x.weights]
    return [(x.name, x.trainable, getattr(x, "momentum", None)) for x in kept]


@pytest.mark.parametrize("build", [sequential, nested_and_shared, application])
def test_round_trip_keeps_outputs_names_and_frozen_layers(build):
    original, generator = build(), np.random.default_rng(0)
    norms = [x for x in all_layers(original) if isinstance(x, Stock)]
    for norm in norms:
        norm.set_weights([generator.uniform(0.5, 1.5, w.shape) for w in norm.get_weights()])
    inputs = varied((4, *original.input_shape[1:]))

    deferred = defer_batch_norm(original)
    restored = to_stock_batch_norm(deferred)

    for model, kind in ((deferred, BatchNormIPU), (restored, Stock)):
        found = [x for x in all_layers(model) if isinstance(x, (Stock, BatchNormIPU))]
        assert [type(x) for x in found] == [kind] * len(norms)
        for copy, norm in zip(found, norms):
            assert_all_close(copy.get_weights(), norm.get_weights(), 0)
        assert description(model) == description(original)
        assert_all_close([model(inputs)], [original(inputs)])
        assert not {id(w) for w in model.weights} & {id(w) for w in original.weights}
    assert len(restored.trainable_weights) == len(original.trainable_weights)


def test_a_compiled_model_comes_back_uncompiled():
    model = sequential()
    model.compile("adam", "mse")
    assert getattr(defer_batch_norm(model), "optimizer", None) is None


class Block(keras.Model):
    def __init__(self):
        super().__init__(name="block")
        self.norm = Stock()

    def call(self, inputs):
        return self.norm(inputs)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: keras.Sequential([keras.Input((2,)), x])])
def test_a_subclassed_model_is_told_what_to_write(wrap):
    with pytest.raises(ValueError, match=r"'block'.*Write ipu_train\.BatchNormIPU"):
        defer_batch_norm(wrap(Block()))


@pytest.mark.parametrize("norm", [BatchNormIPU, Stock])
def test_recalibration_pools_unequal_batches_and_leaves_the_weights(norm):
    model = small_network(norm)
    before, batches = model.get_weights(), [varied((n, 5), n) + 300 for n in (3, 9, 1)]
    recalibrate(model, [(batch, None) for batch in batches])
    hidden = np.float64(np.concatenate(batches)) @ before[0] + before[1]
    before[4:6] = hidden.mean(0), hidden.var(0)
    assert_all_close(model.get_weights(), before, 1e-4)


def test_recalibration_leaves_a_frozen_layer():
    model = small_network(trainable=False)
    before = model.get_weights()
    recalibrate(model, [varied((4, 5))])
    assert_all_close(model.get_weights(), before, 0)


@pytest.mark.parametrize(
    ("batches", "phrase"),
    [
        ([], "at least one"),
        (np.ones((4, 5)), "one array"),
        ([np.full((4, 5), np.nan)], "not finite"),
    ],
)
def test_recalibration_refuses_and_changes_nothing(batches, phrase):
    model = small_network()
    before = model.get_weights()
    with pytest.raises(ValueError, match=phrase):
        recalibrate(model, batches)
    assert_all_close(model.get_weights(), before, 0)
