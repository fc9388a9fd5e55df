"""`finetune` with several candidates, from the command to the delivered model."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ipu_train
from ipu_train.compat import keras, keras_api
from ipu_train.features.extraction import Extractor
from ipu_train.model.families import BUILT_IN
from ipu_train.model.starting.repository import UnreachableError
from ipu_train.runtime.base import Runtime
from ipu_train.runtime.portable.runtime import PortableRuntime
from ipu_train.training.trainer import Trainer
from ipu_train.workflows.select import Selection
from tests.commands import flags, summary
from tests.support import assert_all_close, needs_keras_2, needs_keras_3
from tests.workflows.tiny import SIDE, finetune, write_tints

pytestmark = pytest.mark.usefixtures("networks")

PIXELS = np.random.default_rng(0).integers(80, 170, (6, SIDE, SIDE, 3), np.uint8)


def weights_of(run):
    return {x["name"]: x["weight"] for x in run.summary["candidates"]}


def blend_all(monkeypatch):
    monkeypatch.setattr(Selection, "_cost", lambda self, shares, *_: abs(shares[-1] - 0.5))


def test_a_head_without_a_mistake_ends_the_search_and_builds_no_optimizer(monkeypatch):
    write_tints([12, 0, 0], count=40)
    monkeypatch.setattr(Runtime, "build", None)
    run = finetune()
    assert weights_of(run) == {"dinov2_small_multipool": 1}
    assert (run.summary["validation_accuracy"], run.summary["tuning"]["chosen"]) == (1, "head")


def test_heads_that_know_different_things_are_blended_into_one_plain_model(cli, monkeypatch):
    write_tints([2, 2, 0], count=300)
    monkeypatch.setattr("ipu_train.workflows.stages.TrainedNetwork.candidate", lambda *_: None)
    run = finetune()
    assert 0.3 < weights_of(run)["siglip2_base_multipool"] < 0.7
    first, second = run.summary["candidates"]
    assert run.summary["tuning"]["cross_validated_accuracy"] > max(first["score"], second["score"])
    assert second["published_weights"]["source"] == "siglip2_base_multipool"
    assert (
        "siglip2_base_multipool"
        in Path("run/report.html").read_text("utf-8").partition("Candidates")[2]
    )

    # The summary's score comes from cached features, and this one from the stored model.
    scored = json.loads(cli.ok("evaluate", "run", "--device=cpu").out)
    assert scored["validation_loss"] == pytest.approx(run.summary["validation_loss"], 1e-4)
    saved = keras.models.load_model(f"run/{keras_api.MODEL_FILE}", compile=False)
    assert_all_close([keras.layers.Softmax()(saved(PIXELS))], [run.predict(PIXELS)], 1e-5)
    assert run.embed(PIXELS).shape == (6, 8)
    assert "finished already" in cli.ok("--config=run/config.yml", "--run-dir=run").err

    monkeypatch.setattr(Extractor, "_stream", None)
    again = finetune("again", init_from="run")
    assert weights_of(again) == {"blend": 1}
    assert again.summary["validation_accuracy"] == pytest.approx(scored["validation_accuracy"], 0.1)


@pytest.mark.slow
def test_a_network_that_learns_what_no_head_sees_is_tested_on_unseen_images(monkeypatch):
    write_tints([0, 0, 8])
    seen = []
    train = PortableRuntime.train

    def noting(self, stream, *arguments):
        seen.append(len(stream.examples))
        train(self, stream, *arguments)

    monkeypatch.setattr(PortableRuntime, "train", noting)
    run = finetune()
    assert weights_of(run) == {
        "dinov2_small_multipool": 0,
        "siglip2_base_multipool": 0,
        "resnet18": 1,
    }
    assert (seen, run.summary["candidates"][2]["examples"]) == ([96, 128], 32)
    assert run.summary["validation_accuracy"] == run.evaluate(device="cpu")["validation_accuracy"]
    assert run.summary["validation_accuracy"] == 1
    assert Path("run/stages/resnet18/metrics.jsonl").is_file()
    assert not list(Path("run/stages").rglob("update-*"))


@pytest.mark.slow
def test_a_run_that_is_killed_in_every_stage_ends_with_the_same_model(monkeypatch, tmp_path):
    write_tints([1, 1, 2])
    blend_all(monkeypatch)
    monkeypatch.setattr("ipu_train.workflows.inner_runs._IMAGES_PER_CHECKPOINT", 200)
    monkeypatch.setattr("ipu_train.features.extraction._IMAGES_PER_FILE", 30)
    unbroken = finetune("unbroken")
    assert unbroken.summary["tuning"]["chosen"] == "blend"
    assert weights_of(unbroken)["resnet18"] > 0
    monkeypatch.setattr("ipu_train.features.cache.cache_folder", lambda: tmp_path / "cache")
    places = [
        ("ipu_train.features.cache.write_bytes", ipu_train.files.write_bytes, 2),
        ("ipu_train.features.cache.write_bytes", ipu_train.files.write_bytes, 6),
        ("ipu_train.training.trainer.Trainer._log", Trainer._log, 4),
        ("ipu_train.training.trainer.Trainer._log", Trainer._log, 7),
        ("ipu_train.workflows.publish.write_suspects", None, 0),
    ]
    for place, function, calls in places:
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(place, dying_after(calls, function))
            finetune()
    resumed = finetune()
    assert resumed.summary["candidates"] == unbroken.summary["candidates"]
    assert_all_close(resumed.keras_model().get_weights(), unbroken.keras_model().get_weights(), 0)


def dying_after(calls, function):
    made = []

    def call(*arguments):
        if len(made) == calls:
            raise SystemExit
        made.append(function(*arguments))

    return call


def test_changed_labels_take_no_features_and_new_images_only_their_own(cli, monkeypatch):
    write_tints([2, 0, 0], count=60, seed=5)
    options = {"config": "finetune", "dataset_path": "data", "image_size": SIDE, "device": "cpu"}
    command = flags(**options, effort="quick", group_column="none")
    cli.ok(*command)
    for number in range(0, 10, 2):
        shutil.move(f"data/a/{number}.png", "data/b")
    assert "extracting features" not in cli.ok(*command).err
    assert summary("runs/finetune-2")["candidates"][0]["weight"] == 1
    write_tints([2, 0, 0], count=3, folder="more", seed=6)
    shutil.copy("more/b/1.png", "data/b/new.png")
    assert cli.ok(*command).err.count("extracting features from 1 image.") == 1


@pytest.mark.slow
def test_suspects_cover_the_images_that_the_network_was_trained_on(cli):
    write_tints([7, 0, 12])
    moved = {f"{number}.png" for number in range(0, 16, 2)}
    for name in moved:
        shutil.move(f"data/a/{name}", "data/b")
    finetune(validation=False)
    rows = csv.DictReader(Path("run/suspect-labels.csv").read_text().splitlines())
    assert set() < {Path(row["path"]).name for row in rows} <= moved
    rows = csv.DictReader(Path("run/predictions.csv").read_text().splitlines())
    assert {Path(row["path"]).name for row in rows if row["label"] != row["predicted"]} == moved


def test_without_a_network_the_error_names_the_effort_that_needs_no_more(monkeypatch):
    def unreachable(*_):
        raise UnreachableError("Cannot download it.")

    write_tints([1, 0, 0], count=40)
    spec = replace(BUILT_IN["siglip2_base_multipool"], pretrained=unreachable)
    monkeypatch.setitem(BUILT_IN, "siglip2_base_multipool", spec)
    with pytest.raises(
        ipu_train.UserError, match="--effort quick does without siglip2_base_multipool"
    ):
        finetune()


@pytest.mark.slow
def test_a_student_learns_from_its_teacher_on_unlabelled_images_too(cli, monkeypatch):
    write_tints([12, 0, 0], count=40, folder="data/train")
    write_tints([12, 0, 0], count=20, folder="data/val", seed=1)
    write_tints([12, 0, 0], count=30, folder="new", seed=2)
    Path("data/test").mkdir()
    for path in [*Path("new").rglob("*.png"), Path("data/val/a/0.png")]:
        shutil.copy(path, f"data/test/{path.parent.parent.name}-{path.name}")
    Image.open("data/val/a/2.png").point(lambda x: x + 9).save("data/test/brightened.png")
    streams = []
    train = PortableRuntime.train

    def noting(self, stream, *arguments):
        assert self.objective.settings.label_smoothing == 0
        streams.append(stream.examples)
        train(self, stream, *arguments)

    monkeypatch.setattr(PortableRuntime, "train", noting)
    run = finetune(distill="mobilenetv3_large")
    (taught,) = streams
    assert len(taught) == 70 + 50
    numbers = [int(Path(taught.name(x)).stem.rpartition("-")[2]) for x in range(70)]
    assert taught.targets[:70].argmax(axis=1).tolist() == [number % 2 for number in numbers]
    assert "brightened" not in "".join(map(taught.name, range(len(taught))))
    assert run.keras_model().name == "mobilenetv3_large"
    assert (run.summary["tuning"]["chosen"], run.summary["validation_accuracy"]) == ("student", 1)


@pytest.mark.slow
@needs_keras_3
@pytest.mark.parametrize("output", ["model.onnx", "model.tflite", "saved"])
def test_a_blend_with_a_resizing_member_has_every_export(monkeypatch, output):
    write_tints([1, 1, 2])
    blend_all(monkeypatch)
    run = finetune()
    assert run.summary["tuning"]["chosen"] == "blend"
    assert run.export(output).exists()  # An export checks itself against the model.


@needs_keras_2
def test_the_whole_workflow_runs_in_a_pipeline_on_ipus(monkeypatch, device):
    write_tints([1, 1, 2])
    blend_all(monkeypatch)
    options = {"pipeline_stages": 2, "micro_batch_size": 4, "pipeline_validation_model": True}
    on_cpu = finetune("cpu", **options)
    on_ipu = finetune(**options, device=device)
    assert weights_of(on_ipu) == weights_of(on_cpu)
    assert weights_of(on_ipu)["resnet18"] > 0
    assert_all_close([on_ipu.predict(PIXELS)], [on_cpu.predict(PIXELS)], 1e-2)


def test_which_flags_choose_the_effort(cli):
    def options(*arguments):
        chosen = cli.options("--config=finetune", *arguments)
        return chosen["model-name"], chosen["effort"], chosen["tune-below"]

    assert options() == ("auto", "normal", 0.8)
    assert options("--effort=quick") == ("auto", "quick", 0)
    assert options("--effort=best", "--model-name=resnet18") == ("resnet18", "best", 1)
    assert options("--num-epochs=3") == options("--learning-rate=1e-5") == ("auto", None, 1)
    assert options("--num-epochs=3", "--tune-below=null") == ("auto", None, None)
    assert options("--init-from=null")[0] == "resnet18"
    cli("--config=quickstart", "--effort=best").refused("--config finetune")
    cli("--config=finetune", "--effort=normal", "--num-epochs=3").refused("leave out num-epochs")
