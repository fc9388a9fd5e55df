"""What a run leaves: checkpoints that are scored as final models, in a small, whole directory."""

import signal
from pathlib import Path

import numpy as np
import pytest

import ipu_train
from ipu_train.compat import keras_api
from ipu_train.digests import digest
from ipu_train.runs import checkpoints
from ipu_train.runs.directory import RunDirectory
from ipu_train.training.history import History
from tests.commands import events, final_state, short_run, summary, write_pictures
from tests.runs.test_runs import signal_at
from tests.support import assert_all_close

OWN = {"dataset": "folder", "dataset_path": "data", "validation": True, "cpu_kernels": "tensorflow"}


@pytest.mark.slow_on_keras_3
def test_a_short_runs_checkpoint_is_scored_as_the_final_model_would_be(cli, monkeypatch):
    write_pictures(Path("data"))
    options = {**OWN, "recalibrate_batches": None, "lr_schedule": "const"}
    options.update(weight_updates_per_epoch=1, micro_batch_size=8)
    cli.train(**options, num_epochs=1, run_dir="ended")
    cli.train(**options)
    expected = pytest.approx(summary("ended")["validation_loss"], 1e-6)
    assert events()[0]["validation_loss"] == expected
    scores = ipu_train.load_run("run").evaluate(checkpoint="update-00000001.npz", device="cpu")
    assert scores["validation_loss"] == expected

    signal_at(monkeypatch, 1, signal.SIGTERM)
    assert cli(*short_run(**options, ckpts_per_epoch=0, run_dir="stopped")).status == 143
    assert ipu_train.load_run("stopped").evaluate(device="cpu")["validation_loss"] == expected


def test_the_loss_chart_has_the_same_loss_for_training_and_validation(cli, monkeypatch):
    write_pictures(Path("data"))
    charts = []
    monkeypatch.setattr("ipu_train.results.report.charts.curves", lambda x, _: charts.append(x))
    cli.train(**OWN, label_smoothing=0.3, image_size=16, weight_updates_per_epoch=1)
    points, key = charts[0]["validation"]
    record = RunDirectory(Path("run")).read_record().examples.validation
    files = {digest([path.read_bytes()]): path for path in Path("data").rglob("*.png")}
    probabilities = ipu_train.load_run("run").predict([files[x] for x in record.digests.tolist()])
    targets = 0.7 * np.eye(2)[record.labels] + 0.15
    assert points[-1][key] == pytest.approx(-(targets * np.log(probabilities)).sum(1).mean(), 1e-5)
    assert points[-1][key] != pytest.approx(summary()["validation_loss"], 2e-3)


def test_a_large_finished_run_keeps_its_last_state_and_its_best_weights(cli, monkeypatch):
    monkeypatch.setattr(checkpoints, "_SMALL_BYTES", 0)
    monkeypatch.setattr(History, "best_update", 3)
    options = {"optimizer": "adamw", "num_epochs": 4, "lr_schedule": "const"}
    cli.train(**options, checkpoint_output_dir="kept")
    kept = checkpoints.list_checkpoints(Path("run/checkpoints"))
    assert list(kept) == [3, 12]
    best, whole = map(checkpoints.Checkpoint.read, (kept[3], Path("kept", kept[3].name)))
    assert_all_close(best.weights, whole.weights, 0)
    assert len(best.state) == len(best.weights) < len(whole.state)
    assert "from update 12" in cli.train(**{**options, "num_epochs": 5}).err
    assert final_state()["optimizer/iterations"] == 15
    Path("run/checkpoints/update-00000015.npz").unlink()
    cli(*short_run(**{**options, "num_epochs": 6})).refused("kept no checkpoint to go on from")


def test_after_a_kill_during_the_report_the_same_command_makes_it(cli, monkeypatch):
    def die(*_):
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("ipu_train.results.report.write_report", die)
        cli.train(num_epochs=1)
    cli.train(num_epochs=1)
    assert all(Path("run", x).is_file() for x in ("report.html", keras_api.MODEL_FILE))
    assert summary()["weight_updates"] == 3
