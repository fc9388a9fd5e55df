import os

import numpy as np
import pytest
import tensorflow as tf

from ipu_train import cpu
from ipu_train.api import training
from ipu_train.compat import keras
from ipu_train.compat.common import KERAS_3
from ipu_train.model.architecture import build_model, logits_of
from ipu_train.runtime import onednn
from tests.commands import settings_of

ON = "1" if KERAS_3 else None


@pytest.mark.parametrize(
    ("flag", "users_choice", "options", "expected"),
    [
        ("avx2", None, {}, ON),
        ("avx2", "0", {}, "0"),
        ("asimd", None, {}, None),
        ("avx2", None, {"micro_batch_size": 1}, "0"),
        ("avx2", None, {"micro_batch_size": 1, "training": False}, ON),
        ("avx2", None, {"model_name": "resnet18", "image_size": 64}, None),
        ("avx2", None, {"model_name": "resnet18", "dataset": "folder"}, ON),
    ],
)
def test_the_choice_of_kernels(monkeypatch, flag, users_choice, options, expected):
    monkeypatch.setattr(onednn, "cpu_flags", lambda: {flag})
    environment = {"TF_ENABLE_ONEDNN_OPTS": users_choice} if users_choice else {}
    monkeypatch.setattr(os, "environ", environment)

    def stop_before_loading(_, trained, __):
        onednn.choose_kernels(trained)
        raise SystemExit

    monkeypatch.setattr(training, "start_tensorflow", stop_before_loading)
    with pytest.raises(SystemExit):
        training.train(**{"dataset": "cifar10", "micro_batch_size": 8, **options})
    assert environment.get("TF_ENABLE_ONEDNN_OPTS") == expected


@pytest.mark.parametrize("name", ["toy_model_bn", "cifar_resnet8", "resnet18", "spiking_resnet"])
def test_the_smallest_feature_map_is_the_networks(name):
    layers = build_model(name, (72, 72, 3), 2).layers
    smallest = min(x.output.shape[-2] for x in layers if isinstance(x, keras.layers.Conv2D))
    shapes = training._trained_shapes(settings_of(model_name=name, image_size=72))
    assert shapes.smallest_feature_map == smallest


def test_bfloat16_needs_both_the_instructions_and_onednn(monkeypatch):
    for flags, switch, expected in [
        ({"avx2"}, "1", False),
        ({"avx512_bf16"}, "0", False),
        ({"avx512_bf16"}, "1", True),
    ]:
        monkeypatch.setattr(cpu, "cpu_flags", flags.copy)
        monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", switch)
        assert cpu.has_bfloat16() is expected


@pytest.mark.parametrize(("count", "seen"), [(1, 2), (2, 2), (3, 3)])
def test_a_classifier_never_sees_a_lone_image(count, seen):
    images = np.arange(count, dtype=np.uint8).reshape(-1, 1, 1, 1)
    logits = logits_of(lambda x, training: tf.reshape(x, [-1]) + len(x), images)
    assert logits.numpy().tolist() == [seen + index for index in range(count)]
