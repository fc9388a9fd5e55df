"""Changing what one object's method does, while the object keeps its class, config and weights."""

from __future__ import annotations

import functools
import inspect
import types
from typing import Callable, Dict, Tuple, TypeVar

from ipu_train.compat.common import keras

Method = Callable[..., object]
Args = Tuple[object, ...]
Kwargs = Dict[str, object]
T = TypeVar("T")


def override(
    target: T, name: str, replacement: Callable[[T, Method, Args, Kwargs], object]
) -> Callable[[], None]:
    """Makes one object's method run `replacement`, and returns a function that undoes this.

    `replacement` gets the object, its former method, and the call's positional and named arguments.
    """
    own, former = vars(target).get(name), getattr(target, name)

    def method(_self: T, *args: object, **kwargs: object) -> object:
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


def _inherited(target: object, name: str) -> Method:
    """Returns the method as the object's class has it."""
    method = inspect.getattr_static(type(target), name)
    if keras.backend.backend() == "torch" and inspect.isfunction(method):
        # `torch.compile` looks a bound method up again by its name, and would find the override.
        return functools.partial(method, target)
    return method.__get__(target, type(target))


def view_as(kind: type[T], attributes: dict[str, object]) -> T:
    """Returns an object of this class that shares these attributes with their owner."""
    view = object.__new__(kind)
    object.__setattr__(view, "__dict__", attributes)
    return view
