"""Training one network by its recipe."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ipu_train.features.classifier import Classifier
from ipu_train.features.extraction import Extractor
from ipu_train.features.fit import IMAGES_FOR_A_START, fit_head
from ipu_train.model.weights import Weights
from ipu_train.runtime.base import Devices
from ipu_train.runtime.cluster import on_every_worker
from ipu_train.training.plan import Plan
from ipu_train.training.stage import gradient_stage
from ipu_train.workflows.publish import Result, publish


def train(plan: Plan, devices: Devices) -> dict[str, object]:
    """Trains the plan's network, publishes it, and returns the summary."""
    if plan.is_pretrained and plan.model.fit_head and not plan.model.tunes:
        plan = _with_fitted_head(plan, devices)
    with gradient_stage(plan, devices) as trained:
        architecture = plan.architecture.with_task(trained.task)
        result = Result(architecture, trained.weights, trained.evaluation, trained.trainer)
        return publish(plan, devices.cluster, result)


def frozen_network(plan: Plan, devices: Devices) -> Classifier | None:
    """The plan's network with the weights that it starts from, if its head is linear."""
    return on_every_worker(
        devices.cluster,
        lambda: Classifier.starting_from(plan.architecture, plan.start, plan.stream.seed),
    )


def _with_fitted_head(plan: Plan, devices: Devices) -> Plan:
    """Fits a new head for training to start from.

    A random head's gradients would undo some of what the network knows (Kumar et al., 2022).
    """
    frozen = frozen_network(plan, devices)
    if frozen and plan.start and _keeps_its_head(frozen, plan.start.weights):
        return plan
    extractor = Extractor(devices.runtime(plan.runtime.batch))
    examples = plan.stream.without(plan.spared).examples
    fit = fit_head(frozen, examples, extractor, plan.runtime.loss.is_balanced, IMAGES_FOR_A_START)
    return replace(plan, first_weights=fit.classifier().head.weights) if fit else plan


def _keeps_its_head(frozen: Classifier, given: Weights) -> bool:
    return all(np.array_equal(given.get(name, ()), x) for name, x in frozen.head.weights.items())
