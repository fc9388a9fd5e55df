import numpy as np
import pytest

from ipu_train import BatchConfig, BatchNormIPU, load_model, wrap_optimizer
from ipu_train.compat import keras, keras_api
from tests.commands import run_python
from tests.support import assert_all_close, examples, needs_keras_3, small_network, take_step

pytestmark = pytest.mark.filterwarnings("ignore:After")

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


def test_a_new_process_goes_on_from_partway_through_an_accumulation(tmp_path):
    inputs, targets = examples(48)
    inputs[0, 0] = np.inf
    model = small_network()
    adam = keras.optimizers.Adam(keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5))
    model.compile(wrap_optimizer(model, adam, BatchConfig(4, 1, 3), "dynamic", 0.7), "mse")
    fit(model, inputs[:28], targets[:28])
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
