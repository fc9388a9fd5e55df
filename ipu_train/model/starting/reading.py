"""Reading weights that were trained elsewhere: runs, checkpoints and Keras files."""

from __future__ import annotations

import contextlib
import io
import json
import logging
import math
import re
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any, Mapping

import h5py
import numpy as np

from ipu_train.compat import keras, keras_api
from ipu_train.errors import UserError
from ipu_train.files import check_unpacked_size
from ipu_train.model import weights as model_weights
from ipu_train.model.architecture import Architecture
from ipu_train.model.families import BUILT_IN, published
from ipu_train.model.spec import PUBLISHED
from ipu_train.model.starting.fitting import StartingWeights
from ipu_train.model.starting.graphcore import BASIC_BLOCK_RESNETS, GraphcoreCheckpoint
from ipu_train.model.weights import Weights
from ipu_train.runs import checkpoints
from ipu_train.runs.checkpoints import Checkpoint
from ipu_train.runs.directory import RunDirectory

log = logging.getLogger(__name__)

_IMAGENET_CLASSES = 1000


def read_starting_weights(source: str, architecture: Architecture) -> StartingWeights:
    """Reads the weights that `source`, the option `init-from`, names."""
    path = Path(source).expanduser()
    if source in PUBLISHED:
        if architecture.spec.pretrained is None:
            names = [name for name, spec in BUILT_IN.items() if spec.pretrained]
            raise UserError(
                f"init-from {source} needs model-name {', '.join(names)}, hf:NAME or keras:NAME."
            )
        size = architecture.working_size or architecture.input_shape[:2]
        found = architecture.spec.pretrained(size, architecture.parameters)
        found = published.ordered_for(found, architecture.classes)
        if len(architecture.classes) == _IMAGENET_CLASSES:  # Its data sets name them by other ids.
            found = found._replace(classes=None)
        return StartingWeights(*found)
    if path.is_dir():
        return _of_architecture(source, *read_run(RunDirectory(path)))
    if not path.is_file():
        raise UserError(
            f"init-from: there is no {path}. Give a run directory, a checkpoint, a Keras file, "
            "or pretrained."
        )
    return read_weights_file(path)


def read_weights_file(path: Path) -> StartingWeights:
    if path.suffix == ".npz":
        checkpoint = Checkpoint.read(path)
        architecture = Architecture.from_mapping(checkpoint.architecture, path)
        start = _of_architecture(str(path), architecture, checkpoint.weights)
        return replace(start, epoch=checkpoint.epoch)
    if path.suffix == ".keras" and not h5py.is_hdf5(path):
        return _read_keras_archive(path)
    numbered = re.fullmatch(r"epoch_(\d+(?:\.\d+)?)", path.stem)
    return replace(_read_hdf5(path), epoch=float(numbered[1]) if numbered else None)


def read_run(directory: RunDirectory) -> tuple[Architecture, Weights]:
    """Reads a run's final weights, or those of its newest checkpoint while it is unfinished."""
    manifest = directory.read_manifest()
    architecture = Architecture.from_mapping(manifest.architecture, directory.manifest)
    foreign = checkpoints.of_other_runs(directory.checkpoints, manifest.run_id)
    checkpoint = checkpoints.newest_whole(directory.checkpoints, foreign)
    summary, damaged = directory.results()
    readable = (".npz", *keras_api.READABLE_MODEL_SUFFIXES)
    files = (x for x in (directory.final_weights, directory.saved_model()) if x and x.is_file())
    saved = next((x for x in files if x != damaged and x.suffix in readable), None)
    if damaged and not (checkpoint or saved):
        raise UserError(f"{damaged} is damaged, and the run has no checkpoint. Restore the file.")
    if damaged:
        log.warning("%s is damaged. The command that trained the run can rebuild it.", damaged)
    last = summary["weight_updates"] + summary["skipped_updates"] if summary else 0
    if checkpoint and (checkpoint.update >= last or not saved):
        if checkpoint.update < last:
            log.warning("Using the weights of update %d, not the final ones.", checkpoint.update)
        elif saved and not _holds(saved, checkpoint.weights):
            log.warning("%s is not the run's newest model. Using its last checkpoint.", saved)
        own = Architecture.from_mapping(checkpoint.architecture, directory.checkpoints)
        return architecture.with_task(own.task), checkpoint.weights
    if saved is None:
        raise UserError(f"{directory.path} holds no model or checkpoint that can be read here.")
    return architecture, read_weights_file(saved).weights


