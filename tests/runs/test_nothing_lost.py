"""Signals, other people's files, divergence and damage: nothing is lost, and nothing is hidden."""

import contextlib
import json
import os
import select
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import ipu_train
from ipu_train.compat import keras_api
from ipu_train.kernels import build
from ipu_train.model.starting.reading import read_run
from ipu_train.runs.checkpoints import list_checkpoints
from ipu_train.runs.directory import RunDirectory
from ipu_train.runtime.base import Progress
from ipu_train.tasks.single_label import SingleLabel
from ipu_train.training import divergence, final_weights, progress
from ipu_train.training.build import Job
from ipu_train.training.history import History
from ipu_train.workflows import publish
from tests import deadlines
from tests.commands import (
    events,
    final_state,
    short_run,
    snapshot,
    start_process,
    summary,
)
from tests.folders import write
from tests.forks import run_fork
from tests.runs.test_runs import signal_at
from tests.support import assert_all_close

WHOLE = {"validation": True, "recalibrate_batches": 2}


def without_times(run):
    return [{**event, "images_per_second": None} for event in events(run)]


@pytest.mark.parametrize(
    ("owner", "name", "changes", "update"),
    [
        (Job, "evaluate", {}, 3),
        (final_weights, "recalibrate", {}, 3),
        (Job, "evaluate", {"ckpts_per_epoch": 0}, 6),
        pytest.param(publish, "_save_model", {}, 6, marks=pytest.mark.slow),
    ],
    ids=["validation", "recalibration", "last validation", "saving"],
)
@pytest.mark.slow
def test_a_signal_outside_the_updates_leaves_a_checkpoint(
    cli, monkeypatch, owner, name, changes, update
):
    cli.train(**WHOLE, **changes, run_dir="unbroken")
    original, calls = getattr(owner, name), []

    def signalled(*args):
        calls.append(args)
        if len(calls) == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return original(*args)

    monkeypatch.setattr(owner, name, signalled)
    assert cli(*short_run(**WHOLE, **changes)).status == 143
    assert max(list_checkpoints(Path("run/checkpoints"))) == update
    cli.train(**WHOLE, **changes)
    assert without_times("run") == without_times("unbroken")
    weights = [read_run(RunDirectory(Path(run)))[1] for run in ("run", "unbroken")]
    assert_all_close(*weights, 0)


@pytest.mark.parametrize(
    ("stop", "changes"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGINT), {}),
        (lambda: os.kill(os.getpid(), signal.SIGINT), {"first_ckpt_epoch": 2}),
        (lambda: sys.exit("killed"), {"first_ckpt_epoch": 2}),
    ],
    ids=["Ctrl-C", "Ctrl-C in the last validation", "a kill in the last validation"],
)
def test_a_short_run_stopped_in_validation_predicts_with_the_weights_being_validated(
    cli, monkeypatch, stop, changes
):
    validated = []

    def stopped(_job, weights, *_):
        validated.append(weights)
        stop()

    monkeypatch.setattr(Job, "evaluate", stopped)
    with contextlib.suppress(SystemExit):
        assert cli(*short_run(validation=True, recalibrate_batches=None, **changes)).status == 130
    _, used = read_run(RunDirectory(Path("run")))
    assert_all_close(used, validated[0], 0)
    variance = next(name for name in used if name.endswith("moving_variance"))
    assert not np.allclose(used[variance], final_state()[f"weights/{variance}"], rtol=0.1)


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGHUP])
def test_a_schedulers_warning_and_a_closed_terminal_save_too(cli, monkeypatch, number):
    signal_at(monkeypatch, 2, number)
    before = signal.signal(number, signal.SIG_DFL)
    try:
        assert cli(*short_run()).status == 128 + number
        assert signal.getsignal(number) is signal.SIG_DFL
    finally:
        signal.signal(number, before)
    assert final_state()["optimizer/iterations"] == 2


@pytest.mark.slow
def test_a_closed_pipe_leaves_a_checkpoint_and_a_log_has_plain_lines(tmp_path):
    process = start_process(short_run(num_epochs=10**6, ckpts_per_epoch=0), tmp_path)
    log = b""
    while b"Epoch 2:" not in log:
        assert select.select([process.stdout], [], [], deadlines.SECONDS)[0], log.decode()
        log += os.read(process.stdout.fileno(), 4096) or pytest.fail(log.decode())
    process.stdout.close()
    assert process.wait(60) == 141
    assert final_state(tmp_path / "run")["optimizer/iterations"] >= 6
    assert not set(b"\r|\x1b") & set(log)


