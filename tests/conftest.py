import atexit
import contextlib
import faulthandler
import functools
import gc
import gzip
import importlib.util
import math
import os
import sys
from pathlib import Path

import pytest

from ipu_train.errors import counted
from ipu_train.runtime.host import software_versions
from ipu_train.runtime.onednn import choose_kernels
from tests import deadlines
from tests.cache import STORE, temporary_cache
from tests.imports import on_import

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Idle threads would spin on the cores that other tests need.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# The programs that XLA compiles here are too short to repay optimized machine code.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# Runs in this process are compared bit for bit with runs of the command.
choose_kernels()
# Loading TensorFlow and tracing make millions of objects, of which few are garbage. The fixture
# `_fresh_keras` collects after each test.
gc.set_threshold(100_000, 20, 100)

_ONLY_KERAS_2 = "Poplar stack only"
_STACK_SPECIFIC = tuple(
    f"tests/{name}"
    for name in """api compat config data/discovery data/test_bit_depth data/test_pictures
    normalization optimizers runs/test_stored_formats runtime/test_ipu tasks/test_every_task
    """.split()
)
_IPUS = pytest.StashKey()
_STDERR = pytest.StashKey()
# Most runs unpack the same four files of the embedded sample.
_decompress_once = functools.lru_cache(8)(gzip.decompress)


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=("double", "ipu", "ipu-model"),
        default="ipu" if _has_sdk() else "double",
        help="What the IPU tests run on: IPUs where the SDK is installed, or else its double.",
    )
    parser.addoption("--slow", action="store_true", help="Also run the slower tests.")
    parser.addoption(
        "--stack-specific",
        action="store_true",
        help="Run only the tests of what differs on the Poplar stack.",
    )


def _differs_between_stacks(item):
    """Whether a test has code of its own on the Poplar stack, or reads files with its libraries."""
    if item.get_closest_marker("ipu"):
        return True
    if any(x.kwargs.get("reason") == _ONLY_KERAS_2 for x in item.iter_markers("skipif")):
        return True
    return "machine" in item.fixturenames or item.nodeid.startswith(_STACK_SPECIFIC)


def _has_sdk():
    return (
        Path(importlib.util.find_spec("tensorflow").origin)
        .parent.joinpath("python", "ipu")
        .is_dir()
    )


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only with --slow")
    config.addinivalue_line(
        "markers", "slow_on_keras_3: as slow, but the Poplar stack always runs it"
    )
    config.addinivalue_line(
        "markers", "ipu: uses an IPU, as each test with the fixture device does"
    )
    device = config.getoption("--device")
    if device == "ipu-model":
        os.environ["TF_POPLAR_FLAGS"] = "--use_ipu_model"
    stack = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    config.stash[_STDERR] = os.dup(2)  # During a test, pytest captures the descriptor itself.
    stack.callback(os.close, config.stash[_STDERR])
    if not hasattr(config, "workerinput"):  # Workers of xdist inherit it.
        cache = contextlib.ExitStack()
        cache.enter_context(temporary_cache(STORE))
        atexit.register(cache.close)  # By then, a kernel that compiles in the background is done.
    importers = ("tensorflow", "keras", "tests.ipu_double")
    if os.environ.get("KERAS_BACKEND", "tensorflow") == "tensorflow":
        stack.enter_context(on_import(importers, lambda: _set_up_tensorflow(device)))
    if device == "double":
        return
    try:
        from ipu_train.runtime.ipu.config import count_ipus
    except ImportError:
        raise pytest.UsageError(f"--device {device} needs the Poplar SDK.") from None
    # The IPU Model has as many as a pipeline asks for.
    config.stash[_IPUS] = count_ipus() if device == "ipu" else math.inf
    if not (config.option.markexpr or config.option.file_or_dir):
        config.option.markexpr = "ipu"
    # Workers of xdist would compete for the IPUs.
    config.option.numprocesses, config.option.dist, config.option.tx = 0, "no", []


def pytest_report_header(config):
    device = config.getoption("--device")
    names = {"double": "the SDK's double, on the CPU", "ipu-model": "the IPU Model"}
    return [
        *software_versions(),
        f"IPU tests: {names.get(device) or counted(config.stash[_IPUS], 'IPU')}",
    ]


