"""The layers that the networks are made of, in one precision and with one kind of norm."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any, Callable, Mapping

from ipu_train.compat import generation, keras
from ipu_train.errors import UserError
from ipu_train.model.spiking_layers import TimeFoldedConv2D
from ipu_train.normalization.batch_norm import BatchNormIPU
from ipu_train.normalization.group_norm import GroupNormalization
from ipu_train.normalization.td_batch_norm import TdBatchNorm

Tensor = Any  # A symbolic Keras tensor.
EPSILON = 1.001e-5
_BEFORE_HEAD = "features"


class Parts:
    """For a model that leaves this package, `stock` builds with Keras's own batch norm, and
    `folded` with a bias on each convolution in its place.

    For a model that trains, `noise` gives each class of noise layer its arguments, and under
    `after` the layers that it follows. Without those, it comes just before the head.
    """

    def __init__(
        self,
        norm_layer: Mapping[str, Any],
        policy: str = "float32",
        seed: int | None = None,
        stock: bool = False,
        folded: bool = False,
        symmetric_padding: bool = False,
        strided_groups: bool = False,
        first_block_projects: bool = False,
        group_norm_class: Callable[..., keras.layers.Layer] | None = None,
        noise: Mapping[type, Mapping[str, Any]] | None = None,
    ) -> None:
        self.policy = keras.mixed_precision.Policy(policy)
        self.first_block_projects = first_block_projects
        self._norm_layer = norm_layer
        self._momentum = norm_layer.get("momentum", 0.97)
        self._seeds = None if seed is None else itertools.count(seed * 1000)
        self._stock = stock
        self._folded = folded
        self._symmetric_padding = symmetric_padding
        self._group_norm_class = (
            group_norm_class or generation.STOCK_GROUP_NORM or GroupNormalization
        )
        if strided_groups:  # Keras's own layer has no such option.
            self._group_norm_class = partial(
                group_norm_class or GroupNormalization, strided_channel_grouping=True
            )
        self._noise = noise or {}
        # Apart from the weights' seeds, so that adding noise leaves the initial weights alone.
        self._noise_seeds = None if seed is None else itertools.count(seed * 1000 + 999, -1)

    def layer(
        self, kind: Callable[..., Any], name: str, *args: Any, **kwargs: Any
    ) -> Callable[[Any], Tensor]:
        layer = kind(*args, name=name, dtype=self.policy, **kwargs)
        return lambda inputs: self._noisy(layer(inputs), name)

    def conv(
        self, x: Tensor, name: str, width: int, size: int, stride: int = 1, padding: str = "same"
    ) -> Tensor:
        if self._symmetric_padding and padding == "same" and stride > 1 and size > 1:
            x = self.layer(keras.layers.ZeroPadding2D, f"{name}_pad", size // 2)(x)
            padding = "valid"
        return self.layer(
            TimeFoldedConv2D if len(x.shape) == 5 else keras.layers.Conv2D,
            name,
            width,
            size,
            strides=stride,
            padding=padding,
            use_bias=self._folded,
            kernel_initializer=self._initializer(),
        )(x)

    def norm(self, x: Tensor, name: str, gamma: str = "ones") -> Tensor:
        if self._folded:
            return x
        shared = {"epsilon": EPSILON, "gamma_initializer": gamma, "beta_initializer": "zeros"}
        if self._norm_layer["name"] == "group_norm":
            groups = self._groups(name, x.shape[-1])
            return self.layer(self._group_norm_class, name, groups=groups, **shared)(x)
        if self._stock:
            stock = keras.layers.BatchNormalization
            return self.layer(stock, name, momentum=self._momentum, **shared)(x)
        return self._deferred(BatchNormIPU, name, **shared)(x)

    def td_norm(self, x: Tensor, name: str, alpha: float, threshold: float) -> Tensor:
        if self._norm_layer["name"] == "group_norm":
            raise UserError("A spiking network is built on batch norm, not on group_norm.")
        if self._folded:
            return x
        return self._deferred(TdBatchNorm, name, alpha, threshold, epsilon=EPSILON)(x)

    def relu(self, x: Tensor, name: str) -> Tensor:
        return self.layer(keras.layers.Activation, name, "relu")(x)

    def add(self, x: Tensor, y: Tensor, name: str) -> Tensor:
        return self.layer(keras.layers.Add, name)([x, y])

    def dense(self, x: Tensor, name: str, width: int) -> Tensor:
        head = self.layer(keras.layers.Dense, name, width, kernel_initializer=self._initializer())
        return head(self._noisy(x, _BEFORE_HEAD))

    def _deferred(self, kind: type, name: str, *args: Any, **kwargs: Any) -> Any:
        # One convention for the variance, so that a recipe means the same with either Keras.
        shared = {"momentum": self._momentum, "unbiased_variance": False}
        return self.layer(kind, name, *args, **shared, **kwargs)

    def _noisy(self, x: Tensor, place: str) -> Tensor:
        for kind, settings in self._noise.items():
            arguments = dict(settings)
            if place in (arguments.pop("after", None) or [_BEFORE_HEAD]):
                seed = None if self._noise_seeds is None else next(self._noise_seeds)
                name = f"{place}_{kind.__name__}"
                x = kind(**arguments, seed=seed, name=name, dtype=self.policy)(x)
        return x

    def _initializer(self) -> keras.initializers.Initializer:
        seed = None if self._seeds is None else next(self._seeds) % (2**31 - 1)
        return keras.initializers.VarianceScaling(1.0, "fan_in", seed=seed)

    def _groups(self, name: str, channels: int) -> int:
        key = "num_groups" if "num_groups" in self._norm_layer else "channels_per_group"
        divisor = int(self._norm_layer[key])
        if channels % divisor:
            raise UserError(
                f"norm-layer: {key} {divisor} does not divide the {channels} channels of {name}."
            )
        return divisor if key == "num_groups" else channels // divisor
