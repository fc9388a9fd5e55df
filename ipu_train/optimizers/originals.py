"""Catches the unfreezing of a layer whose copy is what is being trained."""

from __future__ import annotations

import weakref
from typing import MutableMapping

from ipu_train.compat import all_layers, keras

_frozen_originals: MutableMapping[keras.layers.Layer, weakref.ref[keras.layers.Layer]]
_frozen_originals = weakref.WeakKeyDictionary()


def remember_original(copy: keras.layers.Layer, original: keras.layers.Layer) -> None:
    if original.weights and not original.trainable:
        _frozen_originals[copy] = weakref.ref(original)


def check_originals(model: keras.Model) -> None:
    """Refuses a model with a frozen copy of a layer that has since been unfrozen."""
    for layer in all_layers(model) if _frozen_originals else ():
        original = _frozen_originals.get(layer, lambda: None)()
        if layer.trainable:
            # Its user knows of the copy, and may freeze it again.
            _frozen_originals.pop(layer, None)
        elif original is not None and original.trainable:
            raise ValueError(
                f"Layer {layer.name!r} was unfrozen in the original model, but this is the copy "
                "that defer_batch_norm made, where it is still frozen. Unfreeze it through the "
                "copy's get_layer, or use ipu_train.prepare, which makes no copy."
            )
