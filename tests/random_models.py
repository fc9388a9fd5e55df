"""Seeded random functional models, made of Keras's layers with every argument varied."""

import numpy as np

from ipu_train.compat import keras
from ipu_train.compat.common import KERAS_3

layers = keras.layers
INPUT_SHAPE = (10, 9, 3)

# Each argument's values. The first is the usual one, which our rewrites are likeliest to take.
_INITIALIZERS = ["ones", "zeros"]
_REGULARIZERS = [None, "l2", "l1"]
_CONSTRAINTS = [None, "non_neg"]
# TensorFlow 2.6 has neither of these on a CPU.
_FORMATS = ["channels_last", *["channels_first"] * KERAS_3]
_GROUPS = [1, *[2] * KERAS_3]


def _weights(*names):
    kinds = {"initializer": _INITIALIZERS, "regularizer": _REGULARIZERS, "constraint": _CONSTRAINTS}
    return {f"{name}_{kind}": values for name in names for kind, values in kinds.items()}


_CONVOLUTION = {
    "kernel_size": [3, 1, 2, 5, (3, 1), (2, 3)],
    "strides": [1, 2, 3, (2, 1), (1, 2)],
    "padding": ["same", "valid"],
    "data_format": _FORMATS,
    "dilation_rate": [1, 2, (1, 2)],
    "activation": [None, "relu", "tanh", "swish"],
    "use_bias": [False, True],
    "activity_regularizer": _REGULARIZERS,
    **_weights("bias"),
}
_FILTERS = {"filters": [16, 32, 4, 6]}
_POOLING = {
    "pool_size": [2, 3, 1, (1, 2)],
    "strides": [1, None, 2, (2, 1)],
    "padding": ["same", "valid"],
    "data_format": _FORMATS,
}
_NORM = {"epsilon": [1e-3, 0.1], "center": [True, False], "scale": [True, False]}
_NORM.update(_weights("beta", "gamma"))
ARGUMENTS = {
    layers.Conv2D: {**_CONVOLUTION, **_FILTERS, "groups": _GROUPS, **_weights("kernel")},
    layers.DepthwiseConv2D: {**_CONVOLUTION, "depth_multiplier": [1, 2], **_weights("depthwise")},
    layers.SeparableConv2D: {
        **_CONVOLUTION,
        **_FILTERS,
        "depth_multiplier": [1, 2],
        **_weights("depthwise", "pointwise"),
    },
    layers.Conv2DTranspose: {
        **_CONVOLUTION,
        **_FILTERS,
        "strides": [1, 2],
        "dilation_rate": [1, *[2] * KERAS_3],
        "output_padding": [None, 1],
        **_weights("kernel"),
    },
    layers.Dense: {
        "units": [16, 5],
        **{key: _CONVOLUTION[key] for key in ("activation", "use_bias", "activity_regularizer")},
        **_weights("kernel", "bias"),
    },
    layers.MaxPooling2D: _POOLING,
    layers.AveragePooling2D: _POOLING,
    layers.BatchNormalization: {
        "axis": [-1, 3, 1, 2],
        "momentum": [0.9, 0.0],
        "moving_mean_initializer": _INITIALIZERS,
        "moving_variance_initializer": _INITIALIZERS,
        "trainable": [True, False],
        **({"synchronized": [False, True]} if KERAS_3 else {"fused": [None, False]}),
        **_NORM,
    },
    layers.LayerNormalization: {"axis": [-1, (1, 2, 3)], **_NORM},
    layers.Activation: {"activation": ["relu", "sigmoid", "gelu"]},
    layers.ReLU: {"max_value": [None, 0.5], "negative_slope": [0, 0.2], "threshold": [0, 0.3]},
    layers.LeakyReLU: {"negative_slope" if KERAS_3 else "alpha": [0.3, 0.1]},
    layers.ELU: {"alpha": [1.0, 0.5]},
    layers.PReLU: {"shared_axes": [None, [1, 2]], **_weights("alpha")},
    layers.Softmax: {"axis": [-1, 1]},
    layers.Concatenate: {"axis": [-1, 1]},
    **{kind: {} for kind in (layers.Add, layers.Subtract, layers.Multiply, layers.Average)},
    **{kind: {} for kind in (layers.Maximum, layers.Minimum)},
}
if KERAS_3:
    ARGUMENTS[layers.GroupNormalization] = {"groups": [1, 2, -1], "axis": [-1, 1], **_NORM}
_KINDS = list(ARGUMENTS)
_MERGES = [x for x in _KINDS if not ARGUMENTS[x] or x is layers.Concatenate]


