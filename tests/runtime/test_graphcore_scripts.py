"""The flags, files and log lines on which the scripts of Graphcore's application rely."""

import os
import re
import signal
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from ipu_train.runs.checkpoints import list_checkpoints
from tests.commands import events, short_run, summary

KEPT = {"checkpoint_output_dir": "./kept", "checkpoint_input_dir": "kept/", "validation": True}
THROUGHPUT = r"throughput: *(.*?) samples\/sec"
ACCURACY = r"accuracy: *(.*?) \%"
LOSS = r"loss: *(\d*\.\d*)"


def found(pattern, log):
    """The first match of each line."""
    return [float(match[1]) for match in map(re.compile(pattern).search, log.splitlines()) if match]


def scores(run="run"):
    return {x["update"]: x["validation_loss"] for x in events(run) if "validation_loss" in x}


def test_a_recipe_of_configs_yml_needs_only_its_name(cli):
    Path("configs.yml").write_text("theirs:\n  num-epochs: 9\nquickstart:\n  num-epochs: 9\n")
    assert cli.options("--config", "theirs")["num-epochs"] == 9
    assert cli.options("--config", "quickstart") == cli.options()
    assert "theirs" in cli.ok("--list-configs").out
    cli("--config", "theirz").refused("Did you mean theirs?")


def test_the_flags_that_the_experiment_script_always_gives(cli):
    always = "--on-demand False --ckpt-all-instances false --pipeline-validation-model".split()
    cli.options(*always, "--checkpoint-output-dir", "a", "--checkpoint-input-dir", "./a")
    for output in ([], ["--checkpoint-output-dir", "b"]):
        cli("--checkpoint-input-dir", "a", *output).refused("add --training false")


def test_poprun_sets_the_replicas_and_the_global_batch_stays(cli, monkeypatch):
    alone = cli.options()
    monkeypatch.setitem(sys.modules, "popdist", Mock(getNumTotalReplicas=lambda: 4))
    launched = cli.options()
    assert (launched["num-replicas"], alone["num-replicas"]) == (4, 1)
    assert launched["global-batch-size"] == alone["global-batch-size"]


def test_every_checkpoint_is_scored_in_every_log_though_the_run_was_stopped(
    cli, device, monkeypatch
):
    from ipu_train.training.progress import ProgressDisplay

    options = {**KEPT, "num_epochs": 3, "weight_updates_per_epoch": 2, "ckpts_per_epoch": 2}
    options.update(sweep=True, target_accuracy=0)
    cli.train(**{**options, "checkpoint_output_dir": "a", "checkpoint_input_dir": "a"}, run_dir="c")

    with monkeypatch.context() as patch:
        stop = lambda _, update, *__: update == 2 and os.kill(os.getpid(), signal.SIGTERM)  # noqa: E731
        patch.setattr(ProgressDisplay, "show", stop)
        assert cli(*short_run(**options, device=device)).status == 143
    wandb = Mock(__spec__=Mock())
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    log = cli.train(**options, device=device, wandb=True, tensorboard=True).err

    assert list(scores()) == list(list_checkpoints(Path("kept"))) == [1, 2, 3, 4, 5, 6]
    assert scores() == pytest.approx(scores("c"), 1e-3)
    assert [x.get("epochs_to_target") for x in events()] == [0.5, *[None] * 5]
    sent = [call.args[0] for call in wandb.init().log.call_args_list if not call.kwargs]
    assert {x["update"]: x["validation_loss"] for x in sent if "validation_loss" in x} == scores()
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = EventAccumulator("run/tensorboard").Reload()
    assert [x.step for x in board.Tensors("validation_loss")] == list(scores())
    assert [x.step for x in board.Tensors("epochs_to_target")] == [1]
    accuracies = [100 * x["validation_accuracy"] for x in events()]
    assert found(f"validation {ACCURACY}", log) == pytest.approx(accuracies, abs=0.01)


def test_the_benchmarks_patterns_find_our_figures(cli):
    log = cli.train(**KEPT).err
    assert found(LOSS, log) == pytest.approx([x["loss"] for x in events()], abs=1e-4)
    speeds = [x["images_per_second"] for x in events()]
    assert found(THROUGHPUT, log) == pytest.approx(speeds, abs=0.1)
    last = events()[-1]["accuracy"], summary()["validation_accuracy"]
    assert found(ACCURACY, log)[-2:] == pytest.approx([100 * x for x in last], abs=0.01)
