"""`--training false`: scoring a folder of checkpoints, or the starting weights."""

from __future__ import annotations

import logging
import re
from pathlib import Path
from typing import Any, Sequence

from ipu_train.config.option import values_of
from ipu_train.errors import UserError
from ipu_train.model import weights as model_weights
from ipu_train.model.starting.fitting import StartingWeights
from ipu_train.model.starting.reading import read_starting_weights, read_weights_file
from ipu_train.results.evaluation import evaluate
from ipu_train.results.scores import NO_SCORES
from ipu_train.rewrites.classifier import flat_classifier
from ipu_train.runs.directory import RunDirectory
from ipu_train.runtime.base import Runtime
from ipu_train.runtime.cluster import on_every_worker
from ipu_train.training.conclusion import time_to_target
from ipu_train.training.job import architecture_for, manifest_of, views_for
from ipu_train.training.origin import Origin
from ipu_train.training.run_data import DataFinder
from ipu_train.training.settings import Settings

log = logging.getLogger(__name__)

_SUFFIXES = (".npz", ".h5", ".keras")


def validate_only(
    settings: Settings,
    runtime: Runtime,
    finder: DataFinder,
    directory: RunDirectory,
    run_id: str | None,
) -> dict[str, Any]:
    cluster, scoring, seed = runtime.cluster, settings.scoring, settings.run.seed
    paths = on_every_worker(cluster, lambda: _checkpoint_paths(scoring.checkpoint_input_dir))
    source = paths[-1] or settings.model.init_from
    data = on_every_worker(
        cluster, lambda: finder.for_new_run(seed or 0, Origin.of(source), trains=False)
    )
    wanted = architecture_for(settings, data.images.classes, data.pixel_range)
    built, model = wanted, flat_classifier(wanted, seed=seed)
    scored, views = [], views_for(settings)
    for path in paths:
        if path:
            start = read_weights_file(path)
        elif settings.model.init_from:
            start = read_starting_weights(settings.model.init_from, wanted)
        else:
            log.warning("Validating untrained weights: give checkpoint-input-dir or init-from.")
            initial = model_weights.read(model_weights.named_variables(model))
            start = StartingWeights("untrained weights", initial)
        architecture = start.adapt(wanted, settings.model.pixel_norm)
        if architecture != built:  # A convention can add layers.
            built, model = architecture, flat_classifier(architecture)
        weights = start.fitted_to(model, architecture, may_replace_head=False)
        evaluation = evaluate(runtime, architecture, weights, data.images.validation, views)
        if evaluation:
            log.info("%s: validation accuracy: %.2f %%", start.source, 100 * evaluation.accuracy)
        if evaluation and evaluation.tta_accuracy is not None:
            log.info("%s: with TTA %.2f %%", start.source, 100 * evaluation.tta_accuracy)
        scores = evaluation.scores() if evaluation else NO_SCORES
        scored.append({"checkpoint": start.source, "epoch": start.epoch, **scores})
    summary = {
        **scores,
        "validation_overlap": data.overlap,
        "weight_updates": 0,
        "skipped_updates": 0,
        "images_per_second": None,
        "device": runtime.settings.device,
        "classes": list(wanted.classes),
        "checkpoints": scored,
    }
    if scoring.reports_target:
        validations = [{**x, "accuracy": x["validation_accuracy"]} for x in scored]
        summary.update(time_to_target(validations, scoring.target_accuracy))
    if cluster.is_chief:
        manifest = manifest_of(wanted, data, settings.data, run_id)
        directory.start(values_of(settings), manifest, data.record)
        directory.write_summary(summary)
    return summary


def _checkpoint_paths(given: str | None) -> Sequence[Path | None]:
    if not given:
        return [None]
    folder = Path(given).expanduser()
    if RunDirectory(folder).holds_run:
        folder = RunDirectory(folder).checkpoints
    paths = [x for x in folder.glob("[!.]*") if x.suffix in _SUFFIXES and x.is_file()]
    if not paths:
        raise UserError(f"checkpoint-input-dir {folder} holds no {', '.join(_SUFFIXES)} file.")
    # epoch_10.h5 comes after epoch_9.h5.
    return sorted(
        paths, key=lambda x: ([float(n) for n in re.findall(r"\d+(?:\.\d+)?", x.stem)], x)
    )
