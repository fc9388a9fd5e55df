"""Using a trained run: `evaluate` and `predict`."""

from __future__ import annotations

import csv
import logging
import os
from pathlib import Path
from typing import Any, Iterator, Sequence, TextIO

import numpy as np
import tensorflow as tf

from ipu_train.config.recipes import Given, Layer
from ipu_train.config.resolve import resolve
from ipu_train.data.loading import input_shape
from ipu_train.data.pictures import UnreadableError, find_pictures, read_picture, report_unreadable
from ipu_train.errors import UserError
from ipu_train.model.catalog import logits_of
from ipu_train.model.weights import named_variables, write
from ipu_train.runtime.devices import open_runtime
from ipu_train.training.evaluation import NO_SCORES, evaluate, framing_of, softmax
from ipu_train.training.job import data_folder, load_checked_data
from ipu_train.training.run import explained_failures
from ipu_train.training.run_directory import RunDirectory
from ipu_train.training.starting_weights import read_run

log = logging.getLogger(__name__)

_PREDICTION_BATCH = 32
# A spreadsheet takes a cell that starts with one of these for a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
# A run is evaluated wherever it is now, whatever it was trained on.
_HERE = {"device": "auto", "precision": "auto", "validation": "true", "compile-only": "false"}


def evaluate_run(path: Path, flags: Layer) -> dict[str, Any]:
    directory = RunDirectory(path)
    architecture, weights = read_run(directory)
    stored = directory.stored_recipe()
    here = {name: Given(value, "evaluate") for name, value in _HERE.items()}
    trained_on = directory.read_manifest().data_folder
    if trained_on and os.path.isdir(trained_on):
        here["dataset-path"] = Given(trained_on, "evaluate")
    else:  # It may have moved along with the run.
        trained_on = data_folder(resolve(stored))
    settings = resolve([*stored, here, flags])
    if (settings.model_name, input_shape(settings)) != (
        architecture.name,
        architecture.input_shape,
    ):
        raise UserError(
            f"{path} holds a {architecture.name} for images of shape {architecture.input_shape}. "
            "Leave model-name and image-size out, and give a dataset of that kind."
        )
    runtime = open_runtime(settings)
    # Another folder is new to the model, so all of it is scored, not a held-out share.
    same_data = data_folder(settings) == trained_on
    data = load_checked_data(settings, architecture.classes, holds_out=same_data)
    if len(data.classes) != len(architecture.classes):
        raise UserError(
            f"{path} knows {len(architecture.classes)} classes, not {len(data.classes)}."
        )
    with explained_failures(runtime.cluster):
        evaluation = evaluate(runtime, architecture, weights, data.validation)
    if evaluation is None:
        return dict(NO_SCORES)
    return {**evaluation.scores(), "per_class": evaluation.per_class(architecture.classes)}


def predict(path: Path, sources: Sequence[str], skip_unreadable: bool, output: TextIO) -> None:
    """Writes a CSV row for each picture, or nothing at all if one cannot be read."""
    architecture, weights = read_run(RunDirectory(path))
    paths = [picture for source in sources for picture in _pictures_at(source)]
    model = architecture.build(stock=True)
    write(named_variables(model), weights)
    framing, (size, _, channels) = framing_of(architecture), architecture.input_shape
    rows, problems = [], {}
    for start in range(0, len(paths), _PREDICTION_BATCH):
        names, images = [], []
        for name in paths[start : start + _PREDICTION_BATCH]:
            try:
                images.append(framing.framed(tf.constant(read_picture(name, size, channels))))
                names.append(name)
            except UnreadableError as error:
                problems[name] = str(error)
        if images and (skip_unreadable or not problems):
            logits = logits_of(model, tf.stack(images))
            for name, probabilities in zip(names, softmax(logits.numpy())):
                best = int(np.argmax(probabilities))
                label = architecture.classes[best]
                rows.append([_as_text(name), _as_text(label), f"{probabilities[best]:.6f}"])
    report_unreadable(problems, skip_unreadable)
    csv.writer(output).writerows([["path", "label", "probability"], *rows])


def _pictures_at(source: str) -> Iterator[str]:
    if not os.path.exists(source):
        raise UserError(f"There is no picture or folder {source}.")
    try:
        found = list(find_pictures(Path(source))) if os.path.isdir(source) else [source]
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None
    if not found:
        raise UserError(f"{source} holds no pictures.")
    yield from found


def _as_text(cell: str) -> str:
    return f"'{cell}" if cell.startswith(_FORMULA_STARTS) or cell.lstrip().startswith("=") else cell
