"""Checks of the library's arguments, which refuse a bad one by name."""

from __future__ import annotations

import math
import numbers


def number(name: str, value: object, least: float = 0, most: float = math.inf) -> float:
    if not least <= _finite_or_nan(value) <= most:
        span = f"from {least:g} to {most:g}" if most < math.inf else f"of at least {least:g}"
        raise ValueError(f"{name} must be a number {span}, not {value!r}.")
    return _finite_or_nan(value)


def positive(name: str, value: object) -> float:
    if not _finite_or_nan(value) > 0:
        raise ValueError(f"{name} must be a number above 0, not {value!r}.")
    return _finite_or_nan(value)


def count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")
    return int(value)


def _finite_or_nan(value: object) -> float:
    return float(value) if isinstance(value, numbers.Real) and math.isfinite(value) else math.nan
