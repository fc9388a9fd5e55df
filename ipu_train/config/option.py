"""How an option is declared: one dataclass field gives its flag, recipe key, parser and help."""

from __future__ import annotations

import copy
import dataclasses
from dataclasses import dataclass
from typing import Any

from ipu_train.config.values import Parser

ABBREVIATIONS = {"model": "model-name", "gradient-accumulation": "gradient-accumulation-count"}


@dataclass(frozen=True)
class Option:
    name: str
    default: Any
    parse: Parser
    help: str
    group: str
    may_change: bool
    poplar_only: bool

    @property
    def attribute(self) -> str:
        return self.name.replace("-", "_")


def option(
    default: Any, parse: Parser, help: str, *, may_change: bool = False, poplar_only: bool = False
) -> Any:
    """`may_change`: a resumed run may differ in it. `poplar_only`: emulation cannot apply it."""
    metadata = {
        "default": default,
        "parse": parse,
        "help": help,
        "may_change": may_change or poplar_only,
        "poplar_only": poplar_only,
    }
    return dataclasses.field(default_factory=lambda: copy.copy(default), metadata=metadata)


def options_of(*groups: type) -> dict[str, Option]:
    """Every option by its flag's name. A group's title is its docstring."""
    options = (
        Option(field.name.replace("_", "-"), group=str(group.__doc__), **field.metadata)
        for group in groups
        for field in dataclasses.fields(group)
    )
    return {option.name: option for option in options}


def canonical_name(spelling: str) -> str:
    name = spelling.strip().replace("_", "-")
    return ABBREVIATIONS.get(name, name)
