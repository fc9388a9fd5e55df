"""Reading weights that were trained elsewhere, and fitting them to a model by name."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Mapping, Sequence

import h5py
import numpy as np

from ipu_train.compat import generation, keras
from ipu_train.errors import UserError
from ipu_train.model import pretrained
from ipu_train.model import weights as model_weights
from ipu_train.model.catalog import Architecture
from ipu_train.model.weights import Weights
from ipu_train.training import checkpoints
from ipu_train.training.checkpoints import Checkpoint
from ipu_train.training.run_directory import RunDirectory

_HEADS = ("dense/", "fc_layer/", "predictions/")
_MODEL_FILES = ("model.keras", "model.h5")


@dataclass(frozen=True)
class StartingWeights:
    """`conventions` are the fields of `Architecture` that the weights were trained under."""

    source: str
    weights: Weights
    conventions: Mapping[str, Any] = field(default_factory=dict)
    classes: Sequence[str] | None = None
    epoch: float | None = None

    def adapt(self, architecture: Architecture) -> Architecture:
        if self.conventions.get("pixel_norm") == "imagenet" and architecture.input_shape[-1] != 3:
            raise UserError(f"{self.source} was trained on colour images, but these are grey.")
        return replace(architecture, **self.conventions)

    def fitted_to(
        self, variables: Mapping[str, Any], classes: Sequence[str], may_replace_head: bool
    ) -> Weights:
        """The weights for `variables`, less the head if that is for other classes."""
        head = [name for name in variables if name.startswith(_HEADS)]
        head_fits = self.classes in (None, tuple(classes)) and all(
            name in self.weights and self.weights[name].shape == variables[name].shape
            for name in head
        )
        if not head_fits and not may_replace_head:
            raise UserError(f"{self.source} was trained on other classes than the data's.")
        wanted = [name for name in variables if head_fits or name not in head]
        problems = [
            *(f"it lacks {name}" for name in wanted if name not in self.weights),
            *(
                f"it has {x} besides"
                for x in self.weights
                if x not in variables and not x.startswith(_HEADS)
            ),
            *(
                f"its {name} has shape {self.weights[name].shape}, not {variables[name].shape}"
                for name in wanted
                if name in self.weights and self.weights[name].shape != variables[name].shape
            ),
        ]
        if problems:
            raise UserError(
                f"{self.source} does not fit the model: {problems[0]}. Give the model-name and "
                "norm-layer that it was trained with."
            )
        return {name: self.weights[name] for name in wanted}


def read_starting_weights(source: str, model_name: str) -> StartingWeights:
    path = Path(source).expanduser()
    if source == "imagenet":
        conventions = {"pixel_norm": "imagenet", "symmetric_padding": True}
        return StartingWeights(source, pretrained.imagenet_weights(model_name), conventions)
    if path.is_dir():
        architecture, weights = read_run(RunDirectory(path))
        return _of_architecture(source, architecture, weights)
    if not path.is_file():
        raise UserError(
            f"init-from: there is no {path}. Give a run directory, a checkpoint, a Keras file, "
            "or imagenet."
        )
    return read_weights_file(path)


def read_weights_file(path: Path) -> StartingWeights:
    if path.suffix == ".npz":
        checkpoint = Checkpoint.read(path)
        start = _of_architecture(str(path), checkpoint.architecture, checkpoint.weights)
        return replace(start, epoch=checkpoint.epoch)
    if path.suffix == ".keras" and not h5py.is_hdf5(path):
        return _read_keras_archive(path)
    numbered = re.fullmatch(r"epoch_(\d+(?:\.\d+)?)", path.stem)
    return replace(_read_hdf5(path), epoch=float(numbered[1]) if numbered else None)


def read_run(directory: RunDirectory) -> tuple[Architecture, Weights]:
    """A run's final weights, or those of its newest checkpoint while it is unfinished."""
    if not directory.holds_run:
        raise UserError(
            f"{directory.path} is not a run directory: it has no run.json and config.yml."
        )
    architecture = directory.read_manifest().architecture
    saved = [directory.path / name for name in _MODEL_FILES if (directory.path / name).is_file()]
    if saved and saved[0].suffix in generation.READABLE_MODEL_SUFFIXES:
        return architecture, read_weights_file(saved[0]).weights
    checkpoint = checkpoints.newest_whole(directory.checkpoints)
    if checkpoint is None:
        raise UserError(f"{directory.path} holds no model or checkpoint that can be read here.")
    return architecture, checkpoint.weights


def _of_architecture(source: str, architecture: Architecture, weights: Weights) -> StartingWeights:
    conventions = {
        name: getattr(architecture, name) for name in ("pixel_norm", "symmetric_padding")
    }
    return StartingWeights(source, weights, conventions, tuple(architecture.classes))


def _conventions(layers: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Recognizes the input layers of our own saved models, given each layer's config by name."""
    if "rescale_pixels" not in layers:
        return {}
    per_channel = np.ndim(layers["rescale_pixels"]["scale"]) > 0
    pixel_norm = (
        "per_image" if "standardize_pixels" in layers else "imagenet" if per_channel else "unit"
    )
    return {
        "pixel_norm": pixel_norm,
        "symmetric_padding": any(x.endswith("_conv_pad") for x in layers),
    }


def _read_keras_archive(path: Path) -> StartingWeights:
    if ".keras" not in generation.READABLE_MODEL_SUFFIXES:
        raise UserError(
            f"Keras 2.6 cannot read {path}. Give the run directory or a checkpoint instead."
        )
    try:
        # Keras's safe mode refuses a file that holds code.
        model = keras.models.load_model(path, compile=False)
    except Exception as error:  # A damaged archive fails in any of a dozen ways.
        raise UserError(f"Keras cannot load {path}: {str(error).splitlines()[0][:200]}") from None
    weights = model_weights.read(model_weights.named_variables(model))
    inputs = {x.name: x.get_config() for x in model.layers if not x.weights}
    return StartingWeights(str(path), weights, _conventions(inputs))


def _read_hdf5(path: Path) -> StartingWeights:
    """Keras 2's weight files, as Graphcore's application writes them, and its model files."""
    weights: Weights = {}

    def collect(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and not item.external and not item.is_virtual:
            weights[f"{name.partition('/')[0]}/{model_weights.short_name(name)}"] = item[()]

    try:
        with h5py.File(path, "r") as file:
            group = file.get("model_weights", file)
            if "layer_names" not in group.attrs and "layer_names0" not in group.attrs:
                raise UserError(f"{path} does not name its layers. Save the whole model as .keras.")
            group.visititems(collect)
            config = json.loads(file.attrs.get("model_config", "{}"))
    except (OSError, KeyError, RuntimeError, json.JSONDecodeError):
        raise UserError(f"{path} is damaged, or neither a checkpoint nor a Keras file.") from None
    layers = [layer["config"] for layer in config.get("config", {}).get("layers", ())]
    return StartingWeights(str(path), weights, _conventions({x["name"]: x for x in layers}))
