import numpy as np
import pytest

from ipu_train import build_model
from ipu_train.compat import keras
from ipu_train.errors import UserError
from ipu_train.model.architecture import Architecture
from ipu_train.model.families import BUILT_IN
from ipu_train.normalization.group_norm import GroupNormalization
from ipu_train.rewrites.stages import split_into_stages
from ipu_train.training.settings import OPTIONS
from tests.support import assert_all_close, varied


def parameters(model):
    return sum(int(np.prod(w.shape)) for w in model.weights if "moving_" not in w.name)


def test_the_options_offer_every_network():
    option = OPTIONS["model-name"]
    assert [option.parse(name) for name in BUILT_IN] == list(BUILT_IN)
    assert option.help.endswith(f" one of {', '.join(BUILT_IN)}.")


@pytest.mark.parametrize(
    ("name", "classes", "count"),
    [
        ("cifar_resnet20", 10, 269_722),
        ("cifar_resnet56", 10, 853_018),
        ("resnet18", 1000, 11_689_512),
        ("resnet34", 1000, 21_797_672),
        ("resnet50", 1000, 25_557_032),
    ],
)
def test_has_the_published_number_of_parameters(name, classes, count):
    model = build_model(name, (32, 32, 3), classes)
    assert parameters(model) == count
    if name == "resnet50":
        assert model.get_layer("conv3_block1_2_conv").strides == (2, 2)
        assert not model.get_layer("conv3_block2_3_bn").get_weights()[0].any()
        assert model.get_layer("conv3_block1_3_bn").get_weights()[0].all()


def test_the_cifar_shortcut_takes_every_second_pixel_and_appends_zeros():
    model, images = build_model("cifar_resnet8", (7, 7, 3), 10), varied((2, 7, 7, 3))
    names = ("conv2_block1_post_addition_relu", "conv3_block1_shortcut")
    before, after = keras.Model(model.input, [model.get_layer(x).output for x in names])(images)
    np.testing.assert_array_equal(after, np.pad(before[:, ::2, ::2], [(0, 0)] * 3 + [(0, 16)]))


def test_group_norm_equals_float64():
    inputs = varied((2, 3, 3, 6))
    groups = np.float64(inputs).reshape(2, 9, 2, 3)
    mean, variance = groups.mean((1, 3), keepdims=True), groups.var((1, 3), keepdims=True)
    expected = ((groups - mean) / np.sqrt(variance + 1e-3)).reshape(inputs.shape)
    assert_all_close([GroupNormalization(2)(inputs)], [expected])


def test_groups_must_divide_the_channels():
    with pytest.raises(UserError, match="num_groups 5 does not divide the 16 channels"):
        build_model(
            "cifar_resnet8", (8, 8, 3), 2, norm_layer={"name": "group_norm", "num_groups": 5}
        )


@pytest.mark.parametrize(
    ("pixel_norm", "oracle"),
    [
        ("unit", lambda x: x / 255),
        ("imagenet", lambda x: (x / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)),
        (
            "per_image",
            lambda x: (x - x.mean((1, 2, 3), keepdims=True)) / x.std((1, 2, 3), keepdims=True),
        ),
    ],
)
def test_the_classifier_normalizes_pixels(pixel_norm, oracle):
    model = Architecture("toy_model", (8, 8, 3), "ab", {}, pixel_norm).build()
    pixels = np.random.default_rng(0).uniform(0, 255, (2, 8, 8, 3))
    normalized = keras.Model(model.input, model.get_layer("conv2d_0").input)(np.float32(pixels))
    assert_all_close([normalized], [oracle(pixels)], 1e-4)


def test_a_split_inside_a_block_carries_the_shortcut_across():
    model = build_model("cifar_resnet8", (8, 8, 3), 2)
    first, second = split_into_stages(model, ["conv2_block1_layer2_conv"])
    assert len(first.outputs) == len(second.inputs) == 2
    counts = [stage.as_model("stage").count_params() for stage in (first, second)]
    assert sum(counts) == model.count_params()
