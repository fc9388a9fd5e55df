"""Changing what one object's method does, while the object keeps its class, config and weights."""

from __future__ import annotations

import functools
import inspect
import types
from typing import Any, Callable, Dict, Tuple

from ipu_train.compat.common import keras

# Gets the object, its former method, and the call's positional and named arguments.
Replacement = Callable[[Any, Callable[..., Any], Tuple[Any, ...], Dict[str, Any]], Any]


def override(target: Any, name: str, replacement: Replacement) -> Callable[[], None]:
    """From now on the method runs `replacement`. Returns a function that undoes this."""
    own, former = vars(target).get(name), getattr(target, name)

    def method(_self: Any, *args: Any, **kwargs: Any) -> Any:
        return replacement(_self, own or _inherited(_self, name), args, kwargs)

    # Keras reads the signature, to know whether to pass `training` and `mask`.
    signature = inspect.signature(former)
    first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    method.__signature__ = signature.replace(  # type: ignore[attr-defined]
        parameters=[first, *signature.parameters.values()]
    )
    method.__name__, method.__doc__ = name, former.__doc__
    # Unlike a closure, a bound method follows its object through `copy.deepcopy`.
    bound = vars(target)[name] = types.MethodType(method, target)

    def undo() -> None:
        if vars(target).get(name) is bound:
            del vars(target)[name]
            vars(target).update({name: own} if own else {})

    return undo


def _inherited(target: object, name: str) -> Callable[..., Any]:
    method = inspect.getattr_static(type(target), name)
    if keras.backend.backend() == "torch" and inspect.isfunction(method):
        # `torch.compile` looks a bound method up again by its name, and would find the override.
        return functools.partial(method, target)
    return method.__get__(target, type(target))


def view_as(kind: type, attributes: dict[str, Any]) -> Any:
    """An object of this class that shares these attributes with their owner."""
    view: Any = object.__new__(kind)
    object.__setattr__(view, "__dict__", attributes)
    return view
