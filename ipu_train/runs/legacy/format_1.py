"""The images of a run of format 1, which has no record of them: they are read and split again."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ipu_train.data.discovery.build import scan_images
from ipu_train.data.discovery.merging.classes import Part
from ipu_train.data.discovery.names import TRAIN, VALIDATION
from ipu_train.data.discovery.walking import Folder, Tree
from ipu_train.data.examples import Examples
from ipu_train.data.images.store import FolderImages
from ipu_train.data.lineage import Lineage
from ipu_train.data.loading import load_examples, request_for
from ipu_train.data.request import DataRequest
from ipu_train.data.settings import DataSettings
from ipu_train.data.sources import SOURCES, imagenet
from ipu_train.errors import UserError, reading_files
from ipu_train.runs.data_record import DataRecord
from ipu_train.runs.legacy.preprocessing import Format2Preprocessing

if TYPE_CHECKING:
    from ipu_train.runs.directory import RunDirectory

log = logging.getLogger(__name__)

_VALIDATION_NAMES = ("val", "validation", "valid", "test")
_KINDS = b"JPEG MPO PNG WEBP BMP GIF TIFF".split()


def record_of_run(directory: RunDirectory, settings: DataSettings) -> DataRecord | None:
    """Records a run's images, from its own folder or else from the one in `settings`.

    Gives None if that no longer has as many images and classes as the run had.
    """
    manifest = directory.read_manifest()
    stored = directory.stored_data_settings()
    if stored.synthetic_data:
        return None
    folder = manifest.data_folder or ""
    if not os.path.isdir(folder):
        folder = settings.dataset_path
    with contextlib.suppress(UserError):
        record = record_of_recipe(replace(stored, dataset_path=folder), stored_seed(directory))
        examples = record.examples
        counts = len(examples.train), list(examples.classes)
        if counts != (manifest.training_examples, list(manifest.architecture["classes"])):
            return None
        if examples.provenance.is_held_out:
            log.warning(
                "%s has stored format 1, which knows its images only by their names and number. "
                "Its split and score hold if no image has been renamed or replaced since.",
                directory.path,
            )
        return record
    return None


def stored_seed(directory: RunDirectory) -> int:
    seeds = [recipe["seed"].raw for recipe in directory.stored_recipe() if "seed" in recipe]
    return int(str(seeds[-1] or 0)) if seeds else 0


def record_of_recipe(settings: DataSettings, seed: int) -> DataRecord:
    """Records the images as a recipe with this seed split them."""
    preprocessing = Format2Preprocessing(**vars(settings.preprocessing))
    request = request_for(settings, preprocessing, keeps_pixels=False, downloads=False)
    return DataRecord.of(load(request, seed), Lineage())


def load(request: DataRequest, seed: int) -> Examples:
    """Reads class folders, and holds out a share by a hash of the seed and the images' names."""
    has_records = request.name == "imagenet" and imagenet.records_in(request.root)
    if has_records or not SOURCES[request.name].reads_folders:
        return load_examples(request)
    with reading_files():
        parts = _parts(Tree(str(request.root)).root)
        classes = sorted(parts[TRAIN].origins)
        examples = scan_images(replace(request, known_classes=classes), classes, parts)
    assert isinstance(examples.images, FolderImages)
    examples = examples.subset(np.isin(examples.images.facts["kind"][examples.rows], _KINDS))
    return examples if examples.is_split else _held_out_by_name(examples, request, seed)


def _held_out_by_name(examples: Examples, request: DataRequest, seed: int) -> Examples:
    def rank(index: int) -> bytes:
        name = os.path.relpath(examples.name(index), request.root)
        return hashlib.sha256(os.fsencode(f"{seed}/{name}")).digest()

    share = request.validation_share
    order = sorted(range(len(examples)), key=lambda x: (examples.labels[x], examples.name(x)))
    examples = examples.subset(np.array(order, int))
    is_chosen = np.zeros(len(examples), bool)
    for label in np.unique(examples.labels):
        indices = np.flatnonzero(examples.labels == label).tolist()
        count = min(max(round(share * len(indices)), int(share > 0)), len(indices) - 1)
        is_chosen[sorted(indices, key=rank)[:count]] = True
    source = f"{examples.provenance.sources[TRAIN]}, held out by their names and the seed"
    examples = examples.moving(is_chosen, VALIDATION, source)
    return replace(examples, provenance=replace(examples.provenance, is_held_out=True))


def _parts(top: Folder) -> dict[str, Part]:
    folders = {os.path.basename(x.path).lower(): x for x in top.children}
    train = folders.get("train") or folders.get("training")
    places = {TRAIN: top}
    if train and train.children:
        validation = [folders[name] for name in _VALIDATION_NAMES if name in folders]
        places = dict(zip((TRAIN, VALIDATION), (train, *validation)))
    return {
        split: Part(
            folder.path,
            {path: x.name for x in folder.subfolders for path in x.all_images()},
            {x.name: x.path for x in folder.subfolders},
        )
        for split, folder in places.items()
    }
