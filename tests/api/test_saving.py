import pickle

import numpy as np
import pytest
import tensorflow as tf

import ipu_train
from ipu_train import (
    BatchConfig,
    BatchNormIPU,
    LARSIpuOptimizer,
    load_model,
    prepare,
    wrap_optimizer,
)
from ipu_train.compat import keras, keras_api
from tests.commands import run_python
from tests.forks import run_fork
from tests.support import (
    assert_all_close,
    examples,
    needs_keras_3,
    optimizer_state,
    small_network,
    take_step,
)

pytestmark = pytest.mark.filterwarnings("ignore:After")

Norm = keras.layers.BatchNormalization
CONTINUE = """
import sys, numpy as np, ipu_train
model = ipu_train.load_model(sys.argv[1])
data = np.load(sys.argv[2])
model.fit(data["inputs"], data["targets"], batch_size=4, shuffle=False, verbose=0)
optimizer = model.optimizer
np.savez(sys.argv[2], *model.get_weights(), optimizer.loss_scale, optimizer.skipped_updates)
"""


def fit(model, inputs, targets):
    model.fit(inputs, targets, batch_size=4, shuffle=False, verbose=0)


@pytest.mark.slow
@pytest.mark.parametrize(("wrap", "norm"), [(wrap_optimizer, BatchNormIPU), (prepare, Norm)])
def test_a_new_process_goes_on_from_partway_through_an_accumulation(tmp_path, wrap, norm):
    inputs, targets = examples(48)
    inputs[0, 0] = np.inf
    model = small_network(norm)
    adam = keras.optimizers.Adam(keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5))
    model.compile(wrap(model, adam, BatchConfig(4, 1, 3), "dynamic", 0.7), "mse")
    fit(model, inputs[:27], targets[:27])
    path, data = tmp_path / keras_api.MODEL_FILE, tmp_path / "data.npz"
    model.save(str(path))
    np.savez(data, inputs=inputs[28:], targets=targets[28:])

    run_python(CONTINUE, path, data)

    fit(model, inputs[28:], targets[28:])
    assert_all_close(list(np.load(data).values()), [*model.get_weights(), 2**14, 1], 0)


class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.norm, self.head = BatchNormIPU(), keras.layers.Dense(3)

    def call(self, inputs, training=False):
        return self.head(self.norm(inputs, training=training))

    def train_step(self, data):
        take_step(self, self.optimizer, *data)
        return {"loss": self.optimizer.loss_scale}


class OwnOptimizer(keras.optimizers.Adam):
    pass


@needs_keras_3
def test_a_subclassed_model_with_an_optimizer_class_of_its_own(tmp_path):
    model, (inputs, targets) = Subclassed(), examples(12)
    model(inputs)
    model.compile(wrap_optimizer(model, OwnOptimizer(0.1), BatchConfig(4, 1, 2)))
    fit(model, inputs, targets)
    model.save(tmp_path / "model.keras")
    known = {"Subclassed": Subclassed, "OwnOptimizer": OwnOptimizer}
    loaded = load_model(tmp_path / "model.keras", custom_objects=known)
    assert isinstance(loaded.optimizer, OwnOptimizer)
    for each in (model, loaded):
        fit(each, inputs, targets)
    assert_all_close(loaded.get_weights(), model.get_weights(), 0)


PLAIN = """
import sys, numpy as np
from tensorflow import keras
model = keras.models.load_model(sys.argv[1], compile=False)
loaded = model.get_weights()
model.set_weights([0 * x for x in loaded])
model.load_weights(sys.argv[2])
assert "ipu_train" not in sys.modules
np.savez(sys.argv[3], *loaded, *model.get_weights())
"""


def prepared_midway():
    model = small_network(Norm, momentum=0.5)
    model.compile(prepare(model, keras.optimizers.Adam(0.1), BatchConfig(4, 1, 2)), "mse")
    with pytest.warns(UserWarning, match="1 of the 2"):
        fit(model, *examples(11))
    return model


@pytest.mark.slow
def test_plain_keras_loads_a_prepared_models_files(tmp_path):
    model = prepared_midway()
    paths = [str(tmp_path / x) for x in (keras_api.MODEL_FILE, "a.weights.h5", "found.npz")]
    model.save(paths[0])
    model.save_weights(paths[1])
    run_fork(PLAIN, *paths)
    assert_all_close(list(np.load(paths[2]).values()), model.get_weights() * 2, 0)


@pytest.mark.slow
def test_a_prepared_model_exports_as_a_saved_model(tmp_path):
    model, inputs = prepared_midway(), examples(4)[0]
    if hasattr(model, "export"):
        model.export(tmp_path, verbose=False)
    else:
        model.save(str(tmp_path), include_optimizer=False)
    loaded = tf.saved_model.load(str(tmp_path))
    (outputs,) = loaded.signatures["serving_default"](tf.constant(inputs)).values()
    assert_all_close([outputs], [model(inputs)])


@needs_keras_3
def test_a_pickled_prepared_model_goes_on_exactly():
    models = [prepared_midway()]
    models.append(pickle.loads(pickle.dumps(models[0])))
    for model in models:
        fit(model, *examples(4, 1))
    assert_all_close(models[1].get_weights(), models[0].get_weights(), 0)


def test_a_pickled_lars_keeps_its_exclusions_and_its_state():
    model = small_network()
    lars = LARSIpuOptimizer(0.1, exclude_from_layer_adaptation=["bias"])
    optimizer = prepare(model, lars, BatchConfig(4, 1, 1))
    take_step(model, optimizer, *examples(4))
    copy = pickle.loads(pickle.dumps(optimizer))
    assert copy.get_config()["exclude_from_layer_adaptation"] == ["bias"]
    assert copy.iterations.numpy() == 1


@pytest.mark.parametrize(
    ("module", "name"),
    [("lars", "LARSIpuOptimizer"), ("sign", "AddSignClip"), ("sign", "PowerSignClip")],
)
def test_a_pickle_of_release_0_1_finds_its_optimizers_class(module, name):
    reference = f"cipu_train.optimizers.rules.{module}\n{name}\n."
    assert pickle.loads(reference.encode()) is getattr(ipu_train, name)


def test_an_optimizers_state_without_the_weight_of_its_micro_batches_loads():
    """As release 0.1 saved it."""
    models = small_network(), small_network()
    optimizers = [
        wrap_optimizer(x, keras.optimizers.Adam(0.1), BatchConfig(4, 1, 2)) for x in models
    ]
    take_step(models[0], optimizers[0], *examples(4))
    optimizers[1].build(models[1].trainable_variables)
    optimizers[1].set_weights(optimizer_state(optimizers[0])[:-1])
    for model, optimizer in zip(models, optimizers):
        take_step(model, optimizer, *examples(4, 1))
    assert_all_close(models[1].get_weights(), models[0].get_weights(), 0)
