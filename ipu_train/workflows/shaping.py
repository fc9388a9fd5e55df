"""`fit-shape`: giving the model the shape of long images, such as lines of text."""

from __future__ import annotations

import logging
import math
from dataclasses import replace
from typing import Sequence

import numpy as np

from ipu_train.data.examples import Examples
from ipu_train.data.images.store import FolderImages
from ipu_train.features.classifier import Classifier
from ipu_train.features.extraction import Extractor
from ipu_train.features.fit import fit_head
from ipu_train.model.architecture import Architecture
from ipu_train.model.starting.reading import read_starting_weights
from ipu_train.runtime.base import Devices
from ipu_train.training.settings import Settings

log = logging.getLogger(__name__)

_LONG = 2
_LONGEST_SIDE = 4096
_IMAGES_COMPARED = 300
# On so few images, a smaller difference in merit is luck.
_LUCK = 0.02


def own_shape(sizes: np.ndarray, usual: Sequence[int], step: int) -> tuple[int, int] | None:
    """The typical shape of images with these widths and heights, if it is far from the `usual`.

    It has about as many pixels as that height and width, and each side is a multiple of `step`.
    """
    height, width = usual
    aspect = float(np.exp(np.median(np.log(sizes[:, 0] / sizes[:, 1]))))
    if 1 / _LONG <= round(aspect * height / width, 6) <= _LONG:
        return None
    area = height * width
    shorter = max(math.sqrt(area / max(aspect, 1 / aspect)), area / _LONGEST_SIDE)
    shorter = step * max(round(shorter / step), 1)
    longer = step * min(max(round(area / shorter / step), 1), _LONGEST_SIDE // step)
    shape = (shorter, longer) if aspect > 1 else (longer, shorter)
    return None if shape == (height, width) else shape


def chosen_shape(
    devices: Devices, settings: Settings, usual: Architecture, train: Examples
) -> tuple[int, int] | None:
    """The training images' own shape, unless a cross-validated head does better at the usual."""
    if not isinstance(train.images, FolderImages):
        return None
    height, width, channels = usual.input_shape
    step = usual.spec.size_step or usual.spec.total_stride(usual.parameters)
    shape = own_shape(train.images.facts["size"][train.rows], (height, width), step)
    if shape is None:
        return None
    log.info("The images are long, so %dx%d is tried beside %dx%d.", *shape, height, width)
    shaped = replace(usual, input_shape=(*shape, channels))
    merits = [_merit(devices, settings, x, train) for x in (shaped, usual)]
    own, other = devices.cluster.share(merits)
    is_better = own >= other - _LUCK
    title = usual.task.metrics[usual.task.merit_metric].title
    log.info(
        "The cross-validated %s is %.1f%% in their own shape and %.1f%% in the usual one, "
        "which has to lead by over %.0f points. So image-size is %dx%d.",
        *(title, 100 * own, 100 * other, 100 * _LUCK, *(shape if is_better else (height, width))),
    )
    return shape if is_better else None


def _merit(
    devices: Devices, settings: Settings, architecture: Architecture, train: Examples
) -> float:
    start = read_starting_weights(settings.model.init_from or "", architecture)
    frozen = Classifier.starting_from(start.adapt(architecture, None), start, seed=0)
    extractor = Extractor(devices.runtime(settings.runtime.batch))
    is_balanced = settings.runtime.loss.is_balanced
    fit = fit_head(frozen, train, extractor, is_balanced, _IMAGES_COMPARED)
    return fit.outputs.score(architecture.task, is_balanced).merit if fit else 0.0
