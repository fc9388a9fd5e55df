"""Layers over sequences of spikes. Time is axis 1."""

from __future__ import annotations

from typing import Callable

import tensorflow as tf

from ipu_train import arguments
from ipu_train.compat import backend, keras
from ipu_train.model.spec import Shape


@keras.utils.register_keras_serializable("ipu_train")
class LIF(keras.layers.Layer):
    """Leaky integrate-and-fire neurons, from input currents to spikes of 0 or 1. Axis 1 is time.

    Each step, the potential is `decay` times the last one plus the input. From `threshold` up the
    neuron fires, and its potential is reset to 0. No gradient flows through the decision to reset.

    Args:
        threshold: The potential at which a neuron fires.
        decay: The share of its potential that a neuron keeps from one step to the next.
        surrogate_width: A spike's gradient is a triangle of area 1 that reaches this far to either
            side of the threshold.
        **kwargs: Those of any Keras layer, such as `name`.

    Example:
        >>> ipu_train.LIF()(tf.fill((1, 4), 0.6)).numpy().tolist()
        [[0.0, 0.0, 1.0, 0.0]]
    """

    def __init__(
        self,
        threshold: float = 1.0,
        decay: float = 0.5,
        surrogate_width: float = 1.0,
        **kwargs: object,
    ) -> None:
        super().__init__(**kwargs)
        self.threshold = arguments.positive("threshold", threshold)
        self.decay = arguments.number("decay", decay, most=1)
        self.surrogate_width = arguments.positive("surrogate_width", surrogate_width)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        self.compute_output_shape(inputs.shape)
        # In 16 bits, a small current would be lost beside the potential.
        return tf.cast(
            tf.custom_gradient(self._integrate)(backend.widened(inputs)), self.compute_dtype
        )

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        if len(input_shape) < 2 or not input_shape[1]:
            raise ValueError(
                f"Layer {self.name!r} needs a known number of time steps, at least 1, on axis 1, "
                f"but its input has shape {tuple(input_shape)}."
            )
        return input_shape

    def get_config(self) -> dict[str, object]:
        names = ("threshold", "decay", "surrogate_width")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}

    def _integrate(self, currents: tf.Tensor) -> tuple[tf.Tensor, Callable[..., tf.Tensor]]:
        zero = tf.zeros((), currents.dtype)
        potentials: list[tf.Tensor] = []
        fired: list[tf.Tensor] = []
        for current in tf.unstack(currents, axis=1):
            if potentials:
                current += self.decay * tf.where(fired[-1], zero, potentials[-1])
            potentials.append(current)
            fired.append(current >= self.threshold)

        def backward(upstream: tf.Tensor) -> tf.Tensor:
            gradients: list[tf.Tensor] = []
            steps = zip(tf.unstack(upstream, len(fired), axis=1), potentials, fired)
            for spike_gradient, potential, reset in reversed(list(steps)):
                gradient = spike_gradient * self._surrogate(potential)
                if gradients:
                    gradient += self.decay * tf.where(reset, zero, gradients[-1])
                gradients.append(gradient)
            return tf.stack(gradients[::-1], axis=1)

        return tf.cast(tf.stack(fired, axis=1), currents.dtype), backward

    def _surrogate(self, potential: tf.Tensor) -> tf.Tensor:
        width = self.surrogate_width
        return tf.nn.relu(width - tf.abs(potential - self.threshold)) / width**2


@keras.utils.register_keras_serializable("ipu_train")
class RepeatOverTime(keras.layers.Layer):
    def __init__(self, time_steps: int, **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.time_steps = arguments.count("time_steps", time_steps)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.stack([inputs] * self.time_steps, axis=1)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], self.time_steps, *input_shape[1:])

    def get_config(self) -> dict[str, object]:
        return {**super().get_config(), "time_steps": self.time_steps}


@keras.utils.register_keras_serializable("ipu_train")
class TimeFoldedConv2D(keras.layers.Conv2D):
    """One convolution for all time steps, which it folds into the batch."""

    # A batch norm after it can be merged into its kernel and bias.
    folds_like_conv2d = True

    def build(self, input_shape: Shape) -> None:
        super().build((None, *input_shape[-3:]))

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        outputs = super().call(tf.reshape(inputs, [-1, *inputs.shape[2:]]))
        return tf.reshape(outputs, [-1, inputs.shape[1], *outputs.shape[1:]])

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        image_shape = super().compute_output_shape((None, *input_shape[-3:]))[1:]
        return (*input_shape[:-3], *image_shape)
