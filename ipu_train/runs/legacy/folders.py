"""Finding the images of a run of an older format, whose release read a folder in other ways."""

from __future__ import annotations

import contextlib
import logging
import os
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ipu_train.data.discovery.build import scan_images
from ipu_train.data.discovery.merging.classes import Part
from ipu_train.data.discovery.names import TRAIN, VALIDATION
from ipu_train.data.discovery.walking import Tree
from ipu_train.data.examples import Examples
from ipu_train.data.grouping import grouped
from ipu_train.data.holdout import cuts_groups
from ipu_train.data.images.scanning import scan
from ipu_train.data.loading import load_examples
from ipu_train.data.request import DataRequest
from ipu_train.errors import UserError, reading_files
from ipu_train.runs.legacy import format_1

if TYPE_CHECKING:
    from ipu_train.runs.directory import Manifest, RunDirectory

log = logging.getLogger(__name__)


def as_it_was_read(
    directory: RunDirectory, manifest: Manifest, request: DataRequest, recorded: Examples
) -> Examples:
    """Loads a run's data as that run read it, or as it is now if the user has edited it."""
    if manifest.began_in_format == 1:
        return format_1.load(request, format_1.stored_seed(directory))
    try:
        found = load_examples(request)
    except UserError:
        by_digests = by_content(request, recorded)
        if by_digests is None:
            raise
        return by_digests
    if found.fingerprint() == manifest.data_fingerprint:
        return found
    if _is_edited(found, recorded) and _is_touched(directory, request):
        return found
    return by_content(request, recorded) or found


def to_score(request: DataRequest, recorded: Examples) -> Examples:
    """Loads the data to score a run on, with the run's own images if the folder has them all."""
    with contextlib.suppress(UserError):
        found = load_examples(request)
        offered = found.validation if found.is_split else found
        if recorded.validation.are_among(offered.all_digests).all():
            return found
    return by_content(request, recorded) or load_examples(request)


def by_content(request: DataRequest, recorded: Examples) -> Examples | None:
    """Finds a run's images anywhere in the folder by their digests. Gives None if any is gone."""
    roots = _roots(request)
    with reading_files():
        paths = [path for root in roots for path in Tree(root).images()]
    if not paths:
        return None
    facts, _ = scan(roots[0], paths, replace(request.preprocessing, pixel_range=None))
    by_digest: dict[int, list[str]] = {}
    for digest, path in zip(facts["digest"].tolist(), paths):
        by_digest.setdefault(digest, []).append(path)
    parts = {TRAIN: Part(roots[0]), VALIDATION: Part(f"{roots[0]}, as when the run began")}
    for digest, label, split in zip(recorded.digests.tolist(), recorded.labels, recorded.splits):
        if not by_digest.get(digest):
            return None
        part = parts.get(split, parts[TRAIN])
        part.labels[by_digest[digest].pop()] = recorded.classes[label]
    return scan_images(request, recorded.classes, parts)


def warn_of_leak(directory: RunDirectory, found: Examples, recorded: Examples) -> None:
    """Says so if a run's split, which it keeps, cuts groups that its release did not know."""
    with contextlib.suppress(UserError):  # A given split that cuts most subjects is refused.
        if not cuts_groups(grouped(found), recorded):
            return
    log.warning(
        "%s keeps the split of an older release, which has images of one subject on both sides, so "
        "its score may be too high. A new --run-dir gets a new split.",
        directory.path,
    )


def _roots(request: DataRequest) -> list[str]:
    roots = [str(request.root), os.path.expanduser(request.folders.validation_path or "")]
    return list(filter(os.path.isdir, roots))


def _is_edited(found: Examples, recorded: Examples) -> bool:
    """Whether images are new or relabelled, beyond what reading them in another way explains."""
    before = {(x, recorded.classes[y]) for x, y in zip(recorded.digests.tolist(), recorded.labels)}
    is_known = np.isin(found.digests, recorded.digests)
    # An export's classes now overrule those of the folders.
    has_other_classes = set(found.classes).isdisjoint(recorded.classes)
    for index in np.flatnonzero(found.is_used).tolist():
        digest = int(found.digests[index])
        name = found.classes[found.labels[index]]
        folders = found.name(index).split(os.sep)[:-1] if has_other_classes else []
        # Older releases dropped the class NA, and garbled some encodings.
        was_garbled = is_known[index] and not (name.isascii() or name in recorded.classes)
        if not (
            name == "NA" or was_garbled or any((digest, x) in before for x in (name, *folders))
        ):
            return True
    return False


def _is_touched(directory: RunDirectory, request: DataRequest) -> bool:
    """Whether any of the data has been written, moved or copied since the run was stored."""
    paths = [
        os.path.join(folder, name)
        for root in _roots(request)
        for folder, _, names in os.walk(root, followlinks=False)
        for name in ("", *names)
    ]
    paths += (directory.read_manifest().data_paths or {}).values()
    stored = directory.manifest.stat().st_mtime_ns
    try:
        return any(os.stat(path).st_ctime_ns >= stored for path in paths)
    except OSError:
        return True
