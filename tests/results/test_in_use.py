"""A finished model in use: its predictions, `unfamiliar`, heat maps, and its ONNX file."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ipu_train
from ipu_train.errors import UserError
from ipu_train.results.run_predictor import RunPredictor
from tests.commands import run_python
from tests.results.conftest import DEFECT, GOOD, SIDE, part
from tests.support import needs_keras_3


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def write_parts(folder, count, brightness=0, seed=1):
    rng = np.random.default_rng(seed)
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        Image.fromarray(part(rng, brightness)[0]).save(Path(folder, f"{number:03}.png"))


@pytest.fixture(scope="module")
def exported(factory, tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "model.onnx"
    return factory.export(path, positive=DEFECT, false_alarm_rate=0.1)


def test_predictions_have_each_unseen_image_and_give_the_score_and_the_suspects(factory):
    rows = rows_of((factory.path / "predictions.csv").read_text("utf-8"))
    assert list(rows[0]) == ["path", "split", "label", "predicted", "probability"]
    assert len({row["path"] for row in rows}) == 320
    held_out = [row for row in rows if row["split"] == "validation"]
    is_right = [row["label"] == row["predicted"] for row in held_out]
    assert np.mean(is_right) == factory.summary["validation_accuracy"]
    expected = factory.predict([row["path"] for row in held_out]).max(axis=1)
    assert [float(row["probability"]) for row in held_out] == pytest.approx(expected, abs=1e-4)
    disputed = [x for x in rows if x["split"] == "train" and x["label"] != x["predicted"]]
    likely = {row["path"] for row in disputed if float(row["probability"]) >= 10 / 11}
    suspects = rows_of((factory.path / "suspect-labels.csv").read_text("utf-8"))
    assert {row["path"] for row in suspects} == likely
    assert 0 < len(likely) < len(disputed)


def test_the_fastest_precision_gives_nearly_the_same_loss(factory):
    fastest = ipu_train.load_run(factory.path).evaluate(precision="auto", device="cpu")
    assert fastest["validation_loss"] == pytest.approx(factory.summary["validation_loss"], 0.05)


def test_posters_blank_frames_and_noise_are_unfamiliar_and_new_parts_are_not(factory, cli):
    rng = np.random.default_rng(2)
    poster = np.uint8(rng.integers(0, 256, (4, 4, 3))).repeat(8, 0).repeat(8, 1)
    odd = [
        poster,
        np.zeros_like(poster),
        np.full_like(poster, 255),
        np.uint8(rng.uniform(0, 256, poster.shape)),
    ]
    assert all(row["unfamiliar"] is True for row in factory.predict_rows(odd))
    write_parts("new", 100, brightness=25)
    rows = rows_of(cli.ok("predict", factory.path, "new").out)
    assert list(rows[0]) == ["path", "label", "probability", "unfamiliar"]
    assert [row["unfamiliar"] for row in rows].count("false") >= 95


def test_a_damaged_familiarity_is_named_and_a_run_can_do_without(factory, cli):
    path = Path(shutil.copytree(factory.path, "run"), "familiarity.npz")
    write_parts("new", 1)
    path.write_bytes(path.read_bytes()[:50])
    cli("predict", "run", "new").refused("familiarity.npz is damaged")
    path.unlink()
    assert cli.ok("predict", "run", "new").out.startswith("path,label,probability\r\n")


def test_a_threshold_is_the_same_in_each_command_and_is_set_without_the_scored_images(factory, cli):
    wanted = "--positive", DEFECT, "--false-alarm-rate", "10%"
    alarm = json.loads(cli.ok("evaluate", factory.path, *wanted).out)["alarm"]
    rows = rows_of((factory.path / "predictions.csv").read_text("utf-8"))
    negatives = {"train": [], "validation": []}
    for row in (x for x in rows if x["label"] != DEFECT):
        probability = float(row["probability"])
        negatives[row["split"]].append(
            probability if row["predicted"] == DEFECT else 1 - probability
        )
    rates = {x: np.mean(np.array(y) > alarm["threshold"] + 1e-6) for x, y in negatives.items()}
    assert 0.08 < rates["train"] <= 0.1
    assert alarm["validation_false_alarm_rate"] == rates["validation"]

    write_parts("new", 60, brightness=15)
    named = [
        row["label"] == DEFECT
        for row in rows_of(cli.ok("predict", factory.path, "new", *wanted).out)
    ]
    probabilities = factory.predict("new")[:, 0]
    assert named == list(probabilities >= alarm["threshold"]) != list(probabilities > 0.5)


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--positive", DEFECT], "go together"),
        (["--positive", DEFECT, "--false-alarm-rate", "2"], "0.02 or 2%"),
        (["--positive", "scratch", "--false-alarm-rate", "0.1"], "none of the run's classes"),
        (["--positive", DEFECT, "--false-alarm-rate", "0.1%"], "999 unseen images"),
        (["--positive", DEFECT, "--false-alarm-rate", "0.65%"], "must not set it too"),
        (
            ["--positive", DEFECT, "--false-alarm-rate", "0.1", "--checkpoint", "best"],
            "final model",
        ),
    ],
)
def test_a_threshold_that_cannot_be_had_is_refused(factory, cli, flags, phrase):
    cli("evaluate", factory.path, *flags).refused(phrase)


def test_a_heat_maps_peak_lies_on_the_spot(factory, cli):
    rng = np.random.default_rng(3)
    images, corners = zip(*(part(rng, 80) for _ in range(20)))
    maps = factory.explain(np.stack(images))
    assert maps.shape == (20, SIDE, SIDE)
    peaks = np.transpose(np.unravel_index(maps.reshape(20, -1).argmax(axis=1), (SIDE, SIDE)))
    assert np.mean((np.abs(peaks - np.array(corners) - 1.5) <= 2).all(axis=1)) >= 0.9
    for folder in "ab":
        Path(folder).mkdir()
        Image.fromarray(images[0]).resize((400, 300)).save(f"{folder}/part.png")
    assert len(rows_of(cli.ok("predict", factory.path, "a", "b", "--heatmaps", "maps").out)) == 2
    assert sorted(x.name for x in Path("maps").iterdir()) == ["part-2.jpg", "part.jpg"]
    drawn = np.asarray(Image.open("maps/part.jpg"), float)
    brightest = np.unravel_index(drawn[..., 0].argmax(), (300, 400)) / np.array([300, 400]) * SIDE
    assert np.abs(brightest - corners[0] - 2).max() < 3
    cli("predict", factory.path, "a", "--heatmaps", "maps").refused("exists already")


def test_rows_come_before_the_last_image_is_read_and_a_cut_file_is_named(factory, cli, monkeypatch):
    write_parts("new", 100)
    Path("new/099.png").write_bytes(Path("new/099.png").read_bytes()[:200])
    outcome = cli("predict", factory.path, "new")
    outcome.refused("099.png")
    assert len(rows_of(outcome.out)) == 99

    over, taken = RunPredictor.over, []
    monkeypatch.setattr(
        RunPredictor, "over", lambda x, y: over(x, (taken.append(z) or z for z in y))
    )
    monkeypatch.setattr("ipu_train.runtime.portable.inference.usable_cores", lambda: 1)
    monkeypatch.setattr("ipu_train.results.inputs._PIXELS_IN_BATCH", 8 * SIDE * SIDE)
    predictor = ipu_train.api.run.loader_of(ipu_train.load_run(factory.path)).predictor(
        None, "32.32"
    )
    next(predictor.stream("new"))
    assert sum(map(len, taken)) < 50


def test_an_array_with_its_channels_first_is_refused_and_a_folders_paths_can_be_had(factory, cli):
    with pytest.raises(UserError, match="channels first"):
        factory.predict(np.zeros((3, 512, 384), np.uint8))
    assert factory.predict(np.zeros((3, 512, 384, 1), np.uint8)).shape == (3, 2)
    write_parts("new", 2)
    assert [row["path"] for row in factory.predict_rows("new")] == ["new/000.png", "new/001.png"]


@needs_keras_3
def test_an_export_predicts_and_scores_as_its_run_does_with_no_tensorflow(factory, exported, cli):
    write_parts(Path("new", GOOD), 30)
    write_parts(Path("new", DEFECT), 30, brightness=15, seed=2)
    Image.new("RGB", (70, 50)).save(Path("new", GOOD, "blank.jpg"))
    wanted = "--positive", DEFECT, "--false-alarm-rate", "0.1"
    code = "import sys, ipu_train.cli; ipu_train.cli.main(sys.argv[1:])\n"
    code += "assert 'tensorflow' not in sys.modules"
    found = rows_of(run_python(code, "predict", exported, "new"))
    expected = rows_of(cli.ok("predict", factory.path, "new", *wanted).out)
    for ours, theirs in zip(found, expected):
        assert float(ours.pop("probability")) == pytest.approx(
            float(theirs.pop("probability")), abs=1e-4
        )
    assert found == expected
    scores = json.loads(run_python(code, "evaluate", exported, "--dataset-path", "new"))
    own = json.loads(cli.ok("evaluate", factory.path, "--dataset-path", "new", *wanted).out)
    assert scores["validation_loss"] == pytest.approx(own["validation_loss"], 1e-3)
    assert (scores["alarm"], scores["per_class"]) == (own["alarm"], own["per_class"])


@needs_keras_3
def test_what_an_export_cannot_do_is_refused(factory, exported, cli):
    folder = factory.path.parent
    own = "--dataset-path", folder / "parts", "--labels", folder / "labels.json"
    cli("evaluate", exported, *own).refused("was trained on some of the images")
    cli("evaluate", exported).refused("--dataset-path")
    cli("predict", exported, "new", "--heatmaps", "maps").refused("--heatmaps applies to a run")
    cli("predict", exported, "new", "--positive", GOOD).refused("to ipu-train export")
    cli("predict", "absent.onnx", "new").refused("There is no file absent.onnx")
    Path("cut.onnx").write_bytes(exported.read_bytes()[:300])
    cli("predict", "cut.onnx", "new").refused("cut.onnx is damaged")
    Path("model.tflite").touch()
    cli("predict", "model.tflite", "new").refused("no .onnx file")
