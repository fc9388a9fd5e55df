"""Deciding whether a rewrite understands a layer, and changing what a layer computes."""

from __future__ import annotations

import functools
import inspect
from typing import Callable, Mapping

import tensorflow as tf

from ipu_train.compat import keras

Check = Callable[[object], bool]


def anything(_: object) -> bool:
    return True


def is_off(value: object) -> bool:
    return not value


def equals(*allowed: object) -> Check:
    return lambda value: (tuple(value) if isinstance(value, list) else value) in allowed


def any_of(*entries: str) -> dict[str, Check]:
    """Entries that may have any value."""
    return dict.fromkeys(entries, anything)


def weight_entries(*weights: str) -> dict[str, Check]:
    """The entries that say how these weights start and are trained, not what they compute."""
    kinds = ("initializer", "regularizer", "constraint")
    return {f"{weight}_{kind}": anything for weight in weights for kind in kinds}


# Keras itself heeds these, around the layer's `call`.
_COMMON = dict.fromkeys(
    ("name", "trainable", "dtype", "batch_input_shape", "activity_regularizer"), anything
)
BATCH_NORM = {
    **dict.fromkeys(("axis", "momentum", "epsilon", "center", "scale"), anything),
    **weight_entries("beta", "gamma", "moving_mean", "moving_variance"),
    **dict.fromkeys(("synchronized", "fused", "unbiased_variance"), anything),
    # Without `renorm`, the other two have no effect.
    "renorm": is_off,
    "renorm_clipping": anything,
    "renorm_momentum": anything,
}


def understands(
    layer: keras.layers.Layer, kind: type[keras.layers.Layer] | None, entries: Mapping[str, Check]
) -> bool:
    """Whether the layer is of exactly this class, and each entry of its config passes a check.

    An entry that has no check fails, so a new argument of Keras's is never ignored.
    """
    checks = {**_COMMON, **entries}
    return type(layer) is kind and all(
        key in checks and checks[key](value) for key, value in layer.get_config().items()
    )


def normalizes_last_axis(layer: keras.layers.Layer) -> bool:
    """For a built batch norm, stock or deferred."""
    return list(layer.input_spec.axes) in ([-1], [layer.input_spec.ndim - 1])


def override_call(layer: keras.layers.Layer, replacement: Callable[..., tf.Tensor]) -> None:
    """From now on the layer runs `replacement(call, *args, **kwargs)`, given its former `call`.

    It keeps its class and weights, so this reaches into subclassed models too.
    """
    call = layer.call

    @functools.wraps(call)
    def overridden(*args: object, **kwargs: object) -> tf.Tensor:
        return replacement(call, *args, **kwargs)

    overridden.__signature__ = inspect.signature(call)  # type: ignore[attr-defined]
    vars(layer)["call"] = overridden
