"""What an export says about its input and its output."""

from __future__ import annotations

import json
import logging
from pathlib import Path

from ipu_train.model.architecture import Architecture
from ipu_train.results.export.request import ExportRequest

log = logging.getLogger(__name__)


def entries(request: ExportRequest) -> dict[str, str]:
    """Describes the classes, the preprocessing and what the task adds, each as a JSON text."""
    architecture = request.model.architecture
    height, width, channels = architecture.input_shape
    share = architecture.centre_share
    preprocessing = {
        "height": height,
        "width": width,
        "channels": channels,
        "layout": "NHWC",
        "input_range": [0, 255],
        "resize": "squeeze" if share is None else "centre_crop",
        "centre_share": share,
        # An export that crops its input needs no crop before it.
        "crop_share": 1.0 if architecture.preprocessing.prepared_share else share,
        "pixel_range": architecture.pixel_range,
    }
    described = {
        "classes": architecture.classes,
        "preprocessing": preprocessing,
        "task": architecture.task.to_mapping(),
        **architecture.task.export_metadata(),
        "alarm": request.alarm and vars(request.alarm),
        "training_filter": request.training_filter and request.training_filter.to_text(),
    }
    return {name: json.dumps(value) for name, value in described.items() if value}


def write_assets(request: ExportRequest, saved_model: Path) -> None:
    folder = saved_model / "assets.extra"
    folder.mkdir()
    for name, text in entries(request).items():
        (folder / f"{name}.json").write_text(text)


def tell_pixel_range(architecture: Architecture) -> None:
    if architecture.pixel_range:
        log.info(
            "The input `images` takes pixels from 0 to 255: map %g to 0 and %g to 255.",
            *architecture.pixel_range,
        )
