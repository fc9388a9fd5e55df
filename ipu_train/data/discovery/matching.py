"""Finding the image that a table's cell names, however the path is written."""

from __future__ import annotations

import collections
import os
import re
import unicodedata
import urllib.parse
from typing import Callable, Sequence

from ipu_train.data.discovery.names import DICOM_SUFFIXES, TRAIN, VALIDATION, is_derived
from ipu_train.data.discovery.readers.shapes import splits_by_folder
from ipu_train.data.discovery.walking import Folder
from ipu_train.data.images.formats import SUFFIXES
from ipu_train.logs import printable
from ipu_train.tasks.reading.spelling import loosely

# A spreadsheet turns the id 0012 into 12 or 12.0, but 12,000 is another number.
_WHOLE_NUMBER = re.compile(r"0*(\d+)(?:[.,](?!000$)0+)?")
# Label Studio puts this before the name of an upload.
_UPLOAD_PREFIX = re.compile(r"(?:.*/)?[0-9a-f]{8}-(?=[^/]+$)")


class ImageIndex:
    """The images below a folder, by the ways in which a table may name them."""

    def __init__(self, root: Folder) -> None:
        self.folder_names = {folder.name for folder in root.and_below()}
        self._root = root.path
        self._splits = splits_by_folder(root)
        self._by_path = {_written(os.path.normpath(x)): x for x in root.all_images()}
        self._by_stem: dict[str, list[str]] = collections.defaultdict(list)
        self._by_ending: dict[tuple[str, ...], set[str]] = collections.defaultdict(set)
        self._by_folder: dict[tuple[str, str], list[str]] = collections.defaultdict(list)
        self._add(root, _parts(os.path.abspath(root.path))[-1:])
        # Then a bare name that is missing from one split must not be found in another.
        self._names_repeat = any(
            len(set(map(self.split_of, paths))) > 1 for paths in self._by_stem.values()
        )

    def __len__(self) -> int:
        return len(self._by_path)

    def split_of(self, path: str) -> str | None:
        """The split that a file lies in, by the names of its folders."""
        return self._splits.get(os.path.dirname(path))

    def find(
        self, cell: str, table: str, split: str | None = None, label: str | None = None
    ) -> list[str]:
        """Lists the images that fit a cell equally well, given its row's `split` and `label`."""
        written = _written(cell)
        for base in (os.path.dirname(table), self._root):
            path = os.path.normpath(os.path.join(base, written))
            if _written(path) in self._by_path:
                return [self._by_path[_written(path)]]
        if written.startswith("../") and has_image_suffix(path) and os.path.isfile(path):
            return [path]
        unquoted = urllib.parse.unquote(written)
        for spelling in dict.fromkeys([written, unquoted, _UPLOAD_PREFIX.sub("", unquoted, 1)]):
            found = self._alike(spelling, table, split, label)
            if found:
                break
        return found

    def _alike(self, cell: str, table: str, split: str | None, label: str | None) -> list[str]:
        """Finds the images of the cell's name, and keeps those that fit its row best."""
        *folders, name = _parts(cell) or ("",)
        stems = {_stem(name), _number(name)}
        found = [path for stem in stems for path in self._candidates(stem, tuple(folders))]
        if found and has_image_suffix(name):
            found = [x for x in found if name in _names(_parts(x)[-1])]
        wanted = self.split_of(table) or split or TRAIN
        if not folders and self._names_repeat:
            in_split = [x for x in found if self.split_of(x) in (wanted, None)]
            # A validation table may pick its images from the training folder.
            picked = (x for x in found if wanted == VALIDATION and self.split_of(x) == TRAIN)
            found = in_split or list(picked)

        def is_in_class(path: str) -> bool:
            return loosely(os.path.basename(os.path.dirname(path))) == loosely(label or "")

        preferences: Sequence[Callable[[str], bool]] = (
            lambda x: name in _names(_parts(x)[-1]),
            lambda x: is_in_class(x) or not any(map(is_derived, _parts(x[len(self._root) :])[:-1])),
            lambda x: self.split_of(x) == wanted,
            lambda x: x.startswith(os.path.join(os.path.dirname(table), "")),
            lambda x: _written(os.path.splitext(x)[0]).endswith(cell),
            is_in_class,
        )
        for prefers in preferences:
            if len(found) > 1:
                found = list(filter(prefers, found)) or found
        return sorted(found)

    def _candidates(self, stem: str, folders: tuple[str, ...]) -> list[str]:
        """Lists the images of this stem whose folders match the longest ending of `folders`."""
        paths = self._by_stem.get(stem, [])
        endings = (self._by_ending.get(folders[start:]) for start in range(len(folders)))
        allowed = next(filter(None, endings), None)
        if allowed is None:  # The path is another machine's, so only the name can tell.
            return paths
        if len(paths) <= len(allowed):
            return [path for path in paths if os.path.dirname(path) in allowed]
        return [path for folder in allowed for path in self._by_folder.get((folder, stem), ())]

    def _add(self, folder: Folder, parts: tuple[str, ...]) -> None:
        # A mere wrapper is left out, so that `train/1.jpg` is found in `train/images/` too.
        if folder.images or len(folder.subfolders) != 1:
            for start in range(len(parts)):
                self._by_ending[parts[start:]].add(folder.path)
        for path in folder.images:
            stem = _stem(_parts(os.path.basename(path))[-1])
            self._by_stem[stem].append(path)
            self._by_folder[folder.path, stem].append(path)
        for child in folder.children:
            self._add(child, (*parts, *_parts(child.name)))


def has_image_suffix(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in SUFFIXES


def _written(path: str) -> str:
    """Spells a path as a table on any system would."""
    return printable(unicodedata.normalize("NFC", path)).replace("\\", "/")


def _parts(path: str) -> tuple[str, ...]:
    """Splits a path into its names, in lower case and with `_` for spaces, as uploads have them."""
    parts = _written(path).casefold().split("/")
    return tuple(part.strip().replace(" ", "_") for part in parts if part not in ("", "."))


def _names(name: str) -> tuple[str, str]:
    return name, os.path.splitext(name)[0]


def _stem(name: str) -> str:
    bare = os.path.splitext(name)[0] if has_image_suffix(name) else name
    # A table may still name the DICOM file from which `1.png` or `1.dcm.png` was made.
    return _number(os.path.splitext(bare)[0] if bare.endswith(DICOM_SUFFIXES) else bare)


def _number(text: str) -> str:
    match = _WHOLE_NUMBER.fullmatch(text)
    return match[1] if match else text
