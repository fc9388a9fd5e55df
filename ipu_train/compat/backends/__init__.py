"""Chooses the `Backend` that Keras runs on, and imports no other."""

from ipu_train.compat.backends.base import Array, Backend, GradientPairs, Variable
from ipu_train.compat.common import keras

__all__ = ["Array", "GradientPairs", "Variable", "backend", "ops"]

backend: Backend
if keras.backend.backend() == "tensorflow":
    from ipu_train.compat.backends.tensorflow import TensorFlow

    backend = TensorFlow()
elif keras.backend.backend() == "jax":
    from ipu_train.compat.backends.jax import Jax

    backend = Jax()
elif keras.backend.backend() == "torch":
    from ipu_train.compat.backends.torch import Torch

    backend = Torch()
else:
    raise ImportError("ipu_train needs KERAS_BACKEND to be tensorflow, jax or torch.")

ops = backend.ops
