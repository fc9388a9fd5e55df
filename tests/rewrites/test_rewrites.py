"""Every rewrite against stock Keras in float64, on random models."""

import contextlib
import inspect

import numpy as np
import pytest
import tensorflow as tf

from ipu_train.compat import all_layers, keras, keras_api
from ipu_train.errors import UserError
from ipu_train.kernels.binding import open_kernels
from ipu_train.model.weights import named_variables
from ipu_train.normalization.batch_norm import BatchNormIPU
from ipu_train.rewrites.accelerated import accelerated
from ipu_train.rewrites.chains import FusedNorm
from ipu_train.rewrites.deferred import deferred
from ipu_train.rewrites.flattened import flattened
from ipu_train.rewrites.float16 import Float16Rounding, in_float16
from ipu_train.rewrites.folded import folded
from ipu_train.rewrites.fusion import FusedCall
from ipu_train.rewrites.stages import split_into_stages
from ipu_train.rewrites.stock import stock
from ipu_train.runtime.portable.forward import Forward
from tests.random_models import ARGUMENTS, CASES, INPUT_SHAPE, RandomModel
from tests.support import needs_keras_3, varied

layers = keras.layers
SEEDS = 40
IMAGES = varied((6, *INPUT_SHAPE)) / 3


@pytest.fixture(scope="module")
def kernels():
    return open_kernels("native", 1)


@contextlib.contextmanager
def floats(dtype):
    keras.backend.set_floatx(dtype)
    keras.mixed_precision.set_global_policy(dtype)
    try:
        yield
    finally:
        keras.backend.set_floatx("float32")
        keras.mixed_precision.set_global_policy("float32")


def build(seed):
    with keras_api.building_afresh(None):
        return RandomModel(seed, SEEDS).build()


def trained_variables(model):
    named = named_variables(model)
    trained = {id(keras_api.tf_variable(x)) for x in model.trainable_weights}
    return {k: x for k, x in named.items() if id(x) in trained and "/moving_" not in k}


def results(forward, variables, images=IMAGES):
    """The outputs, the model's own losses, and the gradients of both by name."""
    images = tf.constant(images)
    with tf.GradientTape() as tape:
        tape.watch(images)
        outputs, losses = forward(images)
        penalty = tf.cast(
            sum(tf.reduce_sum(tf.cast(x, outputs.dtype)) for x in losses), outputs.dtype
        )
        loss = tf.reduce_sum(outputs * varied(outputs.shape, 1)) + penalty
    gradients = tape.gradient(loss, {"images": images, **variables})
    return {"outputs": outputs, "penalty": penalty, **gradients}


def run(model, training):
    return lambda images: (model(images, training=training), model.losses)


def assert_same(actual, expected, tolerance=2e-4):
    """Relative to each tensor's largest value, or to the others' for one that should be zero."""
    floor = 1e-2 * max(np.abs(x).max() for x in expected.values())
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        scale = max(np.abs(values).max(), floor)
        assert np.abs(np.float64(actual[name]) - values).max() <= tolerance * scale, name


def test_the_models_vary_every_argument():
    # These add weights or replace them, and `test_what_is_not_understood...` covers them.
    elsewhere = {"lora_rank", "lora_alpha", "quantization_config", "rms_scaling", "name"}
    elsewhere |= {"renorm", "renorm_clipping", "renorm_momentum"}
    for kind, varied_arguments in ARGUMENTS.items():
        named = inspect.signature(kind.__init__).parameters.values()
        own = {x.name for x in named if x.kind is x.POSITIONAL_OR_KEYWORD} - {"self"}
        assert own - elsewhere <= set(varied_arguments), kind
    assert len(CASES) > 2 * SEEDS


def speed_of(seed):
    if seed % 4:
        return pytest.mark.slow
    return pytest.mark.slow_on_keras_3 if seed > 4 else ()


@pytest.mark.parametrize("seed", [pytest.param(x, marks=speed_of(x)) for x in range(SEEDS)])
def test_each_rewrite_gives_stock_outputs_and_gradients(seed, kernels):
    with floats("float64"):
        oracle = build(seed)
        variables, images = trained_variables(oracle), np.float64(IMAGES)
        scoring = results(run(oracle, False), variables, images)
        training = results(run(oracle, True), variables, images)
    logits = {"outputs": scoring["outputs"]}

    model = build(seed)
    variables, flat = trained_variables(model), flattened(model)
    assert not any(isinstance(layer, keras.Model) for layer in flat.layers)
    assert_same(results(run(flat, False), variables), scoring)
    assert_same({"outputs": folded(flat)(IMAGES)}, logits)

    flat = deferred(flat)
    variables = trained_variables(model)
    assert not any(type(x) is layers.BatchNormalization for x in all_layers(model))
    assert_same(results(run(flat, False), variables), scoring)
    assert_same({"outputs": folded(flat)(IMAGES)}, logits)
    names = [x.name for x in flat.layers if isinstance(x, (layers.Conv2D, layers.ReLU))][1::3]
    stages = split_into_stages(flat, names if seed % 8 else ())
    forward = Forward(flat, 0, kernels, stages)
    assert_same(results(lambda x: forward(x, tf.constant(0, tf.int64)), variables), training)

    served = stock(deferred(flattened(build(seed))))
    assert not any(isinstance(x, BatchNormIPU) for x in all_layers(served))
    assert_same({"outputs": accelerated(served, kernels, training=False)(IMAGES)}, logits)

    # With a rounding that changes nothing, emulation has to compute what Keras does.
    nested = in_float16(accelerated(deferred(build(seed)), None, True), tf.identity)
    plain = build(seed)
    expected = results(run(plain, True), trained_variables(plain))
    assert_same(results(run(nested, True), trained_variables(nested)), expected)


