"""Choosing how to quantize an export, and keeping it only if its score holds."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Callable, Iterable, Iterator, Sequence

import numpy as np

from ipu_train.data.examples import Examples
from ipu_train.data.pipeline import plain_batches
from ipu_train.errors import UserError
from ipu_train.results.export.checking import Classify
from ipu_train.results.export.request import ExportRequest

log = logging.getLogger(__name__)

#: Makes the int8 file. It may fix the ranges of activations by the batches of images.
Quantizer = Callable[[Iterable[np.ndarray]], bytes]
#: Loads a file, as a function from images to answers.
Loader = Callable[[bytes], Classify]

_BATCH = 2
_CALIBRATION_IMAGES = 64
_MOST_SCORED_IMAGES = 2_000
_MOST_SHIFT = 0.04
_MOST_LOST_MERIT = 0.02
_MOST_SIZE = 1 / 3


def quantized(
    request: ExportRequest,
    original: Classify,
    original_size: int,
    methods: Sequence[Quantizer],
    load: Loader,
) -> bytes:
    """Quantizes an export by a method that training images choose, and held-out ones accept.

    The `methods` go from the fastest to the most exact.
    """
    assert request.int8_data is not None
    train = request.int8_data.train
    held_out = request.int8_data.validation
    task = request.model.architecture.task

    def batches(examples: Examples, indices: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        preprocessing = request.model.architecture.preprocessing
        if preprocessing.prepared_share:  # The export itself crops.
            preprocessing = replace(preprocessing, centre_share=1.0)
        for images, targets in plain_batches(examples, preprocessing, indices, _BATCH):
            yield images.numpy().astype(np.float32), targets.numpy()

    def answers(serve: Classify, examples: Examples, indices: np.ndarray) -> list[np.ndarray]:
        found = [(serve(x)[task.answer_name], targets) for x, targets in batches(examples, indices)]
        return [np.concatenate(x)[: len(indices)] for x in zip(*found)]

    sample = _spread(train, 2 * _CALIBRATION_IMAGES)
    log.info("Calibrating int8 on %d training images.", len(sample[::2]))
    before, _ = answers(original, train, sample[::-2])
    for quantize in methods:
        content = quantize(images for images, _ in batches(train, sample[::2]))
        served = load(content)
        shift = task.shift(before, answers(served, train, sample[::-2])[0])
        if shift <= _MOST_SHIFT or quantize is methods[-1]:
            break
        log.info("That moves the answers by %.0f%%, so less is done in int8.", 100 * shift)
    scored = _spread(held_out, _MOST_SCORED_IMAGES)
    results = (answers(x, held_out, scored) for x in (original, served))
    old, new = (task.merit_of_answers(*result) for result in results)
    figures = (
        f"On {len(scored)} held-out images, the {task.metrics[task.merit_metric].title} is "
        f"{new:.1%} in int8 and {old:.1%} in float32. They take {len(content) / 1e6:.3g} MB and "
        f"{original_size / 1e6:.3g} MB."
    )
    # Both files hold the filter, which grows with the data and not with the model.
    shared = len(request.training_filter.to_text()) if request.training_filter else 0
    is_too_large = len(content) - shared >= _MOST_SIZE * (original_size - shared)
    if round(old - new, 9) > _MOST_LOST_MERIT or is_too_large:
        raise UserError(
            f"{figures} An int8 export is kept only within 2 points, and under a third of the "
            "size. Leave --quantize out."
        )
    log.info("%s", figures)
    return content


def _spread(examples: Examples, most: int) -> np.ndarray:
    return np.linspace(0, len(examples) - 1, min(len(examples), most)).round().astype(int)
