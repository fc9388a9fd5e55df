"""L2 regularization as part of any optimizer."""

from __future__ import annotations

from typing import Any

from ipu_train import arguments
from ipu_train.compat import Array, Variable, backend, keras, ops, optimizer_api
from ipu_train.optimizers.classes import CustomObjects, check_optimizer_class, optimizer_class_named
from ipu_train.optimizers.snapshot import Snapshot

# Saved files name every such class by this, and hold the rest under this key of its config.
_SAVED_CLASS_NAME = "IpuTrainL2Optimizer"
_CONFIG_KEY = "ipu_train_l2"


def add_l2_regularization(optimizer_class: type, l2_regularization: float) -> type[L2Regularized]:
    """Returns a subclass that adds `l2_regularization * w` to the gradient of each weight.

    The term is added once per weight update, after unscaling and clipping. It never reaches the
    moving statistics of a batch norm. The order of the `add_*` functions does not matter.

    Args:
        optimizer_class: A Keras optimizer class, or the result of another `add_*` function.
        l2_regularization: The coefficient. It equals a penalty of half of it times `w**2`.

    Example:
        optimizer = ipu_train.add_l2_regularization(keras.optimizers.SGD, 1e-4)(0.1)
    """
    check_optimizer_class(optimizer_class)
    l2 = arguments.number("l2_regularization", l2_regularization)
    attributes: dict[str, object] = {"__module__": __name__}
    if issubclass(optimizer_class, L2Regularized):
        bases: tuple[type, ...] = (optimizer_class,)
        attributes["l2_regularization"] = optimizer_class.l2_regularization + l2
    else:
        bases = (L2Regularized, *optimizer_api.with_penalty_hooks(optimizer_class))
        attributes.update(l2_regularization=l2, _unregularized=optimizer_class)
    if not hasattr(optimizer_class, "_base"):
        return type(_SAVED_CLASS_NAME, bases, attributes)
    # A class from the other `add_*` functions is saved as its base, which has to have the term.
    base = add_l2_regularization(optimizer_class._base, l2)
    attributes.update(_base=base, _unregularized=base._unregularized)
    return type(optimizer_class.__name__, bases, attributes)


class L2Regularized:
    """What `add_l2_regularization` adds to an optimizer class."""

    l2_regularization: float
    _unregularized: type

    def penalized(self, gradient: Array, variable: Variable) -> Array:
        gradient = ops.convert_to_tensor(gradient)
        weight = backend.read(backend.variable(variable))
        return gradient + self.l2_regularization * ops.cast(weight, gradient.dtype)

    def get_config(self) -> dict[str, object]:
        base = keras.utils.get_registered_name(self._unregularized)
        own = {"base": base, "l2_regularization": self.l2_regularization}
        return {**super().get_config(), _CONFIG_KEY: own}  # type: ignore[misc]

    @classmethod
    def class_of(cls, config: dict[str, Any], custom_objects: CustomObjects) -> type[L2Regularized]:
        """Returns the class that wrote this config."""
        own = config[_CONFIG_KEY]
        base = optimizer_class_named(own["base"], custom_objects)
        return add_l2_regularization(base, own["l2_regularization"])

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: CustomObjects = None
    ) -> L2Regularized:
        if cls is L2Regularized:
            return cls.class_of(config, custom_objects).from_config(config, custom_objects)
        rest = {name: value for name, value in config.items() if name != _CONFIG_KEY}
        with keras.utils.custom_object_scope(custom_objects or {}):
            return super().from_config(rest)  # type: ignore[misc]

    def __reduce__(self) -> tuple[object, ...]:
        if hasattr(self, "_base"):  # The other wrappers know of this one.
            return super().__reduce__()  # type: ignore[return-value]
        return _unpickled, (self._unregularized, self.l2_regularization, Snapshot.of(self))


def _unpickled(base: type, l2: float, snapshot: Snapshot) -> L2Regularized:
    return snapshot.restore(add_l2_regularization(base, l2))


keras.utils.get_custom_objects()[_SAVED_CLASS_NAME] = L2Regularized