def test_float16_rounds_every_layers_output_and_each_kernel():
    def network():
        inputs = keras.Input((4, 4, 2))
        block = keras.Sequential([layers.DepthwiseConv2D(3, dilation_rate=1), layers.ELU()])
        return keras.Model(inputs, block(inputs) * 3.1)

    model, images = network(), np.float32(np.float16(varied((2, 4, 4, 2))))
    kernel, bias = (varied(x.shape, 2) for x in model.get_weights())
    model.set_weights([kernel, bias])

    def half(x):
        return np.float32(np.float16(x))

    convolved = half(tf.nn.depthwise_conv2d(images, half(kernel), [1] * 4, "VALID") + half(bias))
    expected = half(half(tf.nn.elu(convolved)) * np.float32(3.1))
    np.testing.assert_array_equal(in_float16(model, Float16Rounding(True))(images), expected)
    np.testing.assert_array_equal(model.get_weights()[0], kernel)


def block(conv=None, norm=None, relu=None):
    inputs = keras.Input((6, 6, 16))
    x = (norm or layers.BatchNormalization())(
        (conv or layers.Conv2D(16, 3, padding="same"))(inputs)
    )
    return keras.Model(inputs, (relu or layers.ReLU())(layers.Add()([x, inputs])))


BLOCK_OPS = ["NativePrepareFilter", "NativeConvolve", "NativeMoments", "NativeNormalize"]


def native_ops(model):
    spec = tf.TensorSpec((2, 6, 6, 16))
    graph = tf.function(lambda x: model(x, training=True)).get_concrete_function(spec).graph
    return [op.type for op in graph.get_operations() if op.type.startswith("Native")]


def test_the_usual_block_runs_on_our_kernels_and_folds(kernels):
    model = accelerated(deferred(block()), kernels, training=True)
    assert [type(x) for x in model.layers[1:]] == [layers.Conv2D, FusedNorm]
    assert native_ops(model) == BLOCK_OPS
    assert not [x for x in folded(block()).layers if isinstance(x, layers.BatchNormalization)]


def named_gelu():
    def gelu(x):
        return x * x

    return layers.Activation(gelu)


@pytest.mark.parametrize(
    ("make", "fused_as"),
    [
        (lambda: layers.ReLU(6), "relu6"),
        (lambda: layers.Activation("swish"), "silu"),
        (lambda: layers.Activation("gelu"), "gelu"),
        pytest.param(lambda: layers.Activation("hard_swish"), "hard_swish", marks=needs_keras_3),
        (lambda: layers.ReLU(5), "linear"),
        (named_gelu, "linear"),
    ],
)
@pytest.mark.parametrize("pooled", [False, True])
def test_padding_and_activations_fuse_and_give_stock_results(kernels, make, fused_as, pooled):
    def network():
        inputs = keras.Input((7, 6, 3))
        x = layers.ZeroPadding2D(((0, 1), (2, 1)))(layers.Conv2D(10, 1, name="conv")(inputs))
        x = layers.MaxPooling2D(3, 2)(x) if pooled else layers.DepthwiseConv2D(3, 2, name="dw")(x)
        x = make()(layers.Add()([layers.BatchNormalization(name="norm")(x), x]))
        model = keras.Model(inputs, layers.GlobalAveragePooling2D()(x))
        model.set_weights(
            [
                np.abs(varied(w.shape, 3)) if len(w.shape) == 1 else varied(w.shape) / 5
                for w in model.weights
            ]
        )
        return model

    images = varied((4, 7, 6, 3), 2) / 3
    with floats("float64"):
        oracle = network()
        expected = results(run(oracle, True), trained_variables(oracle), np.float64(images))
    model = deferred(network())
    fast = accelerated(model, kernels, training=True)
    assert [type(x) for x in fast.layers[2:4]] == [FusedCall, FusedNorm]
    assert fast.layers[3].activation == fused_as
    assert_same(results(run(fast, True), trained_variables(model), images), expected)


