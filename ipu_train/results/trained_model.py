"""A stored run's model, opened without running any code that the user has not named again."""

from __future__ import annotations

import contextlib
import json
import logging
import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import h5py

from ipu_train.compat import keras, keras_api
from ipu_train.errors import UserError
from ipu_train.model.architecture import Architecture
from ipu_train.model.families import spec_of
from ipu_train.model.families.users_code import NamedFunction
from ipu_train.model.spec import NormLayer, Tensor
from ipu_train.model.starting.fitting import StartingWeights
from ipu_train.model.starting.reading import read_run
from ipu_train.model.weights import Weights
from ipu_train.optimizers.rules.base import AVERAGE
from ipu_train.results.familiarity import Familiarity
from ipu_train.rewrites.backbone import features_in
from ipu_train.rewrites.classifier import flat_classifier, stock_classifier, without_final_layers
from ipu_train.rewrites.fingerprint import fingerprint, gives_same_answers
from ipu_train.runs import checkpoints
from ipu_train.runs.checkpoints import Checkpoint
from ipu_train.runs.choice import chosen_checkpoint
from ipu_train.runs.directory import RunDirectory
from ipu_train.tasks import Task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainedModel:
    """The final weights, or those of the newest checkpoint while the run is unfinished.

    Only the final ones have a `familiarity`.
    """

    architecture: Architecture
    weights: Weights
    familiarity: Familiarity | None = None

    @classmethod
    def open(
        cls,
        directory: RunDirectory,
        model_name: str | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> TrainedModel:
        """Opens a run's model, or the `checkpoint` that `chosen_checkpoint` finds.

        `model_name` names the code of a user's model. Without it, Keras loads the file.
        """
        familiarity = None
        if checkpoint is None:
            architecture, weights = _read_newest(directory)
            if directory.summary.exists() and directory.familiarity.exists():
                familiarity = Familiarity.read(directory.familiarity)
        else:
            architecture, weights = _read_chosen(directory, checkpoint)
        _warn_if_not_calibrated(architecture)
        names_ours = model_name and not spec_of(model_name).is_users_code
        if names_ours or not architecture.spec.is_users_code:
            if model_name not in (None, architecture.name):
                raise UserError(
                    f"{directory.path} holds a {architecture.name}, not a {model_name}. Leave "
                    "model-name out."
                )
            return cls(architecture, weights, familiarity)
        if model_name is None:
            name = architecture.name
            loader = NamedFunction.of(partial(_load, directory, name), name)
            return cls(replace(architecture, name=loader, pixel_norm="none"), weights, familiarity)
        architecture = replace(architecture, name=model_name)
        trained = directory.read_manifest().model_fingerprint
        is_same = gives_same_answers(trained, fingerprint(architecture))
        if is_same is None:
            log.warning(
                "%s began with another TensorFlow or Keras, and it cannot be checked that %s still "
                "builds its model. If it does, evaluate gives the score in its summary.",
                directory.path,
                model_name,
            )
        elif not is_same:
            raise UserError(
                f"{model_name} does not build the model that {directory.path} trained. Restore the "
                "code as it was then."
            )
        start = StartingWeights(str(directory.path), weights)
        start.fitted_to(flat_classifier(architecture), architecture, may_replace_head=False)
        return cls(architecture, weights, familiarity)

    def keras_model(self, for_user: bool = False) -> keras.Model:
        """A new model from pixels in 0-255 to logits."""
        return stock_classifier(self.architecture, self.weights, for_user=for_user)

    def with_task(self, task: Task) -> TrainedModel:
        return replace(self, architecture=self.architecture.with_task(task))

    def margin_of(self, classifier: keras.Model) -> Tensor:
        """Applies the layers of `familiarity` to the features of a Keras model of this one."""
        assert self.familiarity is not None
        return self.familiarity.margin_layers(features_in(classifier, self.architecture.spec.head))

    def with_margin_column(self, classifier: keras.Model) -> keras.Model:
        """Gives a model whose outputs are the classifier's logits, and then the margin."""
        join = keras.layers.Concatenate(name="logits_and_margin", dtype="float32")
        outputs = join([classifier.output, self.margin_of(classifier)])
        return keras.Model(classifier.input, outputs, name=classifier.name)


def _read_newest(directory: RunDirectory) -> tuple[Architecture, Weights]:
    found = read_run(directory)
    kept = checkpoints.list_checkpoints(directory.checkpoints)
    if kept and not directory.summary.exists():
        with contextlib.suppress(UserError):  # `read_run` has named a damaged one.
            _warn_if_not_averaged(Checkpoint.read(kept[max(kept)]))
    return found


def _read_chosen(
    directory: RunDirectory, choice: str | os.PathLike[str]
) -> tuple[Architecture, Weights]:
    chosen = chosen_checkpoint(directory, choice)
    stored = directory.read_manifest().architecture
    architecture = Architecture.from_mapping(stored, directory.manifest)
    # A checkpoint need not name its run.
    own = Architecture.from_mapping(chosen.architecture, choice)
    if _lasting(own) != _lasting(architecture):
        raise UserError(f"{choice} is not a checkpoint of {directory.path}.")
    log.info("Using the checkpoint of update %d, at epoch %g.", chosen.update, chosen.epoch)
    _warn_if_not_averaged(chosen)
    return architecture.with_task(own.task), chosen.weights


def _lasting(architecture: Architecture) -> Architecture:
    """Blanks what a resumed run may change: where the user's code is, momentum, calibration."""
    name = "" if architecture.spec.is_users_code else architecture.name
    norm_layer: NormLayer = {**architecture.norm_layer, "momentum": 0}
    return replace(architecture.uncalibrated(), name=name, norm_layer=norm_layer)


def _warn_if_not_calibrated(architecture: Architecture) -> None:
    task = architecture.task
    if task.lacks_calibration:
        log.warning(
            "These weights are not calibrated, so %s. A finished run's final model is, if it has "
            "enough images.",
            task.without_calibration,
        )


def _warn_if_not_averaged(checkpoint: Checkpoint) -> None:
    averages = any(name.endswith(f"/{AVERAGE}") for name in checkpoint.arrays_in("slots"))
    if averages and not checkpoint.arrays_in("averaged"):
        log.warning(
            "The run was stopped at update %d before the statistics of its averaged weights were "
            "measured, so these are the latest weights. For averaged ones, resume the run, or "
            "choose an earlier checkpoint with --checkpoint.",
            checkpoint.update,
        )


def _load(directory: RunDirectory, name: str, *_: object) -> keras.Model:
    path = directory.saved_model()
    try:
        if path is None or path.suffix != Path(keras_api.MODEL_FILE).suffix:
            raise ValueError(f"it has no {keras_api.MODEL_FILE}")
        if path.suffix == ".h5":  # Keras 3's safe mode makes the same check.
            with h5py.File(path, "r") as file:
                if _holds_code(json.loads(file.attrs["model_config"])):
                    raise ValueError("a Lambda in it holds code")
        return without_final_layers(keras.models.load_model(str(path), compile=False))
    except Exception as error:  # An unknown class or a damaged archive fails in a dozen ways.
        innermost = str(error).rpartition("Exception encountered: ")[2]
        reason = innermost.strip().split(". ")[0].splitlines()[0][:160].rstrip(".")
        raise UserError(
            f"The model of {directory.path} cannot be opened without its code ({reason}). If you "
            f"trust that code, name it again: --model-name {name}, or from Python "
            "load_run(path, model_name=...)."
        ) from None


def _holds_code(config: object) -> bool:
    if isinstance(config, dict):
        return config.get("class_name") == "Lambda" or _holds_code(list(config.values()))
    return isinstance(config, list) and any(map(_holds_code, config))