class RandomModel:
    """Each seed also forces a few (layer, argument, value), so that some seed has each of them."""

    def __init__(self, seed, seeds):
        self.used = set()
        self._generator = np.random.default_rng(seed)
        self._forced = CASES[seed::seeds]

    def build(self):
        images = keras.Input(INPUT_SHAPE, name="images")
        x = layers.Conv2D(*((4, 1) if self._generator.random() < 0.3 else (16, 1)))(images)
        for kind, name, place in self._forced:
            x = self._block(x, kind, {name: place} if name else {})
        model = keras.Model(images, layers.Dense(4)(layers.Flatten()(x)))
        weights = [self._values(x) for x in model.weights]
        model.set_weights(weights)
        return model

    def _block(self, x, kind, forced):
        """Convolution, norm, merge and activation, as in a ResNet, with one of them forced."""

        def make(usual, inputs):
            chosen = kind if usual is slot else usual
            return self._call(chosen, inputs, forced if usual is slot else {})

        slot = layers.Add if kind in _MERGES else layers.Conv2D
        if "Normalization" in kind.__name__:
            slot = layers.BatchNormalization
        elif kind.__name__.endswith(("LU", "Activation", "Softmax")):
            slot = layers.ReLU
        y = make(layers.BatchNormalization, make(layers.Conv2D, x))
        if slot is layers.Add or self._generator.random() < 0.6:
            shortcut = x if x.shape[1:] == y.shape[1:] else None
            y = y * 0.5 + 1 if shortcut is None and self._generator.random() < 0.2 else y
            if shortcut is None:
                shortcut = self._like(x, y)
            y = make(layers.Add, [y, shortcut])
        y = make(layers.ReLU, y)
        # Back to a size that every layer can take.
        return y if y.shape[1:3] == x.shape[1:3] and y.shape[-1] <= 32 else self._like(y, x, 16)

    def _like(self, x, target, channels=None):
        """`x` in the shape of `target`, through a nested model that calls one layer twice."""
        height, width, own = target.shape[1:]
        inputs, shared = keras.Input(x.shape[1:]), layers.Activation("tanh")
        y = layers.Dense(channels or own)(shared(inputs))
        for length in (height, width):
            y = layers.Permute((3, 2, 1))(layers.Dense(length)(layers.Permute((3, 2, 1))(y)))
            y = layers.Permute((2, 1, 3))(y)
        return keras.Model(inputs, shared(y))(x)

    def _call(self, kind, inputs, forced):
        for _ in range(200):
            places = {
                name: self._generator.integers(len(values)) * (self._generator.random() < 0.15)
                for name, values in ARGUMENTS[kind].items()
            }
            places.update(forced)
            arguments = {name: ARGUMENTS[kind][name][place] for name, place in places.items()}
            if _is_valid(kind, arguments, inputs):
                self.used.update((kind, name, place) for name, place in places.items())
                self.used.add((kind, None, None))
                if kind is layers.Conv2DTranspose:  # Some forms have no float64 kernel.
                    arguments["dtype"] = "float32"
                return kind(**arguments)(inputs)
        raise AssertionError(f"No valid {kind.__name__} has {forced}.")

    def _values(self, weight):
        shape = tuple(weight.shape)
        if len(shape) > 1 and "kernel" in weight.name:
            return self._generator.normal(0, np.prod(shape[:-1]) ** -0.5, shape)
        return self._generator.uniform(0.5, 1.5, shape) - ("variance" not in weight.name) * 0.7


def _is_valid(kind, arguments, inputs):
    """Keras or TensorFlow refuses the others."""
    strides, dilation = (
        np.broadcast_to(arguments.get(x) or 1, 2) for x in ("strides", "dilation_rate")
    )
    if strides.max() > 1 and dilation.max() > 1:
        return False
    if kind in (layers.DepthwiseConv2D, layers.SeparableConv2D) and strides[0] != strides[1]:
        return False
    if arguments.get("output_padding") and strides.min() == 1:
        return False
    if "data_format" in arguments:
        first = arguments["data_format"] == "channels_first"
        extent = np.array(inputs.shape[2:] if first else inputs.shape[1:3])
        size = np.array(arguments.get("kernel_size") or arguments["pool_size"])
        if arguments["padding"] == "valid" and ((size - 1) * dilation + 2 > extent).any():
            return False
        return inputs.shape[1 if first else 3] % arguments.get("groups", 1) == 0
    groups = arguments.get("groups", 1)
    return (
        groups == -1 or "groups" not in arguments or inputs.shape[arguments["axis"]] % groups == 0
    )


def _cases():
    for kind, arguments in ARGUMENTS.items():
        yield from [(kind, None, None)] * (not arguments)
        for name, values in arguments.items():
            is_unsupported = name == "strides" and kind in (
                layers.DepthwiseConv2D,
                layers.SeparableConv2D,
            )
            count = 3 if is_unsupported else len(values)
            yield from ((kind, name, place) for place in range(1, count))


CASES = list(_cases())
