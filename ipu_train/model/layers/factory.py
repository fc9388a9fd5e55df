"""Making a network's layers in one precision, with one kind of norm, and from one seed."""

from __future__ import annotations

import contextlib
import itertools
import math
import random
from functools import partial
from typing import Callable, Iterator, Sequence, Union

import numpy as np

from ipu_train.compat import keras, keras_api
from ipu_train.errors import UserError
from ipu_train.model.layers.noise import BEFORE_HEAD, NoisePlacer
from ipu_train.model.spec import DEFERRED_MOMENTUM, PER_CHANNEL, NormLayer, Tensor
from ipu_train.normalization.batch_norm import BatchNormIPU
from ipu_train.normalization.group_norm import GroupNormalization

#: A layer, followed by any noise that the recipe puts after it.
LayerCall = Callable[[Union[Tensor, Sequence[Tensor]]], Tensor]

EPSILON = 1.001e-5
# The `b` and `a` of `_tanh_gelu`, as the arguments of a `Rescaling`.
TANH_GELU_FACTOR = {"scale": 0.044715 * math.sqrt(8 / math.pi), "offset": math.sqrt(8 / math.pi)}


class LayerFactory:
    """Makes the named layers of a built-in network.

    Recipes split pipelines at those names, and checkpoints store weights under them. The three
    flags are conventions of `Architecture`. With `is_blank`, all weights but the head's start at
    zero, which saves time where they are about to be replaced.
    """

    def __init__(
        self,
        norm_layer: NormLayer,
        policy: str = "float32",
        seed: int | None = None,
        symmetric_padding: bool = False,
        strided_groups: bool = False,
        first_block_projects: bool = False,
        group_norm_class: Callable[..., keras.layers.Layer] | None = None,
        noise: NoisePlacer | None = None,
        is_blank: bool = False,
    ) -> None:
        self._is_blank = is_blank
        self.norm_layer = norm_layer
        self.policy = keras.mixed_precision.Policy(policy)
        self.first_block_projects = first_block_projects
        self._seed = seed
        self._seeds = None if seed is None else itertools.count(seed * 1000)
        self.symmetric_padding = symmetric_padding
        # Keras's own layer cannot stride its groups.
        stock = None if strided_groups else keras_api.STOCK_GROUP_NORM
        self._group_norm_class = group_norm_class or stock or GroupNormalization
        self._grouping = {"strided_channel_grouping": True} if strided_groups else {}
        self._noise = noise or NoisePlacer()

    def layer(
        self, kind: Callable[..., keras.layers.Layer], name: str, *args: object, **kwargs: object
    ) -> LayerCall:
        layer = kind(*args, name=name, dtype=self.policy, **kwargs)
        return lambda inputs: self._noise.after(layer(inputs), name)

    def conv(
        self,
        x: Tensor,
        name: str,
        width: int,
        size: int,
        stride: int = 1,
        padding: str = "same",
        kind: type = keras.layers.Conv2D,
    ) -> Tensor:
        x, padding = self._padded(x, name, size, stride, padding)
        arguments = {"strides": stride, "padding": padding, "use_bias": False}
        initializer = self._initializer()
        return self.layer(kind, name, width, size, **arguments, kernel_initializer=initializer)(x)

    def norm(self, x: Tensor, name: str, gamma: str | None = "ones") -> Tensor:
        """Applies the run's norm. `gamma` initializes its scale; None leaves a batch norm's out."""
        initializers = {"gamma_initializer": gamma or "ones", "beta_initializer": "zeros"}
        if self.norm_layer["name"] != "group_norm":
            return self.batch_norm(BatchNormIPU, name, scale=bool(gamma), **initializers)(x)
        arguments = {"groups": self._groups(name, x.shape[-1]), **self._grouping, **initializers}
        return self.layer(self._group_norm_class, name, epsilon=EPSILON, **arguments)(x)

    def batch_norm(self, kind: type, name: str, *args: object, **kwargs: object) -> LayerCall:
        """Makes a `BatchNormIPU`, or a subclass `kind`, with the run's momentum."""
        momentum = self.norm_layer.get("momentum", DEFERRED_MOMENTUM)
        # One convention for the variance, so that a recipe means the same with either Keras.
        shared = {"momentum": momentum, "epsilon": EPSILON, "unbiased_variance": False}
        return self.layer(kind, name, *args, **shared, **kwargs)

    def relu(self, x: Tensor, name: str) -> Tensor:
        return self.layer(keras.layers.Activation, name, "relu")(x)

    def add(self, x: Tensor, y: Tensor, name: str) -> Tensor:
        return self.layer(keras.layers.Add, name)([x, y])

    def layer_norm(self, x: Tensor, name: str, epsilon: float) -> Tensor:
        return self.layer(keras.layers.LayerNormalization, name, epsilon=epsilon)(x)

    def patches(self, x: Tensor, name: str, width: int, size: int) -> Tensor:
        """Projects each square of `size` pixels a side to `width` channels."""
        if min(x.shape[1:3]) < size:
            raise UserError(f"The images are too small for {name}. Give a larger --image-size.")
        initializer = self._initializer()
        conv = keras.layers.Conv2D
        return self.layer(conv, name, width, size, size, kernel_initializer=initializer)(x)

    def linear(self, x: Tensor, name: str, width: int) -> Tensor:
        initializer = self._initializer()
        return self.layer(keras.layers.Dense, name, width, kernel_initializer=initializer)(x)

    def mlp(self, x: Tensor, name: str, hidden_width: int, tanh_gelu: bool = False) -> Tensor:
        y = self.linear(x, f"{name}_expand", hidden_width)
        if tanh_gelu:
            y = self._tanh_gelu(y, f"{name}_gelu")
        else:
            y = self.layer(keras.layers.Activation, f"{name}_gelu", "gelu")(y)
        return self.linear(y, f"{name}_reduce", x.shape[-1])

    def _tanh_gelu(self, x: Tensor, name: str) -> Tensor:
        """Applies GELU's approximation by tanh, for which no layer has a name.

        It is written as `x * sigmoid(x * (a + b * x * x))`, which is the same in fewer layers.
        """
        layers = keras.layers
        y = self.layer(layers.Multiply, f"{name}_square")([x, x])
        y = self.layer(layers.Rescaling, f"{name}_factor", **TANH_GELU_FACTOR)(y)
        y = self.layer(layers.Multiply, f"{name}_cubic")([x, y])
        y = self.layer(layers.Activation, f"{name}_sigmoid", "sigmoid")(y)
        return self.layer(layers.Multiply, name)([x, y])

    def hard_sigmoid(self, x: Tensor, name: str) -> Tensor:
        """Rises from 0 at -3 to 1 at 3. Keras 2.6's function of this name is steeper."""
        y = self.layer(keras.layers.Rescaling, f"{name}_line", 1 / 6, 0.5)(x)
        return self.layer(keras.layers.ReLU, name, max_value=1.0)(y)

    def hard_swish(self, x: Tensor, name: str) -> Tensor:
        if keras_api.HARD_SWISH:
            return self.layer(keras.layers.Activation, name, keras_api.HARD_SWISH)(x)
        return self.layer(keras.layers.Multiply, name)([x, self.hard_sigmoid(x, f"{name}_gate")])

    def depthwise(
        self, x: Tensor, name: str, size: int, stride: int = 1, use_bias: bool = True
    ) -> Tensor:
        x, padding = self._padded(x, name, size, stride, "same")
        arguments = {"strides": stride, "padding": padding, "use_bias": use_bias}
        kind = partial(keras.layers.DepthwiseConv2D, depthwise_initializer=self._initializer())
        return self.layer(kind, name + PER_CHANNEL, size, **arguments)(x)

    def layer_scale(self, x: Tensor, name: str, initial: float) -> Tensor:
        """Multiplies each channel by a weight of its own (Touvron et al., 2021)."""
        constant = keras.initializers.Constant(initial)
        arguments = {"use_bias": False, "depthwise_initializer": constant}
        return self.layer(keras.layers.DepthwiseConv2D, name + PER_CHANNEL, 1, **arguments)(x)

    def dense(self, x: Tensor, name: str, width: int, use_bias: bool = True) -> Tensor:
        """Applies the head, after any noise that goes before it."""
        arguments = {"use_bias": use_bias, "kernel_initializer": self._initializer(is_head=True)}
        head = self.layer(keras.layers.Dense, name, width, **arguments)
        return head(self._noise.after(x, BEFORE_HEAD))

    @contextlib.contextmanager
    def building_own_layers(self) -> Iterator[None]:
        """Gives any Keras layer made inside the precision, and names and weights that repeat."""
        policy = keras.mixed_precision.global_policy()
        python_state = random.getstate()
        numpy_state = np.random.get_state()
        if self._seed is not None:
            random.seed(self._seed)  # Keras 3 seeds its initializers from here.
            np.random.seed(self._seed)
        try:
            keras.mixed_precision.set_global_policy(self.policy)
            with keras_api.building_afresh(self._seed):
                yield
        finally:
            keras.mixed_precision.set_global_policy(policy)
            random.setstate(python_state)
            np.random.set_state(numpy_state)

    def _padded(
        self, x: Tensor, name: str, size: int, stride: int, padding: str
    ) -> tuple[Tensor, str]:
        """Gives a convolution's input, and the padding that is left for it to do."""
        if self.symmetric_padding and padding == "same" and stride > 1 and size > 1:
            return self.layer(keras.layers.ZeroPadding2D, f"{name}_pad", size // 2)(x), "valid"
        return x, padding

    def _initializer(self, is_head: bool = False) -> keras.initializers.Initializer:
        seed = None if self._seeds is None else next(self._seeds) % (2**31 - 1)
        if self._is_blank and not is_head:
            return keras.initializers.Zeros()
        return keras.initializers.VarianceScaling(1.0, "fan_in", seed=seed)

    def _groups(self, name: str, channels: int) -> int:
        key = "num_groups" if "num_groups" in self.norm_layer else "channels_per_group"
        divisor = int(self.norm_layer.get("num_groups") or self.norm_layer["channels_per_group"])
        if channels % divisor:
            raise UserError(
                f"norm-layer: {key} {divisor} does not divide the {channels} channels of {name}."
            )
        return divisor if key == "num_groups" else channels // divisor
