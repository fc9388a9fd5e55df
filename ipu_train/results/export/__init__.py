"""Exporting a trained model. Each format is a file with `accepts(request)` and `write`."""

from __future__ import annotations

import logging
import os
import shutil
from pathlib import Path

import tensorflow as tf

from ipu_train.errors import RunError, UserError
from ipu_train.files import reporting_write_errors
from ipu_train.results.export import ipu_serving, saved_model
from ipu_train.results.export.request import Request

log = logging.getLogger(__name__)

# The first that accepts a request writes it.
FORMATS = (
    ipu_serving,
    saved_model,
)


def export(request: Request) -> None:
    """Writes the whole export or nothing, and never over anything."""
    output = request.output
    if os.path.lexists(output) and not (output.is_dir() and not any(output.iterdir())):
        raise UserError(f"--output {output} exists already. Name a new or empty folder.")
    chosen = next((x for x in FORMATS if x.accepts(request)), None)
    if chosen is None:
        raise UserError(
            f"There is no export to {output.suffix} files. Name a folder, for a SavedModel."
        )
    if request.model.architecture.pixel_range:
        low, high = request.model.architecture.pixel_range
        log.warning("The export takes pixels from 0 to 255: map %g to 0 and %g to 255.", low, high)
    target = output.resolve()
    scratch = target.with_name(f".partial-{os.getpid()}-{target.name}")
    try:
        with reporting_write_errors(output):
            scratch.mkdir(parents=True)
            chosen.write(request, scratch / target.name)
            Path(scratch, target.name).replace(target)
    except tf.errors.OpError as error:
        raise RunError(f"Cannot write {output}: {error.message}") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
