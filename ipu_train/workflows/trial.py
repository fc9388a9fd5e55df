"""Fine-tuning one backbone: its fitted head, and under `tune-below` a trial of training it all."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace

import numpy as np

from ipu_train.errors import UserError
from ipu_train.features.classifier import Classifier
from ipu_train.features.extraction import Extractor
from ipu_train.features.fit import HeadFit, Outputs, fit_head
from ipu_train.files import write_bytes
from ipu_train.model.weights import Weights
from ipu_train.runs.checkpoints import Checkpoint
from ipu_train.runtime.base import Devices
from ipu_train.runtime.cluster import on_every_worker
from ipu_train.tasks import DEFAULT_TASK, task_from_mapping
from ipu_train.tasks.base import Score
from ipu_train.training.plan import Plan
from ipu_train.training.stage import Trained, gradient_stage
from ipu_train.workflows.publish import Decision, Result, publish
from ipu_train.workflows.select import Candidate
from ipu_train.workflows.train import frozen_network, train

log = logging.getLogger(__name__)

_FEWEST_TESTED = 10


@dataclass(frozen=True)
class Trial:
    """The frozen network with its fitted head, and the test that more training has to pass.

    Training starts from `starting_head` and never sees the `selection_split`. Its model is chosen
    if it beats that head's score on those images, `baseline_score`. `decision` is the head's.
    """

    fitted: Classifier
    decision: Decision
    starting_head: Weights
    selection_split: np.ndarray
    baseline_score: Score


def head_or_network(plan: Plan, devices: Devices) -> dict[str, object]:
    """Publishes the fitted head, or the trained network if that beats it. Returns the summary."""
    extractor = Extractor(devices.runtime(plan.runtime.batch))
    trial = _stored(plan, devices, extractor) if plan.resumed else _begun(plan, devices, extractor)
    if trial is None:
        return train(plan, devices)
    if not len(trial.selection_split):
        result = Result.of(plan, trial.fitted, extractor, trial.decision)
        return publish(plan, devices.cluster, result)
    plan = replace(plan, spared=trial.selection_split, is_trial=True)
    if not plan.resumed:
        plan = replace(plan, first_weights=trial.starting_head)
    with gradient_stage(plan, devices) as trained:
        model, decision = _decided(plan, trial, trained, extractor)
        log.info("%s", decision.reason)
        trained.trainer.save_final(model.weights, model.task)
        # The log's scores are all the trial's. The summary's are the chosen model's.
        result = Result.of(plan, model, extractor, decision, trained.trainer)
        return publish(plan, devices.cluster, result)


def _begun(plan: Plan, devices: Devices, extractor: Extractor) -> Trial | None:
    """Fits the head, and stores it if a trial follows. Returns None if there is none to fit."""
    if not plan.is_pretrained:
        return None
    is_balanced = plan.runtime.loss.is_balanced
    frozen = frozen_network(plan, devices)
    plan.store(devices.cluster)
    fit = fit_head(frozen, plan.stream.examples, extractor, is_balanced)
    if fit is None:
        return None
    task = fit.outputs.calibrated(plan.architecture.task)
    fitted = fit.classifier().with_task(task)
    merit = devices.cluster.share(fit.outputs.merit(task, is_balanced))
    tested, reason = _images_to_test_on(plan, fit, merit)
    candidate = Candidate(fitted, fit.outputs, source=plan.start.version if plan.start else None)
    candidates = [candidate.summary(1.0, is_balanced)]
    decision = Decision(
        "head", reason, merit, fit.outputs, task, fit.outputs.images, candidates, fit.warnings
    )
    if not len(tested):
        return Trial(fitted, decision, {}, tested, Score(0.0, np.inf))
    # The head's sample may lack some images of these groups.
    groups = plan.stream.examples.groups
    others = np.setdiff1d(np.flatnonzero(np.isin(groups, groups[tested])), fit.images)
    start = fit.classifier(without=tested)
    baseline = fit.outputs_of(start, tested).score(task, is_balanced)
    trial = Trial(fitted, decision, start.head.weights, np.union1d(tested, others), baseline)
    if devices.cluster.is_chief:
        write_bytes(plan.directory.tuning, _as_checkpoint(plan, trial).to_bytes())
    return trial


def _images_to_test_on(plan: Plan, fit: HeadFit, merit: float | None) -> tuple[np.ndarray, str]:
    """Decides whether there is a trial, and logs why. Gives its images or none, and the reason."""
    limit = plan.model.tune_below or 0
    tested = fit.first_fold
    count = len(tested)
    if not limit:
        tested = tested[:0]
        why = "No other layer is trained"
    elif limit < 1 and (merit or 0) >= limit:
        tested = tested[:0]
        why = (
            f"That is at least the {limit:.0%} that tune-below asks for, so no other layer is "
            "trained. To try training them, give --tune-below 1"
        )
    elif count < _FEWEST_TESTED:
        tested = tested[:0]
        why = (
            f"Testing whether more training helps takes {_FEWEST_TESTED} spare images, and there "
            f"are {count}, so no other layer is trained. To train them without that test, give "
            "--tune-below null"
        )
    else:
        why = (
            f"The whole network is now trained without {count} of the training images, and kept "
            "if it does better on those than the head"
        )
    task = plan.architecture.task
    shown = "unknown" if merit is None else f"{merit:.1%}"
    title = task.metrics[task.merit_metric].title
    reason = f"The fitted head's cross-validated {title} is {shown}. {why}."
    for warning in fit.warnings:
        log.warning("%s", warning)
    is_refused = limit == 1 and not len(tested)
    log.log(logging.WARNING if is_refused else logging.INFO, "%s", reason)
    return tested, reason


def _decided(
    plan: Plan, trial: Trial, trained: Trained, extractor: Extractor
) -> tuple[Classifier, Decision]:
    """Ends the trial, and gives the better model."""
    is_balanced = plan.runtime.loss.is_balanced
    network = trial.fitted.with_weights(trained.weights).with_task(trained.task)
    images = trial.selection_split
    outputs = Outputs(images, *extractor.logits(network, plan.stream.examples.subset(images)))
    score = Score(*extractor.cluster.share(list(outputs.score(network.task, is_balanced))))
    baseline = trial.baseline_score
    wins = score.beats(baseline)
    task = network.task
    reason = (
        f"On {len(images)} training images that neither saw, the trained network's "
        f"{task.metrics[task.merit_metric].title} is {score.merit:.1%} and its loss "
        f"{score.loss:.3f}, and the head alone has {baseline.merit:.1%} and {baseline.loss:.3f}. "
        f"So the model is the {'trained network' if wins else 'frozen network with its head'}."
    )
    source = plan.manifest.published_weights
    candidates = [{**x, "weight": float(not wins)} for x in trial.decision.candidates]
    candidates.append(Candidate(network, outputs, True, source).summary(float(wins), is_balanced))
    decision = replace(trial.decision, reason=reason, candidates=candidates)
    if not wins:
        return trial.fitted, decision
    return network.times(score.factor), decision.for_another_model("network", reason)


def _as_checkpoint(plan: Plan, trial: Trial) -> Checkpoint:
    decision = trial.decision
    groups = {
        "weights": trial.fitted.weights,
        "trial": trial.starting_head,
        "images": {"judges": trial.selection_split},
    }
    arrays = {f"{x}/{name}": y for x, group in groups.items() for name, y in group.items()}
    facts = {
        "task": trial.fitted.task.to_mapping(),
        "accuracy": decision.merit,
        "to_beat": trial.baseline_score,
        "reason": decision.reason,
        "warnings": decision.warnings,
        "candidates": decision.candidates,
    }
    return Checkpoint(plan.manifest.architecture, 0, 0, facts, arrays, plan.manifest.run_id)


def _stored(plan: Plan, devices: Devices, extractor: Extractor) -> Trial | None:
    """Reads the trial of a resumed run from the chief's file, if it is one."""
    path = plan.directory.tuning
    cluster = devices.cluster

    def read() -> bytes:
        if path.is_file():
            return Checkpoint.read(path).to_bytes()
        if plan.resumed and plan.resumed.history.get("is_trial"):
            raise UserError(
                f"{path} is gone. It holds the head that this run's training has to beat. "
                "Restore it, or use another --run-dir."
            )
        return b""

    data = cluster.broadcast(on_every_worker(cluster, read if cluster.is_chief else bytes))
    frozen = frozen_network(plan, devices) if data else None
    if frozen is None:
        return None
    stored = Checkpoint.from_bytes(data, path)
    facts = stored.history
    task = task_from_mapping(facts["task"]) if "task" in facts else DEFAULT_TASK
    # The outputs are not stored: the features are usually cached, and the fit repeats.
    fit = fit_head(frozen, plan.stream.examples, extractor, plan.runtime.loss.is_balanced)
    if fit is None:
        return None
    decision = Decision(
        chosen="head",
        reason=facts["reason"],
        merit=facts["accuracy"],
        outputs=fit.outputs,
        task=task,
        own_images=fit.outputs.images,
        candidates=facts.get("candidates", []),
        warnings=facts.get("warnings", []),
    )
    return Trial(
        fitted=frozen.with_weights(stored.weights).with_task(task),
        decision=decision,
        starting_head=stored.arrays_in("trial"),
        selection_split=stored.state["images/judges"],
        baseline_score=Score(*facts["to_beat"]),
    )
