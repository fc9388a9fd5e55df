"""Honest scores, and choosing among a run's checkpoints."""

import csv
import io
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import ipu_train
from ipu_train.results.trained_model import TrainedModel
from ipu_train.runs.checkpoints import Checkpoint
from ipu_train.runs.directory import RunDirectory
from ipu_train.tasks.estimates import wilson_interval
from ipu_train.tasks.single_label import SingleLabel
from tests.commands import events, final_state, short_run, summary, write_pictures
from tests.support import ROOT, assert_all_close, needs_keras_2


def test_scores_by_hand():
    labels, predicted = np.array([0, 0, 0, 0, 1, 1, 2]), np.array([0, 0, 0, 1, 1, 0, 0])
    evaluation = SingleLabel().evaluate(np.log(np.eye(4)[predicted] * 0.6 + 0.1), labels)
    scores = evaluation.scores()
    assert scores["validation_accuracy"] == 4 / 7
    assert scores["validation_balanced_accuracy"] == pytest.approx((3 / 4 + 1 / 2 + 0) / 3)
    assert scores["validation_loss"] == pytest.approx(-(4 * np.log(0.7) + 3 * np.log(0.1)) / 7)
    rows = [(x["precision"], x["recall"], x["f1"]) for x in evaluation.per_class("abcd").values()]
    assert rows == [(3 / 5, 3 / 4, 2 / 3), (1 / 2, 1 / 2, 1 / 2), (None, 0, 0), (None, None, None)]
    assert (
        "1 class is never predicted, despite having scored images: c."
        in (evaluation.warnings("abcd")[0])
    )


@pytest.mark.parametrize(("right", "count"), [(0, 10), (8, 10), (84, 100), (4, 4)])
def test_the_intervals_ends_are_where_the_score_test_rejects(right, count):
    low, high = wilson_interval(right / count, count)
    assert 0 <= low <= right / count <= high <= 1
    for end in (low, high):
        assert (right / count - end) ** 2 == pytest.approx(1.96**2 * end * (1 - end) / count, 1e-3)


def test_a_class_that_is_never_predicted_leads_the_report_with_the_mistaken_files(cli):
    write_pictures(Path("data/train"))
    write_pictures(Path("data/val"), ["red"], count=3, seed=1)  # They are blue.
    write_pictures(Path("data/val"), ["blue"], count=27, seed=2)
    outcome = cli.train(
        dataset="folder", dataset_path="data", validation=True, recalibrate_batches=4
    )
    assert outcome.out.splitlines() == [
        "Balanced accuracy: 50.00% (95% interval 43.77% to 78.07%).",
        "Validation accuracy 90.00% on 30 images (95% interval 74.38% to 96.54%).",
        "Baseline: 90.00%, by always naming the largest class. The model does "
        "not clearly beat that.",
        "This run has 1 warning: see above, or run/summary.json.",
        "Results: run (open report.html in a browser)",
        "Next, to see the scores of each class: ipu-train evaluate run",
    ]
    assert "never predicted, despite having scored images: red." in outcome.err
    assert events()[-1]["validation_loss"] == summary()["validation_loss"]
    assert events()[-1]["validation_balanced_accuracy"] == 0.5
    page = Path("run/report.html").read_text()
    order = [
        "on data<",
        "50.00%</b>balanced",
        "never predicted",
        "F1",
        "data/val/red/2.png",
        "Loss",
    ]
    assert sorted(order, key=page.index) == order
    assert not any(title in page for title in ("Loss scale", "Skipped updates so far"))


