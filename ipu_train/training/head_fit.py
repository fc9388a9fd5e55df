"""A run's fitted head, and under `tune-below`, its choice between that head and more training."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from typing import Sequence

import numpy as np

from ipu_train.files import write_bytes
from ipu_train.frozen.fit import HeadFitter
from ipu_train.model.weights import Weights
from ipu_train.runs.checkpoints import Checkpoint
from ipu_train.runtime.cluster import Cluster, on_every_worker
from ipu_train.tasks import DEFAULT_TASK, task_from_mapping
from ipu_train.tasks.base import Mistakes, Score, Task
from ipu_train.training.calibration import calibration_images
from ipu_train.training.plan import Plan

log = logging.getLogger(__name__)

# A head that training goes on from needs fewer images than one that may be final.
_IMAGES_FOR_A_START, _IMAGES_FOR_A_RESULT = 1_000, 50_000
_FEWEST_JUDGES = 10


def starting_head(plan: Plan, weights: Weights) -> Weights:
    """Fits a head for training to start from.

    A random head's gradients would undo some of what the network knows (Kumar et al., 2022).
    """
    examples = plan.stream.without(calibration_images(plan)).examples
    fit = _fitter(plan, weights).fit(examples, _IMAGES_FOR_A_START)
    return fit.head if fit else {}


@dataclass(frozen=True)
class Tuning:
    """The frozen network with its fitted head, and the trial of more training, if there is one.

    A trial starts from `trial_head` and trains on all images but the `judges`. Its model is chosen
    if it beats that head's score on them, `to_beat`. `task` is calibrated for `weights`, and
    `merit` is the head's in the cross-validation.
    """

    weights: Weights
    task: Task
    trial_head: Weights
    judges: np.ndarray
    suspects: Mistakes
    merit: float | None
    to_beat: Score
    reason: str
    warnings: Sequence[str] = ()
    chosen: str = "head"

    @classmethod
    def begin(cls, plan: Plan, weights: Weights, cluster: Cluster) -> Tuning | None:
        """Fits the head on the chief, or reads a resumed run's, and gives it to all workers."""
        path = plan.directory.tuning

        def as_chief() -> bytes:
            if plan.resumed:
                return Checkpoint.read(path).to_bytes() if path.is_file() else b""
            tuning = cls._fitted(plan, weights) if plan.is_pretrained else None
            stored = tuning._stored(plan).to_bytes() if tuning else b""
            if tuning and tuning.has_trial:
                write_bytes(path, stored)
            return stored

        own = on_every_worker(cluster, as_chief if cluster.is_chief else bytes)
        stored = cluster.broadcast(own)
        return cls._of(Checkpoint.from_bytes(stored, str(path))) if stored else None

    @property
    def has_trial(self) -> bool:
        return len(self.judges) > 0

    @property
    def summary(self) -> dict[str, object]:
        return {
            "chosen": self.chosen,
            "reason": self.reason,
            f"cross_validated_{self.task.merit_metric}": self.merit,
            "suspects": len(self.suspects.images),
        }

    def judged(self, plan: Plan, trained: Weights, task: Task, cluster: Cluster) -> Tuning:
        """Ends the trial. If the `trained` weights win, the result has them and their `task`."""
        fitter = _fitter(plan, trained)
        own = fitter.score(plan.stream.examples, self.judges) if cluster.is_chief else ()
        score = Score(*cluster.share(list(own)))
        wins = score.beats(self.to_beat)
        reason = (
            f"On {len(self.judges)} training images that neither saw, the trained network's "
            f"{task.metrics[task.merit_metric].title} is {score.merit:.1%} and its loss "
            f"{score.loss:.3f}, and the head alone has {self.to_beat.merit:.1%} and "
            f"{self.to_beat.loss:.3f}. So the model is the "
            f"{'trained network' if wins else 'frozen network with the fitted head'}."
        )
        if not wins:
            return replace(self, reason=reason)
        weights = {**trained, **fitter.calibrated_head(score)}
        return replace(self, weights=weights, task=task, reason=reason, chosen="network")

    @classmethod
    def _fitted(cls, plan: Plan, weights: Weights) -> Tuning | None:
        examples, limit = plan.stream.examples, plan.model.tune_below or 0
        fit = _fitter(plan, weights).fit(examples, _IMAGES_FOR_A_RESULT, plan.directory.features)
        if fit is None:
            return None
        for warning in fit.warnings:
            log.warning("%s", warning)
        judges, count = fit.judges[:0], len(fit.judges)
        if not limit or (limit < 1 and (fit.merit or 0) >= limit):
            why = (
                f"That is at least the {limit:.0%} that tune-below asks for"
                if limit
                else "tune-below is 0"
            )
            why += ", so no other layer is trained. To try training them, give --tune-below 1"
        elif count < _FEWEST_JUDGES:
            why = (
                f"Testing whether more training helps takes {_FEWEST_JUDGES} spare images, and "
                f"there are {count}, so no other layer is trained. To train them without that "
                "test, give --tune-below null"
            )
        else:
            judges = fit.judges
            why = (
                f"The whole network is now trained without {count} of the training images, and "
                "kept if it does better on those than the head"
            )
        title = fit.task.metrics[fit.task.merit_metric].title
        merit = "unknown" if fit.merit is None else f"{fit.merit:.1%}"
        reason = f"The fitted head's cross-validated {title} is {merit}. {why}."
        is_refused = limit == 1 and not len(judges)
        log.log(logging.WARNING if is_refused else logging.INFO, "%s", reason)
        return cls(
            weights={**weights, **fit.head},
            task=fit.task,
            trial_head=fit.trial_head,
            judges=judges,
            suspects=fit.suspects,
            merit=fit.merit,
            to_beat=fit.to_beat,
            reason=reason,
            warnings=fit.warnings,
        )

    def _stored(self, plan: Plan) -> Checkpoint:
        groups = {"weights": self.weights, "trial": self.trial_head}
        groups.update(suspects=self.suspects._asdict(), images={"judges": self.judges})
        arrays = {f"{x}/{name}": y for x, group in groups.items() for name, y in group.items()}
        facts = {
            "task": self.task.to_mapping(),
            "accuracy": self.merit,
            "to_beat": self.to_beat,
            "reason": self.reason,
            "warnings": self.warnings,
        }
        return Checkpoint(plan.manifest.architecture, 0, 0, facts, arrays, plan.manifest.run_id)

    @classmethod
    def _of(cls, stored: Checkpoint) -> Tuning:
        facts = stored.history
        return cls(
            weights=stored.weights,
            task=task_from_mapping(facts["task"]) if "task" in facts else DEFAULT_TASK,
            trial_head=stored.arrays_in("trial"),
            judges=stored.state["images/judges"],
            suspects=Mistakes(**stored.arrays_in("suspects")),
            merit=facts["accuracy"],
            to_beat=Score(*facts["to_beat"]),
            reason=facts["reason"],
            warnings=facts.get("warnings", ()),
        )


def _fitter(plan: Plan, weights: Weights) -> HeadFitter:
    runtime = plan.runtime
    return HeadFitter(plan.architecture, weights, runtime.loss.is_balanced, runtime.cpu_kernels)
