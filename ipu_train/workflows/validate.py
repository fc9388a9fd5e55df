"""`--training false`: scoring a folder of checkpoints, or the starting weights."""

from __future__ import annotations

import logging
from typing import Iterable

from ipu_train.model import weights as model_weights
from ipu_train.model.starting.fitting import StartingWeights
from ipu_train.model.starting.reading import read_weights_file
from ipu_train.results.evaluation import evaluate
from ipu_train.rewrites.classifier import flat_classifier
from ipu_train.runtime.base import Runtime
from ipu_train.training.plan import Plan
from ipu_train.workflows.publish import time_to_target

log = logging.getLogger(__name__)


def validate_only(plan: Plan, runtime: Runtime) -> dict[str, object]:
    """Scores each set of weights that the plan names, and writes the summary."""
    wanted = plan.architecture
    scoring = plan.scoring
    views = plan.views
    built = wanted
    model = flat_classifier(wanted, seed=plan.stream.seed)
    starts: Iterable[StartingWeights] = map(read_weights_file, plan.scored_files)
    if plan.start:
        starts = [plan.start]
    elif not plan.scored_files:
        log.warning("Validating untrained weights: give checkpoint-input-dir or init-from.")
        initial = model_weights.read(model_weights.named_variables(model))
        starts = [StartingWeights("untrained weights", initial)]
    scored = []
    given_norm = None if "pixel-norm" in plan.manifest.left_unset else plan.model.pixel_norm
    for start in starts:
        architecture = start.with_own_task(start.adapt(wanted, given_norm))
        if architecture != built:  # A convention can add layers.
            built = architecture
            model = flat_classifier(architecture)
        weights = start.fitted_to(model, architecture, may_replace_head=False)
        evaluation = evaluate(runtime, architecture, weights, plan.examples.validation, views)
        if evaluation:
            log.info("%s: validation %s", start.source, wanted.task.logged(evaluation.tracked()))
        scores = evaluation.scores() if evaluation else wanted.task.unscored()
        scored.append({"checkpoint": start.source, "epoch": start.epoch, **scores})
    summary = {
        "task": wanted.task.name,
        **scores,
        "validation_overlap": plan.overlap,
        "warnings": list(plan.warnings),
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
    plan.store(runtime.cluster)
    if runtime.cluster.is_chief:
        plan.directory.write_summary(summary)
    return summary
