"""Tiny stand-ins for the published networks that `finetune` tries, and images that part them."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

import ipu_train
from ipu_train.compat import keras
from ipu_train.model.families import BUILT_IN
from ipu_train.model.families.published import HEAD, in_colour
from ipu_train.model.spec import PublishedWeights
from ipu_train.workflows import distill, stages

SIDE = 8
RED, GREEN, BLUE = range(3)
# The one channel that each network's published weights see.
SEEN = {
    "dinov2_small_multipool": RED,
    "siglip2_base_multipool": GREEN,
    "resnet18": RED,
    "mobilenetv3_large": RED,
}


def _build(factory, images, num_classes):
    x = factory.conv(images, "mix_conv", 4, 1)
    x = factory.relu(factory.norm(x, "mix_bn"), "mix_relu")
    x = factory.layer(keras.layers.GlobalAveragePooling2D, "pool")(x)
    return factory.dense(x, HEAD, num_classes)


def _preprocess(images):
    return keras.layers.Rescaling(1 / 64, -2.0, name="rescale", dtype="float32")(in_colour(images))


def _published(name):
    kernel = np.zeros((1, 1, 3, 4), np.float32)
    kernel[0, 0, SEEN[name]] = [1, -1, 0.5, -0.5]
    norm = {"gamma": 1, "beta": 0.5, "moving_mean": 0, "moving_variance": 1}
    weights = {f"mix_bn/{key}": np.full(4, x, np.float32) for key, x in norm.items()}
    version = {"source": name, "revision": "0" * 40, "digest": name}
    found = PublishedWeights(name, {"mix_conv/kernel": kernel, **weights}, version=version)
    return lambda *_: found


def install(monkeypatch):
    for name in SEEN:
        changes = {"build": _build, "head": HEAD, "preprocess": _preprocess, "size_step": 1}
        spec = replace(BUILT_IN[name], pretrained=_published(name), **changes)
        monkeypatch.setitem(BUILT_IN, name, spec)
    first, second, network = stages.EFFORTS["normal"]
    small = first, replace(second, least_side=0), replace(network, scale=0.5, least_side=0)
    monkeypatch.setitem(stages.EFFORTS, "normal", small)
    monkeypatch.setattr("ipu_train.workflows.inner_runs.automatic_epochs", lambda _: 6)
    for module in (stages, distill):
        monkeypatch.setitem(module._RECIPE, "learning-rate", 0.1)
    monkeypatch.setattr("ipu_train.workflows.distill._LEAST_IMAGES", 120)


def write_tints(gaps, count=160, folder="data", seed=0):
    """Two classes, whose means in each channel lie `gaps` standard deviations apart."""
    generator = np.random.default_rng(seed)
    for number in range(count):
        colour = 110 + 12 * (generator.normal(size=3) + (number % 2 - 0.5) * np.array(gaps))
        pixels = np.uint8(np.clip(colour + generator.uniform(0, 30, (SIDE, SIDE, 3)), 0, 255))
        path = Path(folder, "ab"[number % 2], f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)


def finetune(run_dir="run", **options):
    usual = {"dataset_path": "data", "device": "cpu", "precision": "32.32", "seed": 1}
    usual.update(image_size=SIDE, group_column="none")
    return ipu_train.train("finetune", **{**usual, **options}, run_dir=run_dir)
