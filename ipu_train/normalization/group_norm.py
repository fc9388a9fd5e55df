"""Group normalization (Wu and He, 2018), for the Keras that has none."""

from __future__ import annotations

from typing import Sequence

import tensorflow as tf

from ipu_train.compat import keras, keras_api


@keras.utils.register_keras_serializable("ipu_train")
class GroupNormalization(keras.layers.Layer):
    """Normalizes each image over groups of neighbouring channels, which come last.

    With `strided_channel_grouping`, channel `c` is in group `c % groups`, as in the Poplar SDK.
    """

    def __init__(
        self,
        groups: int = 32,
        epsilon: float = 1e-3,
        gamma_initializer: str = "ones",
        beta_initializer: str = "zeros",
        strided_channel_grouping: bool = False,
        **kwargs: object,
    ) -> None:
        super().__init__(**kwargs)
        self.groups = groups
        self.epsilon = epsilon
        self.gamma_initializer = gamma_initializer
        self.beta_initializer = beta_initializer
        self.strided_channel_grouping = strided_channel_grouping

    def build(self, input_shape: Sequence[int]) -> None:
        shared = {"shape": (input_shape[-1],), "dtype": "float32", **keras_api.KEEP_FLOAT32}
        self.gamma = self.add_weight(name="gamma", initializer=self.gamma_initializer, **shared)
        self.beta = self.add_weight(name="beta", initializer=self.beta_initializer, **shared)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        shape = tf.shape(inputs)
        size = inputs.shape[-1] // self.groups
        if self.strided_channel_grouping:
            grouped_shape, axes = [shape[0], -1, size, self.groups], [1, 2]
        else:
            grouped_shape, axes = [shape[0], -1, self.groups, size], [1, 3]
        grouped = tf.reshape(tf.cast(inputs, tf.float32), grouped_shape)
        mean, variance = tf.nn.moments(grouped, axes, keepdims=True)
        normalized = tf.reshape((grouped - mean) * tf.math.rsqrt(variance + self.epsilon), shape)
        outputs = tf.cast(normalized * self.gamma + self.beta, inputs.dtype)
        return tf.ensure_shape(outputs, inputs.shape)

    def get_config(self) -> dict[str, object]:
        names = ["groups", "epsilon", "gamma_initializer", "beta_initializer"]
        if self.strided_channel_grouping:  # Releases without the option still read other models.
            names.append("strided_channel_grouping")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}
