"""What an export format is asked for."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ipu_train.data.examples import Examples
from ipu_train.results.alarms import Alarm
from ipu_train.results.trained_model import TrainedModel
from ipu_train.results.training_filter import TrainingFilter
from ipu_train.runtime.settings import RuntimeSettings


@dataclass(frozen=True)
class ExportRequest:
    """A model to export to `output`, the path that the user gave, to be served on `runtime`.

    With `int8_data`, the export is quantized: calibrated and checked on those images.
    `training_filter` recognizes the images that the model has been trained on.
    """

    model: TrainedModel
    output: Path
    runtime: RuntimeSettings
    int8_data: Examples | None = None
    alarm: Alarm | None = None
    training_filter: TrainingFilter | None = None
