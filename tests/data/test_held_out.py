"""A run knows its data by content, and what it held out stays held out."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ipu_train
from ipu_train.compat import keras_api
from ipu_train.data import holdout
from ipu_train.data.images import scanning
from ipu_train.data.lineage import Lineage
from ipu_train.digests import digest
from ipu_train.runs.directory import RunDirectory
from tests.commands import SHORT_RUN, final_state, short_run, summary, write_mnist, write_pictures
from tests.folders import labelled, load, photo, save, table, write
from tests.runs.test_runs import signal_at
from tests.support import assert_all_close

OWN = {"dataset": "folder", "dataset_path": "data", "validation": True, "num_epochs": 1}


def record(run="run"):
    return RunDirectory(Path(run)).read_record().examples


def held_out(run="run"):
    return set(record(run).validation.digests)


def evaluate(cli, *flags, run="run"):
    outcome = cli.ok("evaluate", run, "--device=cpu", *flags)
    return json.loads(outcome.out), outcome.err


def rename_all(root="data"):
    for number, path in enumerate(sorted(Path(root).rglob("*.png"), reverse=True)):
        path.rename(path.with_name(f"IMG_{number:03}.png"))


def test_other_images_are_another_run_and_moved_ones_the_same(cli):
    write_pictures(Path("data"))
    write_pictures(Path("other"), seed=1)
    cli.train(**OWN, run_dir=None)
    other = {**OWN, "dataset_path": "other"}
    assert "trained on other images" in cli.train(**other, run_dir=None).err
    cli(*short_run(**other, run_dir="runs/quickstart")).refused("20 of its 20 images are gone")
    shutil.rmtree("data")
    cli(*short_run(**OWN, run_dir=None)).refused("data is not a folder")
    os.rename("other", "data")
    rename_all()
    assert "runs/quickstart-2 is finished already" in cli.train(**OWN, run_dir=None).err


def test_files_of_a_public_data_set_are_known_by_content_too(cli):
    write_mnist(Path("data"))
    options = {"dataset": "mnist", "dataset_path": "data", "num_epochs": 1}
    cli.train(**options)
    path = Path("data/train-images-idx3-ubyte")
    path.write_bytes(path.read_bytes()[:-3] + b"new")
    cli(*short_run(**options)).refused("1 of its 50 images are gone", "image number 40")


@pytest.mark.parametrize("run_dir", [pytest.param("runs/quickstart", marks=pytest.mark.slow), None])
@pytest.mark.slow
def test_resuming_on_changed_images_is_refused_but_renamed_ones_do(cli, monkeypatch, run_dir):
    write_pictures(Path("data"))
    options = {**OWN, "num_epochs": 2, "run_dir": run_dir}
    cli.train(**{**options, "run_dir": "unbroken"})
    signal_at(monkeypatch, 2, signal.SIGTERM)
    cli(*short_run(**options))
    shutil.copytree("data", "original")
    write_pictures(Path("data"), count=5, seed=1)
    os.rename("data/red/9.png", "data/blue/moved.png")
    said = ("10 of its 20 images are gone", "10 are new, such as data/blue/0.png", "1 have another")
    cli(*short_run(**options)).refused(*said)
    rename_all("original")
    cli.train(**{**options, "dataset_path": "original"})
    assert_all_close(final_state("runs/quickstart"), final_state("unbroken"), 0)


def test_evaluate_scores_the_same_images_after_renaming_moving_and_adding(cli, monkeypatch):
    write_pictures(Path("data"))
    cli.train(**OWN)
    scored = []
    expected, _ = evaluate(cli)
    assert expected["validation_accuracy"] == summary()["validation_accuracy"]
    rename_all()
    os.rename("data", "moved")
    write_pictures(Path("moved"), count=2, seed=1)
    monkeypatch.setattr(
        "ipu_train.training.scoring.evaluate", lambda *a, **_: scored.extend(a[3].digests)
    )
    assert "4 files: new since" in evaluate(cli, "--dataset-path=moved", "--seed=3")[1]
    assert set(scored) == held_out()


@pytest.mark.parametrize(
    "source",
    [
        "first",
        *(
            pytest.param(f"{x}/update-00000003.npz", marks=pytest.mark.slow)
            for x in ("first/checkpoints", "kept")
        ),
    ],
)
@pytest.mark.slow
def test_init_from_inherits_the_split_through_any_change(cli, source):
    write_pictures(Path("data"))
    cli.train(**OWN, run_dir="first", checkpoint_output_dir="kept")
    rename_all()
    write_pictures(Path("data"), seed=1)
    cli.train(**OWN, init_from=source, seed=8, validation_share=0.25)
    assert held_out("first") < held_out()
    assert not held_out() & set(record("first").train.digests)
    assert (summary()["validation_examples"], summary()["validation_overlap"]) == (10, 0)


@pytest.mark.slow_on_keras_3
def test_what_any_earlier_stage_trained_on_is_not_scored(cli):
    write_pictures(Path("first"))
    write_pictures(Path("data/train"), seed=1)
    shutil.copytree("first", "data/val")
    cli.train(**{**OWN, "dataset_path": "first"}, run_dir="a")
    cli.train(**{**OWN, "dataset_path": "data/train"}, init_from="a", run_dir="b")
    assert "16 files: not scored" in cli.train(**OWN, init_from="b").err
    assert (held_out(), summary()["validation_overlap"]) == (held_out("a"), 0)
    assert evaluate(cli)[0]["validation_examples"] == 4


@pytest.mark.slow
def test_copies_of_validation_images_are_not_trained_on_and_the_run_resumes(cli):
    write_pictures(Path("data/train"))
    write_pictures(Path("data/val"), count=2, seed=1)
    shutil.copy("data/train/red/1.png", "data/val/red/copy.png")
    Image.open("data/train/blue/2.png").save("data/val/red/converted.bmp")
    log, said = cli.train(**OWN).err, "2 files: kept out of training, as copies of validation"
    assert "1 image has copies with different labels" in log
    assert said in log
    assert said in Path("run/report.html").read_text()
    scores, _ = evaluate(cli)
    assert scores["validation_overlap"] == summary()["validation_overlap"] == 0
    assert (scores["validation_examples"], len(record().train.labels)) == (6, 18)
    assert "18 images" in cli.train(**{**OWN, "num_epochs": 2}).err
    Path("data/train/red/1.png").unlink()
    Path("data/train/blue/2.png").unlink()
    cli("evaluate", "run", "--dataset-path=data/train").refused("can be scored")


def test_a_run_whose_images_are_grouped_anew_is_another_run(cli):
    paths = write("data/{a,b}/{0,1,2,3,4,5,6,7,8,9}.png")
    cli.train(**OWN)
    rows = (f"{path[5:]},{number % 10 // 5}" for number, path in enumerate(paths))
    table(" / ".join(["file,patient", *rows]))
    cli(*short_run(**OWN)).refused("in one group now")


def test_a_table_run_is_evaluated_from_elsewhere_but_its_table_is_not_lent(cli, monkeypatch):
    names = [Path(x).name for x in write("data/{a,b}{0,1,2,3,4,5,6,7,8,9}.png", "new/{a,b}0.png")]
    Path("mine.csv").write_text("".join(f"{x},{x[0]}\n" for x in names[:20]))
    cli.train(**OWN, labels="mine.csv")
    monkeypatch.chdir("run")
    assert evaluate(cli, run=".")[0]["validation_examples"] == 4
    cli("evaluate", ".", "--dataset-path=../new").refused("--labels")


def test_random_folders_are_split_by_content_alone_with_copies_together(cli):
    for seed in range(15):
        generator, root = np.random.default_rng(seed), Path(str(seed))
        originals = write(*(root / "abc"[n % 3] / f"{n}.png" for n in range(30)))
        for number, path in enumerate(generator.choice(originals, 12)):
            Image.open(path).save(root / generator.choice(list("abc")) / f"copy{number}.bmp")
        sides = []
        for _ in range(2):
            data = holdout.hold_out(load(root), 0.3)
            assert not data.validation.are_among(data.train.all_digests).any()
            sizes = np.bincount(np.r_[data.train.labels, data.validation.labels])
            assert np.abs(np.bincount(data.validation.labels) - 0.3 * sizes).max() <= 1.5
            sides.append(sorted(data.validation.digests))
            rename_all(root)
        assert sides[0] == sides[1]


def test_flat_images_whose_neighbours_all_tie_show_no_subjects(cli):
    for root in map(str, range(30)):
        write(f"{root}/{{a,b,c}}/IMG_{{0,1,2,3,4,5,6,7,8,9}}.png")
        write(*(f"{root}/{'abc'[n % 3]}/other{n}.png" for n in range(12)))
        assert not holdout.hold_out(load(root), 0.3).provenance.notes


def test_an_unchanged_folder_is_not_read_again(cli, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    first, *_ = write("data/{a,b}/{1,2,3}.png")
    time.sleep(0.05)
    before, read, decode = load().fingerprint(), [], scanning.read_image
    monkeypatch.setattr(
        scanning, "read_image", lambda *a, **k: read.append(a[0]) or decode(*a, **k)
    )
    os.rename("data", "moved")
    assert (load("moved").fingerprint(), read) == (before, [])
    os.rename("moved", "data")
    status = os.stat(first)
    write(first)
    os.utime(first, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert (load().fingerprint() != before, read) == (True, [first])
    (cached,) = Path("cache").rglob("*.npz")
    cached.write_bytes(cached.read_bytes()[:99])
    assert len(load().train) == 6


def test_an_image_that_changes_under_a_run_is_named(cli, monkeypatch):
    write_pictures(Path("data"))
    monkeypatch.setattr("ipu_train.data.images.store.MAX_CACHE_BYTES", 0)
    monkeypatch.setattr(
        "ipu_train.training.timetable.Timetable.report_period",
        lambda *_: write_pictures(Path("data"), seed=1) or 1,
    )
    outcome = cli(*short_run(**OWN))
    assert (outcome.status, ".png has changed since" in outcome.err) == (1, True)


@pytest.mark.slow_on_keras_3
@pytest.mark.parametrize("name", [keras_api.MODEL_FILE, "checkpoints/update-00000003.npz"])
def test_overlap_is_unknown_for_weights_without_their_run(cli, name):
    write_pictures(Path("data/train"))
    write_pictures(Path("data/val"), seed=1)
    cli.train(**{**OWN, "dataset_path": "data/val"}, run_dir="first")
    copy, warning = shutil.copy(Path("first", name), "."), "It is unknown which images"
    shutil.rmtree("first")
    logs = [cli.train(**OWN, init_from=copy).err, Path("run/report.html").read_text()]
    scores, log = evaluate(cli)
    logs += [log, cli.train(**OWN, init_from="run", run_dir="third").err]
    assert all(warning in x for x in logs)
    assert [x["validation_overlap"] for x in (summary(), scores, summary("third"))] == [None] * 3


@pytest.mark.parametrize("folder", ["data", "data/val"])
@pytest.mark.slow_on_keras_3
def test_evaluate_counts_the_validation_images_that_are_gone(cli, folder):
    write_pictures(Path("other"), seed=2)
    write_pictures(Path(folder), count=10 if folder == "data" else 2)
    if folder != "data":
        write_pictures(Path("data/train"), seed=1)
    cli.train(**OWN)
    assert "missing" not in evaluate(cli, "--dataset-path=other")[1]
    paths = [x for x in Path(folder).rglob("*.png") if digest([x.read_bytes()]) in held_out()]
    paths[0].unlink()
    assert "1 of the run's 4 validation images are missing" in evaluate(cli)[1]
    for path in paths[1:]:
        Image.open(path).rotate(180).save(path)
    assert "4 of the run's 4 validation images are missing" in evaluate(cli)[1]


@pytest.mark.parametrize("changes", [{"dataset_path": "other"}, {"validation_share": 0.1}])
@pytest.mark.slow
def test_another_runs_data_record_is_refused(cli, changes):
    write_pictures(Path("data"))
    write_pictures(Path("other"), seed=1)
    cli.train(**OWN)
    cli.train(**{**OWN, **changes}, run_dir="second")
    shutil.copy("second/data-record.npz", "run")
    said = "run/data-record.npz is another run's"
    cli("evaluate", "run").refused(said)
    cli(*short_run(**{**OWN, "num_epochs": 2})).refused(said)
    cli(*short_run(**OWN, init_from="run", run_dir="third")).refused(said)


@pytest.mark.parametrize(
    "source", ["first", pytest.param(f"first/{keras_api.MODEL_FILE}", marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_other_starting_weights_under_the_same_name_are_another_run(cli, source):
    options = {"num_epochs": 1, "init_from": source, "run_dir": None}
    cli.train(num_epochs=1, run_dir="first")
    cli.train(**options)
    assert "finished already" in cli.train(**options).err
    shutil.rmtree("first")
    assert "finished already" in cli.train(**options).err
    cli.train(num_epochs=1, run_dir="first", seed=8)
    for changes in ({"run_dir": "runs/quickstart"}, {"num_epochs": 2}):
        cli(*short_run(**{**options, **changes})).refused(f"{source} holds other weights")
    assert "began with other weights" in cli.train(**options).err
    assert "runs/quickstart-2 is finished already" in cli.train(**options).err


def test_checkpoints_are_scored_on_their_own_split_whatever_is_grouped_since(cli):
    paths = write("data/{a,b}/{0,1,2,3,4,5,6,7,8,9}.png")
    cli.train(**OWN)
    table(" / ".join(["file,patient", *(f"{x[5:]},{n % 10 // 5}" for n, x in enumerate(paths))]))
    cli.train(**OWN, training=False, checkpoint_input_dir="run", run_dir="scores")
    assert held_out("scores") == held_out()


def test_a_run_with_a_programs_labels_may_be_moved(cli):
    rows = [{"path": x[5:], "label": x[5]} for x in write("data/{a,b}{0,1,2,3,4,5,6,7,8,9}.png")]
    ipu_train.train(**{**SHORT_RUN, **OWN, "labels": rows})
    os.rename("run", "moved")
    assert evaluate(cli, run="moved")[0]["validation_examples"] == 4
    assert "finished already" in cli.ok("--config=moved/config.yml", "--run-dir=moved").err


def test_resized_copies_of_what_the_weights_saw_are_not_scored_under_other_class_names():
    for seed in range(20):
        save(photo(seed), f"first/{'ab'[seed % 2]}/{seed}.png")
    lineage = Lineage().after(holdout.hold_out(load("first"), 0))
    for seed in range(40):
        save(photo(seed).resize((50, 44)), f"data/{['cat', 'dog'][seed % 2]}/{seed}.jpg")
    scored = labelled(holdout.hold_out(load(), 0.2, lineage))[1]
    assert (len(scored), min(int(Path(x).stem) for x in scored) >= 20) == (8, True)


def test_the_next_run_on_a_folder_keeps_each_known_images_side(cli):
    write_pictures(Path("data"), count=20)
    cli.train(**OWN, run_dir=None)
    first = record("runs/quickstart")
    for number in range(5):
        os.rename(f"data/red/{number}.png", f"data/blue/moved{number}.png")
    write_pictures(Path("new"), seed=2)
    for path in Path("new").glob("*/*"):
        path.rename(Path("data", path.parent.name, f"new{path.name}"))
    cli.ok("inspect", "data", "--output=next.csv")
    assert "held out as in the last run" in cli.train(**OWN, run_dir=None).err
    second = record("runs/quickstart-2")
    assert set(first.train.digests) < set(second.train.digests)
    assert set(first.validation.digests) < set(second.validation.digests)
    assert len(second.validation) == 12
    assert set(load(labels="next.csv").validation.digests) == set(second.validation.digests)
    assert len(
        set(holdout.hold_out(load(), 0.2).validation.digests) - held_out("runs/quickstart-2")
    )


def test_without_validation_every_image_trains(cli):
    write_pictures(Path("data"))
    assert "Training: 20 images" in cli.train(**{**OWN, "validation": False}).err
    assert (len(record().train), len(record().validation)) == (20, 0)
    cli("evaluate", "run").refused("can be scored")
    cli(*short_run(**{**OWN, "num_epochs": 2})).refused(
        "no validation images", "--validation false"
    )


def test_what_qualifies_a_score_is_in_the_summary_the_report_and_evaluate(cli):
    write_pictures(Path("data"), ("a", "b"))
    write("data/c/patient1/{1,2,3}.png")
    cli.train(**OWN)
    said = "1 class has no score"
    assert said in summary()["warnings"][0]
    assert said in Path("run/report.html").read_text()
    assert said in evaluate(cli)[0]["warnings"][0]
