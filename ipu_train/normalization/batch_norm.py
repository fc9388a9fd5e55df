"""The deferred batch-norm layer."""

from __future__ import annotations

import types
from typing import Callable, Sequence

from ipu_train import arguments
from ipu_train.compat import Variable, backend, is_ipu_strategy, keras, keras_api
from ipu_train.compat.common import require_tensorflow
from ipu_train.compat.poplar import fused_batch_norm_takes_float16
from ipu_train.lazy import tf
from ipu_train.normalization import kernels
from ipu_train.normalization.carriers import Carrier, MomentChannel, send_nothing, send_to_buffer
from ipu_train.normalization.pooling import Moments
from ipu_train.normalization.recording import recorder_of

# Arguments of the stock layer that are accepted only while switched off, and why.
_UNSUPPORTED = {
    "renorm": "it needs weights beyond the four of batch norm",
    "adjustment": "apply it in a layer of its own",
    "virtual_batch_size": "use micro-batches of that size, with gradient accumulation",
}
_PLAIN = ("momentum", "epsilon", "center", "scale", "synchronized", "fused", "unbiased_variance")
_SERIALIZERS = {
    "initializer": keras.initializers,
    "regularizer": keras.regularizers,
    "constraint": keras.constraints,
}
_SERIALIZED = (
    *(f"{weight}_{kind}" for weight in ("beta", "gamma") for kind in _SERIALIZERS),
    "moving_mean_initializer",
    "moving_variance_initializer",
)


