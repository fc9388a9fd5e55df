"""TensorFlow, Keras, NumPy and SciPy, loaded on first use.

A file that declares options is read by `--help` and `--dry-run`, which must not wait for them.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

__all__ = ["keras", "np", "scipy", "tf"]


class _Module:
    def __init__(self, name: str, attribute: str | None = None) -> None:
        self._name = name
        self._attribute = attribute

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):  # Tools probe every global for such names.
            raise AttributeError(name)
        module = importlib.import_module(self._name)
        return getattr(getattr(module, self._attribute) if self._attribute else module, name)


if TYPE_CHECKING:
    import numpy as np
    import scipy
    import tensorflow as tf

    from ipu_train.compat import keras
else:
    keras = _Module("ipu_train.compat", "keras")
    np = _Module("numpy")
    scipy = _Module("scipy")
    tf = _Module("tensorflow")
