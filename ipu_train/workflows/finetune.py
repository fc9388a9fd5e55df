"""`finetune`: gather candidates, select or blend them, distill if asked to, and publish."""

from __future__ import annotations

import logging
from typing import Sequence

from ipu_train.errors import UserError
from ipu_train.features.extraction import Extractor
from ipu_train.runtime.base import Devices
from ipu_train.tasks import Task
from ipu_train.training.plan import Plan
from ipu_train.workflows import inner_runs
from ipu_train.workflows.distill import distilled
from ipu_train.workflows.publish import Decision, Result, publish
from ipu_train.workflows.select import Candidate, Selection
from ipu_train.workflows.stages import EFFORTS, FrozenHead, Step
from ipu_train.workflows.workbench import Workbench

log = logging.getLogger(__name__)


def finetune(plan: Plan, devices: Devices) -> dict[str, object]:
    """Carries out the plan's effort, and returns the summary.

    The same command takes a stopped run through every stage again. Features then come from the
    cache, and gradient stages from their checkpoints.
    """
    plan.store(devices.cluster)
    bench = Workbench(plan, devices, Extractor(devices.runtime(plan.runtime.batch)))
    if plan.model.distill:
        bench.published(plan.model.distill)  # A download that fails should do so before the search.
    stages = EFFORTS[str(plan.model.effort)] if plan.model.searches else [FrozenHead()]
    tried, selection = _search(bench, stages)
    members = [
        stage.final_model(bench, candidate)
        for stage, candidate, share in zip(tried, selection.candidates, selection.shares)
        if share
    ]
    model = selection.classifier(members)
    decision = _decision(selection, model.task)
    log.info("%s", decision.reason)
    if plan.model.distill:
        model = distilled(bench, model, plan.model.distill)
        decision = decision.distilled_into(plan.model.distill)
    summary = publish(plan, devices.cluster, Result.of(plan, model, bench.extractor, decision))
    if devices.cluster.is_chief:
        inner_runs.delete_checkpoints(plan.directory)
    return summary


def _search(bench: Workbench, stages: Sequence[Step]) -> tuple[list[Step], Selection]:
    """Tries the stages in turn, while another could do better. Gives those that had a candidate."""
    task = bench.plan.architecture.task
    cluster = bench.devices.cluster
    selection = Selection(task, bench.is_balanced)
    metric = task.metrics[task.merit_metric]
    title = (
        f"balanced {metric.title}" if bench.is_balanced and task.has_class_targets else metric.title
    )
    tried: list[Step] = []
    for stage in stages:
        if not cluster.share(selection.can_improve):
            break
        candidate = stage.candidate(bench)
        if candidate is None:
            continue
        merit = candidate.outputs.merit(task, bench.is_balanced)
        log.info(
            "Candidate %d, %s: %s %s on %d training images that it has not seen.",
            len(tried) + 1,
            candidate.title,
            title,
            metric.format(merit),
            len(candidate.outputs.images),
        )
        tried.append(stage)
        before = selection
        selection = selection.trying(candidate)
        selection = selection.with_shares(cluster.share(selection.shares))
        if before.candidates:
            _log_choice(before, candidate, selection.shares[-1])
    if not tried:
        raise UserError(
            "No head can be fitted to this network. Give --tune-below null to train it."
        )
    return tried, selection


def _log_choice(before: Selection, candidate: Candidate, share: float) -> None:
    count, best, own = before.compared_with(candidate)
    outcome = {0.0: "dropped", 1.0: "the new best"}.get(share, "blended in")
    log.info(
        "On the %d images that both are tested on, its loss is %.3f and the best model's is %.3f. "
        "Allowing for its size, it is %s.",
        *(count, own, best, outcome),
    )


def _decision(selection: Selection, task: Task) -> Decision:
    chosen = selection.chosen
    if len(chosen) == 1:
        kind = "network" if chosen[0][0].is_trained else "head"
        reason = f"The model is {chosen[0][0].title}."
    else:
        kind = "blend"
        parts = " and ".join(f"{candidate.title} ({share:.0%})" for candidate, share in chosen)
        reason = f"The model is a blend of {parts}."
    if selection.merit is None:
        reason += " There are too few images to compare it with another."
    elif not selection.can_improve:
        reason += " It makes no mistake on images that it has not seen, so the search ends there."
    warnings = list(selection.candidates[0].warnings)
    for warning in warnings:
        log.warning("%s", warning)
    return Decision(
        chosen=kind,
        reason=reason,
        merit=selection.merit,
        outputs=selection.widest_outputs,
        task=task,
        own_images=selection.outputs.images,
        candidates=list(selection.summaries()),
        warnings=warnings,
    )
