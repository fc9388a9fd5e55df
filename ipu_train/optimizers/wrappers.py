"""The `add_*` functions. Each sets options on one shared subclass, so their order is immaterial."""

from __future__ import annotations

import dataclasses
import warnings
import weakref
from typing import Any

import tensorflow as tf

from ipu_train import arguments
from ipu_train.batch_config import BatchConfig
from ipu_train.compat import all_layers, is_ipu_strategy, keras, optimizer_api
from ipu_train.compat.common import TWO_LOSS_SCALES, inert_loss_scale_optimizer
from ipu_train.optimizers.classes import check_optimizer_class, optimizer_class_named
from ipu_train.optimizers.l2 import L2Regularized
from ipu_train.optimizers.loss_scale import DYNAMIC, checked_loss_scale, initial_scale
from ipu_train.optimizers.weight_update import UpdateOptions, WeightUpdate

# Saved files name every wrapped class by this, and hold the rest under this key of its config.
_SAVED_CLASS_NAME = "IpuTrainOptimizer"
_CONFIG_KEY = "ipu_train"
_InertLossScaleOptimizer = inert_loss_scale_optimizer()


def add_loss_scaling_to_optimizer(optimizer_class: type, loss_scaling: float | str) -> type:
    """A subclass of an optimizer that scales the loss, so that float16 gradients do not underflow.

    Gradients are unscaled in float32 before clipping. An update in which any is not finite is
    skipped whole. A custom step must take its gradients of `optimizer.scale_loss(loss)`.

    Args:
        optimizer_class: A Keras optimizer class, or the result of another `add_*` function.
        loss_scaling: A fixed positive number, or `"dynamic"` for a scale that adapts.

    Example:
        optimizer = ipu_train.add_loss_scaling_to_optimizer(keras.optimizers.SGD, "dynamic")(0.1)
    """
    setting = checked_loss_scale(loss_scaling)
    if getattr(optimizer_class, "_options", UpdateOptions()).loss_scale not in (None, setting):
        raise ValueError(TWO_LOSS_SCALES.format(other="a second add_loss_scaling_to_optimizer"))
    return _wrap(optimizer_class, loss_scale=setting)


def add_bn_moving_vars_updates_to_optimizer(
    optimizer_class: type,
    model: keras.Model,
    batch_config: BatchConfig,
    bn_momentum: float | None = None,
) -> type:
    """A subclass that moves the statistics of `BatchNormIPU` layers once per weight update.

    They move towards the mean and variance of the whole global batch.

    Args:
        optimizer_class: A Keras optimizer class, or the result of another `add_*` function.
        model: The model that the optimizer will train.
        batch_config: How the batch of a weight update is cut.
        bn_momentum: One momentum for all the statistics. By default each layer's own is used.

    Example:
        sgd = keras.optimizers.SGD
        sgd = ipu_train.add_bn_moving_vars_updates_to_optimizer(sgd, model, batch_config)
        sgd = ipu_train.add_gradient_accumulation_to_optimizer(sgd, batch_config)
        model.compile(sgd(0.1), "mse")
    """
    if not isinstance(model, keras.layers.Layer):
        raise TypeError(f"model must be a Keras model, not {model!r}.")
    if bn_momentum is not None:
        bn_momentum = arguments.number("bn_momentum", bn_momentum, most=1)
    layers = all_layers(model)
    wrapped = _wrap(
        optimizer_class,
        any(layer.compute_dtype == "float16" for layer in layers),
        batch=batch_config,
        moves_statistics=True,
        bn_momentum=bn_momentum,
    )
    wrapped.trained_model = staticmethod(weakref.ref(model))
    stock = [x for x in layers if isinstance(x, keras.layers.BatchNormalization) and x.trainable]
    if stock:
        warnings.warn(
            f"Layer {stock[0].name!r} is a stock BatchNormalization, so its statistics move on "
            "every micro-batch, unpooled. Use model = ipu_train.defer_batch_norm(model) first.",
            stacklevel=2,
        )
    return wrapped


def add_gradient_accumulation_to_optimizer(
    optimizer_class: type, batch_config: BatchConfig
) -> type:
    """A subclass that applies the mean of every `gradient_accumulation_count` micro-batches.

    Schedules, weight decay, bias correction and weight averaging tick once per applied update.
    Under an IPU strategy the SDK accumulates instead, and a count above 1 is refused.

    Args:
        optimizer_class: A Keras optimizer class, or the result of another `add_*` function.
        batch_config: How the batch of a weight update is cut.

    Example:
        batch_config = ipu_train.BatchConfig(micro_batch_size=8, gradient_accumulation_count=4)
        adam = ipu_train.add_gradient_accumulation_to_optimizer(keras.optimizers.Adam, batch_config)
        optimizer = adam(0.001)
    """
    return _wrap(optimizer_class, batch=batch_config, accumulates=True)


