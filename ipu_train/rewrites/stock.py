"""From deferred batch norms to stock ones, for a model that leaves this package."""

from __future__ import annotations

from ipu_train.compat import all_layers, keras
from ipu_train.normalization.batch_norm import BatchNormIPU
from ipu_train.normalization.td_batch_norm import TdBatchNorm
from ipu_train.rewrites.copying import Converter, Layer, StockBatchNorm
from ipu_train.rewrites.deferred import replace_norm
from ipu_train.rewrites.swapping import BATCH_NORM, understands


def to_stock_batch_norm(model: keras.Model) -> keras.Model:
    """The reverse of `defer_batch_norm`: a copy that plain Keras can load and run.

    A `TdBatchNorm` becomes a stock layer whose gamma holds its `alpha * threshold`.

    Args:
        model: A built functional or Sequential model. It is left as it is.

    Example:
        ipu_train.to_stock_batch_norm(model).save("plain.keras")
    """
    remedy = (
        "Build it again with keras.layers.BatchNormalization, and copy each layer's weights "
        "with get_weights and set_weights."
    )
    return Converter(lambda x: isinstance(x, BatchNormIPU), _stock_like, remedy).convert(model)


def stock(model: keras.Model) -> keras.Model:
    """Puts stock batch norms into the model itself. Its weights keep their names and values."""
    for layer in all_layers(model):
        if understands(layer, BatchNormIPU, BATCH_NORM) and layer.built:
            replace_norm(layer, _stock_like(layer))
    return model


def _stock_like(layer: Layer) -> Layer:
    config = layer.get_config()
    del config["unbiased_variance"], config["fused"]
    if isinstance(layer, TdBatchNorm):
        del config["alpha"], config["threshold"]
        config["scale"] = True
    if not config["synchronized"]:
        del config["synchronized"]
    if not isinstance(config["axis"], int) and len(config["axis"]) == 1:
        (config["axis"],) = config["axis"]
    return StockBatchNorm.from_config(config)
