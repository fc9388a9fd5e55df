"""Noticing an edit to the user's model, also after an upgrade of TensorFlow or Keras."""

import json

import pytest

from ipu_train.compat import keras
from ipu_train.model.architecture import Architecture
from ipu_train.model.families.users_code import NamedFunction
from ipu_train.rewrites.fingerprint import fingerprint, gives_same_answers, is_same_model

layers = keras.layers


def fingerprint_of(activation="relu", dropout=0.1, mode=None):
    def build(input_shape, num_classes):
        images = keras.Input(input_shape)
        x = layers.BatchNormalization()(layers.Conv2D(4, 3, activation=activation)(images))
        x = layers.Dropout(dropout)(layers.Flatten()(x), **({"training": True} if mode else {}))
        return keras.Model(images, layers.Dense(num_classes)(x))

    architecture = Architecture(NamedFunction.of(build), (6, 6, 3), "ab", {}, "unit")
    return json.loads(json.dumps(fingerprint(architecture), allow_nan=False))


@pytest.fixture(scope="module")
def built():
    return fingerprint_of()


def test_an_upgrade_that_leaves_the_graph_alone_hides_no_edit(built):
    stored = {**built, "versions": "older"}
    assert is_same_model(stored, built)
    assert not is_same_model(stored, fingerprint_of(dropout=0.2))


def test_after_an_upgrade_that_changes_the_graph_the_outputs_decide(built):
    stored = {**built, "versions": "older", "graph": "another"}
    assert not is_same_model(stored, built)
    assert gives_same_answers(stored, built) is True
    assert gives_same_answers(stored, fingerprint_of(activation="elu")) is False
    del stored["outputs"]
    assert gives_same_answers(stored, built) is None


def test_every_stack_gives_the_same_outputs(built):
    assert built["outputs"] == pytest.approx([-0.01092, -0.16317, 0.22779, -0.12201], abs=1e-4)


def test_random_outputs_are_not_kept():
    assert fingerprint_of(dropout=0.5, mode="training")["outputs"] is None