def _holds(path: Path, weights: Weights) -> bool:
    try:
        stored = read_weights_file(path).weights
    except UserError:
        return False
    return all(np.array_equal(stored[name], x) for name, x in weights.items() if name in stored)


def _of_architecture(source: str, architecture: Architecture, weights: Weights) -> StartingWeights:
    return StartingWeights(
        source,
        weights,
        architecture.conventions,
        classes=tuple(architecture.classes),
        model_name=architecture.name,
        norm_layer=architecture.norm_layer,
        task=architecture.task,
    )


def _of_keras_model(
    path: Path, name: str | None, layers: Mapping[str, Mapping[str, Any]], weights: Weights
) -> StartingWeights:
    """Recognizes our own saved models, given each layer's config by name."""
    model_name = name if name in BUILT_IN else None
    if "rescale_pixels" not in layers:
        conventions: dict[str, object] = (
            {"pixel_norm": "none"} if "pixels_as_float" in layers else {}
        )
        return StartingWeights(str(path), weights, conventions, model_name=model_name)
    per_channel = np.ndim(layers["rescale_pixels"]["scale"]) > 0
    pixel_norm = (
        "per_image" if "standardize_pixels" in layers else "imagenet" if per_channel else "unit"
    )
    conventions = {
        "pixel_norm": pixel_norm,
        "symmetric_padding": any(x.endswith("_conv_pad") for x in layers),
    }
    if any(config.get("strided_channel_grouping") for config in layers.values()):
        conventions["strided_groups"] = True
    if "pixels_to_resize" in layers:
        conventions["working_size"] = layers["resize"]["height"], layers["resize"]["width"]
    if name in BASIC_BLOCK_RESNETS and "conv2_block1_0_conv" in layers:
        conventions["first_block_projects"] = True
    return StartingWeights(str(path), weights, conventions, model_name=model_name)


def _read_keras_archive(path: Path) -> StartingWeights:
    if ".keras" not in keras_api.READABLE_MODEL_SUFFIXES:
        raise UserError(
            f"Keras 2.6 cannot read {path}. Give the run directory or a checkpoint instead."
        )
    damaged = contextlib.suppress(zipfile.BadZipFile, KeyError, OSError)  # Keras then says how.
    with damaged, zipfile.ZipFile(path) as archive:
        size = path.stat().st_size
        check_unpacked_size(path, size, {x.filename: x.file_size for x in archive.infolist()})
        with h5py.File(io.BytesIO(archive.read("model.weights.h5")), "r") as file:
            _arrays(path, file)
    try:
        # Keras's safe mode refuses a file that holds code.
        model = keras.models.load_model(path, compile=False)
    except Exception as error:  # A damaged archive fails in any of a dozen ways.
        raise UserError(f"Keras cannot load {path}: {str(error).splitlines()[0][:200]}") from None
    weights = model_weights.read(model_weights.named_variables(model))
    layers = {layer.name: layer.get_config() for layer in model.layers}
    return _of_keras_model(path, model.name, layers, weights)


def _arrays(path: Path, group: h5py.Group) -> dict[str, h5py.Dataset]:
    """Lists the arrays in the file itself, unread. Refuses shapes that its size cannot hold."""
    arrays = {}

    def collect(name: str, item: h5py.HLObject) -> None:
        if isinstance(item, h5py.Dataset) and not item.external and not item.is_virtual:
            arrays[name] = item

    group.visititems(collect)
    sizes = {name: math.prod(x.shape or ()) * x.dtype.itemsize for name, x in arrays.items()}
    check_unpacked_size(path, path.stat().st_size, sizes)
    return arrays


def _read_hdf5(path: Path) -> StartingWeights:
    """Reads Keras 2's model files, and its weight files as Graphcore's application writes them."""
    try:
        with h5py.File(path, "r") as file:
            group = file.get("model_weights", file)
            if "layer_names" not in group.attrs and "layer_names0" not in group.attrs:
                raise UserError(f"{path} does not name its layers. Save the whole model as .keras.")
            weights = {
                model_weights.weight_name(name.partition("/")[0], name): array[()]
                for name, array in _arrays(path, group).items()
            }
            layer_names = set(group)
            config = json.loads(file.attrs.get("model_config", "{}")).get("config", {})
    except (OSError, KeyError, RuntimeError, json.JSONDecodeError):
        raise UserError(f"{path} is damaged, or neither a checkpoint nor a Keras file.") from None
    layers = {x["config"]["name"]: x["config"] for x in config.get("layers", ())}
    graphcores = GraphcoreCheckpoint.recognize(str(path), layer_names, weights)
    return graphcores or _of_keras_model(path, config.get("name"), layers, weights)
