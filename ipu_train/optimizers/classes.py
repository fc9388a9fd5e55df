"""Checking and finding the optimizer classes that the `add_*` functions build on."""

from __future__ import annotations

from typing import Mapping, Optional

from ipu_train.compat import keras

#: The classes that a saved file may name, beside those that are registered.
CustomObjects = Optional[Mapping[str, object]]


def check_optimizer_class(given: object) -> None:
    if not (isinstance(given, type) and issubclass(given, keras.optimizers.Optimizer)):
        raise TypeError(
            f"Expected an optimizer class, such as keras.optimizers.SGD, not {given!r}. "
            "For an optimizer that exists already, use ipu_train.wrap_optimizer."
        )


def optimizer_class_named(name: str, custom_objects: CustomObjects) -> type:
    """Returns the optimizer class that a saved file gives this name."""
    found = keras.utils.get_registered_object(name, custom_objects)
    found = found or getattr(keras.optimizers, name, None)
    if found is None:
        raise ValueError(f"Unknown optimizer class {name!r}: pass it in custom_objects.")
    return found
