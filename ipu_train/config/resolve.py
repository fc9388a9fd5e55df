"""Merging defaults, recipes and flags into a dataclass of options."""

from __future__ import annotations

import reprlib
from typing import Mapping, Sequence, TypeVar

from ipu_train.config.option import Option, classes_in, instance_of, options_of
from ipu_train.config.recipes import Given, Overrides
from ipu_train.errors import UserError, suggestion

T = TypeVar("T")


def resolve(cls: type[T], overrides: Sequence[Overrides]) -> T:
    """Builds the dataclass `cls` from its defaults and the `overrides`, of which later ones win."""
    options = options_of(cls)
    values = {name: option.default for name, option in options.items()}
    for override in overrides:
        given = {name: _parse(options, name, value) for name, value in override.items()}
        for part in classes_in(cls):
            if hasattr(part, "displace"):
                part.displace(values, given)
        values.update(given)
    return instance_of(cls, values)


def _parse(options: Mapping[str, Option], name: str, given: Given) -> object:
    if name not in options:
        hint = suggestion(name, options) or " --help-all lists the options."
        if isinstance(given.raw, dict) and set(given.raw) & set(options):
            hint = f" For a file of many recipes, use --config-path FILE --config {name}."
        raise UserError(f"{given.where}: unknown option {name}.{hint}")
    option = options[name]
    if option.default is None and (given.raw is None or str(given.raw) in ("null", "None")):
        return None
    try:
        return option.parse(given.raw)
    except ValueError as error:
        shown = "empty" if given.raw is None else reprlib.repr(given.raw)
        reason = str(error) if str(error).endswith((".", "?")) else f"{error}."
        raise UserError(f"{given.where}: {name} cannot be {shown}: {reason}") from None
