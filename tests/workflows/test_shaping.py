"""`finetune`'s choice of a shape for long images."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from ipu_train.runtime.cluster import Cluster
from ipu_train.training.resolve import architecture_for
from ipu_train.workflows import shaping
from tests.commands import flags, rewind, settings_of, summary
from tests.folders import load, save
from tests.hub_models import Network


def write_lines(count):
    """Stripes in two phases, which show at 4x64 and are the same grey at 16x16."""
    generator = np.random.default_rng(0)
    for number in range(count):
        stripes = 200 * ((np.arange(128) // 2 + number) % 2)
        pixels = np.uint8(stripes[:, None] + generator.uniform(0, 50, (8, 128, 3)))
        save(Image.fromarray(pixels), f"data/{'ab'[number % 2]}/{number}.png")


def stored_shape(run):
    return json.loads(Path(run, "run.json").read_text())["architecture"]["input_shape"][:2]


@pytest.mark.parametrize(("own", "shape"), [(0.9, (8, 128)), (0.79, (8, 128)), (0.7, None)])
def test_the_square_stays_only_if_it_is_clearly_better(cli, monkeypatch, own, shape):
    write_lines(2)
    settings = settings_of(dataset="folder", image_size=32, model_name="cifar_resnet8")
    merits = {(8, 128, 3): own, (32, 32, 3): 0.8}
    monkeypatch.setattr(shaping, "_merit", lambda *x: merits[x[2].input_shape])
    devices = SimpleNamespace(cluster=Cluster())
    usual = architecture_for(settings, "ab")
    assert shaping.chosen_shape(devices, settings, usual, load()) == shape


@pytest.mark.slow
def test_the_chosen_shape_is_kept_by_the_run_and_by_those_that_start_from_it(cli, monkeypatch):
    write_lines(40)
    name = Network("dinov2").save("tiny")
    options = {"config": "finetune", "dataset_path": "data", "model_name": name, "seed": 1}
    options.update(tune_below="null", num_epochs=2, checkpoint_output_dir="kept", precision="32.32")
    command = flags(**options, run_dir="run")
    assert "The images are long" in cli.ok(*command).err
    height, width = stored_shape("run")
    assert width > 4 * height
    monkeypatch.setattr(shaping, "_merit", None)
    assert "finished already" in cli.ok(*command).err
    scored = json.loads(cli.ok("evaluate", "run").out)
    assert scored["validation_accuracy"] == summary()["validation_accuracy"]
    rewind(summary()["weight_updates"] // 2)
    assert "Resuming" in cli.ok(*command).err
    options.update(init_from="run", checkpoint_output_dir=None, num_epochs=1)
    cli.ok(*flags(**options, run_dir="next"))
    assert stored_shape("run") == stored_shape("next") == [height, width]
