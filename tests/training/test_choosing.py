"""Test images choose no checkpoint and no stop."""

import json
from pathlib import Path

import pytest

import ipu_train
from ipu_train.training.build import Job
from tests.commands import SHORT_RUN, short_run, summary, write_mnist, write_pictures
from tests.subjects import write_subjects

OWN = {"dataset": "folder", "dataset_path": "data", "validation": True, "cpu_kernels": "tensorflow"}
OWN.update(model_name="toy_model", weight_updates_per_epoch=1, num_epochs=3)
BEST_ON_TEST = ("evaluate", "run", "--device=cpu", "--checkpoint=best", "--split=test")


@pytest.fixture
def train_and_test(cli):
    """The test labels are the wrong way round, so those images would choose the first epoch."""
    write_pictures(Path("data/train"))
    write_pictures(Path("data/test"), ["red", "blue"], count=3, seed=1)


def test_with_test_images_alone_the_best_checkpoint_is_the_last(cli, train_and_test):
    cli.train(**OWN)
    assert summary()["best_epoch"] == 3
    scores = json.loads(cli.ok(*BEST_ON_TEST).out)
    assert scores["validation_loss"] == pytest.approx(summary()["validation_loss"], 1e-6)
    cli(*short_run(**{**OWN, "num_epochs": 4}, patience=1)).refused("must not go by the test")


def test_patience_goes_by_training_images_that_are_set_aside(cli, train_and_test, monkeypatch):
    evaluate, chosen, trained = Job.evaluate, set(), set()

    def note_and_evaluate(job, weights, task, split=None):
        trained.update(map(job.plan.stream.examples.name, range(len(job.plan.stream.examples))))
        chosen.update(map(split.name, range(len(split))) if split else ())
        return evaluate(job, weights, task, split)

    monkeypatch.setattr(Job, "evaluate", note_and_evaluate)
    cli.train(**OWN, patience=1)
    assert (len(chosen), len(trained)) == (4, 16)
    assert chosen | trained == set(map(str, Path("data/train").rglob("*.png")))
    assert json.loads(cli.ok(*BEST_ON_TEST).out)["validation_examples"] == 6


def test_a_test_set_that_chose_the_checkpoint_gives_it_no_test_score(cli):
    write_mnist(Path("data"))
    cli.train(**{**OWN, "dataset": "mnist", "num_epochs": 1})
    cli(*BEST_ON_TEST).refused("chose this model", "Leave --split test out")
    cli.ok(*BEST_ON_TEST[:-1])


def test_a_chosen_checkpoint_is_not_tested_on_the_subjects_that_chose_it(cli):
    splits = 4 * [["val", "test"]] + 4 * [["test"] * 2] + 16 * [["train"] * 2]
    write_subjects(lambda s, v: f"{splits[s][v % 2]}/{'ab'[s % 2]}/p{s}_{v}.png")
    cli.train(**{**OWN, "num_epochs": 1})
    assert json.loads(cli.ok(*BEST_ON_TEST).out)["validation_examples"] == 16
    final = cli.ok("evaluate", "run", "--device=cpu", "--split=test")
    assert json.loads(final.out)["validation_examples"] == 24


def test_labels_from_a_program_are_stored_with_the_run(cli):
    write_pictures(Path("data"))
    paths = sorted(Path("data").rglob("*.png"))
    rows = [{"path": x.relative_to("data"), "label": f"is {x.parent.name}"} for x in paths]
    options = {**SHORT_RUN, **OWN, "num_epochs": 1, "labels": rows}
    run = ipu_train.train(options.pop("config"), **options)
    assert list(run.evaluate(device="cpu")["per_class"]) == ["is blue", "is red"]
    assert "finished already" in cli.ok("--config=run/config.yml", "--run-dir=run").err
