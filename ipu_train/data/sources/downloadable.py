"""Small public data sets: finding their files or downloading them, and holding them in memory."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Callable, Mapping, Sequence

from ipu_train.data.discovery.names import TRAIN, VALIDATION
from ipu_train.data.examples import Examples
from ipu_train.data.request import DataRequest
from ipu_train.data.sources.folder import refuse_own_images
from ipu_train.errors import UserError
from ipu_train.lazy import np

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Downloadable:
    """A small public data set, which is found in `dataset-path` or else downloaded.

    `read` turns the `files` into (images, labels) for training and for testing. They may lie in any
    of the `folders`, and downloads go to the first. `pickled_names` show a version that is not
    read.
    """

    read: Callable[[Sequence[Path]], list[tuple[np.ndarray, np.ndarray]]]
    files: Sequence[str]
    folders: Sequence[str]
    classes: Sequence[str]
    channels: int
    md5_by_url: Mapping[str, str] = field(default_factory=dict)
    class_names_file: str | None = None
    pickled_names: Sequence[str] = ()

    def load(self, request: DataRequest) -> Examples:
        from ipu_train.data import tfrecords

        shards = tfrecords.find_tfds(request.root, request.name)
        if shards:
            sources = [paths[0] for paths in shards]
            examples = [tfrecords.read_tfds(paths, self.channels) for paths in shards]
        else:
            paths = self._find_files(request.root) or self._download(request)
            sources = [paths[0], paths[-1]]
            examples = self.read(paths)
        for source, (_, labels) in zip(sources, examples):
            if labels.max(initial=0) >= len(self.classes):
                raise UserError(
                    f"{source} goes with the label {labels.max()}, but {request.name} has only "
                    f"{len(self.classes)} classes. Check --dataset, or replace the files."
                )
        places = {TRAIN: str(sources[0].parent), VALIDATION: str(sources[1])}
        classes = self._class_names(sources[0].parent)
        return Examples.of_arrays(classes, dict(zip(places, examples)), places)

    def is_in(self, root: Path, name: str) -> bool:
        from ipu_train.data import tfrecords

        return bool(tfrecords.find_tfds(root, name) or self._find_files(root))

    def _refuse_other_data(self, name: str, root: Path) -> None:
        """Refuses to download into a folder that has the data's pickled form, or other images."""
        for path in (folder / x for x in self.pickled_names for folder in (root, *root.glob("*"))):
            if os.path.isfile(path):
                raise UserError(
                    f"{path} is the Python version of {name}. It is a pickle, which can run code, "
                    "so it is not read. Unpack the binary version from "
                    f"{', '.join(self.md5_by_url)}, or give an empty folder as --dataset-path to "
                    "download it."
                )
        refuse_own_images(root, f"--dataset {name}", only_if_arranged=True)

    def _find_files(self, root: Path) -> list[Path] | None:
        if root.exists() and not root.is_dir():
            raise UserError(f"dataset-path {root} is a file. Give the folder that holds the data.")
        # MNIST and Fashion-MNIST share file names, so a folder named for the data set comes first.
        for folder in (*(root / name for name in self.folders), root):
            found = {
                name: path
                for name in self.files
                for path in (folder / spelling for spelling in _spellings(name))
                if path.is_file()
            }
            missing = [name for name in self.files if name not in found]
            if not missing:
                return list(found.values())
            if found:
                raise UserError(
                    f"{folder} lacks {', '.join(missing)}. Put the missing files there; they come "
                    f"from {', '.join(self.md5_by_url)}."
                )
        return None

    def _download(self, request: DataRequest) -> list[Path]:
        from ipu_train.data.download import DownloadError, download

        name = request.name
        root = request.root
        if not request.downloads:
            raise UserError(f"There is no {name} in {root}.")
        self._refuse_other_data(name, root)
        folder = root if root.name in self.folders else root / self.folders[0]
        log.info("There is no %s in %s; downloading it to %s.", name, root, folder)
        try:
            download(self.md5_by_url, folder, {*self.files, self.class_names_file or ""})
        except DownloadError as error:
            raise UserError(
                f"There is no {name} in {root}, and the download failed ({error}).\n"
                f"Put {', '.join(self.files)} in {folder}, or point --dataset-path at them. They "
                f"come from {', '.join(self.md5_by_url)}."
            ) from None
        paths = self._find_files(folder)
        assert paths is not None
        return paths

    def _class_names(self, folder: Path) -> Sequence[str]:
        for name in (self.class_names_file, "label.labels.txt"):
            if name and (folder / name).is_file():
                lines = (folder / name).read_text("utf-8-sig", "replace").splitlines()
                names = [line.strip() for line in lines if line.strip()]
                if len(names) == len(self.classes):
                    return names
        return self.classes


def _spellings(name: str) -> list[str]:
    """Lists a file's names as browsers and archivers leave it: unpacked, or with a dot."""
    return [stem + gz for stem in (name, name.replace("-idx", ".idx")) for gz in ("", ".gz")]
