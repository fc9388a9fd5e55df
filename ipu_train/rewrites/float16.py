"""An IPU's float16 on a CPU or GPU: float32 arithmetic between roundings to float16."""

from __future__ import annotations

from functools import partial
from typing import Callable

import tensorflow as tf

from ipu_train.compat import keras, keras_api
from ipu_train.model.weights import own_weights
from ipu_train.optimizers import float16
from ipu_train.rewrites.swapping import override_call

layers = keras.layers

# These only select or move values, so float16 values stay float16 values both ways.
_EXACT = (layers.Flatten, layers.InputLayer, layers.MaxPooling2D, layers.ZeroPadding2D)
# Under mixed precision their weights are cast to float16, while those of norms are not.
_MULTIPLYING = (
    *(layers.Conv1D, layers.Conv2D, layers.Conv3D, layers.Conv2DTranspose),
    *(layers.DepthwiseConv2D, layers.SeparableConv2D, layers.Dense),
)


class Float16Rounding:
    """Rounds a tensor, and its gradient on the way back, to float16 values held in float32."""

    def __init__(self, saturate: bool) -> None:
        # XLA makes one pass over memory of the dozen ops that rounding takes.
        self._round = tf.function(
            partial(float16.round_to_nearest, saturate=saturate), jit_compile=True
        )

    def __call__(self, values: tf.Tensor) -> tf.Tensor:
        """Anything but float32 values passes as it is."""
        if not tf.is_tensor(values) or values.dtype != tf.float32:
            return values
        return tf.custom_gradient(lambda x: (self._round(x), self._round))(
            tf.convert_to_tensor(values)
        )


def in_float16(model: keras.Model, rounding: Float16Rounding) -> keras.Model:
    """Makes the model's layers round their kernels and outputs, whatever their class."""

    def rounded(
        layer: keras.layers.Layer, call: Callable[..., tf.Tensor], *args: object, **kwargs: object
    ) -> tf.Tensor:
        weights = {id(x) for x in own_weights(layer)} if isinstance(layer, _MULTIPLYING) else ()
        saved = {key: x for key, x in vars(layer).items() if id(x) in weights}
        vars(layer).update({key: rounding(keras_api.tf_variable(x)) for key, x in saved.items()})
        try:
            return tf.nest.map_structure(rounding, call(*args, **kwargs))
        finally:
            vars(layer).update(saved)

    for operation in keras_api.operations_of(model):
        if not _is_exact(operation):
            override_call(operation, partial(rounded, operation))
    return model


def _is_exact(layer: keras.layers.Layer) -> bool:
    if type(layer) is layers.Activation:
        return layer.activation in (keras.activations.relu, keras.activations.linear)
    return type(layer) in _EXACT or keras_api.is_graph_model(layer)
