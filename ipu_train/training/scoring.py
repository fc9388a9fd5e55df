"""Scoring a stored run's model on held-out data."""

from __future__ import annotations

import os
from typing import Any

from ipu_train.config.resolve import resolve
from ipu_train.data.loading import data_folder, load_data
from ipu_train.errors import UserError
from ipu_train.results.evaluation import NO_SCORES, evaluate
from ipu_train.results.trained_model import TrainedModel
from ipu_train.runs.directory import RunDirectory
from ipu_train.runtime.devices import open_runtime
from ipu_train.runtime.failures import explained_failures
from ipu_train.training.settings import Settings


def score_run(
    directory: RunDirectory, trained: TrainedModel, settings: Settings, split: str
) -> dict[str, Any]:
    architecture, path = trained.architecture, directory.path
    if settings.data.input_shape != architecture.input_shape:
        raise UserError(
            f"{path} holds a {architecture.name} for images of shape {architecture.input_shape}. "
            "Give a dataset of that kind."
        )
    runtime = open_runtime(settings.runtime)
    data = load_data(
        settings.data,
        settings.run.seed or 0,
        validates=True,
        known_classes=architecture.classes,
        # Another folder is new to the model, so all of it is scored, not a held-out share.
        holds_out=data_folder(settings.data) == _folder_trained_on(directory),
        split=split,
    )
    if len(data.classes) != len(architecture.classes):
        raise UserError(
            f"{path} knows {len(architecture.classes)} classes, not {len(data.classes)}."
        )
    with explained_failures(runtime.cluster):
        evaluation = evaluate(runtime, architecture, trained.weights, data.validation)
    if evaluation is None:
        return dict(NO_SCORES)
    return {**evaluation.scores(), "per_class": evaluation.per_class(architecture.classes)}


def _folder_trained_on(directory: RunDirectory) -> str:
    stored = directory.read_manifest().data_folder
    if stored and os.path.isdir(stored):
        return stored
    return data_folder(resolve(Settings, directory.stored_recipe()).data)
