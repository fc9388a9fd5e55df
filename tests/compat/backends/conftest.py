"""These tests run on whichever backend `KERAS_BACKEND` names, and need no other."""

import os
from pathlib import Path

import pytest

# JAX reads these when it is imported: two devices, and less time for compiling.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
# Keras writes its settings there, in place of the user's folder.
os.environ.setdefault("KERAS_HOME", str(Path(__file__).parents[3] / ".test-cache" / "keras"))


@pytest.fixture(autouse=True)
def _float32():
    from ipu_train.compat import keras

    yield
    keras.mixed_precision.set_global_policy("float32")
