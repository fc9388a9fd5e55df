"""`ipu_train.train`, `load_run` and `Run`."""

import contextlib
import functools
import gc
import json
import os
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import ipu_train
from ipu_train.logs import logging_to_stderr
from ipu_train.training.trainer import Trainer
from tests import own_models
from tests.commands import SHORT_RUN, events, final_state, summary, write_pictures
from tests.support import assert_all_close


def train(**changes):
    options = {**SHORT_RUN, "num_epochs": 1, **changes}
    return ipu_train.train(**{key: x for key, x in options.items() if x is not None})


def test_a_run_from_python_is_the_commands_and_leaves_the_next_one_alone(cli):
    run = train(optimizer_params={"momentum": 0.5}, run_dir=Path("first"))
    train(precision="16.16", model_name="toy_model", seed=1, run_dir="between")
    cli.train(optimizer_params={"momentum": 0.5}, num_epochs=1)
    assert_all_close(final_state("first"), final_state(), 0)
    assert (run.path, run.summary, run.metrics) == (
        Path("first"),
        summary("first"),
        events("first"),
    )
    assert run.classes == summary()["classes"]


def test_a_stored_run_predicts_scores_and_gives_its_model(cli):
    for part, count in (("train", 10), ("val", 2), ("test", 3)):
        write_pictures(Path("data", part), count=count, seed=count)
    train(dataset="folder", dataset_path=Path("data"), validation=True)
    run, paths = ipu_train.load_run("run"), sorted(Path("data/test").glob("*/*"))
    probabilities = run.predict(paths)
    assert probabilities.shape == (6, 2)
    for same in ("data/test", [np.asarray(Image.open(x)) for x in paths], map(Image.open, paths)):
        assert_all_close([run.predict(same)], [probabilities], 1e-6)

    scores = run.evaluate(split="test", device="cpu")
    assert scores["validation_accuracy"] == np.mean(probabilities.argmax(1) == [0, 0, 0, 1, 1, 1])
    assert scores == json.loads(cli.ok("evaluate", "run", "--split=test", "--device=cpu").out)
    assert run.evaluate(device="cpu")["validation_examples"] == 4

    flat = np.full((1, 12, 12, 3), (200, 30, 90), np.float32)
    assert_all_close([tf.nn.softmax(run.keras_model()(flat))], [run.predict(flat)])


def test_functions_that_build_other_models_get_other_directories(cli):
    for rate in (0.1, 0.2, 0.1):
        run = train(model_name=functools.partial(own_models.small, dropout=rate), run_dir=None)
    assert sorted(os.listdir("runs")) == ["quickstart", "quickstart-2"]
    assert run.path == Path("runs/quickstart")
    assert ipu_train.load_run(run.path).predict(np.zeros((9, 9), np.uint8)).shape == (1, 10)


def test_tensorflow_does_not_warn_that_each_run_traces_its_own_functions(monkeypatch):
    records = []
    monkeypatch.setattr(tf.get_logger(), "callHandlers", records.append)
    cases = (
        (logging_to_stderr, lambda: lambda: 1, 0),
        (contextlib.nullcontext, lambda: lambda: 2, 1),
    )
    for context, make_function, warnings in cases:
        with context():
            for _ in range(5):
                tf.function(make_function(), autograph=False)()
        assert len(records) == warnings


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda: ipu_train.train("quickstart", lr=0.1), "learning-rate"),
        (lambda: ipu_train.train("quickstart", num_epochs=0), "num-epochs cannot be"),
        (lambda: ipu_train.train("quikstart"), "quickstart"),
        (lambda: train(model_name=own_models.small((4, 4, 1), 2)), "not a model"),
        (lambda: ipu_train.load_run("."), "not a run directory"),
    ],
)
def test_mistakes_raise_user_error(cli, call, phrase):
    with pytest.raises(ipu_train.UserError, match=phrase):
        call()
    assert not os.listdir()


@pytest.mark.slow_on_keras_3
def test_a_finished_run_leaves_no_graph_in_memory(cli):
    def graphs_after_a_run(name):
        run = train(run_dir=name, num_epochs=1, validation=True)
        run.evaluate()
        image = np.zeros((9, 9), np.uint8)
        for method in (run.predict, run.embed, run.explain):
            method(image)
        del run, method
        gc.collect()
        return sum(issubclass(type(x), tf.Graph) for x in gc.get_objects())

    assert graphs_after_a_run("first") >= graphs_after_a_run("second")


def test_a_collection_between_updates_leaves_the_decoder_of_a_folder_alive(cli, monkeypatch):
    count = Trainer._count
    monkeypatch.setattr(Trainer, "_count", lambda *given: (gc.collect(), count(*given)))
    write_pictures(Path("photos"))
    # More than the input pipeline can have read ahead.
    run = train(dataset="folder", dataset_path="photos", weight_updates_per_epoch=12)
    assert run.summary["weight_updates"] == 12
