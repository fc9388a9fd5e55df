"""Evaluating, predicting with, exporting and starting from a trained run."""

import csv
import io
import json
import os
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ipu_train.compat import keras_api
from ipu_train.model.architecture import Architecture
from ipu_train.model.families import resnet
from ipu_train.model.weights import named_variables, read, write
from ipu_train.rewrites.classifier import flat_classifier, stock_classifier
from ipu_train.rewrites.folded import folded
from ipu_train.rewrites.stock import stock
from tests.commands import final_state, short_run, summary, write_pictures
from tests.forks import run_fork
from tests.support import assert_all_close

CLASSES = ["<img src=x onerror=alert(1)> $\\bad{$", '=1+1,"é"']
FOLDER = {
    "dataset": "folder",
    "dataset_path": "data",
    "validation": True,
    "recalibrate_batches": None,
}
SERVE = """
import json, sys, numpy as np, tensorflow as tf
from PIL import Image
model = tf.saved_model.load(sys.argv[1])
serve = model.signatures["serving_default"]
assert "BatchNorm" not in str([f.node_def for f in serve.graph.as_graph_def().library.function])
images = [tf.constant(np.float32(Image.open(path))[None]) for path in sys.argv[2:]]
print(json.dumps([serve(images=x)["probabilities"].numpy()[0].tolist() for x in images]))
"""


def rows(outcome):
    return list(csv.reader(io.StringIO(outcome.out)))


@pytest.mark.slow
def test_evaluate_predict_and_export_agree(cli):
    write_pictures(Path("data"), CLASSES)
    cli.train(**FOLDER)
    scores = json.loads(cli.ok("evaluate", "run", "--device=cpu").out)
    assert (scores["validation_accuracy"], scores["validation_examples"]) == (
        summary()["validation_accuracy"],
        4,
    )

    header, *predictions = rows(cli.ok("predict", "run", "data"))
    assert header == ["path", "label", "probability", "unfamiliar"]
    assert [label for _, label, *_ in predictions] == [CLASSES[0]] * 10 + [f"'{CLASSES[1]}"] * 10

    cli.ok("export", "run", "--output", "served")
    served = np.array(json.loads(run_fork(SERVE, "served", *(row[0] for row in predictions))))
    assert served.argmax(1).tolist() == [0] * 10 + [1] * 10
    assert served.max(1) == pytest.approx([float(row[2]) for row in predictions], abs=1e-4)
    cli("export", "run", "--output", "served").refused("exists already")

    write_pictures(Path("new"), CLASSES[:1], count=7, seed=1)
    scores = json.loads(cli.ok("evaluate", "run", "--device=cpu", "--dataset-path", "new").out)
    assert [x["examples"] for x in scores["per_class"].values()] == [7, 0]


def test_evaluate_finds_the_held_out_pictures_from_another_working_directory(cli, monkeypatch):
    write_pictures(Path("data"))
    cli.train(**FOLDER, num_epochs=1)
    monkeypatch.chdir("run")
    for naming in ((), ("--dataset-path", "../data")):
        scores = json.loads(cli.ok("evaluate", ".", "--device=cpu", *naming).out)
        assert scores["validation_examples"] == 4


@pytest.mark.slow_on_keras_3
def test_names_stay_text_in_the_report(cli):
    write_pictures(Path("data/train"), CLASSES)
    write_pictures(Path("data/val"), CLASSES[::-1], count=2)  # Mislabelled, to make mistakes.
    cli.train(**FOLDER, wandb_run_name="<script>")

    class Page(HTMLParser):
        tags, text = [], ""

        def handle_starttag(self, tag, attributes):
            self.tags.append((tag, dict(attributes)))

        def handle_data(self, data):
            self.text += data

    page = Page()
    page.feed(Path("run/report.html").read_text("utf-8"))
    images = [attributes for tag, attributes in page.tags if tag == "img"]
    assert len([x for x in images if x.get("src", "").startswith("data:image/jpeg")]) == 4
    assert all(set(x) <= {"src", "alt", "class", "loading"} for x in images)
    # The page's own two: its data, and its code.
    assert [x.get("id") for tag, x in page.tags if tag == "script"] == ["data", None]
    assert all(name in page.text for name in CLASSES)


