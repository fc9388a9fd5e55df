"""The groups of the images that a finished model is scored on, which its intervals allow for."""

from __future__ import annotations

from dataclasses import replace
from typing import Callable

import numpy as np

from ipu_train.data.examples import Examples
from ipu_train.data.grouping import grouped, with_known_groups
from ipu_train.data.grouping.components import by_key, joined
from ipu_train.data.images.store import FolderImages
from ipu_train.errors import UserError


def with_scored_groups(examples: Examples, recorded: Examples | None) -> Examples:
    """Groups the scored images as the run's record does, or else as a new run would."""
    if not (isinstance(examples.images, FolderImages) and len(examples.validation)):
        return examples
    own = _recorded_groups(examples.validation, recorded)
    if own is None:
        own = _found_groups(examples, grouped)
    else:  # Subjects may have been named since.
        own = joined(own, _found_groups(examples, with_known_groups))
    groups = examples.groups.copy()
    groups[examples.splits == examples.scored_split] = groups.max() + 1 + own
    return replace(examples, groups=groups)


def _recorded_groups(scored: Examples, recorded: Examples | None) -> np.ndarray | None:
    """Gives None unless the run held out all these images, and has recorded any groups."""
    if recorded is None or len(np.unique(recorded.groups)) == len(recorded):
        return None
    held_out = recorded.validation
    if not scored.are_among(held_out.all_digests).all():
        return None
    digests = np.r_[held_out.digests, held_out.pixel_digests].tolist()
    names = dict(zip(digests, map(str, np.tile(held_out.groups, 2))))
    pairs = zip(scored.digests.tolist(), scored.pixel_digests.tolist())
    return by_key(names.get(file) or names[pixels] for file, pixels in pairs)


def _found_groups(examples: Examples, group: Callable[[Examples], Examples]) -> np.ndarray:
    """Searches all the folder's images, which show its subjects better than the scored ones do."""
    try:
        return group(examples).validation.groups
    except UserError:  # Its split is unfit to train on, but this model did not.
        return group(examples.validation).groups
