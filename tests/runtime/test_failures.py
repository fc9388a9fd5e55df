"""What a user reads when a device fails or is busy. The errors are worded as the SDK's are."""

import pytest
import tensorflow as tf

from ipu_train.errors import RunError
from ipu_train.runtime.cluster import Cluster
from ipu_train.runtime.devices import open_devices
from ipu_train.runtime.failures import explained_failures
from tests.commands import settings_of, short_run

STACK = 'Graph execution error:\n\n  File "train.py", line 6, in <module>\n\n'


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(
    ("message", "advice"),
    [
        ("[Poplar][Compile engine] graph_memory_allocation_error: tile 7", "micro-batch-size"),
        ("[Poplar][Build graph] poplar_error: Out of memory on tile 0", "--pipeline-stages"),
        ("[Poplar][Execute engine] application_runtime_error: floating point", "loss scale"),
        ("[Poplar][Load engine] unrecoverable_runtime_error: a link is down", "gc-monitor"),
        ("[Poplar][Build graph] poplibs_error: no such plan", "ipu-train doctor"),
        ("Timed out trying to find an available device for /device:IPU:0.", "in use"),
        ("A deterministic GPU implementation of X is not available.", "--deterministic"),
        ("Detected unsupported operations on XLA_GPU_JIT: ImageProjectiveTransformV3", "--xla off"),
    ],
)
def test_an_error_keeps_its_words_and_gets_advice(message, advice, workers):
    with pytest.raises(RunError) as raised, explained_failures(Cluster(size=workers)):
        raise tf.errors.InternalError(None, None, f"{STACK}{message}\n\t [[{{{{node step}}}}]]")
    own, ours = str(raised.value).splitlines()
    assert own == message
    assert advice in ours


def test_a_worker_keeps_the_words_of_any_other_error():
    with pytest.raises(RunError, match="Lost contact.*a new fault"):  # noqa: RUF043, SIM117
        with explained_failures(Cluster(size=2)):
            raise tf.errors.UnknownError(None, None, "a new fault")


def test_busy_ipus_are_announced_before_the_wait(cli, machine, caplog):
    open_devices(settings_of(device="ipu").runtime)
    assert "are free" not in caplog.text
    machine.busy = True
    log = cli.train(device="ipu", num_epochs=1).err
    assert log.index("warning: Too few IPUs are free") < log.index("Compiling")
    assert machine.configs[-1]["device_connection.type"].name == "ON_DEMAND"
    outcome = cli(*short_run(device="ipu", on_demand=False, run_dir="other"))
    assert (outcome.status, "gc-monitor" in outcome.err) == (1, True)
