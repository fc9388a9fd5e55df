"""Finding the image that a table's cell names, however the path is written."""

from __future__ import annotations

import collections
import os
import re
import unicodedata
from typing import Callable, Sequence

from ipu_train.data.images.formats import SUFFIXES
from ipu_train.data.inventory.names import (
    TEST,
    TRAIN,
    UNLABELLED,
    VALIDATION,
    is_derived,
    loosely,
    plain_split,
)
from ipu_train.data.inventory.shapes import are_splits, split_of
from ipu_train.data.inventory.walking import Folder

# A spreadsheet turns the id 0012 into 12 or 12.0, but 12,000 is another number.
_WHOLE_NUMBER = re.compile(r"0*(\d+)(?:[.,](?!000$)0+)?")


class ImageIndex:
    """`splits` gives the split that each folder lies in, by the folders' names, or None."""

    def __init__(self, root: Folder) -> None:
        self.splits: dict[str, str | None] = {}
        self._root = root.path
        self._by_stem: dict[str, list[str]] = collections.defaultdict(list)
        self._by_stem_and_folder: dict[str, dict[str, list[str]]] = {}
        self._by_ending: dict[tuple[str, ...], set[str]] = collections.defaultdict(set)
        self._tables = {x for folder in root.and_below() for x in folder.tables}
        self._add(root, None, _parts(os.path.abspath(root.path))[-1:])
        # Then a bare name that is missing from one split must not be found in another.
        self._names_repeat = any(
            len({self.split_of(path) for path in paths}) > 1
            for paths in self._by_stem.values()
            if len(paths) > 1
        )

    def split_of(self, path: str) -> str | None:
        return self.splits.get(os.path.dirname(path))

    def find(
        self, cell: str, table: str, split: str | None = None, label: str | None = None
    ) -> list[str]:
        """The images that fit equally well. `split` and `label` are what the row says."""
        *folders, name = _parts(cell) or ("",)
        stems = {_stem(name), _number(name)}
        found = [path for stem in stems for path in self._candidates(stem, tuple(folders))]
        if has_image_suffix(name):
            found = [x for x in found if name in (_name(x), os.path.splitext(_name(x))[0])]
        beside, wanted = os.path.dirname(table), self.split_of(table) or split or TRAIN
        if not folders and self._names_repeat:
            in_split = [x for x in found if self.split_of(x) in (wanted, None)]
            # A validation table may pick its images from the training folder.
            found = in_split or [x for x in found if wanted == VALIDATION and self._is_train(x)]
        if len(found) < 2:
            return found
        written = _composed(cell).replace("\\", "/")
        preferences: Sequence[Callable[[str], bool]] = (
            lambda x: name in (_name(x), os.path.splitext(_name(x))[0]),
            lambda x: lies_in(x, label) or not any(map(is_derived, self._folders_of(x))),
            lambda x: _parts(os.path.relpath(x, beside))[:-1] == tuple(folders),
            lambda x: self._folders_of(x) == tuple(folders),
            lambda x: self.split_of(x) == wanted,
            lambda x: not self._has_own_table(x, table),
            lambda x: written.endswith(_composed(os.path.relpath(x, self._root))),
            lambda x: (
                written.rpartition("/")[2]
                in (
                    _composed(os.path.basename(x)),
                    _composed(os.path.basename(os.path.splitext(x)[0])),
                )
            ),
            lambda x: lies_in(x, label),
        )
        for prefers in preferences:
            found = list(filter(prefers, found)) or found
        return sorted(found)

    def _folders_of(self, path: str) -> tuple[str, ...]:
        return _parts(os.path.relpath(path, self._root))[:-1]

    def _has_own_table(self, path: str, table: str) -> bool:
        """Whether the nearest table of that name above the image is another one."""
        while path != os.path.dirname(path):
            path = os.path.dirname(path)
            nearest = os.path.join(path, os.path.basename(table))
            if nearest in self._tables:
                return nearest != table
        return False

    def _is_train(self, path: str) -> bool:
        return self.split_of(path) == TRAIN

    def _candidates(self, stem: str, folders: tuple[str, ...]) -> list[str]:
        """Those in the folders whose paths end as much of `folders` as any folder's does."""
        paths = self._by_stem.get(stem, [])
        endings = (self._by_ending.get(folders[start:]) for start in range(len(folders)))
        allowed = next(filter(None, endings), None)
        if allowed is None:  # The path is another machine's, so only the name can tell.
            return paths
        if len(paths) <= len(allowed):
            return [path for path in paths if os.path.dirname(path) in allowed]
        if stem not in self._by_stem_and_folder:
            grouped = self._by_stem_and_folder[stem] = collections.defaultdict(list)
            for path in paths:
                grouped[os.path.dirname(path)].append(path)
        return [x for folder in allowed for x in self._by_stem_and_folder[stem].get(folder, ())]

    def _add(self, folder: Folder, split: str | None, parts: tuple[str, ...]) -> None:
        self.splits[folder.path] = split
        for start in range(len(parts)):
            # A mere wrapper is left out, so that `train/1.jpg` is found in `train/images/` too.
            if folder.images or len(folder.subfolders) != 1:
                self._by_ending[parts[start:]].add(folder.path)
        for path in folder.images:
            self._by_stem[_stem(_name(path))].append(path)
        are_named = are_splits(folder.subfolders)
        for child in folder.children:
            is_part = are_named or plain_split(child.name) in (VALIDATION, TEST, UNLABELLED)
            own = split_of(child) if is_part and split is None else None
            self._add(child, own or split, (*parts, child.name.strip().casefold()))


def has_image_suffix(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in SUFFIXES


def lies_in(path: str, label: str | None) -> bool:
    return label is not None and loosely(os.path.basename(os.path.dirname(path))) == loosely(label)


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _parts(path: str) -> tuple[str, ...]:
    parts = _composed(path).casefold().replace("\\", "/").split("/")
    return tuple(part.strip() for part in parts if part not in ("", "."))


def _name(path: str) -> str:
    return _composed(os.path.basename(path)).casefold().strip()


def _stem(name: str) -> str:
    return _number(os.path.splitext(name)[0] if has_image_suffix(name) else name)


def _number(text: str) -> str:
    match = _WHOLE_NUMBER.fullmatch(text)
    return match[1] if match else text
