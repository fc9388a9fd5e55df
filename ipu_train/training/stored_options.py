"""The options with which a stored run is scored or exported. This loads no TensorFlow."""

from __future__ import annotations

import contextlib
import os
from typing import Collection

from ipu_train.config.option import options_of
from ipu_train.config.recipes import Overrides, from_python
from ipu_train.config.resolve import resolve
from ipu_train.data.discovery.settings import FolderSettings
from ipu_train.data.settings import DataSettings
from ipu_train.errors import UserError
from ipu_train.runs.directory import RunDirectory
from ipu_train.training.settings import OPTIONS, Settings

_ON_IPUS = """precision micro-batch-size pipeline-splits pipeline-stages device-mapping
    pipeline-schedule available-memory-proportion half-partials stable-norm ipu-version""".split()
_FOLDERS = list(options_of(FolderSettings))

#: The options that each command heeds. It refuses the others.
HEEDED = {
    "evaluate": [
        *"""model-name dataset dataset-path synthetic-data seed skip-unreadable
        pipeline-num-parallel device cpu-kernels deterministic validation-micro-batch-size
        num-replicas validation-num-replicas pipeline-validation-model on-demand
        executable-cache-path tta""".split(),
        *_FOLDERS,
        *_ON_IPUS,
    ],
    "inspect": [*_FOLDERS, "task", "validation-share", "skip-unreadable", "pixel-range"],
    "predict": ["model-name", "skip-unreadable", "precision"],
    "export": ["model-name", "device", *_ON_IPUS],
}
# Inference runs wherever the run is now, whatever it was trained on.
_INFERENCE = {
    "training": False,
    "validation": True,
    "compile_only": False,
    "gradient_accumulation_count": 1,
    "dbn_replica_group_size": 1,
}


def check_heeded(command: str, names: Collection[str]) -> None:
    for name in names:
        if name in OPTIONS and name not in HEEDED[command]:
            raise UserError(
                f"{command} does not take --{name}. ipu-train {command} --help shows what it takes."
            )


def stored_settings(directory: RunDirectory) -> Settings:
    return resolve(Settings, directory.stored_recipe()).with_defaults()


def evaluation_settings(directory: RunDirectory, given: Overrides) -> Settings:
    check_heeded("evaluate", given)
    own: dict[str, object] = {"device": "auto", "precision": "auto"}
    manifest = directory.read_manifest()
    trained_on = manifest.data_folder
    paths = manifest.data_paths or {}
    keeps_labels = os.path.basename(paths.get("labels", "")) == directory.labels.name
    paths = {name: x for name, x in paths.items() if not (keeps_labels and name == "labels")}
    if trained_on and os.path.isdir(trained_on):  # Otherwise it may have moved with the run.
        own.update(
            {name.replace("-", "_"): x for name, x in paths.items()}, dataset_path=trained_on
        )
    named = {name: x for name, x in given.items() if name in ("dataset", "dataset-path")}
    data = resolve(DataSettings, [named])
    folder = os.path.realpath(os.path.expanduser(data.dataset_path))
    if "dataset" in named and not data.source.reads_folders:
        own.update(vars(FolderSettings()))
    elif "dataset-path" in named and folder != trained_on:
        # Another folder's images may have the names in the run's table, and other classes.
        own.update(
            labels=_table_within(folder, paths.get("labels"), trained_on), validation_path=None
        )
    return _resolve(directory, own, given)


def export_data_settings(given: Overrides, task: str) -> DataSettings:
    """Gives the folder on which an exported file is scored. It has no data of its own."""
    if unheeded := set(given) - {"dataset-path", "skip-unreadable", *_FOLDERS}:
        raise UserError(
            f"--{min(unheeded)} applies to a run, and not to an exported file. Leave it out."
        )
    if "dataset-path" not in given:
        raise UserError("To score an exported file, name a folder of images with --dataset-path.")
    own = from_python({"dataset": "folder", "task": task}, "the export")
    return resolve(DataSettings, [own, given])


def prediction_kernels(directory: RunDirectory) -> str:
    """The `cpu-kernels` to predict with: ours where they can be had, unless the run did without."""
    with contextlib.suppress(UserError):  # A prediction needs nothing else from that file.
        if stored_settings(directory).runtime.cpu_kernels == "tensorflow":
            return "tensorflow"
    return "auto"


def wants_fastest(given: Overrides) -> bool:
    """Whether `precision` lets a CPU classify in less than float32."""
    named = {name: x for name, x in given.items() if name == "precision"}
    return bool(named) and resolve(Settings, [named]).runtime.precision in ("auto", "bf16.32")


def export_settings(directory: RunDirectory, given: Overrides) -> Settings:
    check_heeded("export", given)
    stored = stored_settings(directory).runtime
    precision = (directory.results()[0] or {}).get("precision", stored.precision)
    own = {"device": "cpu", "precision": "auto" if precision == "bf16.32" else precision}
    if stored.pipeline.ipus_per_replica == 1 and stored.pipeline.num_stages > 1:
        own["pipeline_stages"] = 1  # Such stages only serve recomputation.
    settings = _resolve(directory, own, given)
    if settings.runtime.device not in ("cpu", "ipu"):
        raise UserError(
            "export takes --device ipu for serving on IPUs, which needs no hardware. Leave it out "
            "for a model that runs on CPUs and GPUs."
        )
    for_ipus = set(given) & set(_ON_IPUS)
    if for_ipus and not settings.runtime.on_ipu:
        raise UserError(
            f"--{min(for_ipus)} shapes an export for IPUs: add --device ipu, or leave it out."
        )
    return settings


def _table_within(folder: str, table: str | None, trained_on: str | None) -> str | None:
    """The table at the place in `folder` where the run's lay in its own folder."""
    inside = os.path.relpath(table, trained_on) if table and trained_on else os.pardir
    path = os.path.join(folder, inside)
    return path if not inside.startswith(os.pardir) and os.path.isfile(path) else None


def _resolve(directory: RunDirectory, own: dict[str, object], given: Overrides) -> Settings:
    # The model's name says which code to open the run with, and does not change the model.
    given = {name: value for name, value in given.items() if name != "model-name"}
    if directory.stored_data_settings().fit_shape:
        height, width, _ = directory.read_manifest().architecture["input_shape"]
        own = {**own, "image_size": f"{height}x{width}"}
    here = from_python({**_INFERENCE, **own}, str(directory.config))
    return resolve(Settings, [*directory.stored_recipe(), here, given])
