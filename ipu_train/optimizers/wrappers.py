"""The public ways to wrap an optimizer. All set options on one class, so their order is free."""

from __future__ import annotations

import warnings

from ipu_train import arguments
from ipu_train.batch_config import BatchConfig
from ipu_train.compat import all_layers, backend, is_ipu_strategy, keras
from ipu_train.compat.common import TWO_LOSS_SCALES
from ipu_train.normalization.batch_norm import is_stock_batch_norm
from ipu_train.normalization.in_place import is_batch_norm
from ipu_train.normalization.layer_norm import widen_layer_norms
from ipu_train.normalization.recording import recorder_of
from ipu_train.optimizers.hooks import ModelHooks
from ipu_train.optimizers.loss_scale import checked_loss_scale
from ipu_train.optimizers.options import UpdateOptions
from ipu_train.optimizers.originals import check_originals
from ipu_train.optimizers.snapshot import Snapshot
from ipu_train.optimizers.wrapped import WrappedOptimizer, wrapped_class


def add_loss_scaling_to_optimizer(optimizer_class: type, loss_scaling: float | str) -> type:
    """Returns a subclass that scales the loss, so that float16 gradients do not underflow.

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
    return wrapped_class(optimizer_class, loss_scale=setting)


def add_bn_moving_vars_updates_to_optimizer(
    optimizer_class: type,
    model: keras.Model,
    batch_config: BatchConfig,
    bn_momentum: float | None = None,
) -> type:
    """Returns a subclass that moves the statistics of `BatchNormIPU` layers once per update.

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
    wrapped = _for_model(optimizer_class, model, batch_config, bn_momentum)
    check_originals(model)
    if is_ipu_strategy():
        widen_layer_norms(model)
    stock = [x for x in _trainable_stock_norms(model) if not recorder_of(x)]
    if stock:
        warnings.warn(
            f"Layer {stock[0].name!r} is a stock BatchNormalization, so its statistics move on "
            "every micro-batch, unpooled. Use ipu_train.prepare(model, optimizer, batch_config), "
            "or model = ipu_train.defer_batch_norm(model) first.",
            stacklevel=2,
        )
    return wrapped


def add_gradient_accumulation_to_optimizer(
    optimizer_class: type, batch_config: BatchConfig
) -> type:
    """Returns a subclass that applies the mean of each `gradient_accumulation_count` gradients.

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
    return wrapped_class(optimizer_class, batch=_checked_batch(batch_config), accumulates=True)


def wrap_optimizer(
    model: keras.Model,
    optimizer: keras.optimizers.Optimizer | str,
    batch_config: BatchConfig,
    loss_scaling: float | str | None = None,
    bn_momentum: float | None = None,
) -> keras.optimizers.Optimizer:
    """Returns a new optimizer that accumulates gradients, scales the loss and pools moments.

    In the scope of an IPU strategy, the model is set up to accumulate in the SDK instead.

    Args:
        model: The model to train. Its batch norms should be deferred, as by `defer_batch_norm`.
        optimizer: A Keras optimizer or its name. Its settings and state are copied.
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
    optimizer = _optimizer_from(optimizer)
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
    return Snapshot.of(optimizer).restore(cls)


def prepare(
    model: keras.Model,
    optimizer: keras.optimizers.Optimizer | str,
    batch_config: BatchConfig,
    loss_scaling: float | str | None = None,
    bn_momentum: float | None = None,
) -> keras.optimizers.Optimizer:
    """Changes a model's batch norms in place, and returns the optimizer to train it with.

    That optimizer accumulates gradients, scales the loss, and skips an update that is not finite
    without a trace. With one micro-batch an update, training is stock Keras's. With more, or with
    replicas, the statistics move once per update, towards the pooled moments of all its calls.
    The model keeps its class, its layers, its lists of weights and the layout of its files.

    Args:
        model: Any Keras model, built or not. Under an IPU strategy, it needs `BatchNormIPU` layers.
        optimizer: A Keras optimizer or its name. Its settings and state are copied.
        batch_config: How the batch of a weight update is cut.
        loss_scaling: A fixed positive number, or `"dynamic"`. By default a float16 model gets a
            dynamic scale, and any other gets none.
        bn_momentum: One momentum for all the statistics. By default each layer's own is used.

    Example:
        batch_config = ipu_train.BatchConfig(micro_batch_size=8, global_batch_size=64)
        model.compile(ipu_train.prepare(model, keras.optimizers.Adam(0.01), batch_config), "mse")
        model.fit(x, y, batch_size=batch_config.micro_batch_size)
    """
    strategy = getattr(model, "distribute_strategy", None)
    if strategy is not None and not backend.has_strategy():
        with strategy.scope():
            if backend.has_strategy():  # The default strategy counts as none.
                return prepare(model, optimizer, batch_config, loss_scaling, bn_momentum)
    if is_ipu_strategy():
        if stock := _trainable_stock_norms(model):
            raise ValueError(
                f"On an IPU, layer {stock[0].name!r} has to be an ipu_train.BatchNormIPU. Write "
                "that in the model's code, or use model = ipu_train.defer_batch_norm(model) first."
            )
        return wrap_optimizer(model, optimizer, batch_config, loss_scaling, bn_momentum)
    optimizer = _optimizer_from(optimizer)
    kind = type(optimizer)
    if issubclass(kind, WrappedOptimizer):
        kind = wrapped_class(kind, batch=None)
    if loss_scaling is not None:
        kind = wrapped_class(kind, loss_scale=checked_loss_scale(loss_scaling))
    kind = wrapped_class(
        _for_model(kind, model, batch_config, bn_momentum),
        accumulates=True,
        prepared_model=model.name,
        needs_model=any(map(is_batch_norm, all_layers(model))),
    )
    prepared = Snapshot.of(optimizer).restore(kind)
    ModelHooks.of(model).superseded.add(optimizer)
    return prepared


def _for_model(
    optimizer_class: type, model: keras.Model, batch_config: BatchConfig, bn_momentum: float | None
) -> type[WrappedOptimizer]:
    if not isinstance(model, keras.layers.Layer):
        raise TypeError(f"model must be a Keras model, not {model!r}.")
    if bn_momentum is not None:
        bn_momentum = arguments.number("bn_momentum", bn_momentum, most=1)
    return wrapped_class(
        optimizer_class,
        model,
        any(layer.compute_dtype == "float16" for layer in all_layers(model)),
        batch=_checked_batch(batch_config),
        moves_statistics=True,
        bn_momentum=bn_momentum,
    )


def _optimizer_from(given: object) -> keras.optimizers.Optimizer:
    if isinstance(given, type):
        raise TypeError(f"Pass an optimizer, such as {given.__name__}(), not its class.")
    if hasattr(given, "param_groups"):
        raise TypeError("Pass one of keras.optimizers. Those of torch.optim cannot be wrapped.")
    return keras.optimizers.get(given)


def _checked_batch(given: object) -> BatchConfig:
    if not isinstance(given, BatchConfig):
        raise TypeError(f"batch_config must be a BatchConfig, not {given!r}.")
    return given


def _trainable_stock_norms(model: keras.Model) -> list[keras.layers.Layer]:
    return [x for x in all_layers(model) if is_stock_batch_norm(x) and x.trainable]
