"""Layer norm in float32, for float16 models on an IPU.

Keras's layer leaves float16 to TensorFlow, and Graphcore's TensorFlow differs in two places. Its
`tf.nn.moments` stays in float16, where a deviation of 256 overflows once it is squared. And its
`fused_batch_norm` fails on float16 inputs with a float32 scale, as mixed precision has them.
"""

from __future__ import annotations

from ipu_train.compat import all_layers, backend, keras, override
from ipu_train.compat.overriding import Args, Kwargs, Method
from ipu_train.lazy import tf


def widen_layer_norms(model: keras.Model) -> None:
    """Makes each stock layer norm with float16 outputs compute in float32, in place."""
    for layer in all_layers(model):
        is_stock = type(layer).call is keras.layers.LayerNormalization.call
        if is_stock and layer.compute_dtype == "float16":
            override(layer, "call", _call_in_float32)


@backend.untraced
def _call_in_float32(
    layer: keras.layers.LayerNormalization, _: Method, args: Args, kwargs: Kwargs
) -> tf.Tensor:
    (inputs,) = (*args, *kwargs.values())
    values = tf.cast(inputs, tf.float32)
    mean, variance = tf.nn.moments(values, layer.axis, keepdims=True)
    outputs = (values - mean) * tf.math.rsqrt(variance + layer.epsilon)
    shape = [length if axis in layer.axis else 1 for axis, length in enumerate(values.shape)]
    if layer.scale:
        outputs *= tf.reshape(tf.cast(layer.gamma, tf.float32), shape)
    if layer.center:
        outputs += tf.reshape(tf.cast(layer.beta, tf.float32), shape)
    return tf.cast(outputs, layer.compute_dtype)
