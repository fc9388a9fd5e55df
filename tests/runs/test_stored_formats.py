"""Runs that earlier releases stored, on either stack, still open whole."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ipu_train.digests import digest
from ipu_train.model.starting.reading import read_run
from ipu_train.runs.directory import RunDirectory
from tests.commands import events, final_state, summary, write_pictures
from tests.support import ROOT, assert_all_close

STORED = sorted((ROOT / "tests" / "stored").glob("format*"))
for_each = pytest.mark.parametrize("stored", STORED, ids=lambda x: x.name)
FORMAT_1_FOLDER = ROOT / "tests" / "stored" / "format1_folder"
RESUME = ("--config", "run/config.yml", "--run-dir", "run")


@for_each
def test_its_model_has_the_stored_weights_and_score(cli, stored):
    shutil.copytree(stored, "run")
    with np.load("run/checkpoints/update-00000006.npz") as archive:
        expected = {x[len("weights/") :]: archive[x] for x in archive if x.startswith("weights/")}
    assert_all_close(read_run(RunDirectory(Path("run")))[1], expected, 0)
    scores = json.loads(cli.ok("evaluate", "run", "--device=cpu").out)
    assert scores["validation_accuracy"] == pytest.approx(
        summary()["validation_accuracy"], abs=0.002
    )
    assert "finished already" in cli.ok("--config", "run/config.yml", "--run-dir", "run").err


@for_each
def test_it_resumes_to_the_stored_end(cli, stored):
    shutil.copytree(stored, "run")
    for name in ("summary.json", "checkpoints/update-00000006.npz"):
        Path("run", name).unlink()
    assert "from update 3" in cli.ok("--config", "run/config.yml", "--run-dir", "run").err
    assert_all_close(final_state(), final_state(stored), 1e-4)
    assert events()[0] == events(stored)[0]


@for_each
def test_a_later_format_is_refused_by_name(cli, stored):
    shutil.copytree(stored, "run")
    Path("run/run.json").write_text('{"format_version": 999}')
    cli("evaluate", "run").refused("format version 999", "Upgrade")


def held_out_by_format_1():
    """As its release chose them: the first two of each class, by a hash of the seed and name."""
    names = [f"{x.parent.name}/{x.name}" for x in Path("run/images").glob("*/*")]
    names.sort(key=lambda name: hashlib.sha256(f"7/{name}".encode()).digest())
    chosen = [y for x in ("blue", "red") for y in [n for n in names if n.startswith(x)][:2]]
    return {digest([Path("run/images", name).read_bytes()]) for name in chosen}


@pytest.mark.slow_on_keras_3
def test_format_1_keeps_its_split_when_extended_or_started_from(cli):
    shutil.copytree(FORMAT_1_FOLDER, "run")
    expected = held_out_by_format_1()
    Image.new("RGB", (9, 9)).save("run/images/red/not read then.ppm")
    cli.ok("--config", "run/config.yml", "--init-from=run", "--seed=1", "--run-dir=second")
    cli.ok(*RESUME, "--num-epochs=3")
    assert "from update 9" in cli.ok(*RESUME, "--num-epochs=4").err
    for run in ("run", "second"):
        record = RunDirectory(Path(run)).read_record().examples
        assert set(record.validation.digests.tolist()) == expected
    assert summary("run/earlier/1") == summary(FORMAT_1_FOLDER)


def test_format_1_does_not_lend_its_score_to_other_images(cli):
    shutil.copytree(FORMAT_1_FOLDER, "run")
    manifest = json.loads(Path("run/run.json").read_text())
    manifest["data_folder"] = str(Path("run/images").resolve())
    Path("run/run.json").write_text(json.dumps(manifest))
    write_pictures(Path("other"), seed=5)
    cli(*RESUME, "--dataset-path=other").refused("20 of its 20 images are gone")
    Path("run/images/red/0.png").unlink()
    cli(*RESUME).refused("it had 16 training images")
    cli("evaluate", "run").refused("have changed")


def test_a_record_is_checked_by_the_fingerprint_where_the_run_has_no_checksum(cli):
    shutil.copytree(ROOT / "tests" / "stored" / "format2_keras2", "run")
    path = Path("run/data-record.npz")
    with np.load(path) as stored:
        arrays = {name: x[1:] if name.startswith("train/") else x for name, x in stored.items()}
    np.savez(path, **arrays)
    cli("evaluate", "run").refused(f"{path} is another run's")


@pytest.mark.parametrize("title", ["test", "fold"])
def test_format_2_keeps_its_split_where_the_folder_is_now_read_otherwise_or_refused(cli, title):
    stored = ROOT / "tests" / "stored" / "format2_keras3"
    shutil.copytree(stored, "run")
    rows = [f"{x.parent.name}/{x.name},{int(x.stem < '5')}" for x in Path("run/images").glob("*/*")]
    Path("run/images/meta.csv").write_text("\n".join([f"file,{title}", *rows]))
    scores = json.loads(cli.ok("evaluate", "run", "--device=cpu").out)
    assert scores["validation_examples"] == summary(stored)["validation_examples"]
    assert scores["validation_accuracy"] == summary(stored)["validation_accuracy"]
    for name in ("summary.json", "checkpoints/update-00000006.npz"):
        Path("run", name).unlink()
    assert "from update 3" in cli.ok(*RESUME).err
    assert_all_close(final_state(), final_state(stored), 1e-4)
    if title == "test":
        Image.new("RGB", (9, 9)).save("run/images/red/new.png")
        Path("run/images/meta.csv").write_text("\n".join(["file,test", *rows, "red/new.png,0"]))
        cli(*RESUME).refused("1 are new")


def test_format_3_keeps_its_classes_where_an_export_now_gives_others(cli):
    stored = ROOT / "tests" / "stored" / "format3_keras3"
    shutil.copytree(stored, "run")
    paths = sorted(x.relative_to("run/images").as_posix() for x in Path("run/images").glob("*/*"))
    coco = {
        "images": [{"id": n, "file_name": path} for n, path in enumerate(paths)],
        "annotations": [{"id": n, "image_id": n, "category_id": n % 2} for n in range(len(paths))],
        "categories": [{"id": 0, "name": "deer"}, {"id": 1, "name": "fox"}],
    }
    Path("run/images/instances.json").write_text(json.dumps(coco))
    assert "2 classes: deer, fox" in cli.ok("inspect", "run/images").out
    for name in ("summary.json", "checkpoints/update-00000006.npz"):
        Path("run", name).unlink()
    assert "from update 3" in cli.ok(*RESUME).err
    assert_all_close(final_state(), final_state(stored), 1e-4)
    scores = json.loads(cli.ok("evaluate", "run", "--device=cpu").out)
    assert scores["validation_accuracy"] == summary(stored)["validation_accuracy"]
    os.rename("run/images/red/0.png", "run/images/blue/moved.png")
    Path("run/images/instances.json").unlink()
    cli(*RESUME).refused("1 have another label")


def test_format_3_keeps_a_split_that_cuts_subjects_and_says_so(cli):
    shutil.copytree(ROOT / "tests" / "stored" / "format3_keras3", "run")
    assert "too high" not in cli.ok(*RESUME).err
    rows = [f"{x.parent.name}/{x.name},{int(x.stem) // 5}" for x in Path("run/images").glob("*/*")]
    Path("run/images/meta.csv").write_text("\n".join(["file,patient", *rows]))
    log = cli.ok(*RESUME).err
    assert "finished already" in log
    assert "may be too high. A new --run-dir" in log


@pytest.mark.parametrize(
    ("task", "scores"),
    [("regression", ["mae", "coverage"]), ("multi-label", ["mean_average_precision", "f1"])],
)
def test_a_run_of_another_task_keeps_its_scores_and_its_calibration(cli, task, scores):
    shutil.copytree(ROOT / "tests" / "stored" / "tasks" / task, "run")
    found = json.loads(cli.ok("evaluate", "run", "--device=cpu").out)
    for key in (f"validation_{name}" for name in scores):
        assert found[key] == pytest.approx(summary()[key], rel=1e-4)
    assert not read_run(RunDirectory(Path("run")))[0].task.lacks_calibration
