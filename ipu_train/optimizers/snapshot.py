"""An optimizer's settings and state, from which one of a wrapped class can go on."""

from __future__ import annotations

import inspect
import numbers
import re
import warnings
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, Collection, NamedTuple, Sequence

import numpy as np

from ipu_train.compat import Variable, backend, copies_of, keras, keras_api, optimizer_api
from ipu_train.optimizers.options import UpdateOptions

# A wrapped optimizer's config holds its `UpdateOptions` under this key.
CONFIG_KEY = "ipu_train"
# A wrapper's state opens with the loss scale's, and then the count of accumulated micro-batches.
_SCALARS = 4
_ATOMS = (type(None), numbers.Number, str, bytes, np.ndarray, np.generic, type(re.compile("")))


class _Value(NamedTuple):
    name: str
    array: np.ndarray


@dataclass(frozen=True)
class Snapshot:
    config: dict[str, Any]
    #: What the config may have left out.
    attributes: dict[str, object]
    base_state: list[_Value]
    wrapper_state: list[_Value]
    wrapper_options: UpdateOptions
    #: The keys of the variables that it has state for.
    trained: Sequence[str] = ()
    #: How many of the base optimizer's variables come before `base_state`.
    first: int = 0

    @classmethod
    def of(cls, optimizer: keras.optimizers.Optimizer) -> Snapshot:
        config = optimizer_api.live_config(optimizer)
        config.pop(CONFIG_KEY, None)
        attributes = optimizer_api.settings_outside_config(optimizer)
        settings = {name: _plain(value) for name, value in attributes.items() if _is_setting(value)}
        base_state = _values(optimizer_api.base_variables(optimizer))
        update = getattr(optimizer, "weight_update", None)
        trained = optimizer_api.trained_keys(optimizer)
        if update is None:
            return cls(config, settings, base_state, [], UpdateOptions(), trained)
        if update.inherited is None:
            return cls(config, settings, base_state, _values(update.state), update.options, trained)
        # It is not built yet, and so still has to get the rest of its own forerunner's state.
        base_state += update.inherited.base_state
        return replace(
            update.inherited, config=config, attributes=settings, base_state=base_state, first=0
        )

    def restore(self, kind: type) -> keras.optimizers.Optimizer:
        """Returns a new optimizer of this class. It gets its slots' values when it is built."""
        arguments = self._arguments_for(getattr(kind, "_base", kind))
        optimizer = optimizer_api.from_live_config(kind, arguments)
        for name, value in self.attributes.items():
            setattr(optimizer, name, value)
        # The count of steps, the learning rate, and any other variable of the constructor's.
        first = optimizer_api.base_variables(optimizer)
        _assign(first, self.base_state[: len(first)])
        update = getattr(optimizer, "weight_update", None)
        if update is not None:
            if self._scales_as(update.options):
                _assign(update.create_scalars(), self.wrapper_state[:_SCALARS])
            update.inherited = replace(
                self, base_state=self.base_state[len(first) :], first=len(first)
            )
        return optimizer

    def restore_slots(self, optimizer: keras.optimizers.Optimizer) -> None:
        """Gives an optimizer from `restore` its slots and sums, now that it is built."""
        update = optimizer.weight_update
        slots = optimizer_api.base_variables(optimizer)[self.first :]
        with backend.outside_trace():
            has_stepped = optimizer.iterations.numpy() > 0
            # Keras starts an average at the first step, which newly unfrozen weights have missed.
            for average, weight in optimizer_api.averages(optimizer) if has_stepped else ():
                _assign([average], _values([weight]))
        is_same = not self._has_other_variables(optimizer) and _assign(slots, self.base_state)
        scope = f"{self.config.get('name')}/"
        lost = [] if is_same else _assign_by_name(slots, self.base_state, scope)
        if lost and has_stepped:
            warnings.warn(
                f"The optimizer had state, such as {lost[0]!r}, for variables other than those "
                "that it now trains. That state is dropped. Its count of steps is kept.",
                stacklevel=2,
            )
        sums = self.wrapper_state[_SCALARS:]
        is_same &= self._scales_as(update.options) and self.wrapper_options.batch == update.batch
        if sums and sums[0].array and not (is_same and _assign(update.state[_SCALARS:], sums)):
            warnings.warn(
                "The optimizer was partway through an accumulation. As its batch, loss scale or "
                "variables have changed, those micro-batches are dropped.",
                stacklevel=2,
            )

    def _has_other_variables(self, optimizer: keras.optimizers.Optimizer) -> bool:
        """Whether it now trains other weights of the same model, maybe of the same shapes."""
        model = optimizer.trained_model()
        weights = () if model is None else map(backend.key, model.weights)
        is_same_model = not set(self.trained).isdisjoint(weights)
        return is_same_model and self.trained != optimizer_api.trained_keys(optimizer)

    def _scales_as(self, options: UpdateOptions) -> bool:
        return bool(self.wrapper_state) and self.wrapper_options.loss_scale == options.loss_scale

    def _arguments_for(self, kind: type) -> dict[str, object]:
        """Returns the config, made to fit a constructor that `get_config` was not written for."""
        kind = getattr(kind, "_unregularized", kind)
        parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]  # type: ignore[misc]
        arguments = dict(self.config)
        if all(x.kind is not x.VAR_KEYWORD for x in parameters):
            arguments = {x.name: arguments[x.name] for x in parameters if x.name in arguments}
        for name in (x.name for x in parameters if x.name not in arguments):
            for attribute in {name, f"_{name}"} & self.attributes.keys():
                arguments[name] = self.attributes[attribute]
        return arguments


def _is_setting(value: object) -> bool:
    """Whether it is plain data or a function, and so holds no variable."""
    if isinstance(value, dict):
        return all(map(_is_setting, value.values()))
    if isinstance(value, (list, tuple, set, frozenset)):
        return all(map(_is_setting, value))
    if inspect.ismethod(value):
        return not isinstance(value.__self__, keras.optimizers.Optimizer)
    return isinstance(value, _ATOMS) or callable(value)


def _plain(value: object) -> object:
    """Returns a copy of a container, without Keras's tracking."""
    if isinstance(value, dict):
        return {key: _plain(x) for key, x in value.items()}
    if isinstance(value, list):
        return [_plain(x) for x in value]
    return set(value) if isinstance(value, set) else value


def _values(variables: Sequence[Variable]) -> list[_Value]:
    return [_Value(keras_api.variable_path(x), np.array(x.numpy())) for x in variables]


def _assign(variables: Collection[Variable], values: Sequence[_Value]) -> bool:
    """Assigns the values in order if all shapes agree, and returns whether they do."""
    if [tuple(x.shape) for x in variables] != [x.array.shape for x in values]:
        return False
    with backend.outside_trace():
        for variable, value in zip(variables, values):
            for copy in copies_of(backend.variable(variable)):
                copy.assign(value.array)
    return True


def _assign_by_name(
    variables: Sequence[Variable], values: Sequence[_Value], scope: str
) -> list[str]:
    """Assigns values to the variables of the same names, and returns the names left over."""
    groups: dict[str, tuple[list[Variable], list[_Value]]] = defaultdict(lambda: ([], []))
    for variable in variables:
        groups[keras_api.variable_path(variable).rpartition(scope)[2]][0].append(variable)
    for value in values:
        groups[value.name.rpartition(scope)[2]][1].append(value)
    return [name for name, (new, old) in groups.items() if old and not _assign(new, old)]
