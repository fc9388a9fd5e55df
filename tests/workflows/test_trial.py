"""`finetune`: the fitted head, and the trial of more training."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ipu_train
from ipu_train.compat import keras, keras_api
from ipu_train.data.pipeline import TrainingStream
from ipu_train.features.extraction import Extractor
from ipu_train.runs.directory import RunDirectory
from ipu_train.runtime.portable.runtime import PortableRuntime
from ipu_train.tasks.base import Score
from tests.commands import flags, summary, write_pictures
from tests.hub_models import Network
from tests.support import assert_all_close

FINETUNE = {"dataset_path": "data", "device": "cpu", "precision": "32.32", "seed": 1}


def finetune(run_dir="run", **options):
    return ipu_train.train("finetune", **FINETUNE, run_dir=run_dir, **options)


def nearly_blind(input_shape, num_classes):
    """Its trained features see the red channel, and nothing else until they are trained more."""
    layers = [keras.layers.Conv2D(2, 1, name="mix"), keras.layers.GlobalAveragePooling2D()]
    model = keras.Sequential([keras.Input(input_shape), *layers, keras.layers.Dense(num_classes)])
    model.get_layer("mix").set_weights([np.reshape([1, 0.5, 0, 0, 0, 0], (1, 1, 3, 2)), np.ones(2)])
    return model


def write_blue_tints():
    """Red tells the classes apart two times in three, and blue always."""
    generator = np.random.default_rng(0)
    for number in range(150):
        colour = [generator.normal(100 + 20 * (number % 2), 20), 99, 40 + 150 * (number % 2)]
        pixels = np.uint8(colour + generator.uniform(0, 30, (8, 8, 3)))
        Path("data", "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(Path("data", "ab"[number % 2], f"{number}.png"))


def only_validation_images(stream):
    def checked(self, architecture, weights, examples, indices):
        assert set(examples.splits) == {"validation"}
        return stream(self, architecture, weights, examples, indices)

    return checked


@pytest.mark.slow
def test_a_good_head_is_the_model_and_a_killed_run_keeps_its_features(cli, monkeypatch):
    write_pictures(Path("data/train"), "abc", count=15)
    write_pictures(Path("data/val"), "abc", count=5, seed=1)
    shutil.move("data/train/a/0.png", "data/train/b/=wrong.png")
    network = Network("dinov2")
    name = network.save("tiny")
    command = flags(config="finetune", **FINETUNE, model_name=name, run_dir="run")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("ipu_train.heads.discriminant.cross_validate", lambda *_: 1 / 0)
        finetune(model_name=name)
    monkeypatch.setattr(Extractor, "_stream", only_validation_images(Extractor._stream))
    log = cli.ok(*command).err
    assert "at least the 80% that tune-below asks for, so no other layer is trained" in log
    assert "stopped before its first checkpoint" in log
    result = summary()
    assert (result["validation_accuracy"], result["weight_updates"]) == (1, 0)
    assert result["tuning"]["cross_validated_accuracy"] == pytest.approx(1 - 1 / 48)

    header, row = csv.reader(Path("run/suspect-labels.csv").read_text().splitlines())
    assert header == ["path", "label", "suggested", "probability"]
    assert (Path(row[0]).name, *row[1:3]) == ("=wrong.png", "b", "a")
    assert "=wrong.png" in Path("run/report.html").read_text("utf-8")
    scored = cli.ok("evaluate", "run", "--checkpoint=best", "--device=cpu")
    assert "Precision: 32.32 (float32)." in scored.err
    best = json.loads(scored.out)
    assert best["validation_loss"] == pytest.approx(result["validation_loss"])
    fastest = ipu_train.load_run("run").evaluate(precision="auto", device="cpu")
    assert fastest["validation_accuracy"] == 1
    pixels = np.random.default_rng(0).integers(0, 256, (2, 16, 16, 3), np.uint8)
    assert_all_close([ipu_train.load_run("run").embed(pixels)], [network.features(pixels)], 1e-4)


BLIND = {"model_name": nearly_blind, "init_from": None, "image_size": 8, "num_epochs": 4}


def test_training_that_beats_a_weak_head_is_kept_and_never_sees_its_selection_split(
    cli, monkeypatch
):
    write_blue_tints()
    seen, train, logits = {}, PortableRuntime.train, Extractor.logits

    def noting_stream(self, stream, *arguments):
        seen["trained"] = set(map(stream.examples.name, range(len(stream.examples))))
        train(self, stream, *arguments)

    def noting_scored(self, classifier, examples):
        seen.setdefault("selection", set(map(examples.name, range(len(examples)))))
        return logits(self, classifier, examples)

    monkeypatch.setattr(PortableRuntime, "train", noting_stream)
    monkeypatch.setattr(Extractor, "logits", noting_scored)
    result = finetune(**BLIND, learning_rate=0.2, tune_below=0.8).summary
    assert result["tuning"]["cross_validated_accuracy"] < 0.8
    assert (result["tuning"]["chosen"], result["validation_accuracy"]) == ("network", 1)
    assert (len(seen["trained"]), len(seen["selection"])) == (96, 24)
    assert seen["trained"].isdisjoint(seen["selection"])


def nearly_blind_with_batch_norm(input_shape, num_classes):
    layers = nearly_blind(input_shape, num_classes).layers
    norm = keras.layers.BatchNormalization()
    return keras.Sequential([keras.Input(input_shape), layers[0], norm, *layers[1:]])


@pytest.mark.slow
def test_recalibration_never_sees_the_selection_split(cli, monkeypatch):
    write_blue_tints()
    sizes, undistorted = set(), TrainingStream.undistorted

    def noting_size(self):
        sizes.add(len(self.examples))
        return undistorted(self)

    monkeypatch.setattr(TrainingStream, "undistorted", noting_size)
    options = {**BLIND, "model_name": nearly_blind_with_batch_norm, "num_epochs": 1}
    finetune(**options, freeze_batch_norm=False, recalibrate_batches=2)
    assert sizes == {96}


@pytest.mark.slow
def test_a_trial_does_not_go_on_without_the_head_that_it_has_to_beat(cli):
    write_blue_tints()
    options = {**BLIND, "lr_schedule": "const", "lr_warmup_params": None}
    finetune(**{**options, "num_epochs": 1})
    Path("run/tuning.npz").unlink()
    with pytest.raises(ipu_train.UserError, match=r"tuning\.npz is gone"):
        finetune(**options)
    assert summary()["weight_updates"] == 7


@pytest.mark.parametrize("name", [keras_api.MODEL_FILE, "final-weights.npz"])
@pytest.mark.slow
def test_a_head_only_run_outlives_a_damaged_file(cli, name):
    write_blue_tints()
    expected = finetune(**BLIND, tune_below=0).predict("data")
    path = Path("run", name)
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    opened = ipu_train.load_run("run", model_name=nearly_blind)
    assert_all_close([opened.predict("data")], [expected], 0)
    assert_all_close([finetune(**BLIND, tune_below=0).predict("data")], [expected], 0)
    assert RunDirectory(Path("run")).results()[1] is None


@pytest.mark.slow
def test_a_rejected_trial_fills_the_metrics_but_is_never_the_best_checkpoint(cli, monkeypatch):
    write_blue_tints()
    monkeypatch.setattr(Score, "beats", lambda *_: False)
    run = finetune(**BLIND, learning_rate=0.2)
    result = run.summary
    assert run.metrics[-1]["validation_accuracy"] == 1 > result["validation_accuracy"]
    assert result["best_validation_accuracy"] == result["validation_accuracy"]
    for checkpoint in ("best", result["best_checkpoint"]):
        assert_all_close([run.predict("data", checkpoint)], [run.predict("data")], 0)
    Path("run", result["best_checkpoint"]).unlink()
    with pytest.raises(ipu_train.UserError, match="is its final one"):
        run.predict("data", "best")


@pytest.mark.parametrize(
    ("accuracy", "loss", "wins"),
    [(0.8, 0.5, False), (0.8, 0.49, False), (0.8, 0.3, True), (0.9, 0.49, True), (0.9, 0.6, False)],
)
def test_a_tie_goes_to_the_head(accuracy, loss, wins):
    assert Score(accuracy, loss, 1).beats(Score(0.8, 0.5, 1)) is wins


def test_epochs_are_not_trained_where_too_few_images_could_test_them(cli):
    write_pictures(Path("data/train"), "ab", count=1)
    write_pictures(Path("data/val"), "ab", count=2, seed=1)
    run = finetune(**BLIND)
    tuning = run.summary["tuning"]
    assert (run.summary["weight_updates"], tuning["cross_validated_accuracy"]) == (0, None)
    assert "takes 10 spare images, and there are 0" in tuning["reason"]


def test_classes_that_the_cross_validation_cannot_test_fairly_are_named(cli):
    write_pictures(Path("data"), "abc", count=8)
    rows = [("a", x, "train", x) for x in range(6)] + [("b", x, "train", "one") for x in range(6)]
    rows += [("c", 0, "train", "c"), *((x, 7, "validation", f"{x}7") for x in "abc")]
    lines = [f"{label}/{x}.png,{label},{split},{group}\n" for label, x, split, group in rows]
    Path("labels.csv").write_text("".join(["path,label,split,group\n", *lines]))
    name = Network("dinov2").save("tiny")
    command = flags(config="finetune", **FINETUNE, model_name=name, labels="labels.csv")
    log = cli.ok(*command, "--run-dir=run").err
    for text in (log, Path("run/report.html").read_text("utf-8")):
        assert "The cross-validation leaves out each of the classes b, c," in text
    suspects = Path("run/suspect-labels.csv").read_text()
    assert "data/b/" not in suspects
    assert "classes b, c" in summary()["warnings"][0]


@pytest.mark.slow
def test_training_that_does_not_beat_the_head_is_dropped_also_on_a_resume(cli):
    write_blue_tints()
    head = finetune("head", **BLIND, tune_below=0)
    options = {**BLIND, "learning_rate": 0}
    for _ in range(2):
        run = finetune(**options)
        assert (run.summary["tuning"]["chosen"], run.summary["weight_updates"]) == ("head", 28)
        assert_all_close([run.predict("data")], [head.predict("data")], 0)
        Path("run/summary.json").unlink()


@pytest.mark.slow
def test_a_stopped_trial_resumes_to_the_same_model(cli):
    write_blue_tints()
    options = {**BLIND, "learning_rate": 0.2, "lr_schedule": "const", "lr_warmup_params": None}
    unbroken = finetune("unbroken", **options)
    finetune(**{**options, "num_epochs": 2})
    assert_all_close([finetune(**options).predict("data")], [unbroken.predict("data")], 0)
