"""The plan: all that is decided about a run before it starts. `resolve` makes it."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Mapping, Sequence

import numpy as np

from ipu_train.data.examples import Examples
from ipu_train.data.pipeline import TrainingStream
from ipu_train.model.architecture import Architecture
from ipu_train.model.settings import ModelSettings
from ipu_train.model.starting.fitting import StartingWeights
from ipu_train.model.weights import Weights
from ipu_train.optimizers.settings import OptimizerSettings, ScheduleSettings
from ipu_train.results.views import Views
from ipu_train.runs.checkpoints import Checkpoint
from ipu_train.runs.data_record import DataRecord
from ipu_train.runs.directory import Manifest, RunDirectory
from ipu_train.runtime.cluster import Cluster, on_every_worker
from ipu_train.runtime.settings import RuntimeSettings
from ipu_train.training.settings import LogSettings, ValidationSettings
from ipu_train.training.timetable import Timetable


@dataclass(frozen=True)
class Plan:
    """All that is decided about a run. No value is left to a default, and nothing changes it.

    Attributes:
        directory: Where the run is written.
        options: What the run stores as `config.yml`. The device and the precision are as asked.
        manifest: What it stores as `run.json`.
        table: The labels as CSV, if a program gave them.
        resumed: The checkpoint that it goes on from.
        start: The weights that `init-from` names, unless the run is resumed.
        is_pretrained: Whether a new run has trained features, from `start` or from its own code.
        scored_files: The files of weights that a run without training scores.
        examples: All its images, in the splits that it uses.
        record: What it stores of them.
        overlap: How many validation images the weights are trained on, if that is known.
        warnings: What the data tells against the score.
        stream: The training images, in their order and with their augmentation.
        spared: The indices of the stream's images that calibrate the task, and are not trained on.
        selection: The images whose score may choose a checkpoint or a stop, if any may.
        views: The test-time augmentation.
        architecture: The network with its preprocessing.
        timetable: The updates, and those that are logged and saved.
        runtime: The device, the precision and the batch.
        first_weights: Weights that replace some of those that a new run starts with.
        is_trial: Whether other weights may be delivered in place of the trained ones.
    """

    directory: RunDirectory
    options: Mapping[str, object]
    manifest: Manifest
    table: str | None
    resumed: Checkpoint | None
    start: StartingWeights | None
    is_pretrained: bool
    scored_files: Sequence[Path]
    examples: Examples
    record: DataRecord
    overlap: int | None
    warnings: Sequence[str]
    data_name: str
    stream: TrainingStream
    spared: np.ndarray
    selection: Examples | None
    views: Views | None
    architecture: Architecture
    timetable: Timetable
    model: ModelSettings
    optimizer: OptimizerSettings
    schedule: ScheduleSettings
    scoring: ValidationSettings
    logs: LogSettings
    runtime: RuntimeSettings
    first_weights: Weights = field(default_factory=dict)
    is_trial: bool = False

    @property
    def trains(self) -> bool:
        return self.timetable.total_updates > 0

    def store(self, cluster: Cluster) -> None:
        """Has the chief record what is about to run."""

        def start() -> None:
            if cluster.is_chief:
                self.directory.start(self.options, self.manifest, self.record, self.table)

        on_every_worker(cluster, start)


@dataclass(frozen=True)
class Finished:
    """What `resolve` gives in place of a plan, for a run that has nothing left to do."""

    directory: RunDirectory
    summary: dict[str, object]
