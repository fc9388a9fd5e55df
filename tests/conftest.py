import gc
import os

import pytest

from ipu_train.runtime.onednn import choose_kernels

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Runs in this process are compared bit for bit with runs of the command.
choose_kernels()


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=("double", "ipu", "ipu-model"),
        default="double",
        help="What the IPU tests run on: the SDK's double, or the real SDK.",
    )
    parser.addoption("--slow", action="store_true", help="Also run the slower tests.")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only with --slow")
    device = config.getoption("--device")
    if device == "ipu-model":
        os.environ["TF_POPLAR_FLAGS"] = "--use_ipu_model"

    import tensorflow as tf

    from ipu_train.compat.common import KERAS_3

    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    if device == "double" and not KERAS_3:
        from tests import ipu_double

        ipu_double.install()
    elif device != "double":
        try:
            from tensorflow.python import ipu  # noqa: F401
        except ImportError:
            raise pytest.UsageError(f"--device {device} needs the Poplar SDK.") from None


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[x for x in items if "slow" in x.keywords])
        items[:] = [x for x in items if "slow" not in x.keywords]


@pytest.fixture(autouse=True)
def _fresh_keras():
    from ipu_train.compat import keras

    yield
    keras.mixed_precision.set_global_policy("float32")
    # Closing one of `fit`'s iterators can take as long as it has lived, so none may linger.
    # Freezing the survivors keeps each collection short.
    gc.collect()
    gc.freeze()


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs commands in this process, in an empty working directory, on one CPU device."""
    from tests.commands import Cli

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TF_POPLAR_FLAGS", os.environ.get("TF_POPLAR_FLAGS", ""))
    runner = Cli(capsys)
    monkeypatch.setattr(
        "ipu_train.runtime.portable.runtime._count_devices", lambda _: runner.devices
    )
    return runner


@pytest.fixture
def device(request):
    chosen = request.config.getoption("--device")
    if chosen == "double":
        request.getfixturevalue("machine")
    return "ipu" if chosen == "double" else chosen


@pytest.fixture
def machine(request):
    if request.config.getoption("--device") != "double":
        pytest.skip("reads the double's records")
    from tests.ipu_double import machine

    machine.reset()
    yield machine
    machine.reset()