def wrap_optimizer(
    model: keras.Model,
    optimizer: keras.optimizers.Optimizer | str,
    batch_config: BatchConfig,
    loss_scaling: float | str | None = None,
    bn_momentum: float | None = None,
) -> keras.optimizers.Optimizer:
    """A new optimizer that accumulates gradients, scales the loss and pools batch-norm statistics.

    In the scope of an IPU strategy, the model is set up to accumulate in the SDK instead.

    Args:
        model: The model to train. Its batch norms should be deferred, as by `defer_batch_norm`.
        optimizer: A Keras optimizer or its name. Its settings are copied, but not its state.
        batch_config: How the batch of a weight update is cut.
        loss_scaling: A fixed positive number, or `"dynamic"`. By default a float16 model gets a
            dynamic scale, and any other gets none.
        bn_momentum: One momentum for all the statistics. By default each layer's own is used.

    Example:
        batch_config = ipu_train.BatchConfig(micro_batch_size=8, global_batch_size=64)
        optimizer = ipu_train.wrap_optimizer(model, keras.optimizers.Adam(0.01), batch_config)
        model.compile(optimizer, "mse")
        model.fit(x, y, batch_size=batch_config.micro_batch_size)
    """
    if isinstance(optimizer, type):
        raise TypeError(f"Pass an optimizer, such as {optimizer.__name__}(), not its class.")
    optimizer = keras.optimizers.get(optimizer)
    cls = add_bn_moving_vars_updates_to_optimizer(type(optimizer), model, batch_config, bn_momentum)
    if loss_scaling is not None:
        cls = add_loss_scaling_to_optimizer(cls, loss_scaling)
    if is_ipu_strategy():
        if not hasattr(model, "set_gradient_accumulation_options"):
            raise ValueError("Make the model in the IPU strategy's scope too, as the SDK requires.")
        count = batch_config.gradient_accumulation_count
        model.set_gradient_accumulation_options(count, "running_mean")
    else:
        cls = add_gradient_accumulation_to_optimizer(cls, batch_config)
    config = optimizer_api.live_config(optimizer)
    config.pop(_CONFIG_KEY, None)
    wrapped = cls.from_config(config)  # type: ignore[attr-defined]
    optimizer_api.copy_settings_outside_config(optimizer, wrapped)
    return wrapped


class WrappedOptimizer(optimizer_api.WrapperHooks):
    """What every wrapped class adds to its base."""

    _base: type
    _options: UpdateOptions
    _model_is_float16: bool

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("loss_scale_factor"):
            raise ValueError(TWO_LOSS_SCALES.format(other="loss_scale_factor"))
        if kwargs.get("gradient_accumulation_steps"):
            raise ValueError(
                "Keras's gradient_accumulation_steps cannot be combined with these wrappers. "
                "Remove it, set the count in the BatchConfig, and use wrap_optimizer or "
                "add_gradient_accumulation_to_optimizer."
            )
        super().__init__(*args, **kwargs)
        options = self._options
        float16 = keras.mixed_precision.global_policy().compute_dtype == "float16"
        if options.loss_scale is None and (float16 or self._model_is_float16):
            options = dataclasses.replace(options, loss_scale=DYNAMIC)
        self.weight_update = WeightUpdate(self, options)

    @staticmethod
    def trained_model() -> keras.Model | None:
        """The model that the class was made for, if there was one."""
        return None

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        """The loss to take gradients of."""
        return self.weight_update.scale_loss(loss)

    @property
    def loss_scale(self) -> tf.Tensor:
        """The current scale; 1 without loss scaling."""
        state = self.weight_update.loss_scale
        return tf.identity(
            state.scale if state else initial_scale(self.weight_update.options.loss_scale)
        )

    @property
    def skipped_updates(self) -> tf.Tensor:
        """How many updates were skipped for gradients or moments that were not finite."""
        state = self.weight_update.loss_scale
        return tf.identity(state.skipped_updates) if state else tf.zeros((), tf.int64)

    def get_config(self) -> dict[str, Any]:
        options = dataclasses.asdict(self.weight_update.options)
        if options["batch"]:
            del options["batch"]["global_batch_size"]
        options["base"] = keras.utils.get_registered_name(self._base)
        return {**super().get_config(), _CONFIG_KEY: options}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        config = dict(config)
        if _CONFIG_KEY not in config:
            with keras.utils.custom_object_scope(custom_objects or {}):
                return super().from_config(config)
        options = dict(config.pop(_CONFIG_KEY))
        name = options.pop("base")
        base = getattr(cls, "_base", None) or optimizer_class_named(name, custom_objects)
        if base is L2Regularized:
            base = L2Regularized.class_of(config, custom_objects)
        batch = options.pop("batch")
        if batch:
            options["batch"] = BatchConfig(**batch)
        return _wrap(base, **options).from_config(config, custom_objects)


keras.utils.get_custom_objects()[_SAVED_CLASS_NAME] = WrappedOptimizer


def _wrap(optimizer_class: Any, model_is_float16: bool = False, **changes: Any) -> Any:
    check_optimizer_class(optimizer_class)
    if "batch" in changes and not isinstance(changes["batch"], BatchConfig):
        raise TypeError(f"batch_config must be a BatchConfig, not {changes['batch']!r}.")
    if issubclass(optimizer_class, WrappedOptimizer):
        bases: tuple[type, ...] = (optimizer_class,)
        base, options = optimizer_class._base, optimizer_class._options
        model_is_float16 |= optimizer_class._model_is_float16
    elif issubclass(optimizer_class, keras.mixed_precision.LossScaleOptimizer):
        raise ValueError(TWO_LOSS_SCALES.format(other="Keras's LossScaleOptimizer"))
    else:
        bases = (WrappedOptimizer, optimizer_class, _InertLossScaleOptimizer)
        base, options = optimizer_class, UpdateOptions()
    if options.batch not in (None, changes.get("batch", options.batch)):
        raise ValueError(
            f"The wrappers got different batches, {options.batch} and {changes['batch']}. "
            "Pass the same BatchConfig to each."
        )
    attributes = {
        "__module__": __name__,
        "_base": base,
        "_options": dataclasses.replace(options, **changes),
        "_model_is_float16": model_is_float16,
    }
    return type(_SAVED_CLASS_NAME, bases, attributes)
