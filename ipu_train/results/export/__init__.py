"""Exporting a trained model.

Each format is a file with `SUFFIX`, which is empty for a folder, and `write(request, path)`.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from pathlib import Path
from types import ModuleType

import tensorflow as tf

from ipu_train.errors import RunError, UserError
from ipu_train.files import partial_name, remove_partial_files, reporting_write_errors
from ipu_train.results.export import ipu_serving, litert, metadata, onnx, saved_model
from ipu_train.results.export.request import ExportRequest

FORMATS = {x.SUFFIX: x for x in (saved_model, onnx, litert)}
# A SavedModel's folder of such a name would pass for a file of that format.
_OTHER_SUFFIXES = """
    .keras .h5 .hdf5 .hdf .pb .pbtxt .ckpt .tfjs .lite .litert .litertlm .tfl .task .ort .onnxtxt
    .pt .pth .pt2 .pte .ptl .torch .torchscript .jit .safetensors .gguf .ggml .mlmodel .mlmodelc
    .mlpackage .coreml .engine .trt .plan .uff .popef .caffemodel .pdmodel .mnn .ncnn .rknn .dlc
    .hef .nnef .pmml .mlir .stablehlo .mar .weights .bin .npy .npz .pkl .pickle .joblib .msgpack
    .mat .json .xml .yml .yaml .csv .txt .zip .tar .gz .tgz .bz2 .xz .zst .7z
""".split()


def export(request: ExportRequest) -> None:
    """Writes the whole export or nothing, and never over anything."""
    output, chosen = request.output, _format_of(request)
    try:
        with reporting_write_errors(output):
            _refuse_existing(output, chosen)
            target = output.resolve()
            existing = next(x for x in target.parents if x.exists())
            if not existing.is_dir():
                raise UserError(f"--output {output} lies in {existing}, which is not a folder.")
            # Converting may take minutes, and a kill in that time is to leave nothing here.
            with tempfile.TemporaryDirectory(prefix="ipu-train-export-") as scratch:
                written = Path(scratch, f"model{chosen.SUFFIX}")
                # A GPU would put its own layouts and kernels into the export and its check.
                with contextlib.nullcontext() if request.runtime.on_ipu else tf.device("CPU:0"):
                    chosen.write(request, written)
                _refuse_existing(output, chosen)
                _move(written, target)
    except tf.errors.OpError as error:
        raise RunError(f"Cannot write {output}: {error.message}") from None
    metadata.tell_pixel_range(request.model.architecture)


def _move(written: Path, target: Path) -> None:
    """Moves an export into place by way of a partial name, as it may cross file systems."""
    target.parent.mkdir(parents=True, exist_ok=True)
    remove_partial_files(target.parent, target.name.__eq__)
    try:
        Path(shutil.move(str(written), partial_name(target))).replace(target)
    finally:
        remove_partial_files(target.parent, target.name.__eq__)


def _format_of(request: ExportRequest) -> ModuleType:
    name = request.output.name.lower().rstrip(". ")
    suffix = next((x for x in (*FORMATS, *_OTHER_SUFFIXES) if x and name.endswith(x)), "")
    if suffix not in FORMATS:
        raise UserError(
            f"There is no export to {suffix} files. End the name in "
            f"{' or '.join(filter(None, FORMATS))}, or name a folder, for a SavedModel. A Keras "
            "model is in the run directory already."
        )
    if request.runtime.on_ipu and suffix:
        raise UserError(
            f"An export for IPUs is a SavedModel, not a {suffix} file. Name a folder, or leave "
            "--device ipu out."
        )
    return ipu_serving if request.runtime.on_ipu else FORMATS[suffix]


def _refuse_existing(output: Path, chosen: ModuleType) -> None:
    is_empty_folder = output.is_dir() and not any(output.iterdir())
    if os.path.lexists(output) and (chosen.SUFFIX or not is_empty_folder):
        wanted = "file" if chosen.SUFFIX else "or empty folder"
        raise UserError(f"--output {output} exists already. Name a new {wanted}.")
