"""Taking features, and going on from their cache."""

import logging

import numpy as np

from ipu_train.compat import keras
from ipu_train.data.preprocessing import Preprocessing
from ipu_train.frozen.features import Extractor
from ipu_train.rewrites.backbone import Backbone
from tests.arrays import examples_of

layers = keras.layers
IMAGES = np.random.default_rng(0).integers(0, 256, (11, 4, 4, 3), np.uint8)


def classifier(activation=None):
    images = keras.Input((4, 4, 3))
    mixed = layers.GlobalMaxPooling2D()(layers.Conv2D(2, 1, name="mix")(images))
    features = layers.Concatenate()([layers.GlobalAveragePooling2D()(images), mixed])
    return keras.Model(images, layers.Dense(2, activation, name="head")(features))


def test_a_backbone_knows_its_parts_and_whether_its_head_is_linear():
    backbone = Backbone.of(classifier(), None)
    assert (backbone.widths, list(backbone.head)) == ([3, 2], ["head/kernel", "head/bias"])
    assert Backbone.of(classifier("tanh"), None).head is None


def test_the_cache_is_used_up_to_a_cut_and_only_for_the_same_images_and_weights(tmp_path, caplog):
    model, cache = classifier(), tmp_path / "features.bin"
    extract = Extractor(Backbone.of(model, None), Preprocessing(4, 4), "tensorflow")

    def taken(images):
        caplog.clear()
        with caplog.at_level(logging.INFO, "ipu_train"):
            features, labels = extract(examples_of(images, np.arange(11)), np.arange(11), cache)
        assert labels.tolist() == list(range(11))
        np.testing.assert_allclose(features[:, :3], images.mean((1, 2)), 1e-5)
        return sum(x.args[0] for x in caplog.records if x.msg.startswith("Taking"))

    assert (taken(IMAGES), taken(IMAGES)) == (11, 0)
    whole = cache.read_bytes()
    cache.write_bytes(whole[: len(whole) * 3 // 5])
    assert (taken(IMAGES), cache.read_bytes()) == (7, whole)
    assert taken(IMAGES[::-1]) == 11
    model.get_layer("mix").bias.assign([1, 1])
    assert taken(IMAGES[::-1]) == 11
