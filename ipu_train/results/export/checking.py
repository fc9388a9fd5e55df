"""Comparing an export's answers with the trained model's, before the export is kept."""

from __future__ import annotations

import logging
from typing import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from ipu_train.compat import keras
from ipu_train.errors import RunError
from ipu_train.model.architecture import logits_of
from ipu_train.results.familiarity import UNFAMILIAR
from ipu_train.results.trained_model import TrainedModel
from ipu_train.tasks import Task

log = logging.getLogger(__name__)

#: From float32 images to an export's outputs, by their names.
Classify = Callable[[np.ndarray], Mapping[str, np.ndarray]]

# For the two `Task.gaps`.
_TOLERANCES = np.array([1e-4, 1e-2])
# Two sizes show that the export has not fixed one.
_BATCHES = (slice(0, 1), slice(1, None))
# A test image is noise of this many cells a side, enlarged.
_CELLS = (8, 2, 4, 16, 32, 256)
# As much, relative to a value, as float32 rounding adds up to in a deep network.
_NUDGE = 1e-5
_NUDGES = 4
# An export may differ by this many times what such nudges do to the model itself.
_MARGIN = 4
# Nearer to the limit of familiarity than this, rounding may decide.
_CLEAR_MARGIN = 1e-3


def check(trained: TrainedModel, model: keras.Model, *served: Classify) -> None:
    """Compares each way into an export with the trained model, and refuses one that differs."""
    architecture = trained.architecture
    task = architecture.task
    images = _test_images(architecture.input_shape)
    inputs = architecture.preprocessing(tf.constant(images)).numpy()
    reference = trained.with_margin_column(model) if trained.familiarity else model

    def outputs_of(batch: np.ndarray) -> list[np.ndarray]:
        # Keras keeps every layer's output until a call ends, so a call gets few images.
        parts = [logits_of(reference, pair) for pair in np.split(batch, len(batch) // 2)]
        logits, margins = np.hsplit(np.concatenate(parts), [len(architecture.classes)])
        return [task.answers(logits), margins.ravel()]

    expected, margins = outputs_of(inputs)
    if not np.isfinite(expected).all():
        raise RunError("The trained model's outputs are not finite, so nothing was exported.")
    results = [_outputs(serve, images) for serve in served]
    gaps = np.max([_gaps(task, x[task.answer_name], expected) for x in results], axis=0)
    is_clear = np.abs(margins) > _CLEAR_MARGIN
    if (gaps <= _TOLERANCES).all():
        if is_clear.any() and any(
            (x[UNFAMILIAR] == (margins > 0))[is_clear].any() for x in results
        ):
            raise RunError(f"The export was not kept: its `{UNFAMILIAR}` is not the model's.")
        log.info(
            "The float32 export passed its check: on %d images, it is within %.1g of the model.",
            len(images),
            gaps[0],
        )
        return
    # A model with thresholds, such as a spiking one, turns a rounding error into a jump.
    factors = np.random.default_rng(0).normal(1, _NUDGE, (_NUDGES, *inputs.shape))
    own = np.max([_gaps(task, outputs_of(inputs * x)[0], expected) for x in factors], axis=0)
    if not (gaps <= np.maximum(_TOLERANCES, _MARGIN * own)).all():
        raise RunError(
            f"The export was not kept: its {task.answer_name} differ from the trained model's by "
            f"up to {gaps[0]:.2g} on a scale of 0 to 1, and by {gaps[1]:.2g} on a finer one. Try "
            "another format."
        )
    log.warning(
        "This model is sensitive to rounding: its %s move by up to %.1g when pixels "
        "change by %g%%. The export's differ from them by up to %.1g.",
        task.answer_name,
        own[0],
        100 * _NUDGE,
        gaps[0],
    )


def _test_images(shape: Sequence[int]) -> np.ndarray:
    generator = np.random.default_rng(0)
    noise = [generator.uniform(0, 255, (cells, cells, shape[-1])) for cells in _CELLS]
    return np.rint([tf.image.resize(x, shape[:2]).numpy() for x in noise])


def _outputs(serve: Classify, images: np.ndarray) -> dict[str, np.ndarray]:
    parts = [serve(images[part].astype(np.float32)) for part in _BATCHES]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _gaps(task: Task, found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    if found.shape != expected.shape:
        return np.full(2, np.inf)
    return np.array(task.gaps(found, expected))
