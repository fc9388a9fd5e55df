"""What the cells of a column say: yes or no, nothing, one class, or several."""

from __future__ import annotations

import collections
import itertools
import re
import unicodedata
from typing import Collection, Iterable, Sequence

from ipu_train.data.discovery.names import means_no_class
from ipu_train.errors import UserError

NO_VALUE = frozenset(("", "#N/A", "N/A", "n/a", "NA", "NaN", "nan", "NULL", "null", "<NA>"))
MARKS = {
    **dict.fromkeys(("1", "true", "yes", "y", "x"), True),
    **dict.fromkeys(("0", "false", "no", "n", ""), False),
}
_LIST = re.compile(r"[^\s|]\s*\|\s*[^\s|]|\[[^]]+,[^]]+\]")
_CODE = re.compile("[A-Z]{2}")


def are_marks(cells: Iterable[str]) -> bool:
    return all(cell.lower() in MARKS for cell in set(cells))


def class_names(
    cells: Sequence[str], numbers: Sequence[int], folders: Collection[str], are_tags: bool
) -> tuple[list[str | None], str]:
    """Gives each cell's class or None, and the words that meant none. `numbers` are the lines.

    A cell that is the name of one of the `folders` is a class as it stands. The header may
    say that the cells `are_tags`.
    """
    spelled = {x: _as_folder(x, folders) for x in set(cells)}
    cells = [spelled[x] for x in cells]
    lines = dict(zip(reversed(cells), reversed(numbers)))
    doubted = [x for x in dict.fromkeys(cells) if x not in folders or means_no_class(x)]
    blanks = _blanks(set(doubted), lines)
    names = [cell for cell in doubted if cell not in blanks]
    spellings: dict[str, str] = {}
    for name in names:
        if "\n" in name:
            raise UserError(f"line {lines[name]}: a quotation mark is not closed on this line.")
        # Single letters may be classes in both cases.
        key = " ".join(name.casefold().split()) if len(name) > 1 else name
        key = "".join(map(_narrow, key))
        first = spellings.setdefault(key, name)
        if first != name:
            raise UserError(
                f"line {lines[name]}: the class {name!r} is spelled {first!r} on line "
                f"{lines[first]}. Spell it one way."
            )
    if several := _with_several_tags(names, are_tags):
        name = several[0]
        raise UserError(
            f"line {lines[name]}: {name!r} is several tags. That is multi-label, but each image "
            "needs one class. Keep one tag in each cell or, if this is one class, join its words "
            "with _."
        )
    return [None if x in blanks else x for x in cells], " or ".join(sorted(blanks - {""}))


def _as_folder(cell: str, folders: Collection[str]) -> str:
    """Undoes a spreadsheet's changes to the name of a folder: 1 for 1.0, and hard spaces."""
    if cell in folders:
        return cell
    return f"{cell}.0" if f"{cell}.0" in folders else cell.replace("\xa0", " ")


def _narrow(letter: str) -> str:
    """Gives the usual form of a wide letter or digit, which East Asian keyboards also type."""
    is_wide = unicodedata.east_asian_width(letter) == "F"
    return unicodedata.normalize("NFKC", letter) if is_wide else letter


def _blanks(cells: set[str], lines: dict[str, int]) -> set[str]:
    """Picks the cells that stand for a missing class."""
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


def _with_several_tags(names: list[str], are_tags: bool) -> list[str]:
    """The names that are lists, or whose words combine freely as those of a name do not."""
    several = [name for name in names if _LIST.search(name)]
    for separator in (r"\s*[;,+]\s*", r"\s+"):
        tags = {name: frozenset(filter(None, re.split(separator, name))) for name in names}
        long = [name for name in names if len(tags[name]) > 1]
        known, uses = set(tags.values()), collections.Counter(itertools.chain(*tags.values()))
        # As `scab rust` beside `scab` and `rust`.
        joined = [x for x in long if all(frozenset([tag]) in known for tag in tags[x])]
        # As `clear primary water` and `clear primary road` beside `clear primary`.
        added = {(x, tag) for x in long for tag in tags[x] if tags[x] - {tag} in known}
        extended = [x for x, _ in added if len(tags[x]) > 2 or separator != r"\s+"]
        is_free = len({tag for _, tag in added}) > 1 and len(uses) <= 1.5 * len(names)
        found = set(joined + extended) if is_free else set(joined)
        found = set(long) if are_tags and (added or len(uses) <= len(names)) else found
        several += [x for x in long if x in found] if len(found) >= len(long) / 4 else []
    return several
