"""Lets a model with `BatchNormIPU` layers exchange weights files with its stock original.

Keras 3's `.weights.h5` names each layer by its class. The older `.h5` lists a nested model's
trainable weights first, among which our statistics count.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
from typing import Callable, Iterator, Mapping, Sequence

import h5py

from ipu_train.compat import all_layers, keras, keras_api, override
from ipu_train.model.weights import short_name
from ipu_train.normalization.batch_norm import BatchNormIPU

_OURS, _STOCK = "batch_norm_ipu", "batch_normalization"


def exchange_files_with_stock(model: keras.Model) -> None:
    if any(isinstance(layer, BatchNormIPU) for layer in all_layers(model)):
        override(model, "save_weights", _save)
        override(model, "load_weights", _load)


def _save(
    model: keras.Model,
    save: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> object:
    path = _path_in(args, kwargs)
    with (
        _in_stock_order(model) if keras_api.saves_older_h5(path, kwargs) else contextlib.ExitStack()
    ):
        result = save(*args, **kwargs)
    if os.path.isfile(path) and h5py.is_hdf5(path):
        _add_names(path, _OURS, _STOCK)
    return result


def _load(
    model: keras.Model,
    load: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> object:
    path = _path_in(args, kwargs)
    if not (os.path.isfile(path) and h5py.is_hdf5(path)):
        return load(*args, **kwargs)
    with h5py.File(path, "r") as file:
        orders, lacks_our_names = _older_orders(file), bool(_missing_names(file, _STOCK, _OURS))
    with contextlib.ExitStack() as stack:
        if orders is not None:
            if not any(order in orders for order in _orders_unlike_stock(model)):
                stack.enter_context(_in_stock_order(model))
        elif lacks_our_names:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            path = shutil.copyfile(path, os.path.join(folder, os.path.basename(path)))
            _add_names(path, _STOCK, _OURS)
        others = {name: value for name, value in kwargs.items() if name != "filepath"}
        return load(path, *args[1:], **others)


def _path_in(args: Sequence[object], kwargs: Mapping[str, object]) -> str:
    return str(args[0] if args else kwargs.get("filepath"))


def _add_names(path: str, old: str, new: str) -> None:
    """Hard links, so the values are stored once and either class finds them."""
    with h5py.File(path, "r+") as file:
        for name, target in _missing_names(file, old, new).items():
            file[name] = file[target]


def _missing_names(file: h5py.File, old: str, new: str) -> dict[str, str]:
    paths: list[str] = []
    file.visit(paths.append)
    renamed = {re.sub(rf"(?<=/){old}(?=(_\d+)?/vars$)", new, x): x for x in paths}
    # Where both classes stand side by side, their numbers say nothing of each other.
    return {
        os.path.dirname(name): os.path.dirname(target)
        for name, target in renamed.items()
        if name != target and f"{name.rsplit('/', 2)[0]}/{new}" not in file
    }


def _older_orders(file: h5py.File) -> list[list[str]] | None:
    """The short names of each layer's weights, if the file has the older format."""
    layers = file.get("model_weights", file)
    if not any(name.startswith("layer_names") for name in layers.attrs):
        return None
    names = [group.attrs.get("weight_names", ()) for group in layers.values()]
    return [[short_name(x.decode() if isinstance(x, bytes) else x) for x in each] for each in names]


def _orders_unlike_stock(model: keras.Model) -> list[list[str]]:
    def orders() -> list[list[str]]:
        lists = [[*x.trainable_weights, *x.non_trainable_weights] for x in model.layers]
        return [[short_name(weight.name) for weight in each] for each in lists]

    with _in_stock_order(model):
        stock = orders()
    return [order for order in orders() if order not in stock]


@contextlib.contextmanager
def _in_stock_order(model: keras.Model) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for layer in all_layers(model):
            if isinstance(layer, BatchNormIPU) and layer.built:
                statistics = [layer.moving_mean, layer.moving_variance]
                stack.enter_context(keras_api.listed_as_not_trainable(layer, statistics))
        yield