def test_predict_converts_to_the_models_channels_and_names_bad_files(cli):
    cli.train()
    Image.new("RGBA", (50, 31), "red").save("@cmd.png")
    Path("bad.jpg").write_bytes(bytes(99))
    assert rows(cli.ok("predict", "run", "@cmd.png"))[1][0] == "'@cmd.png"
    failed = cli("predict", "run", "@cmd.png", "bad.jpg")
    failed.refused("bad.jpg")
    assert [row[0] for row in rows(failed)] == ["path", "'@cmd.png"]
    assert len(rows(cli.ok("predict", "run", ".", "--skip-unreadable"))) == 2
    cli("predict", "run", "absent.png").refused("absent.png")
    cli("predict", ".", "@cmd.png").refused("not a run directory")


def test_folding_batch_norm_changes_no_logit():
    architecture = Architecture(
        "resnet18", (16, 16, 3), "abc", {"name": "batch_norm"}, "imagenet", True
    )
    model, generator = stock(flat_classifier(architecture, seed=0)), np.random.default_rng(0)
    weights = read(named_variables(model))
    weights.update(
        {k: generator.uniform(0.5, 1.2, v.shape) for k, v in weights.items() if "_bn/" in k}
    )
    write(named_variables(model), weights)
    images = np.float32(generator.uniform(0, 255, (2, 16, 16, 3)))
    merged = folded(stock_classifier(architecture, weights))
    assert not [layer for layer in merged.layers if layer.name.endswith("_bn")]
    assert_all_close([merged(images)], [model(images)], 1e-4)


@pytest.mark.parametrize("source", ["", keras_api.MODEL_FILE, "checkpoints/update-00000006.npz"])
@pytest.mark.slow_on_keras_3
def test_init_from_keeps_the_head_for_the_same_classes(cli, source):
    cli.train(run_dir="source")
    assert (
        "its own last layer" in cli.train(init_from=f"source/{source}", learning_rate=0, seed=8).err
    )
    for name in ("weights/conv2d_0/kernel", "weights/dense/kernel"):
        assert (final_state()[name] == final_state("source")[name]).all()


def test_a_frozen_backbone_under_a_new_head(cli):
    write_pictures(Path("data"))
    cli.train(dataset="cifar10", synthetic_data="host", run_dir="source")
    assert "a new last layer" in cli.train(**FOLDER, init_from="source", freeze_backbone=True).err
    state, source = final_state(), final_state("source")
    kept = [
        name
        for name in state
        if name.startswith("weights/") and (state[name].shape == source[name].shape)
    ]
    assert len(kept) == 10
    assert all((state[name] == source[name]).all() for name in kept)
    assert json.loads(Path("run/run.json").read_text())["architecture"]["pixel_norm"] == "per_image"
    cli(*short_run(init_from="source", model_name="cifar_resnet8", run_dir="x")).refused(
        "holds a toy_model_bn, not a cifar_resnet8"
    )


@pytest.mark.parametrize("name", ["w.h5", "w.npz", "w.keras"])
def test_init_from_a_file_that_is_no_such_thing(cli, name):
    Path(name).write_text("text")
    cli(*short_run(init_from=name)).refused(name)


def test_a_checkpoint_is_never_unpickled(cli):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, ("unpickled",)

    np.savez("w.npz", header=np.array(MakesFolder(), object))
    cli(*short_run(init_from="w.npz")).refused("not a checkpoint")
    assert not Path("unpickled").exists()


def test_timms_names_and_layouts():
    kernel = np.arange(24).reshape(2, 3, 1, 4)
    weights = resnet.from_pytorch(
        {
            "layer2.0.downsample.0.weight": kernel,
            "layer4.1.bn2.running_var": np.ones(2),
            "bn1.num_batches_tracked": np.ones(()),
            "fc.weight": np.ones((5, 7)),
        },
        (),
    )
    assert list(weights) == [
        "conv3_block1_0_conv/kernel",
        "conv5_block2_2_bn/moving_variance",
        "predictions/kernel",
    ]
    assert weights["conv3_block1_0_conv/kernel"][0, 3, 2, 1] == kernel[1, 2, 0, 3]
    assert weights["predictions/kernel"].shape == (7, 5)
