import contextlib
import gc
import os
import sys

import pytest

from ipu_train.runtime.onednn import choose_kernels
from tests.imports import on_import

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
    stack = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    importers = ("tensorflow", "keras", "tests.ipu_double")
    stack.enter_context(on_import(importers, lambda: _set_up_tensorflow(device)))
    if device != "double":
        try:
            from tensorflow.python import ipu  # noqa: F401
        except ImportError:
            raise pytest.UsageError(f"--device {device} needs the Poplar SDK.") from None


def _set_up_tensorflow(device):
    import tensorflow as tf

    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    if device == "double" and tf.__version__.startswith("2.6."):
        from tests import ipu_double

        ipu_double.install()


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[x for x in items if "slow" in x.keywords])
        items[:] = [x for x in items if "slow" not in x.keywords]


@pytest.fixture(autouse=True)
def _fresh_keras():
    yield
    if "tensorflow" not in sys.modules:
        return
    from ipu_train.compat import keras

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
    module = "ipu_train.runtime.portable.runtime"
    with on_import(
        [module], lambda: monkeypatch.setattr(f"{module}._count_devices", lambda _: runner.devices)
    ):
        yield runner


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