@pytest.mark.slow
def test_patience_and_the_best_checkpoint(cli):
    """The validation labels are the wrong way round, so learning brings no gain."""
    write_pictures(Path("data/train"))
    write_pictures(Path("data/val"), ["red", "blue"], seed=1)
    options = {"dataset": "folder", "dataset_path": "data", "validation": True, "num_epochs": 50}
    options["image_size"] = 16
    outcome = cli.train(**options, patience=4, recalibrate_batches=4, lr_warmup_params="null")
    accuracies = [event["validation_accuracy"] for event in events()]
    best = int(np.argmax(accuracies))
    assert len(accuracies) == best + 5 == summary()["stopped_at_epoch"]
    assert summary()["best_checkpoint"] == f"checkpoints/update-{3 * best + 3:08}.npz"
    assert summary()["best_validation_accuracy"] == accuracies[best]
    assert "has not improved in 4 validations" in outcome.err

    def loss(*flags):
        return json.loads(cli.ok("evaluate", "run", "--device=cpu", *flags).out)["validation_loss"]

    at_best = pytest.approx(events()[best]["validation_loss"], 1e-5)
    assert loss("--checkpoint=best") == at_best != loss() == loss("--checkpoint=last")
    run = ipu_train.load_run("run")
    probabilities = run.predict("data/val", Path("run", summary()["best_checkpoint"]))
    assert -np.log(probabilities[np.arange(20), np.arange(20) // 10]).mean() == at_best

    printed = cli.ok("predict", "run", "data/val", "--checkpoint=best", "--top-k=5").out
    header, *rows = csv.reader(io.StringIO(printed))
    assert header == ["path", "label", "probability"]
    expected = -np.sort(-probabilities).ravel()
    assert [float(row[2]) for row in rows] == pytest.approx(expected, abs=1e-6)
    assert [row[1] for row in rows[::2]] == [run.classes[x] for x in probabilities.argmax(1)]
    cli("predict", "run", "data/val", "--top-k=0").refused("--top-k")

    options.update(recalibrate_batches=4, lr_warmup_params="null")
    assert "finished already" in cli.train(**options, patience=4).err
    cli.train(**options, patience=5)
    assert summary()["stopped_at_epoch"] == best + 6


@pytest.mark.slow
def test_patience_judges_the_model_that_it_would_save_and_leaves_training_alone(cli):
    write_pictures(Path("data/train"))
    write_pictures(Path("data/val"), ["red", "blue"], seed=1)
    options = {"dataset": "folder", "dataset_path": "data", "validation": True, "num_epochs": 6}
    options.update(recalibrate_batches=None, lr_warmup_params="null")
    cli.train(**options, patience=1)
    assert events()[-1]["epoch"] == summary()["stopped_at_epoch"]
    assert events()[-1]["validation_loss"] == summary()["validation_loss"]
    cli.train(**options)
    cli.train(**options, run_dir="unbroken")
    assert_all_close(final_state(), final_state("unbroken"), 0)
    assert events()[-2]["validation_loss"] == events("unbroken")[-2]["validation_loss"]


def test_a_checkpoint_gives_the_average_or_says_that_it_cannot(cli, caplog):
    cli.train(weight_ema=0.5, ckpts_per_epoch=3, num_epochs=1, recalibrate_batches=1)
    directory, name = RunDirectory(Path("run")), "conv2d_0/kernel"
    midway = Checkpoint.read(Path("run/checkpoints/update-00000002.npz"))
    weights = TrainedModel.open(directory, checkpoint="update-00000002.npz").weights
    np.testing.assert_array_equal(weights[name], midway.state[f"slots/{name}/average"])
    assert "latest weights" not in caplog.text

    unmeasured = {key: x for key, x in midway.state.items() if not key.startswith("averaged/")}
    replace(midway, update=4, state=unmeasured).write([directory.checkpoints])
    directory.summary.unlink()
    for choice in (None, "last"):
        caplog.clear()
        TrainedModel.open(directory, checkpoint=choice)
        assert "these are the latest weights" in caplog.text


def test_an_unmarked_checkpoint_with_other_conventions_is_refused(tmp_path):
    directory = RunDirectory(ROOT / "tests/stored/format1_keras3")
    own = Checkpoint.read(max(directory.checkpoints.iterdir()))
    assert TrainedModel.open(directory, checkpoint="last").weights.keys() == own.weights.keys()
    replace(own, architecture={**own.architecture, "pixel_norm": "per_image"}).write([tmp_path])
    with pytest.raises(ipu_train.UserError, match="is not a checkpoint of"):
        TrainedModel.open(directory, checkpoint=next(tmp_path.iterdir()))


def test_a_checkpoint_that_cannot_be_had(cli):
    cli.train(num_epochs=1)
    cli.train(num_epochs=1, run_dir="other")
    for choice, phrase in {
        "best": "was validated",
        "bets": "Give best, last or a file",
        "other/checkpoints/update-00000003.npz": "is not a checkpoint of",
    }.items():
        cli("export", "run", "--output=served", "--checkpoint", choice).refused(phrase)
    shutil.rmtree("run/checkpoints")
    cli("evaluate", "run", "--checkpoint=last").refused("kept no checkpoint")
    cli(*short_run(patience=2)).refused("turn validation on")


@needs_keras_2
@pytest.mark.slow
def test_an_ipus_checkpoints_hold_the_average(cli, device):
    options = {"weight_ema": 0.5, "recalibrate_batches": 1, "validation": True, "sweep": True}
    cli.train(**options, run_dir="emulated")
    cli.train(**options, device=device)
    found, expected = (
        Checkpoint.read(Path(run, "checkpoints/update-00000003.npz")).arrays_in("averaged")
        for run in ("run", "emulated")
    )
    assert expected
    assert_all_close(found, expected, 1e-4)
