"""Models that the last release saved on TensorFlow, partway through an accumulation.

Beside each are the data that it went on to train on there, and the weights that it ended at.
"""

from pathlib import Path

import numpy as np
import pytest

import ipu_train
from ipu_train.compat import keras_api
from tests.compat.backends.programs import BACKEND, fit

STORED = Path(__file__).parents[2] / "stored" / "library"


@pytest.mark.filterwarnings("ignore:After")
@pytest.mark.parametrize("name", ["prepare", *["wrap_optimizer"] * (BACKEND == "tensorflow")])
def test_training_goes_on_to_the_same_weights(name):
    path = STORED / f"{name}{Path(keras_api.MODEL_FILE).suffix}"
    model, stored = ipu_train.load_model(path), dict(np.load(f"{path}.npz"))
    fit(model, stored.pop("inputs"), stored.pop("targets"))
    assert int(model.optimizer.iterations.numpy()) == 3
    # Another CPU or backend rounds differently.
    for weight, expected in zip(model.get_weights(), stored.values()):
        np.testing.assert_allclose(weight, expected, 1e-5, 1e-6)
