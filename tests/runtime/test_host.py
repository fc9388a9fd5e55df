"""What a process loads, and what it does not do, before its first update."""

import json

import pytest
import tensorflow as tf

from ipu_train.runtime.portable import grappler
from tests.commands import run_python

_FIRST_UPDATE = """
import json, sys
from ipu_train import cli

def at_the_first_update(frame, event, _):
    if frame.f_code.co_name == "transform_ast":
        print("AutoGraph has rewritten a function.")
    if frame.f_code.co_name == "_listen":
        sys.settrace(None)
        print(json.dumps(sorted(sys.modules)))

sys.settrace(at_the_first_update)
cli.run()
"""


@pytest.mark.slow
def test_the_command_starts_without_what_it_does_not_need(tmp_path):
    options = ["--dataset=cifar10", "--synthetic-data=host", "--model-name=toy_model"]
    options += ["--weight-updates-per-epoch=1", "--micro-batch-size=2", "--validation=false"]
    options += ["--num-epochs=2", "--device=cpu", f"--run-dir={tmp_path}/run"]
    output = run_python(_FIRST_UPDATE, *options)
    assert "AutoGraph" not in output
    loaded = set(json.loads(output.splitlines()[0]))
    assert "keras" in loaded
    assert not loaded & {"matplotlib", "scipy.optimize", "scipy.signal", "sklearn"}
    assert "data:image" in (tmp_path / "run/report.html").read_text("utf-8")


def test_a_program_keeps_its_own_passes_of_the_graph_optimizer():
    before = tf.config.optimizer.get_experimental_options()
    with grappler.pruning_only():
        assert tf.config.optimizer.get_experimental_options()["remapping"] is False
    assert tf.config.optimizer.get_experimental_options() == before
