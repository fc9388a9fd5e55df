"""Finding a linear head, and caching features."""

import os

import numpy as np
import pytest

from ipu_train.compat import keras
from ipu_train.features import cache
from ipu_train.features.cache import FeatureCache
from ipu_train.rewrites.backbone import LinearHead

layers = keras.layers
ROWS = np.random.default_rng(0).normal(size=(30, 100)).astype(np.float32)
DIGESTS = np.arange(30, dtype="u8") + 2**63


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "cache_folder", lambda: tmp_path)
    return tmp_path / "features"


def classifier(activation=None):
    images = keras.Input((4, 4, 3))
    mixed = layers.GlobalMaxPooling2D()(layers.Conv2D(2, 1, name="mix")(images))
    features = layers.Concatenate()([layers.GlobalAveragePooling2D()(images), mixed])
    return keras.Model(images, layers.Dense(2, activation, name="head")(features))


def test_a_head_knows_its_parts_and_has_to_be_linear():
    head = LinearHead.of(classifier(), None)
    assert (head.widths, list(head.weights)) == ([3, 2], ["head/kernel", "head/bias"])
    assert LinearHead.of(classifier("tanh"), None) is None


def test_the_cache_gives_a_networks_own_rows_and_passes_over_damage(folder):
    FeatureCache(1).write(DIGESTS[:10], ROWS[:10])
    (damaged,) = folder.iterdir()
    FeatureCache(1).write(DIGESTS[10:20], ROWS[10:20])
    FeatureCache(2).write(DIGESTS, -ROWS)
    found = FeatureCache(1).read(DIGESTS[5:])
    assert np.array_equal([found.pop(x) for x in DIGESTS[5:20].tolist()], ROWS[5:20])
    assert not found
    data = bytearray(damaged.read_bytes())
    data[len(data) // 2] ^= 1
    damaged.write_bytes(data)
    assert sorted(FeatureCache(1).read(DIGESTS)) == DIGESTS[10:20].tolist()


def test_the_cache_keeps_what_was_used_last(folder, monkeypatch):
    for network in range(3):
        FeatureCache(network).write(DIGESTS, ROWS)
    for age, path in enumerate(sorted(folder.iterdir())):
        os.utime(path, (age, age))
    FeatureCache(0).read(DIGESTS)
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 2 * path.stat().st_size)
    FeatureCache(0).trim()
    assert [len(FeatureCache(x).read(DIGESTS)) for x in range(3)] == [30, 0, 30]


def test_a_cache_that_cannot_be_written_stops_nothing(folder):
    folder.touch()
    FeatureCache(1).write(DIGESTS, ROWS)
    assert FeatureCache(1).read(DIGESTS) == {}
