"""Parsers for option values.

Recipes and flags both arrive as text, in lists and mappings at most, so that the option's type
decides what `16.16`, `ON` or `1e-4` means. A parser raises `ValueError` with what it expected.
"""

from __future__ import annotations

import contextlib
import math
from decimal import Decimal
from typing import Callable, Collection, Mapping

from ipu_train.config.yaml_text import parse_inline
from ipu_train.errors import UserError, suggestion

Parser = Callable[[object], object]

_TRUE = ("true", "t", "yes", "y", "on", "1")
_FALSE = ("false", "f", "no", "n", "off", "0")


def text(raw: object) -> str:
    if not isinstance(raw, str) or not raw.strip():
        raise ValueError("expected one word or phrase")
    return raw.strip()


def boolean(raw: object) -> bool:
    word = str(raw).strip().lower()
    if word not in _TRUE + _FALSE:
        raise ValueError("expected true or false")
    return word in _TRUE


def _decimal(raw: object, expected: str, accepts: Callable[[Decimal], bool]) -> Decimal:
    """Reads a finite number or fraction that `accepts` allows, or says what is `expected`."""
    with contextlib.suppress(ArithmeticError, ValueError):
        numerator, slash, denominator = text(raw).partition("/")
        value = Decimal(numerator) / Decimal(denominator) if slash else Decimal(numerator)
        if math.isfinite(value) and accepts(value):
            return value
    raise ValueError(f"expected {expected}")


def integer(least: int = 1, most: int = 2**31 - 1) -> Callable[[object], int]:
    expected = f"a whole number from {least} to {most}"
    return lambda raw: int(_decimal(raw, expected, lambda x: least <= x <= most and x == int(x)))


def number(least: float = 0, most: float = math.inf, below: float = math.inf) -> Parser:
    """A number or a fraction, such as 1/4."""
    if below < math.inf:
        expected = f"a number from {least:g} up to, but not including, {below:g}"
    elif most < math.inf:
        expected = f"a number from {least:g} to {most:g}"
    else:
        expected = f"a number of at least {least:g}"

    def accepts(value: Decimal) -> bool:
        return least <= float(value) <= most and float(value) < below

    return lambda raw: float(_decimal(raw, expected, accepts))


def or_auto(parse: Parser) -> Parser:
    def parse_or_auto(raw: object) -> object:
        try:
            return "auto" if str(raw).strip().lower() == "auto" else parse(raw)
        except ValueError as error:
            raise ValueError(f"{error}, or auto") from None

    return parse_or_auto


def positive(raw: object) -> float:
    return float(_decimal(raw, "a number above 0", lambda x: float(x) > 0))


class Choice:
    """One of `names`, in any case, with `-` for `_`."""

    def __init__(self, *names: str, synonyms: Mapping[str, str] | None = None) -> None:
        self.names = names
        self._known = {**{name.lower(): name for name in names}, **(synonyms or {})}

    def __call__(self, raw: object) -> str:
        word = str(raw).strip().lower().replace("-", "_")
        for spelling, name in self._known.items():
            if spelling.replace("-", "_") == word:
                return name
        raise ValueError(f"expected one of {', '.join(self.names)}.{suggestion(word, self.names)}")


class ListOf:
    """A YAML list, or items apart by spaces or commas."""

    def __init__(self, item: Parser) -> None:
        self._item = item

    def __call__(self, raw: object) -> tuple[object, ...]:
        if isinstance(raw, str):
            bracketed = raw.lstrip().startswith("[")
            raw = parse_inline(raw) if bracketed else raw.replace(",", " ").split()
        if not isinstance(raw, list):
            raise ValueError("expected a list")
        return tuple(self._item(item) for item in raw)


def mapping(**fields: Parser) -> Parser:
    """A mapping with some of these keys, given in the recipe or as inline YAML or JSON."""

    def parse(raw: object) -> dict[str, object]:
        if isinstance(raw, str):
            raw = parse_inline(raw)
        if not isinstance(raw, dict):
            raise ValueError(f"expected a mapping, such as {{{next(iter(fields))}: ...}}")
        parsed = {}
        for spelling, value in raw.items():
            key = spelling.replace("-", "_")
            if key not in fields:
                raise ValueError(
                    f"unknown key {spelling}; the keys are {', '.join(fields)}."
                    + suggestion(key, fields)
                )
            try:
                parsed[key] = fields[key](value)
            except ValueError as error:
                raise ValueError(f"for {key}, {error}") from None
        return parsed

    return parse


def check_keys(option: str, given: Collection[str], choice: str, taken: Collection[str]) -> None:
    """Refuses the keys of a mapping that another option's `choice` does not take."""
    for key in given:
        if key not in taken:
            raise UserError(f"{option}: {choice} does not take {key}, only {', '.join(taken)}.")
