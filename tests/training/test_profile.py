import re
import time
from pathlib import Path

import pytest
import tensorflow as tf

from ipu_train.data.images.base import ArrayImages
from ipu_train.runtime.tracing import OpTimes, timing_ops
from ipu_train.training import profile
from tests.commands import events, final_state, short_run
from tests.support import assert_all_close, needs_keras_2


@pytest.mark.slow
def test_a_profile_is_shown_and_leaves_the_run_as_it_was(cli):
    cli.train(cpu_kernels="native", run_dir="plain")
    log = cli.ok(*short_run(cpu_kernels="native"), "--profile").err
    text = Path("run/profile.txt").read_text()
    assert text in log
    rows = {name: row for name, *row in re.findall(r"(\S.*?) +(\S+)% +(\S+) +(\S+)\n", text)}
    # Two convolutions in each of four micro-batches.
    assert rows["NativeConvolveBackward"][2] == "8"
    assert sum(float(share) for share, _, _ in rows.values()) == pytest.approx(100, abs=0.6)
    assert "The input pipeline" in text
    assert_all_close(final_state(), final_state("plain"), 0)
    assert [x["loss"] for x in events()] == [x["loss"] for x in events("plain")]
    assert "--profile has no effect" in cli.train(profile=True).err


@pytest.mark.slow_on_keras_3
def test_a_stalled_pipeline_is_named(cli, monkeypatch):
    decode = ArrayImages.decode

    def stalled(*arguments):
        images, labels = decode(*arguments)
        late = tf.numpy_function(lambda x: time.sleep(0.1) or x, [labels], labels.dtype)
        return images, tf.ensure_shape(late, labels.shape)

    monkeypatch.setattr(ArrayImages, "decode", stalled)
    assert "The input pipeline does not keep up" in cli.train(profile=True, num_epochs=1).err


def test_a_short_wait_is_keeping_up():
    verdict = profile._verdict(OpTimes({"Conv2D": 0.99}, waiting_seconds=0.01), 5000)
    assert verdict.startswith("The input pipeline keeps up. Waiting for it takes 1.0%")


def test_the_trace_counts_ops_and_not_the_pipelines():
    """Pins the profiler's file, which is no public API."""
    batches = iter(
        tf.data.Dataset.range(9).map(lambda x: tf.cos(tf.cast(x, tf.float32))).prefetch(1)
    )
    step = tf.function(lambda: tf.sin(next(batches)))
    step()
    with timing_ops() as times:
        for _ in range(3):
            step()
    assert times.calls["Sin"] == 3
    assert "Cos" not in times.calls
    assert times.waiting_seconds > 0


def test_another_file_of_that_name_is_not_overwritten(cli):
    Path("run").mkdir()
    Path("run/profile.txt").write_text("mine")
    cli(*short_run(profile=True)).refused("profile.txt would be overwritten")


@needs_keras_2
def test_an_ipu_is_sent_to_its_own_profiler(cli):
    cli(*short_run(profile=True, device="ipu")).refused("PopVision")
    assert not Path("run").exists()
