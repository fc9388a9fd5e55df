"""How options are declared. One dataclass field gives a flag, recipe key, parser and help.

Each part of the program has a small dataclass of its own options. `part` and `parts` nest them,
while flags and recipe keys stay flat. A dataclass may also define two methods:

- `check(self)` raises a `UserError` for values that do not go together.
- `displace(values, given)`, a static method, drops the inherited `values` that `given` outdates.
"""

from __future__ import annotations

import copy
import dataclasses
from dataclasses import dataclass, replace
from typing import Any, Collection, Iterator, Mapping, TypeVar

from ipu_train.config.values import Parser

T = TypeVar("T")

ABBREVIATIONS = {"model": "model-name", "gradient-accumulation": "gradient-accumulation-count"}


@dataclass(frozen=True)
class Option:
    """What `option` declares. `options_of` adds the flag's `name`, and its `group` in the help."""

    default: object
    parse: Parser
    help: str
    may_change: bool
    poplar_only: bool
    name: str = ""
    group: str = ""


def option(
    default: object,
    parse: Parser,
    help: str,
    *,
    may_change: bool = False,
    poplar_only: bool = False,
) -> Any:
    """Declares an option as a dataclass field.

    With `may_change`, a resumed run may differ in it. With `poplar_only`, it applies only on an
    IPU.
    """
    metadata = {"option": Option(default, parse, help, may_change or poplar_only, poplar_only)}
    return dataclasses.field(default_factory=lambda: copy.copy(default), metadata=metadata)


def part(cls: type) -> Any:
    """A field that holds another dataclass of options."""
    return dataclasses.field(default_factory=cls, metadata={"parts": (cls,), "single": True})


def parts(*classes: type) -> Any:
    """A field that holds a tuple, with one instance of each of these dataclasses."""
    return dataclasses.field(
        default_factory=lambda: tuple(cls() for cls in classes), metadata={"parts": classes}
    )


def classes_in(cls: type) -> Iterator[type]:
    """The dataclass, and those of all its parts."""
    yield cls
    for field in dataclasses.fields(cls):
        for inner in field.metadata.get("parts", ()):
            yield from classes_in(inner)


def options_of(cls: type, group: str = "") -> dict[str, Option]:
    """Every option by its flag's name. A class's `title` starts a group of the help."""
    group = getattr(cls, "title", group)
    options = {}
    for field in dataclasses.fields(cls):
        if "parts" in field.metadata:
            for inner in field.metadata["parts"]:
                options.update(options_of(inner, group))
        else:
            options[_flag(field)] = replace(
                field.metadata["option"], name=_flag(field), group=group
            )
    return options


def instance_of(cls: type[T], values: Mapping[str, object]) -> T:
    """The dataclass with these values by flag name, checked from its parts upwards."""
    arguments: dict[str, object] = {}
    for field in dataclasses.fields(cls):  # type: ignore[arg-type]
        inner = tuple(instance_of(x, values) for x in field.metadata.get("parts", ()))
        if "parts" in field.metadata:
            arguments[field.name] = inner[0] if "single" in field.metadata else inner
        else:
            arguments[field.name] = values[_flag(field)]
    instance = cls(**arguments)
    if hasattr(instance, "check"):
        instance.check()
    return instance


def values_of(settings: Any) -> dict[str, Any]:
    """Plain values that JSON and YAML can hold, by flag name."""
    values = {}
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if "parts" in field.metadata:
            inner_parts = (value,) if "single" in field.metadata else value
            for inner in inner_parts:
                values.update(values_of(inner))
        else:
            values[_flag(field)] = _plain(value)
    return values


def filled(settings: T, values: Mapping[str, object]) -> T:
    """A copy in which each option that is None has its entry of `values`, by flag name."""
    changes: dict[str, object] = {}
    for field in dataclasses.fields(settings):  # type: ignore[arg-type]
        value = getattr(settings, field.name)
        if "single" in field.metadata:
            changes[field.name] = filled(value, values)
        elif "parts" in field.metadata:
            changes[field.name] = tuple(filled(inner, values) for inner in value)
        elif value is None:
            changes[field.name] = values.get(_flag(field))
    return replace(settings, **changes)  # type: ignore[type-var]


def reset(settings: T, names: Collection[str]) -> T:
    """A copy in which the options with these flag names have their defaults."""
    changes: dict[str, object] = {}
    for field in dataclasses.fields(settings):  # type: ignore[arg-type]
        if "single" in field.metadata:
            changes[field.name] = reset(getattr(settings, field.name), names)
        elif _flag(field) in names:
            changes[field.name] = field.metadata["option"].default
    return replace(settings, **changes)  # type: ignore[type-var]


def canonical_name(spelling: str) -> str:
    name = spelling.strip().replace("_", "-")
    return ABBREVIATIONS.get(name, name)


def _flag(field: dataclasses.Field[object]) -> str:
    return field.name.replace("_", "-")


def _plain(value: object) -> object:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, str):
        return str(value)
    return list(value) if isinstance(value, tuple) else value
