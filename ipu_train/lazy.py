"""TensorFlow, Keras and NumPy, loaded on first use.

A file that declares options is read by `--help` and `--dry-run`, which must not wait for them.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

__all__ = ["keras", "np", "tf"]


class _Module:
    def __init__(self, name: str, attribute: str | None = None) -> None:
        self._name, self._attribute = name, attribute

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):  # Tools probe every global for such names.
            raise AttributeError(name)
        module = importlib.import_module(self._name)
        return getattr(getattr(module, self._attribute) if self._attribute else module, name)


if TYPE_CHECKING:
    import numpy as np
    import tensorflow as tf

    from ipu_train.compat import keras
else:
    np, tf, keras = _Module("numpy"), _Module("tensorflow"), _Module("ipu_train.compat", "keras")