def _set_up_tensorflow(device):
    import tensorflow as tf

    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    if device == "double" and tf.__version__.startswith("2.6."):
        from tests import ipu_double

        ipu_double.install()
    _share_one_stack_trace()


def _share_one_stack_trace():
    """Each op of a graph notes the stack that made it, which under pytest is costly.

    An op's error still quotes a stack, but this one. Python's own tracebacks stay true.
    """
    from tensorflow.python.util import tf_stack

    if sys.version_info >= (3, 9):
        trace = tf_stack.extract_stack()
        tf_stack.extract_stack = lambda stacklevel=1: trace


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Ends the process, with each thread's traceback, if a test hangs. Poplar may take longer."""
    if item.config.getoption("--device") == "double":
        stderr = item.config.stash[_STDERR]
        faulthandler.dump_traceback_later(deadlines.SECONDS_OF_A_TEST, exit=True, file=stderr)
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "_ipus" in item.fixturenames:
            item.add_marker("ipu")
        if item.get_closest_marker("slow_on_keras_3") and sys.version_info >= (3, 9):
            item.add_marker("slow")
    if not config.getoption("--slow"):
        _keep(config, items, lambda item: not item.get_closest_marker("slow"))
    if config.getoption("--stack-specific"):
        _keep(config, items, _differs_between_stacks)


def _keep(config, items, is_wanted):
    config.hook.pytest_deselected(items=[x for x in items if not is_wanted(x)])
    items[:] = filter(is_wanted, items)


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
def cli(tmp_path, monkeypatch, capsys, _quick_reports):
    """Runs commands in this process, in an empty working directory.

    They see one CPU device and one core on any machine, unless a test sets `devices` or `cores`.
    Each further core adds a lane, whose input pipeline takes longer to build than a short run.
    """
    from tests.commands import Cli

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TF_POPLAR_FLAGS", os.environ.get("TF_POPLAR_FLAGS", ""))
    monkeypatch.setattr(gzip, "decompress", _decompress_once)
    runner = Cli(capsys)
    module = "ipu_train.runtime.portable.runtime"

    def set_machine():
        monkeypatch.setattr(f"{module}._count_devices", lambda _: runner.devices)
        monkeypatch.setattr(f"{module}.usable_cores", lambda: runner.cores)

    with on_import([module], set_machine):
        yield runner


@pytest.fixture
def _quick_reports(monkeypatch):
    """Leaves the curves out of reports, except in tests/results, which looks at them."""
    module = "ipu_train.results.report"

    def leave_out():
        monkeypatch.setattr(f"{module}.charts.curves", lambda *_: "")
        monkeypatch.setattr(f"{module}.charts.operating_curves", lambda *_: {})

    with on_import([module], leave_out):
        yield


@pytest.fixture
def device(request, _ipus):
    """The value of `--device` for a run on IPUs."""
    chosen = request.config.getoption("--device")
    return "ipu" if chosen == "double" else chosen


@pytest.fixture
def _ipus(request, monkeypatch):
    """Skips the test at the moment when it asks for more IPUs than there are."""
    if request.config.getoption("--device") == "double":
        request.getfixturevalue("machine")
        return
    from tensorflow.python.ipu.config import IPUConfig

    configure, present = IPUConfig.configure_ipu_system, request.config.stash[_IPUS]
    if not present:
        pytest.skip("no IPU is attached")

    def configure_or_skip(config, *args, **kwargs):
        count = config.auto_select_ipus
        count = count if isinstance(count, int) else sum(count)
        if count > present:
            pytest.skip(f"needs {count} IPUs, and there are {present}")
        return configure(config, *args, **kwargs)

    monkeypatch.setattr(IPUConfig, "configure_ipu_system", configure_or_skip)
    # Counting them asks for too many on purpose.
    monkeypatch.setattr("ipu_train.runtime.ipu.config.count_ipus", lambda: present)


@pytest.fixture
def machine(request):
    if request.config.getoption("--device") != "double":
        pytest.skip("reads the double's records")
    if sys.version_info >= (3, 9):
        pytest.skip("Poplar stack only")
    from tests.ipu_double import machine

    machine.reset()
    yield machine
    machine.reset()
