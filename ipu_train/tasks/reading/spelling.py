"""The words of a label or a header, however they are spelled."""

from __future__ import annotations

import functools
import re
import unicodedata

_CLASS_TITLE = re.compile(
    r"(?:true|image)?(?:label|class|classe|categor(?:y|ie)|target|species|breed|diagnosis|dx|tag|choice)"
    r"s?(?:id|name|index|idx)?s?"
)
_NUMBER = re.compile(r"-?\d+(?:[.,]\d+)?(?:e-?\d+)?", re.IGNORECASE)
_JOINT = re.compile(r"(?<=[^\W_])(?:[\s_]+-[\s_]+|[\s_]+|-)(?=[^\W_])")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_]+")


def words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


@functools.lru_cache(maxsize=4096)
def loosely(name: str) -> str:
    """Reduces a name to a key that ignores letter case, leading zeros and what separates words.

    A sign is kept, as in `-1` and `A-`, and so is the gap between two numbers.
    """
    text = unicodedata.normalize("NFC", name).casefold().strip()
    if text.isdecimal():
        return text.lstrip("0") or "0"
    return _JOINT.sub(
        lambda x: "-" if (text[x.start() - 1] + text[x.end()]).isdecimal() else "", text
    )


def names_classes(title: str) -> bool:
    return bool(_CLASS_TITLE.fullmatch("".join(words(title))))


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def means_no_class(name: str) -> bool:
    return name.lower() in ("unlabeled", "unlabelled")
