import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ipu_train
from ipu_train.compat import keras

SIDE = 32
#: Names that are markup, a formula and a quoted cell. The first sorts first.
DEFECT, GOOD = '<img src=x onerror="document.title=1">', "=good, é"


def spotter(input_shape, num_classes):
    """A network that has features for bright spots, and for each colour."""
    images = keras.Input(input_shape)
    x = keras.layers.Rescaling(1 / 64, -2)(images)
    x = keras.layers.Conv2D(12, 3, padding="same", activation="relu", name="filters")(x)
    x = keras.layers.GlobalMaxPooling2D()(keras.layers.MaxPooling2D()(x))
    model = keras.Model(images, keras.layers.Dense(num_classes, name="head")(x))
    kernel = np.random.default_rng(0).normal(0, 0.1, (3, 3, 3, 12))
    kernel[..., :3] = np.eye(3) / 9
    model.get_layer("filters").set_weights([kernel, np.ones(12)])
    return model


def part(rng, brightness=0):
    """A greenish plate, and the corner of its spot."""
    pixels = rng.normal((90, 130, 100), 8, (SIDE, SIDE, 3))
    top, left = rng.integers(1, SIDE - 5, 2).tolist()
    pixels[top : top + 4, left : left + 4] += brightness
    return np.uint8(pixels.clip(0, 255)), (top, left)


def finetune_parts(folder, run_dir, **options):
    usual = {"model_name": spotter, "image_size": SIDE, "tune_below": 0, "seed": 1}
    usual.update(init_from=None)
    usual.update(device="cpu", precision="32.32", group_column="none", dataset_path=folder)
    return ipu_train.train("finetune", **{**usual, **options}, run_dir=run_dir)


@pytest.fixture(scope="session")
def factory(tmp_path_factory):
    """A run on parts, of which some have a spot, a few a wrong label, and some no label."""
    folder = tmp_path_factory.mktemp("factory") / "parts"
    rng = np.random.default_rng(0)
    rows = []
    for number in range(340):
        is_defect = number % 2
        brightness = 100 if number % 40 == 1 else is_defect * rng.uniform(8, 60)
        name = f"{rng.integers(1 << 40):x}{'<b>' * (number == 1)}.png"
        folder.mkdir(exist_ok=True)
        Image.fromarray(part(rng, brightness)[0]).save(folder / name)
        if number < 320:
            rows.append({"path": name, "label": DEFECT if is_defect and number % 40 != 1 else GOOD})
    table = Path(folder.parent, "labels.json")
    table.write_text(json.dumps(rows))
    return finetune_parts(folder, folder.parent / "run", labels=table)
