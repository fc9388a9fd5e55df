"""From stock batch norms to deferred ones."""

from __future__ import annotations

from ipu_train.compat import all_layers, become, keras, keras_api
from ipu_train.errors import UserError
from ipu_train.normalization.batch_norm import BatchNormIPU, is_stock_batch_norm
from ipu_train.rewrites.copying import Converter, Layer, StockBatchNorm
from ipu_train.rewrites.swapping import BATCH_NORM, understands
from ipu_train.rewrites.weight_files import exchange_files_with_stock


def defer_batch_norm(model: keras.Model) -> keras.Model:
    """An uncompiled copy of a model, with `BatchNormIPU` in place of `BatchNormalization`.

    Weights, names, frozen layers and sharing carry over. The original is left as it is. A model
    that cannot be copied faithfully is refused. `prepare` takes any, but not on an IPU.

    Args:
        model: A built functional or Sequential model. Such models may be nested in it.

    Example:
        model = ipu_train.defer_batch_norm(keras.applications.MobileNetV2(weights=None))
    """
    remedy = "Write ipu_train.BatchNormIPU in its code where it has BatchNormalization."
    copy = Converter(is_stock_batch_norm, _deferred_like, remedy).convert(model)
    exchange_files_with_stock(copy)
    return copy


def deferred(model: keras.Model) -> keras.Model:
    """Defers the batch norms of the model itself, and so reaches those inside any code."""
    for layer in all_layers(model):
        if understands(layer, StockBatchNorm, BATCH_NORM) and layer.built:
            # One convention for the variance, so that a recipe means the same with either Keras.
            replace_norm(layer, _deferred_like(layer, unbiased_variance=False))
        elif is_stock_batch_norm(layer) and layer.trainable and layer.built:
            raise UserError(
                f"The statistics of layer {layer.name} cannot be deferred, since it is a subclass "
                "of BatchNormalization or uses an argument such as renorm. Use the plain layer, "
                "derive yours from ipu_train.BatchNormIPU, or freeze it."
            )
        if isinstance(layer, BatchNormIPU):
            layer.writes_nothing = True
    return model


def replace_norm(layer: Layer, replacement: Layer) -> None:
    """Turns a built batch norm into an unbuilt one of the other kind, with the same weights."""
    rank, lengths = layer.input_spec.ndim, layer.input_spec.axes
    replacement.activity_regularizer = layer.activity_regularizer
    replacement.build(tuple(lengths.get(a, lengths.get(a - rank)) for a in range(rank)))
    for name in ("gamma", "beta", "moving_mean", "moving_variance"):
        if getattr(replacement, name) is not None:
            source, target = getattr(layer, name), getattr(replacement, name)
            target.assign(source.numpy().astype(target.numpy().dtype))
            if name in ("gamma", "beta"):
                keras_api.copy_trainable_flag(source, target)
    become(layer, replacement)


def _deferred_like(layer: Layer, **changes: bool) -> Layer:
    # Keras 2.6 leaves this out of its config, though it decides which variance is stored.
    unfused = {"fused": False} if getattr(layer, "fused", None) is False else {}
    return BatchNormIPU.from_config({**layer.get_config(), **unfused, **changes})
