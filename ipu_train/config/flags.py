"""The options as command-line flags."""

from __future__ import annotations

import argparse
import json
from typing import Any, NoReturn, Sequence

from ipu_train.config.option import ABBREVIATIONS, Option, canonical_name
from ipu_train.config.recipes import Given, Layer
from ipu_train.config.settings import OPTIONS
from ipu_train.config.values import Choice, ListOf, boolean
from ipu_train.errors import UserError, suggestion


class FlagParser(argparse.ArgumentParser):
    """Takes `_` for `-`, suggests the flag that was meant, and raises instead of exiting."""

    def __init__(self, **kwargs: Any) -> None:
        self._flags: list[str] = []
        super().__init__(
            allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **kwargs
        )

    def add_argument(self, *names: Any, **kwargs: Any) -> argparse.Action:
        self._flags += names
        return super().add_argument(*names, **kwargs)

    def add_options(self, names: Sequence[str] = tuple(OPTIONS)) -> None:
        groups: dict[str, Any] = {}
        for option in map(OPTIONS.__getitem__, names):
            if option.group not in groups:
                groups[option.group] = self.add_argument_group(option.group)
            self._flags.append(f"--{option.name}")
            groups[option.group].add_argument(
                f"--{option.name}",
                dest=option.name,
                default=argparse.SUPPRESS,
                help=describe(option).replace("%", "%%"),
                **_arity(option),
            )

    def parse(self, argv: Sequence[str]) -> tuple[argparse.Namespace, Layer]:
        """The parser's own arguments, and the options as a layer over the recipe."""
        arguments, unknown = self.parse_known_args([_respelled(word) for word in argv])
        if unknown:
            word = unknown[0].partition("=")[0]
            kind = "option" if word.startswith("-") else "argument"
            hint = suggestion(word, self._flags) or " --help lists the options."
            raise UserError(f"Unknown {kind} {word}.{hint}")
        layer = {}
        for name, raw in vars(arguments).items():
            if name in OPTIONS:
                layer[name] = Given(" ".join(raw) if isinstance(raw, list) else raw, f"--{name}")
        return arguments, layer

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. --help lists the options.")


def describe(option: Option) -> str:
    """The option's help, with its choices, abbreviation and default."""
    parts = [option.help]
    if isinstance(option.parse, Choice):
        parts.append(f"One of {', '.join(option.parse.names)}.")
    parts += [f"Also --{short}." for short, name in ABBREVIATIONS.items() if name == option.name]
    if option.default is not None and option.default != ():
        default = option.default if isinstance(option.default, str) else json.dumps(option.default)
        parts.append(f"Default: {default}")
    return " ".join(parts)


def _arity(option: Option) -> dict[str, Any]:
    if option.parse is boolean:
        return {"nargs": "?", "const": "true", "metavar": "BOOL"}
    if isinstance(option.parse, ListOf):
        return {"nargs": "*", "metavar": "ITEM"}
    return {"metavar": "VALUE"}


def _respelled(word: str) -> str:
    if not word.startswith("--"):
        return word
    name, equals, value = word[2:].partition("=")
    return f"--{canonical_name(name)}{equals}{value}"
