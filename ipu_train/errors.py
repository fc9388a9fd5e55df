"""Errors that the command line reports in a few lines, without a traceback."""

from __future__ import annotations

import contextlib
import difflib
import re
from typing import Iterable, Iterator, Sequence

# Below this similarity, difflib's matches are mostly coincidence.
_ALIKE = 0.8
# One wrong character is a slip in a name as short as bn_1 too.
_SHORT_NAME = 4
_ONE_SLIP = 0.75


class UserError(ValueError):
    """A mistake in options, recipes, data or a model. The message names the cause and the remedy.

    The command prints it and exits with status 2.

    Example:
        try:
            ipu_train.train("quickstart", num_epochs=0)
        except ipu_train.UserError as error:
            print(error)
    """


class RunError(RuntimeError):
    """A sound run that could not go on, as on a full disk or when no update is finite.

    The command prints it and exits with status 1.

    Example:
        study.optimize(objective, n_trials=20, catch=ipu_train.RunError)
    """


@contextlib.contextmanager
def reading_files() -> Iterator[None]:
    """Reports a file of the user's that cannot be opened as their mistake."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or 'the data'}: {error.strerror}.") from None


def listed(names: Sequence[str], most: int) -> str:
    """Joins the first `most` names for a message, and counts the rest."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def counted(count: int, noun: str, plural: str = "") -> str:
    """Writes a number with its noun, as in `1 file` and `1,200 files`."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def suggestion(given: str, known: Iterable[str]) -> str:
    """The words " Did you mean ...?", if `given` is a likely slip for a known name."""
    words = _words(given)
    by_words = {name: _words(name) for name in sorted(known, key=len)}
    spelled = {"-".join(parts): name for name, parts in by_words.items()}
    text = "-".join(words)
    cutoff = _ONE_SLIP if len(text) == _SHORT_NAME else _ALIKE
    likely = [
        *(x for x, parts in by_words.items() if len(parts) > 1 and words == [_initials(parts)]),
        *(spelled[x] for x in difflib.get_close_matches(text, spelled, 1, cutoff)),
        *(x for x, parts in by_words.items() if words and parts[-len(words) :] == words),
    ]
    return f" Did you mean {likely[0]}?" if likely else ""


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def _initials(words: list[str]) -> str:
    return "".join(word[0] for word in words)
