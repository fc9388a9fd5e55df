"""What cells say, whatever the task: nothing, yes or no, a name, or a list."""

from __future__ import annotations

import json
import re
import unicodedata
from typing import Iterable, Mapping, Sequence

from ipu_train.errors import UserError
from ipu_train.tasks.reading.spelling import means_no_class

NO_VALUE = frozenset(("", "#N/A", "N/A", "n/a", "NA", "NaN", "nan", "NULL", "null", "<NA>"))
MARKS = {
    **dict.fromkeys(("1", "true", "yes", "y", "x"), True),
    **dict.fromkeys(("0", "false", "no", "n", ""), False),
}
_CODE = re.compile("[A-Z]{2}")
_BRACKETED = re.compile(r"\[([^][]*)\]|\{([^{}:]*)\}|\(([^()]*,[^()]*|)\)|set\(()\)")
_QUOTED = re.compile(r"""'((?:[^'\\]|\\.)*)'|("(?:[^"\\]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*")""")
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")


def are_marks(cells: Iterable[str]) -> bool:
    """Whether cells say yes or no. Some may be missing."""
    return all(cell.lower() in MARKS or cell in NO_VALUE for cell in set(cells))


def is_marked(cell: str) -> bool:
    return MARKS.get(cell.lower(), False)


def as_list(items: Sequence[object]) -> str:
    """Writes a list into one cell. A lone item needs no brackets."""
    texts = list(map(str, items))
    return texts[0] if len(texts) == 1 else json.dumps(texts, ensure_ascii=False)


def list_items(cell: str) -> list[str] | None:
    """The items of a list as Python, NumPy or JSON writes it, or None for any other cell."""
    match = _BRACKETED.fullmatch(_NUMPY_SCALAR.sub(r"\1", cell))
    if not match:
        return None
    inside = "".join(match.groups("")).strip()
    if inside.startswith(("'", '"')):
        items = [
            json.loads(double, strict=False) if double else re.sub(r"\\(['\\])", r"\1", single)
            for single, double in _QUOTED.findall(inside)
        ]
    else:
        are_numbers = re.fullmatch(r"[\d\s.e+-]+", inside)
        items = inside.split() if are_numbers else inside.split(",")
    return [x.strip() for x in items if x.strip()]


def blanks_among(lines: Mapping[str, int], cells: set[str]) -> set[str]:
    """Picks the `cells` that stand for a missing label. `lines` has all of their column."""
    blanks = {x for x in cells if x in NO_VALUE or means_no_class(x)}
    # Among other signs, as in a set of characters, these are classes.
    if not any(len(x) == 1 and not x.isalnum() for x in cells - {"?", "-"}):
        blanks |= cells & {"?", "-"}
    are_codes = [bool(_CODE.fullmatch(x)) for x in cells - blanks]
    if "NA" in blanks and any(are_codes):
        if not all(are_codes):
            raise UserError(
                f"line {lines['NA']}: NA could be a class, or mean that there is none. Empty those "
                "cells, or give the class another name, such as N-A."
            )
        blanks.remove("NA")
    return blanks


def check_spellings(lines: Mapping[str, int], noun: str) -> None:
    """Refuses names that differ only in case or spacing. `lines` tells where each first stands."""
    spellings: dict[str, str] = {}
    for name, line in lines.items():
        if "\n" in name:
            raise UserError(f"line {line}: a quotation mark is not closed on this line.")
        # Single letters may be classes in both cases.
        key = " ".join(name.casefold().split()) if len(name) > 1 else name
        first = spellings.setdefault("".join(map(_narrow, key)), name)
        if first != name:
            raise UserError(
                f"line {line}: the {noun} {name!r} is spelled {first!r} on line {lines[first]}. "
                "Spell it one way."
            )


def less(blanks: Iterable[str]) -> str:
    """Says which words were taken for no label."""
    named = sorted(set(blanks) - {""})
    return f"less {' or '.join(named)}" if named else ""


def _narrow(letter: str) -> str:
    """Gives the usual form of a wide letter or digit, which East Asian keyboards also type."""
    is_wide = unicodedata.east_asian_width(letter) == "F"
    return unicodedata.normalize("NFKC", letter) if is_wide else letter
