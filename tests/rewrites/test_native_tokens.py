"""The layers of modern networks on our kernels, against the same model on stock Keras."""

import numpy as np
import pytest
import tensorflow as tf

from ipu_train.compat import keras, keras_api
from ipu_train.kernels.binding import open_kernels
from ipu_train.model.families import BUILT_IN
from ipu_train.model.layers.factory import LayerFactory
from ipu_train.rewrites.accelerated import accelerated
from tests.rewrites.test_rewrites import assert_same, results, run, trained_variables
from tests.support import needs_keras_3, varied

layers = keras.layers
SHAPE = (5, 7, 12)
TOKEN_OPS = {"NativeDense", "NativeLayerNorm", "NativeAttend", "NativeGrouped"}


def tokens(x):
    return layers.Reshape((35, 12))(x)


def heads(x, **arguments):
    options = arguments.pop("options", {})
    layer = layers.MultiHeadAttention(3, 5, **arguments)
    return layer(tokens(x), layers.Cropping1D((2, 1))(tokens(x)), **options)


def einsum(equation, shape, bias_axes):
    return keras_api.EINSUM_DENSE(equation, shape, "relu", bias_axes)


def shared_dense(x):
    dense = layers.Dense(12)
    return layers.Activation("gelu")(dense(layers.Activation("gelu")(dense(x))))


def masked_tokens(x):
    x = layers.Masking()(layers.ZeroPadding1D(2)(tokens(x)))
    x = layers.LayerNormalization()(layers.Activation("gelu")(layers.Dense(6)(x)))
    return layers.GlobalAveragePooling1D()(layers.Attention()([x, x]))


def case(name, body, ops="", marks=()):
    return pytest.param(body, {f"Native{op}" for op in ops.split()}, id=name, marks=marks)


CASES = [
    case("dense", lambda x: layers.Dense(9, "gelu")(x), "Dense"),
    case("no bias", lambda x: layers.Dense(9, "tanh", use_bias=False)(x), "Dense"),
    case(
        "a penalty and an activation after",
        lambda x: layers.ReLU(6)(layers.Dense(9, kernel_regularizer="l2")(x)),
        "Dense",
    ),
    case(
        "a penalty on what lies between",
        lambda x: layers.ReLU()(layers.Dense(9, activity_regularizer="l2")(x)),
        "Dense",
    ),
    case("a shared layer", shared_dense, "Dense"),
    case("a head", lambda x: layers.Dense(9)(layers.Flatten()(x))),
    case("einsum", lambda x: einsum("abcd,cde->abe", (5, 4), "e")(x), "Dense"),
    case("a bias by place", lambda x: einsum("abcd,de->abce", (5, 7, 4), "ce")(x)),
    case("no product", lambda x: einsum("abcd,be->acde", (7, 12, 4), "e")(x)),
    case("an ellipsis", lambda x: einsum("...d,de->...e", (4,), "e")(x), "Dense"),
    case("layer norm", lambda x: layers.LayerNormalization()(x), "LayerNorm"),
    case(
        "a bare norm",
        lambda x: layers.LayerNormalization(3, center=False, scale=False)(x),
        "LayerNorm",
    ),
    case("other axes", lambda x: layers.LayerNormalization([1, 3])(x)),
    case("attention", lambda x: layers.Attention()([tokens(x), tokens(x)]), "Attend"),
    case("a learnt scale", lambda x: layers.Attention(use_scale=True)([tokens(x), tokens(x)])),
    case("a mask", masked_tokens, "Dense LayerNorm"),
    case("heads", lambda x: heads(x, value_dim=4), "Dense Attend", needs_keras_3),
    case(
        "causal heads",
        lambda x: heads(x, options={"use_causal_mask": True}),
        "Dense",
        needs_keras_3,
    ),
    case(
        "scores",
        lambda x: heads(x, options={"return_attention_scores": True})[1],
        "Dense",
        needs_keras_3,
    ),
    case("dropout", lambda x: heads(x, dropout=1e-12), "Dense", needs_keras_3),
    case(
        "groups",
        lambda x: layers.Conv2D(12, 7, padding="same", groups=12)(x),
        "Grouped",
        needs_keras_3,
    ),
    case("a crop", lambda x: layers.Cropping2D(((1, 0), (1, 2)))(x)),
    case("a multiplier", lambda x: layers.DepthwiseConv2D(3, depth_multiplier=3)(x), "Grouped"),
    case("separable", lambda x: layers.SeparableConv2D(7, 3, 2, depth_multiplier=2)(x), "Grouped"),
    case("layer scale", lambda x: keras_api.LAYER_SCALE(0.1, 12)(x), "Grouped", needs_keras_3),
]


def compare(build, shape):
    """Returns the types of the ops in the accelerated model's graph."""
    models = []
    for _ in range(2):
        with keras_api.building_afresh(None):
            models.append(build())
        rng = np.random.default_rng(0)
        models[-1].set_weights([rng.normal(0.1, 0.3, x.shape) for x in models[-1].weights])
    stock, model = models
    images, fast = varied((3, *shape)) / 3, accelerated(model, open_kernels("native", 1), True)
    found = []
    for forward, owner in ((fast, model), (stock, stock)):
        all_results = results(run(forward, True), trained_variables(owner), images)
        found.append({name: x for name, x in all_results.items() if x is not None})
    assert_same(*found)
    function = tf.function(lambda x: fast(x, training=True), autograph=False)
    graph = function.get_concrete_function(tf.TensorSpec(images.shape)).graph
    return {op.type for op in graph.get_operations()}


@pytest.mark.parametrize(("body", "expected"), CASES)
def test_a_layer_gives_stock_results_on_the_kernel_that_suits_it(body, expected):
    def build():
        images = keras.Input(SHAPE)
        return keras.Model(images, body(images))

    assert compare(build, SHAPE) & TOKEN_OPS == expected


@pytest.mark.parametrize(
    ("name", "sizes", "needed"),
    [
        (
            "dinov2_small",
            {"depth": 1, "width": 20, "heads": 2, "mlp_width": 24},
            TOKEN_OPS - {"NativeGrouped"},
        ),
        ("convnext_tiny", {"blocks": (1, 1), "widths": (9, 16)}, TOKEN_OPS - {"NativeAttend"}),
    ],
)
def test_a_family_leaves_nothing_heavy_to_tensorflow(name, sizes, needed):
    def build():
        images = keras.Input((42, 32, 3))
        return keras.Model(images, BUILT_IN[name].build(LayerFactory({}), images, 4, **sizes))

    ops = compare(build, (42, 32, 3))
    assert needed < ops
    assert not ops & {
        "Conv2D",
        "DepthwiseConv2dNative",
        "BatchMatMulV2",
        "Transpose",
        "Erf",
        "Erfc",
    }