def test_a_long_epoch_still_shows_progress_in_a_log(cli, monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    assert "\nEpoch 1/1, 66% of the run, 00:0" in cli.train(num_epochs=1).err


@pytest.mark.slow_on_keras_3
def test_another_runs_checkpoints_are_neither_overwritten_nor_deleted(cli):
    cli.train(num_epochs=1, checkpoint_output_dir="kept", run_dir="other")
    cli.train(num_epochs=1)
    before = snapshot("kept"), snapshot("other")
    for folder in ("kept", "other/checkpoints"):
        cli(*short_run(checkpoint_output_dir=folder, clean_dir=True)).refused("another run's")
    shutil.copy("kept/update-00000003.npz", "run/checkpoints/update-00000001.npz")
    cli(*short_run()).refused("update-00000001.npz is another run's")
    assert (snapshot("kept"), snapshot("other")) == before
    cli.train(checkpoint_output_dir="kept", clean_dir=True, run_dir="other")
    assert not os.listdir("kept")


def test_a_users_own_files_survive(cli):
    Path("run").mkdir()
    for name in ("run.json", "data-record.npz"):
        Path("run", name).write_text('{"mine": 1}')
        cli(*short_run()).refused(name)
        assert snapshot("run") == {Path("run", name): b'{"mine": 1}'}
        Path("run", name).unlink()
    own = [Path("run", x) for x in (".partial-notes.txt", ".partial-1-notes.txt", "profile.txt")]
    for path in (*own, Path("run/.partial-1-summary.json")):
        path.write_text("mine")
    cli.train(num_epochs=1)
    assert [path for path, data in sorted(snapshot("run").items()) if data == b"mine"] == sorted(
        own
    )


@pytest.mark.parametrize(
    "changes",
    [
        {"recalibrate_batches": None},
        {"weight_updates_per_epoch": 15},
        {"model_name": "toy_model", "l2_regularization": 0},
    ],
)
@pytest.mark.slow_on_keras_3
def test_divergence_is_a_failure_with_advice(cli, changes):
    outcome = cli(*short_run(learning_rate=1000, validation=True, **changes))
    assert outcome.status == 1, outcome.err
    assert "Lower the learning rate" in outcome.err
    assert not Path("run/summary.json").exists()


def test_what_counts_as_divergence():
    def check(*losses):
        history = History()
        for loss in losses:
            history.add(Progress(0, loss, {}), 1, 0, False)
        divergence.check_losses(history, np.log(10))

    check(2.3, 9.0, np.nan, 2.4, np.nan)
    check(2.3, 1e6, *[1.5] * 5)
    divergence.check_updates(2, 12, scale_is_dynamic=True)
    for fails in (
        lambda: check(2.3, 1e6, *[2.3] * 5),
        lambda: check(2.3, 2.0, np.inf, np.nan),
        lambda: divergence.check_updates(3, 27, scale_is_dynamic=True),
    ):
        with pytest.raises(ipu_train.RunError, match="diverged"):
            fails()


def test_ranks_are_a_stable_sorts_and_outputs_that_are_not_finite_are_mistakes():
    generator = np.random.default_rng(0)
    logits, labels = np.float32(generator.integers(0, 4, (200, 7))), generator.integers(0, 7, 200)
    ranks = np.argmax(np.argsort(-logits, axis=1, kind="stable") == labels[:, None], axis=1)
    assert (SingleLabel().evaluate(logits, labels).rank == ranks).all()
    scores = SingleLabel().evaluate(np.full((2, 2), np.nan), np.arange(2)).scores()
    assert scores["validation_accuracy"] == scores["validation_top5_accuracy"] == 0


def test_a_cached_kernel_library_that_is_cut_short_is_rebuilt(tmp_path, monkeypatch):
    whole = build.library()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cut = tmp_path / "ipu-train" / whole.name
    cut.parent.mkdir()
    cut.write_bytes(whole.read_bytes()[:9999])
    run = build._run

    def compile_at_once(command):
        if "-o" not in command:
            return run(command)
        Path(command[-1]).write_bytes(whole.read_bytes()[:-32])

    monkeypatch.setattr(build, "_run", compile_at_once)
    assert build.library().read_bytes() == whole.read_bytes()


@pytest.mark.parametrize("count", [300, pytest.param(10_000, marks=pytest.mark.slow)])
def test_many_classes(cli, count):
    write(*(f"data/{number}/{{1,2}}.png" for number in range(count)))
    cli.train(dataset="folder", dataset_path="data", validation=True, num_epochs=1, image_size=4)
    assert summary()["validation_examples"] == count
    assert "Most often taken for" in Path("run/report.html").read_text()


def test_a_failing_report_costs_neither_the_model_nor_the_summary(cli, monkeypatch):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr("ipu_train.results.report.charts.curves", fail)
    assert "report.html could not be written" in cli.train().err
    assert summary()["weight_updates"] == 6
    assert Path("run", keras_api.MODEL_FILE).is_file()


@pytest.mark.parametrize(
    "changes",
    [
        {"weight_updates_per_epoch": 300_000_000},
        {"validation_micro_batch_size": 2_000_000_000},
        {"validation_micro_batch_size": 100_000, "image_size": 4096},
        {"num_replicas": 2_000_000_000},
        {"pipeline_num_parallel": 2_000_000_000},
        {"recalibrate_batches": 2_000_000_000},
    ],
)
def test_a_size_past_its_limit_is_refused_at_once(cli, changes):
    cli("--dry-run", *short_run(**changes)).refused(next(iter(changes)).replace("_", "-"))


@pytest.mark.slow
def test_damaged_results_are_named_and_rebuilt(cli):
    cli.train(**WHOLE)
    expected, model = summary(), Path("run", keras_api.MODEL_FILE)
    for path, data in ((Path("run/summary.json"), b"{}"), (model, model.read_bytes()[:-999])):
        path.write_bytes(data)
        outcome = cli.ok("evaluate", "run", "--device=cpu")
        assert f"{path} is damaged" in outcome.err
        assert json.loads(outcome.out)["validation_accuracy"] == expected["validation_accuracy"]
        assert f"{path} is damaged" in cli.train(**WHOLE).err
        assert summary() == expected
    log = cli.ok("evaluate", "run", "--device=cpu").err
    assert "damaged" not in log
    assert "newest model" not in log
    shutil.rmtree("run/checkpoints")
    model.write_bytes(data)
    cli("evaluate", "run").refused(f"{model} is damaged")
    cli(*short_run(**WHOLE)).refused(f"{model} is damaged")


def test_an_extended_run_keeps_foreign_lines_and_gives_its_newest_weights(cli, monkeypatch):
    cli.train(num_epochs=1)
    with open("run/metrics.jsonl", "a") as file:
        file.write('{"note": "mine"}\n[1]\nplain words\n{"update": 4, "epo')
    Path("run/summary.json").unlink()
    signal_at(monkeypatch, 5, signal.SIGTERM)
    assert "metrics.jsonl, line 2" in cli(*short_run()).err
    shutil.copy(Path("run/earlier/1", keras_api.MODEL_FILE), "run")

    def check_newest():
        found = read_run(RunDirectory(Path("run")))[1]["dense/kernel"]
        assert (found == final_state()["weights/dense/kernel"]).all()

    check_newest()
    cli.train()
    shutil.copy(Path("run/earlier/1", keras_api.MODEL_FILE), "run")
    check_newest()
    assert "not the run's newest model" in cli.ok("evaluate", "run", "--device=cpu").err
    assert [event["update"] for event in ipu_train.load_run("run").metrics] == [3, 6]
    assert '{"note": "mine"}\n[1]\nplain words\n' in Path("run/metrics.jsonl").read_text()
    cli("evaluate", "run", "--init-from", "absent.npz").refused("does not take --init-from")


def test_copies_in_the_checkpoints_folder_are_neither_pruned_nor_resumed_from(cli):
    cli.train(num_epochs=1)
    folder = Path("run/checkpoints")
    for name in ("1", "3", "99", "00000001", "00000009"):
        shutil.copy(folder / "update-00000003.npz", folder / f"update-{name}.npz")
    cli(*short_run()).refused("update-00000009.npz is a copy")
    (folder / "update-00000009.npz").unlink()
    (folder / "update-00000002.npz").write_text("mine")
    mine = {path: data for path, data in snapshot(folder).items() if "00000003" not in path.name}
    cli.train(num_epochs=5)
    assert list(list_checkpoints(folder)) == [1, 2, 9, 12, 15]
    assert "from update 15" in cli.train(num_epochs=6, clean_dir=True).err
    assert snapshot(folder) == mine


@pytest.mark.slow
def test_recalibration_gives_the_same_bits_on_any_number_of_threads():
    code = (
        "import sys, numpy as np, tensorflow as tf, ipu_train\n"
        "tf.config.threading.set_intra_op_parallelism_threads(int(sys.argv[1]))\n"
        "layer = ipu_train.BatchNormIPU()\n"
        "model = tf.keras.Sequential([tf.keras.Input((12, 12, 16)), layer])\n"
        "batch = np.random.default_rng(0).normal(1, 2, (4, 12, 12, 16)).astype('f')\n"
        "ipu_train.recalibrate(model, [batch])\n"
        "assert layer.fused is None\n"
        "print(layer.moving_variance.numpy().tolist())"
    )
    assert run_fork(code, 1) == run_fork(code, 2)