class Shared(layers.Layer):
    """One image for the whole batch, as a position embedding is."""

    def call(self, x):
        return tf.constant(varied((1, *x.shape[1:]), 4), x.dtype)

    def compute_output_shape(self, shape):
        return shape


class Reversed(layers.Layer):
    """Its gradient is sparse."""

    def call(self, x):
        return tf.gather(x, tf.range(tf.shape(x)[0])[::-1])


def norm(x):
    return layers.BatchNormalization(name="norm")(x)


def with_constant(x):
    constant = tf.constant(varied((1, *x.shape[1:]), 4), x.dtype)
    return layers.ReLU()(layers.Add()([norm(x), x, constant]))


def masked(x):
    x = layers.ReLU()(norm(layers.Masking()(layers.ZeroPadding2D(2)(x))))
    return layers.ReLU()(layers.BatchNormalization(name="second")(x))


def with_flags(x, **flags):
    layer = layers.BatchNormalization(name="norm", trainable=flags.pop("layer"))
    x = layers.ReLU()(layer(x))
    for name, flag in flags.items():
        getattr(layer, name).trainable = flag
    return x


ODD_NORMS = {
    "constant": pytest.param(with_constant, marks=needs_keras_3),
    "masked": pytest.param(masked, marks=needs_keras_3),
    "shared": lambda x: layers.ReLU()(layers.Add()([norm(x), Shared()(x)])),
    "sparse": lambda x: Reversed()(layers.Add()([norm(x), x])),
    "thawed": pytest.param(lambda x: with_flags(x, layer=False, gamma=True), marks=needs_keras_3),
    "fixed": pytest.param(lambda x: with_flags(x, layer=True, gamma=False), marks=needs_keras_3),
}


@pytest.mark.parametrize("body", ODD_NORMS.values(), ids=ODD_NORMS)
def test_a_norm_in_an_odd_place_gives_stock_results(kernels, body):
    def network():
        inputs = keras.Input(INPUT_SHAPE)
        model = keras.Model(inputs, body(layers.Conv2D(8, 1, name="conv")(inputs)))
        model.set_weights([np.abs(varied(w.shape, 3)) / 5 for w in model.weights])
        return model

    with floats("float64"):
        oracle = network()
        expected = results(run(oracle, True), trained_variables(oracle), np.float64(IMAGES))
    model = deferred(network())
    assert trained_variables(model).keys() == trained_variables(oracle).keys()
    fast = accelerated(model, kernels, training=True)
    assert_same(results(run(fast, True), trained_variables(model)), expected)


def test_a_gradient_of_a_gradient_is_refused_with_the_remedy(kernels):
    model = accelerated(deferred(block()), kernels, training=True)
    images = tf.constant(varied((2, 6, 6, 16)))
    with tf.GradientTape() as outer, tf.GradientTape() as inner:
        outer.watch(images)
        inner.watch(images)
        penalty = inner.gradient(model(images, training=True), images) ** 2
    with pytest.raises(UserError, match="--cpu-kernels tensorflow"):
        outer.gradient(penalty, images)


def test_the_kernels_reach_into_a_subclassed_model(kernels):
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.parts = {"conv": layers.Conv2D(16, 3), "norm": layers.BatchNormalization()}

        def call(self, x):
            return self.parts["norm"](self.parts["conv"](x))

    inputs = keras.Input((6, 6, 16))
    model = accelerated(deferred(keras.Model(inputs, Own()(inputs))), kernels, training=True)
    assert native_ops(model) == BLOCK_OPS


def test_what_is_not_understood_is_left_as_it_is(kernels, monkeypatch):
    class Doubled(layers.Conv2D):
        def call(self, inputs):
            return 2 * super().call(inputs)

    def is_left(conv):
        model = block(conv)
        is_folded = len(folded(model).layers) < len(model.layers)
        ops = native_ops(accelerated(deferred(model), kernels, training=True))
        return not is_folded and "NativeConvolve" not in ops

    assert is_left(Doubled(16, 3, padding="same"))
    # An argument that a later Keras might add.
    config = layers.Conv2D.get_config
    monkeypatch.setattr(layers.Conv2D, "get_config", lambda x: {**config(x), "novel": None})
    assert is_left(layers.Conv2D(16, 3, padding="same"))


def test_a_narrow_strided_projection_gets_the_right_gradient():
    def projection():
        inputs = keras.Input((8, 8, 3))
        return keras.Model(inputs, layers.Conv2D(8, 1, strides=2, use_bias=False)(inputs))

    model, images = accelerated(projection(), None, True), varied((4, 8, 8, 3))
    found = results(run(model, True), {"kernel": model.trainable_weights[0]}, images)
    expected = np.einsum("nhwc,nhwf->cf", np.float64(images[:, ::2, ::2]), varied((4, 4, 4, 8), 1))
    np.testing.assert_allclose(found["kernel"][0, 0], expected, 1e-4, 1e-4)
