"""A run's fitted head, and under `tune-below`, its choice between that head and more training."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from typing import Sequence

import numpy as np

from ipu_train.data.pipeline import TrainingStream
from ipu_train.files import write_bytes
from ipu_train.frozen.fit import HeadFitter, Score
from ipu_train.model.weights import Weights
from ipu_train.results.suspects import Suspects
from ipu_train.runs.checkpoints import Checkpoint
from ipu_train.runtime.cluster import Cluster, on_every_worker
from ipu_train.training.plan import Plan

log = logging.getLogger(__name__)

# A head that training goes on from needs fewer images than one that may be final.
_IMAGES_FOR_A_START, _IMAGES_FOR_A_RESULT = 1_000, 50_000
_FEWEST_JUDGES = 10


def starting_head(plan: Plan, weights: Weights) -> Weights:
    """Fits a head for training to start from.

    A random head's gradients would undo some of what the network knows (Kumar et al., 2022).
    """
    fit = _fitter(plan, weights).fit(plan.stream.split, _IMAGES_FOR_A_START)
    return fit.head if fit else {}


@dataclass(frozen=True)
class Tuning:
    """The frozen network with its fitted head, and the trial of more training, if there is one.

    A trial starts from `trial_head` and trains on all images but the `judges`. Its model is chosen
    if it beats that head's score on them, `to_beat`.
    """

    weights: Weights
    trial_head: Weights
    judges: np.ndarray
    suspects: Suspects
    accuracy: float | None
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
        facts = {"cross_validated_accuracy": self.accuracy, "suspects": len(self.suspects.images)}
        return {"chosen": self.chosen, "reason": self.reason, **facts}

    def without_judges(self, stream: TrainingStream) -> TrainingStream:
        others = np.setdiff1d(np.arange(stream.split.size), self.judges)
        return replace(stream, split=stream.split.subset(others))

    def judged(self, plan: Plan, trained: Weights, cluster: Cluster) -> Tuning:
        """Ends the trial. If the `trained` weights win, the result has them, calibrated."""
        fitter = _fitter(plan, trained)
        own = fitter.score(plan.stream.split, self.judges) if cluster.is_chief else ()
        score = Score(*cluster.share(list(own)))
        wins = score.beats(self.to_beat)
        reason = (
            f"On {len(self.judges)} training images that neither saw, the trained network has an "
            f"accuracy of {score.accuracy:.1%} and a loss of {score.loss:.3f}, and the head alone "
            f"{self.to_beat.accuracy:.1%} and {self.to_beat.loss:.3f}. So the model is the "
            f"{'trained network' if wins else 'frozen network with the fitted head'}."
        )
        if not wins:
            return replace(self, reason=reason)
        weights = {**trained, **fitter.calibrated_head(score)}
        return replace(self, weights=weights, reason=reason, chosen="network")

    @classmethod
    def _fitted(cls, plan: Plan, weights: Weights) -> Tuning | None:
        split, limit = plan.stream.split, plan.model.tune_below or 0
        fit = _fitter(plan, weights).fit(split, _IMAGES_FOR_A_RESULT, plan.directory.features)
        if fit is None:
            return None
        for warning in fit.warnings:
            log.warning("%s", warning)
        judges, count = fit.judges[:0], len(fit.judges)
        if not limit or (limit < 1 and (fit.accuracy or 0) >= limit):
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
        accuracy = "unknown" if fit.accuracy is None else f"{fit.accuracy:.1%}"
        reason = f"The fitted head's cross-validated accuracy is {accuracy}. {why}."
        is_refused = limit == 1 and not len(judges)
        log.log(logging.WARNING if is_refused else logging.INFO, "%s", reason)
        known = fit.suspects, fit.accuracy, fit.to_beat, reason, fit.warnings
        return cls({**weights, **fit.head}, fit.trial_head, judges, *known)

    def _stored(self, plan: Plan) -> Checkpoint:
        groups = {"weights": self.weights, "trial": self.trial_head}
        groups.update(suspects=self.suspects._asdict(), images={"judges": self.judges})
        arrays = {f"{x}/{name}": y for x, group in groups.items() for name, y in group.items()}
        facts = {x: getattr(self, x) for x in ("accuracy", "to_beat", "reason", "warnings")}
        return Checkpoint(plan.manifest.architecture, 0, 0, facts, arrays, plan.manifest.run_id)

    @classmethod
    def _of(cls, stored: Checkpoint) -> Tuning:
        arrays = stored.weights, stored.arrays_in("trial"), stored.state["images/judges"]
        facts = {**stored.history, "to_beat": Score(*stored.history["to_beat"])}
        return cls(*arrays, Suspects(**stored.arrays_in("suspects")), **facts)


def _fitter(plan: Plan, weights: Weights) -> HeadFitter:
    is_balanced = plan.runtime.loss.class_balance != "none"
    return HeadFitter(plan.architecture, weights, is_balanced, plan.runtime.cpu_kernels)
