"""Images of made-up subjects: each is a texture of its own, from which views are cut."""

import itertools

import numpy as np
from PIL import Image

from ipu_train.data.holdout import hold_out
from tests.folders import labelled, load, save

SIDE = 32


def texture(seed, side=4 * SIDE):
    """Noise with a grain, a contrast and a colour of its own."""
    generator = np.random.default_rng(seed)
    cells = generator.integers(side // 8, side // 2, 2)
    noise = generator.normal(generator.uniform(70, 185, 3), generator.uniform(15, 45), (*cells, 3))
    return Image.fromarray(np.uint8(noise.clip(0, 255))).resize(
        (side, side), Image.Resampling.BICUBIC
    )


def views(seed, count):
    """Parts of one texture from anywhere in it, so that no two are near copies."""
    whole, generator = texture(seed), np.random.default_rng([seed, 1])
    corners = generator.integers(0, whole.width - SIDE, (count, 2))
    return [whole.crop((x, y, x + SIDE, y + SIDE)) for x, y in corners]


def pan(seed, count):
    """The frames of a slow pan over one texture."""
    whole = texture(seed)
    return [whole.crop((3 * x, x, 3 * x + SIDE, x + SIDE)) for x in range(count)]


def write_subjects(path_of, subjects=24, count=4, cut=views, first_seed=0):
    """Saves view `v` of subject `s` as `path_of(s, v)` in data/. Gives each path's subject."""
    owners = {}
    for subject in range(subjects):
        for number, image in enumerate(cut(first_seed + subject, count)):
            path = path_of(subject, number)
            save(image, f"data/{path}")
            owners[path] = subject
    assert len(owners) == subjects * count
    return owners


def write_cameras(path_of, cameras=2, count=20, noise=3):
    """Each fixed camera sees good parts, and bad ones with a small mark."""
    generator, owners = np.random.default_rng(0), {}
    for camera, label, number in itertools.product(range(cameras), ["bad", "good"], range(count)):
        pixels = np.float32(texture(camera).resize((SIDE, SIDE), box=(0, 0, 24, 24)))
        pixels[14:17, 14:17] += 40 * (label == "bad")
        pixels += generator.normal(0, noise, pixels.shape)
        path = path_of(camera, label, number)
        save(Image.fromarray(np.uint8(pixels.clip(0, 255))), f"data/{path}")
        owners[path] = camera, label
    return owners


def split(previous=None, **options):
    return hold_out(load(**options), 0.2, previous=previous)


def owners_by_side(examples, owners):
    """The owner of each training image, and of each validation image."""
    return [[owners[path] for path in side] for side in labelled(examples)]


def assert_held_out_whole(examples, owners):
    trained, scored = owners_by_side(examples, owners)
    assert set(trained).isdisjoint(scored), examples.provenance.notes
    shares = np.bincount(examples.validation.labels) / np.bincount(examples.labels)
    assert len(shares) == len(examples.classes)
    assert 0.08 <= shares.min() <= shares.max() <= 0.35, examples.provenance.notes
