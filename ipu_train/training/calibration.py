"""Keeping training images aside, to fit a task's thresholds or intervals to unseen outputs."""

from __future__ import annotations

import numpy as np

from ipu_train.data import splitting
from ipu_train.data.examples import Examples

# A tenth of the images, but enough for a 90% interval if a fifth gives that, and no more than pay.
_SHARE = 0.1
_LARGEST_SHARE = 0.2
_FEWEST = 40
_MOST = 2_000


def calibration_images(examples: Examples) -> np.ndarray:
    """The indices of whole groups of the training images, or none if their task needs none."""
    if not (examples.task.calibration_fields and len(examples)):
        return np.zeros(0, int)
    wanted = min(max(_SHARE * len(examples), _FEWEST), _LARGEST_SHARE * len(examples), _MOST)
    folds = splitting.folds(examples, round(len(examples) / wanted))
    # A group that is larger than a fold's share has a fold to itself, so take the nearest in size.
    chosen = folds == np.abs(np.bincount(folds) - wanted).argmin()
    return np.flatnonzero(chosen & (2 * chosen.sum() <= len(examples)))
