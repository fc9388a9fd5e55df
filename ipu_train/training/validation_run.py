"""`--training false`: scoring a folder of checkpoints, or the starting weights."""

from __future__ import annotations

import logging
import re
from pathlib import Path
from typing import Any, Sequence

from ipu_train.config.settings import Settings
from ipu_train.errors import UserError
from ipu_train.model import weights as model_weights
from ipu_train.runtime.base import Runtime
from ipu_train.training.evaluation import NO_SCORES, evaluate
from ipu_train.training.job import architecture_for, load_checked_data, on_every_worker
from ipu_train.training.results import time_to_target
from ipu_train.training.run_directory import Manifest, RunDirectory
from ipu_train.training.starting_weights import read_starting_weights, read_weights_file
from ipu_train.training.weight_fitting import StartingWeights

log = logging.getLogger(__name__)

_SUFFIXES = (".npz", ".h5", ".keras")


def validate_only(settings: Settings, runtime: Runtime, directory: RunDirectory) -> dict[str, Any]:
    cluster = runtime.cluster
    paths = on_every_worker(cluster, lambda: _checkpoint_paths(settings))
    data = on_every_worker(cluster, lambda: load_checked_data(settings))
    wanted = architecture_for(settings, data)
    built = wanted
    variables = model_weights.named_variables(built.build(seed=settings.seed))
    scored = []
    for path in paths:
        if path:
            start = read_weights_file(path)
        elif settings.init_from:
            start = read_starting_weights(settings.init_from, settings.model_name)
        else:
            log.warning("Validating untrained weights: give checkpoint-input-dir or init-from.")
            start = StartingWeights("untrained weights", model_weights.read(variables))
        architecture = start.adapt(wanted, settings.pixel_norm)
        if architecture != built:  # A convention can add layers.
            built, variables = architecture, model_weights.named_variables(architecture.build())
        weights = start.fitted_to(variables, architecture, may_replace_head=False)
        evaluation = evaluate(runtime, architecture, weights, data.validation)
        if evaluation:
            log.info("%s: validation accuracy %.2f%%.", start.source, 100 * evaluation.accuracy)
        scores = evaluation.scores() if evaluation else NO_SCORES
        scored.append({"checkpoint": start.source, "epoch": start.epoch, **scores})
    summary = {
        **scores,
        "weight_updates": 0,
        "skipped_updates": 0,
        "images_per_second": None,
        "device": runtime.settings.device,
        "classes": list(wanted.classes),
        "checkpoints": scored,
    }
    if settings.sweep or settings.mlperf_logging:
        validations = [{**x, "accuracy": x["validation_accuracy"]} for x in scored]
        summary.update(time_to_target(validations, settings.target_accuracy))
    if cluster.is_chief:
        directory.start(settings, Manifest(wanted, data.train.size))
        directory.write_summary(summary)
    return summary


def _checkpoint_paths(settings: Settings) -> Sequence[Path | None]:
    if not settings.checkpoint_input_dir:
        return [None]
    folder = Path(settings.checkpoint_input_dir).expanduser()
    if RunDirectory(folder).holds_run:
        folder = RunDirectory(folder).checkpoints
    paths = [x for x in folder.glob("[!.]*") if x.suffix in _SUFFIXES and x.is_file()]
    if not paths:
        raise UserError(f"checkpoint-input-dir {folder} holds no {', '.join(_SUFFIXES)} file.")
    # epoch_10.h5 comes after epoch_9.h5.
    return sorted(
        paths, key=lambda x: ([float(n) for n in re.findall(r"\d+(?:\.\d+)?", x.stem)], x)
    )