@keras.utils.register_keras_serializable("ipu_train")
class BatchNormIPU(keras.layers.BatchNormalization):
    """Keras's `BatchNormalization`, with a forward pass that writes no variable.

    It is a subclass of the stock layer with the same arguments and weights, and normalizes each
    micro-batch by its own moments. Those leave as the gradients of `moving_mean` and
    `moving_variance`, which are therefore listed as trainable, or off an IPU through a variable
    that the backward pass writes. An optimizer from `wrap_optimizer` or
    `add_bn_moving_vars_updates_to_optimizer` pools them and moves the statistics once per update.
    An IPU needs this layer. Elsewhere, `prepare` does the same for stock layers.

    Args:
        axis: The axis or axes of the channels.
        momentum: The share of the moving statistics that each weight update keeps.
        epsilon: Added to the variance before its square root is taken.
        center: Whether to add the learned offset `beta`.
        scale: Whether to multiply by the learned scale `gamma`.
        beta_initializer, gamma_initializer: As in the stock layer.
        moving_mean_initializer, moving_variance_initializer: As in the stock layer.
        beta_regularizer, gamma_regularizer: As in the stock layer.
        beta_constraint, gamma_constraint: As in the stock layer.
        synchronized: Whether to normalize by the moments of all replicas' micro-batches together.
        fused: False keeps the layer off TensorFlow's fused kernel, as in Keras 2.6.
        unbiased_variance: Whether the stored variance has Bessel's correction. By default it does
            where the installed stock layer's does.
        **kwargs: Those of any Keras layer, such as `name`.

    Example:
        model = keras.Sequential([keras.Input((8,)), ipu_train.BatchNormIPU(momentum=0.9)])
        model.compile(ipu_train.wrap_optimizer(model, "sgd", batch_config), "mse")
    """

    def __init__(
        self,
        axis: int | Sequence[int] = -1,
        momentum: float = 0.99,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        beta_initializer: str | keras.initializers.Initializer = "zeros",
        gamma_initializer: str | keras.initializers.Initializer = "ones",
        moving_mean_initializer: str | keras.initializers.Initializer = "zeros",
        moving_variance_initializer: str | keras.initializers.Initializer = "ones",
        beta_regularizer: keras.regularizers.Regularizer | None = None,
        gamma_regularizer: keras.regularizers.Regularizer | None = None,
        beta_constraint: keras.constraints.Constraint | None = None,
        gamma_constraint: keras.constraints.Constraint | None = None,
        *,
        synchronized: bool = False,
        fused: bool | None = None,
        unbiased_variance: bool | None = None,
        **kwargs: object,
    ) -> None:
        require_tensorflow(type(self).__name__)
        for name, reason in _UNSUPPORTED.items():
            if kwargs.pop(name, None):
                raise ValueError(f"BatchNormIPU does not support {name}: {reason}.")
        for name in ("renorm_clipping", "renorm_momentum"):
            kwargs.pop(name, None)
        # We derive from the stock layer for the sake of `isinstance`, and use none of its code.
        keras.layers.Layer.__init__(self, **kwargs)
        self.renorm = False
        self.virtual_batch_size = None
        self.adjustment = None
        if epsilon < 0:
            raise ValueError(f"epsilon cannot be negative, but is {epsilon}.")
        self.axis = axis if isinstance(axis, int) else tuple(axis)
        self.momentum = arguments.number("momentum", momentum, most=1)
        self.epsilon = float(epsilon)
        self.center = center
        self.scale = scale
        self.beta_initializer = keras.initializers.get(beta_initializer)
        self.gamma_initializer = keras.initializers.get(gamma_initializer)
        self.moving_mean_initializer = keras.initializers.get(moving_mean_initializer)
        self.moving_variance_initializer = keras.initializers.get(moving_variance_initializer)
        self.beta_regularizer = keras.regularizers.get(beta_regularizer)
        self.gamma_regularizer = keras.regularizers.get(gamma_regularizer)
        self.beta_constraint = keras.constraints.get(beta_constraint)
        self.gamma_constraint = keras.constraints.get(gamma_constraint)
        self.synchronized = synchronized
        self.fused = fused
        self.unbiased_variance = unbiased_variance
        self.supports_masking = True
        self._channel = MomentChannel(self.name)
        # A plain object, so that Keras does not take the variable for a weight.
        self._moments_buffer = types.SimpleNamespace(is_open=False, sums=None)
        #: Set where micro-batches run side by side, so that no pass may write a variable.
        self.writes_nothing = False
        self._values_per_example: int | None = None
        self.moments_observer: Callable[[Moments], None] | None = None

    def build(self, input_shape: Sequence[int | None]) -> None:
        shape = tuple(input_shape)
        rank = len(shape)
        given = (self.axis,) if isinstance(self.axis, int) else self.axis
        axes = sorted({axis % rank for axis in given if -rank <= axis < rank})
        if len(axes) != len(given) or any(shape[axis] is None for axis in axes):
            raise ValueError(
                f"Layer {self.name!r} needs axis={self.axis} to name distinct axes of known "
                f"length, but its input has shape {shape}."
            )
        self.input_spec = keras.layers.InputSpec(ndim=rank, axes={a: shape[a] for a in axes})
        self._reduced_axes = tuple(axis for axis in range(rank) if axis not in axes)
        self._broadcast_shape = tuple(shape[a] if a in axes else 1 for a in range(rank))
        self._stock_is_unbiased = self.dtype != "float64" and keras_api.stock_variance_is_unbiased(
            rank, axes, self.fused
        )

        def add(name: str, constraint: object, regularizer: object = None) -> Variable:
            return self.add_weight(
                name=name,
                shape=(shape[axes[0]],) if len(axes) == 1 else self._broadcast_shape,
                dtype="float64" if self.dtype == "float64" else "float32",
                initializer=getattr(self, f"{name}_initializer"),
                regularizer=regularizer,
                constraint=constraint,
                trainable=True,
                **keras_api.KEEP_FLOAT32,
            )

        self.gamma = (
            add("gamma", self.gamma_constraint, self.gamma_regularizer) if self.scale else None
        )
        self.beta = (
            add("beta", self.beta_constraint, self.beta_regularizer) if self.center else None
        )
        self.moving_mean = add("moving_mean", Carrier(self, is_mean=True))
        self.moving_variance = add("moving_variance", Carrier(self, is_mean=False))
        self.built = True

    def call(
        self, inputs: tf.Tensor, training: bool | None = None, mask: tf.Tensor | None = None
    ) -> tf.Tensor:
        inputs = tf.cast(inputs, self.compute_dtype)
        mask = mask if keras_api.STOCK_BATCH_NORM_READS_MASKS else None
        training = self.trainable and keras_api.resolve_training(training)
        if tf.is_tensor(training):
            return tf.cond(
                tf.cast(training, tf.bool),
                lambda: self._normalize_by_batch(inputs, mask),
                lambda: self._normalize_by_statistics(inputs),
            )
        if training:
            return self._normalize_by_batch(inputs, mask)
        return self._normalize_by_statistics(inputs)

    def compute_output_shape(self, input_shape: tf.TensorShape) -> tf.TensorShape:
        return input_shape

    def get_config(self) -> dict[str, object]:
        config = keras.layers.Layer.get_config(self)
        config["axis"] = self.axis if isinstance(self.axis, int) else list(self.axis)
        config.update({name: getattr(self, name) for name in _PLAIN})
        for name in _SERIALIZED:
            config[name] = _SERIALIZERS[name.rsplit("_", 1)[1]].serialize(getattr(self, name))
        return config

    def _normalize_by_batch(self, inputs: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        plain = mask is None and not self.synchronized
        if plain and self._stays_float16(inputs) and fused_batch_norm_takes_float16():
            gamma, beta = (tf.cast(x, tf.float16) for x in self.scale_and_offset())
            outputs, moments = kernels.fused_training(inputs, gamma, beta, self.epsilon)
        elif plain and self._can_fuse(inputs) and keras_api.fused_batch_norm_is_stable():
            outputs, moments = kernels.fused_training(
                inputs, *self.scale_and_offset(), self.epsilon
            )
        else:
            values = tf.cast(inputs, self.moving_mean.dtype)
            if mask is not None:
                values = kernels.with_finite_padding(values, mask)
            mean, variance, count = kernels.moments(
                values, self._reduced_axes, mask, self.synchronized
            )
            outputs = self._normalize(values, mean, variance)
            shape = self.moving_mean.shape
            moments = Moments(tf.reshape(mean, shape), tf.reshape(variance, shape), count)
        positions = [inputs.shape[axis] for axis in self._reduced_axes if axis != 0]
        self._values_per_example = tf.TensorShape(positions).num_elements()
        return self.defer_moments(outputs, moments)

    def defer_moments(self, outputs: tf.Tensor, moments: Moments) -> tf.Tensor:
        """Returns `outputs`, whose gradient then brings `moments` to the optimizer."""
        if self.moments_observer is not None:
            self.moments_observer(moments)
            return outputs
        carriers = map(tf.convert_to_tensor, (self.moving_mean, self.moving_variance))
        recorder = recorder_of(self)
        may_write = not keras_api.calls_leave_no_trace()
        if may_write and recorder is not None:
            recorder.record(moments)
            return send_nothing(outputs, *carriers)
        if may_write and self.moments_buffer() is not None:
            return send_to_buffer(outputs, moments, self.moments_buffer(), *carriers)
        return self._channel.send(outputs, moments, *carriers)

    def _normalize_by_statistics(self, inputs: tf.Tensor) -> tf.Tensor:
        # A true gradient here would be mistaken for moments.
        mean = tf.stop_gradient(tf.convert_to_tensor(self.moving_mean))
        variance = tf.stop_gradient(tf.convert_to_tensor(self.moving_variance))
        if self._stays_float16(inputs):
            gamma, beta = self.scale_and_offset()
            scale = gamma * tf.math.rsqrt(variance + self.epsilon)
            return kernels.float16_inference(inputs, mean, scale, beta)
        if self._can_fuse(inputs):
            return kernels.fused_inference(
                inputs, mean, variance, *self.scale_and_offset(), self.epsilon
            )
        return self._normalize(tf.cast(inputs, mean.dtype), mean, variance)

    def _normalize(self, values: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor) -> tf.Tensor:
        mean, variance, gamma, beta = (
            tf.reshape(x, self._broadcast_shape) for x in (mean, variance, *self.scale_and_offset())
        )
        outputs = (values - mean) * (gamma * tf.math.rsqrt(variance + self.epsilon)) + beta
        return tf.cast(outputs, self.compute_dtype)

    def scale_and_offset(self) -> tuple[tf.Tensor, tf.Tensor]:
        shape = self.moving_mean.shape
        dtype = self.moving_mean.dtype
        return (
            tf.convert_to_tensor(self.gamma) if self.scale else tf.ones(shape, dtype),
            tf.convert_to_tensor(self.beta) if self.center else tf.zeros(shape, dtype),
        )

    def _stays_float16(self, inputs: tf.Tensor) -> bool:
        """Whether to compute in float16, as an IPU has no room for float32 activations."""
        return (
            self.dtype == "float16"
            and is_ipu_strategy()
            and self._reduced_axes == tuple(range(inputs.shape.rank - 1))
            and inputs.shape.rank <= 5
            and inputs.shape[1:].is_fully_defined()
        )

    def _can_fuse(self, inputs: tf.Tensor) -> bool:
        rank = inputs.shape.rank
        return (
            self.fused is not False
            and self._reduced_axes == tuple(range(rank - 1))
            and (rank == 4 or (rank == 5 and inputs.shape[1:].is_fully_defined()))
            and inputs.dtype.name in keras_api.FUSED_DTYPES
        )

    # What the optimizer asks of the layer.

    def open_moments_buffer(self) -> None:
        """Makes each later backward pass off an IPU leave its moments in a variable."""
        self._moments_buffer.is_open = not self.writes_nothing
        self.moments_buffer()

    def moments_buffer(self) -> tf.Variable | None:
        buffer = self._moments_buffer
        if not (buffer.is_open and self.built) or is_ipu_strategy():
            return None
        if buffer.sums is None:
            shape = (3, *self.moving_mean.shape)
            dtype = self.moving_mean.dtype
            buffer.sums = backend.hidden_variable(self, "moments_buffer", shape, dtype, 0)
        return buffer.sums

    def micro_batch_count(self, micro_batch_size: int) -> tf.Tensor:
        """Returns the values per channel in the micro-batch whose gradients were taken last."""
        count = self._channel.last_count()
        if count is not None:
            return count
        if (
            self._values_per_example is None
            and self.stores_unbiased
            and self.moments_buffer() is None
        ):
            raise ValueError(
                f"Layer {self.name!r} cannot count its samples for Bessel's correction. Give its "
                "input a fixed height and width, or build it with unbiased_variance=False."
            )
        return tf.constant(float(micro_batch_size * (self._values_per_example or 1)))

    @property
    def stores_unbiased(self) -> bool:
        return self._stock_is_unbiased if self.unbiased_variance is None else self.unbiased_variance


def is_stock_batch_norm(layer: keras.layers.Layer) -> bool:
    """Whether it is Keras's layer or a subclass of it, other than ours."""
    return isinstance(layer, keras_api.BATCH_NORM_BASE) and not isinstance(layer, BatchNormIPU)
