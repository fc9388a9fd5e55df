"""The layers that the networks are made of, in one precision and with one kind of norm."""

from __future__ import annotations

import itertools
from typing import Any, Callable, Mapping

from ipu_train.compat import generation, keras
from ipu_train.errors import UserError
from ipu_train.normalization.batch_norm import BatchNormIPU
from ipu_train.normalization.group_norm import GroupNormalization

Tensor = Any  # A symbolic Keras tensor.
EPSILON = 1.001e-5


class Parts:
    """For a model that leaves this package, `stock` builds with Keras's own batch norm, and
    `folded` with a bias on each convolution in its place."""

    def __init__(
        self,
        norm_layer: Mapping[str, Any],
        policy: str = "float32",
        seed: int | None = None,
        stock: bool = False,
        folded: bool = False,
        symmetric_padding: bool = False,
        group_norm_class: Callable[..., keras.layers.Layer] | None = None,
    ) -> None:
        self.policy = keras.mixed_precision.Policy(policy)
        self._norm_layer = norm_layer
        self._seeds = None if seed is None else itertools.count(seed * 1000)
        self._stock = stock
        self._folded = folded
        self._symmetric_padding = symmetric_padding
        self._group_norm_class = (
            group_norm_class or generation.STOCK_GROUP_NORM or GroupNormalization
        )

    def layer(self, kind: Callable[..., Any], name: str, *args: Any, **kwargs: Any) -> Any:
        return kind(*args, name=name, dtype=self.policy, **kwargs)

    def conv(
        self, x: Tensor, name: str, width: int, size: int, stride: int = 1, padding: str = "same"
    ) -> Tensor:
        if self._symmetric_padding and padding == "same" and stride > 1 and size > 1:
            x = self.layer(keras.layers.ZeroPadding2D, f"{name}_pad", size // 2)(x)
            padding = "valid"
        return self.layer(
            keras.layers.Conv2D,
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
        momentum = self._norm_layer.get("momentum", 0.97)
        if self._stock:
            return self.layer(keras.layers.BatchNormalization, name, momentum=momentum, **shared)(x)
        # One convention, so that a recipe means the same with either Keras.
        return self.layer(BatchNormIPU, name, momentum=momentum, unbiased_variance=False, **shared)(
            x
        )

    def relu(self, x: Tensor, name: str) -> Tensor:
        return self.layer(keras.layers.Activation, name, "relu")(x)

    def add(self, x: Tensor, y: Tensor, name: str) -> Tensor:
        return self.layer(keras.layers.Add, name)([x, y])

    def dense(self, x: Tensor, name: str, width: int) -> Tensor:
        return self.layer(keras.layers.Dense, name, width, kernel_initializer=self._initializer())(
            x
        )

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
