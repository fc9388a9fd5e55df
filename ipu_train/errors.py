"""Errors that the command line reports in a few lines, without a traceback."""

from __future__ import annotations

import difflib
from typing import Iterable


class UserError(ValueError):
    """A mistake in options, recipes or data. The message names the cause and the remedy."""


class RunError(RuntimeError):
    """A sound run that could not go on."""


def suggestion(given: str, known: Iterable[str]) -> str:
    """The words " Did you mean ...?", if a known name is close."""
    close = difflib.get_close_matches(given, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""
