"""What might name a subject: the tables' columns, the folders, the parts of names, and orders.

Nothing here decides anything, so it knows no names: it offers all, and the evidence chooses.
"""

from __future__ import annotations

import collections
import functools
import itertools
import os
import re
from typing import Callable, Iterator, NamedTuple, Sequence

from ipu_train.data.discovery.names import stem
from ipu_train.data.examples import Examples
from ipu_train.data.images.store import FolderImages

_MOST_FIELDS = 12
_MOST_LEVELS = 6
_MOST_LABELS = 8
_PARSED_NAMES = 1 << 14
_WORD = re.compile(r"[^\W_]+")
_RUN = re.compile(r"\d+|[^\W\d_]+")
_DIGITS = re.compile(r"\d+")
_PADDED_DIGITS = 24

#: From an image's path to its value, which is empty or None if it has none.
KeyOf = Callable[[str], "str | None"]


class CandidateKey(NamedTuple):
    """A value that the images of one subject may share, or by which they may be in order.

    It `is_likely` if its kind suggests a subject, as a subfolder or a column `plant_id` does, or
    for some other `reason`.
    """

    name: str
    key_of: KeyOf
    is_likely: bool = False
    reason: str = ""


def partitions(examples: Examples, paths: Sequence[str]) -> Iterator[CandidateKey]:
    """Yields what images may share. `paths` are a sample, which shows how they are named."""
    for subjects in examples.provenance.subjects:
        if not subjects.is_certain and any(subjects.keys.values()):
            yield CandidateKey(subjects.name, subjects.keys.get, subjects.is_likely)
    yield from _folders(paths)
    yield from _parts_of_names(_words, paths)
    if any(_runs(path) != _words(path) for path in paths):
        yield from _parts_of_names(_runs, paths)
    yield from _labelled_numbers(paths)
    for length in (1, 2):
        yield CandidateKey("the end of their names", functools.partial(_last_run_less, length))


def orders(examples: Examples, paths: Sequence[str]) -> Iterator[CandidateKey]:
    """Yields the keys by which the images may be sorted as they were taken, given their paths."""
    images = examples.images
    assert isinstance(images, FolderImages)
    yield CandidateKey("their names", lambda path: _sortable(stem(path)))
    if len(set(zip(examples.labels.tolist(), map(_levels, paths)))) > len(set(examples.labels)):
        yield CandidateKey("their folders and names", _sortable)
    if not all(len(_runs(path)) == 1 for path in paths):
        yield CandidateKey("their names' last numbers", _last_number)
    if images.facts["time"].any():
        times = dict(zip(images.paths, images.facts["time"].tolist()))
        yield CandidateKey("their EXIF times", lambda path: str(times[path] or ""))


def _folders(paths: Sequence[str]) -> Iterator[CandidateKey]:
    folders = {_levels(path) for path in paths}
    depths = list(map(len, folders))
    by_level = zip(*folders)
    shared = sum(1 for _ in itertools.takewhile(lambda names: len(set(names)) == 1, by_level))
    for level in range(shared, min(max(depths), shared + _MOST_LEVELS)):
        yield CandidateKey("their folders", functools.partial(_part, _levels, level, level + 1))
        if level > shared:
            yield CandidateKey(
                "their folders", functools.partial(_part, _levels, shared, level + 1)
            )
    if min(depths) < max(depths):
        yield CandidateKey("their folders", functools.partial(_part, _levels, -1, None))


def _parts_of_names(
    cut: Callable[[str], Sequence[str]], paths: Sequence[str]
) -> Iterator[CandidateKey]:
    """Yields each start, end and field of the names, as `cut` divides them."""
    lengths = {len(cut(path)) for path in paths}
    offered = set()
    for count in range(1, min(max(lengths), _MOST_FIELDS) + 1):
        spans = [
            ("the start of their names", 0, count),
            ("the start of their names", 0, -count),
            ("the end of their names", -count, None),
            ("a part of their names", count - 1, count),
            ("a part of their names", -count, 1 - count or None),
        ]
        for name, start, end in spans:
            # Where all names have as many parts, most of these are the same.
            taken = tuple(range(length)[start:end] for length in lengths)
            if any(taken) and taken not in offered:
                offered.add(taken)
                yield CandidateKey(name, functools.partial(_part, cut, start, end))


def _labelled_numbers(paths: Sequence[str]) -> Iterator[CandidateKey]:
    """Yields the number after each common word, wherever in the name that stands."""
    counts = collections.Counter(word for path in paths for word in _numbers_by_word(path))
    for word, _ in counts.most_common(_MOST_LABELS):
        yield CandidateKey(
            f"the number after {word} in their names", functools.partial(_after, word)
        )


def _part(cut: Callable[[str], Sequence[str]], start: int, end: int | None, path: str) -> str:
    return " ".join(cut(path)[start:end])


def _last_run_less(length: int, path: str) -> str:
    """Drops a view's mark that is glued before the subject, as in `1007` and `2007`."""
    return "".join(_RUN.findall(stem(path))[-1:])[length:]


def _after(word: str, path: str) -> str | None:
    return _numbers_by_word(path).get(word)


def _levels(path: str) -> tuple[str, ...]:
    return tuple(path.split(os.sep)[:-1])


@functools.lru_cache(_PARSED_NAMES)
def _words(path: str) -> Sequence[str]:
    """The parts of a name between its separators, which keeps an id such as `20137AB` whole."""
    return [_unpadded(word) for word in _WORD.findall(stem(path).casefold())]


@functools.lru_cache(_PARSED_NAMES)
def _runs(path: str) -> Sequence[str]:
    """The runs of letters and of digits in a name."""
    return [_unpadded(run) for run in _RUN.findall(stem(path).casefold())]


@functools.lru_cache(_PARSED_NAMES)
def _numbers_by_word(path: str) -> dict[str, str]:
    runs = _runs(path)
    pairs = reversed(list(zip(runs, runs[1:])))
    return {word: number for word, number in pairs if number.isdecimal() and not word.isdecimal()}


def _unpadded(text: str) -> str:
    return text.lstrip("0") or "0" if text.isdecimal() else text


def _sortable(text: str) -> str:
    """Pads the numbers in a text, so that 9 comes before 10."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(_PADDED_DIGITS), text)


def _last_number(path: str) -> str | None:
    numbers = _DIGITS.findall(stem(path))
    return numbers[-1].zfill(_PADDED_DIGITS) if numbers else None
