"""Following a run as it trains: the progress bar, log events, validation and checkpoints."""

from __future__ import annotations

import json
import logging
import math
import sys
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ipu_train.errors import RunError, UserError
from ipu_train.model import weights as model_weights
from ipu_train.optimizers.loss_scale import ALL_SKIPPED, MAX_CONSECUTIVE_SKIPS, NEVER_FINITE
from ipu_train.results.evaluation import Evaluation
from ipu_train.runs import checkpoints
from ipu_train.runs.checkpoints import Checkpoint
from ipu_train.runs.directory import RunDirectory
from ipu_train.runs.journal import Journal
from ipu_train.runtime.base import Progress
from ipu_train.training.job import Job
from ipu_train.training.signals import Interrupted, StopRequest

log = logging.getLogger(__name__)


@dataclass
class Tally:
    """Sums over some updates. Those that also compiled the program are not timed."""

    updates: int = 0
    loss: float = 0.0
    accuracy: float = 0.0
    confidence: float = 0.0
    timed_updates: int = 0
    timed_seconds: float = 0.0


@dataclass
class History:
    """What a checkpoint holds beyond the variables."""

    whole_run: Tally = field(default_factory=Tally)
    since_log: Tally = field(default_factory=Tally)
    training_seconds: float = 0.0
    validations: list[dict[str, float]] = field(default_factory=list)

    @classmethod
    def from_mapping(cls, stored: dict[str, Any]) -> History:
        return cls(
            **{**stored, **{name: Tally(**stored[name]) for name in ("whole_run", "since_log")}}
        )

    @property
    def best_update(self) -> int | None:
        best = max(self.validations, key=lambda x: x["accuracy"], default=None)
        return int(best["update"]) if best else None


class Trainer:
    """Every worker runs one, since they validate together. Only the chief has a journal."""

    def __init__(self, job: Job, directory: RunDirectory, resumed: Checkpoint | None) -> None:
        self.history = History.from_mapping(resumed.history) if resumed else History()
        self.update = resumed.update if resumed else 0
        self.journal: Journal | None = None
        self._job = job
        self._directory = directory
        self._state = job.runtime.state()
        self._postponed: list[tuple[dict[str, float], model_weights.Weights]] = []
        self._warm = False
        if resumed:
            self._restore(resumed)

    def train(self) -> None:
        """Takes the remaining updates. The last one's event and checkpoint wait for `finish`."""
        job, plan = self._job, self._job.plan
        self._bar = tqdm(
            total=plan.total_updates,
            initial=self.update,
            bar_format="{desc} {percentage:3.0f}%|{bar}| {remaining} left{postfix}",
            smoothing=0.05,
            leave=False,
            # Every redraw lengthens a log file.
            mininterval=0.2 if sys.stderr.isatty() else 30,
            maxinterval=math.inf,
            miniters=1,
            disable=not job.runtime.cluster.is_chief,
        )
        updates = range(self.update, plan.total_updates)
        with self._bar, StopRequest() as self._stop:
            self._clock = time.perf_counter()
            if updates:
                job.runtime.train(
                    job.stream, updates, plan.report_period(self.update), self._listen
                )
        if self.update < plan.total_updates:
            raise Interrupted(self._stop.signal, self.update)
        if not self.counter("iterations") and self.counter("skipped_updates"):
            raise RunError(ALL_SKIPPED)

    def finish(self, weights: model_weights.Weights) -> Evaluation | None:
        """Scores and saves the final `weights`."""
        for moment, earlier in self._postponed:
            self._validate(moment, earlier)
        evaluation = self._validate(self._now(), weights) if self._job.scoring.validation else None
        if self._job.plan.log_period and self.history.since_log.updates:
            self._log(evaluation)
        if self._job.plan.checkpoint_period:
            self._save({f"weights/{name}": value for name, value in weights.items()})
        return evaluation

    def counter(self, name: str) -> int:
        return int(self._state[f"optimizer/{name}"].numpy())

    def images_per_second(self, tally: Tally) -> float:
        updates, seconds = tally.timed_updates, tally.timed_seconds
        if not updates:  # So far there is only the first execution to go by.
            updates, seconds = self.history.whole_run.updates, self.history.training_seconds
        return updates * self._job.stream.global_batch_size / max(seconds, 1e-9)

    def _restore(self, checkpoint: Checkpoint) -> None:
        for name, variable in self._state.items():
            if name not in checkpoint.state or checkpoint.state[name].shape != variable.shape:
                raise UserError(
                    f"The checkpoint in {self._directory.path} has no {name} of shape "
                    f"{tuple(variable.shape)}, so the model has changed. Use another --run-dir."
                )
        model_weights.write(self._state, checkpoint.state)
        model_weights.load(self._job.runtime.model, checkpoint.weights)

    def _listen(self, progress: Progress) -> bool:
        job, plan = self._job, self._job.plan
        self._count(progress)
        self._check_skips()
        stops = job.runtime.cluster.any(self._stop.signal is not None)
        if self.update < plan.total_updates:
            saves = plan.checkpoints_at(self.update)
            evaluation = self._validate_midway() if saves and job.scoring.validation else None
            if plan.logs_at(self.update):
                self._log(evaluation)
            if saves or stops:
                self._save({})
        self._clock = time.perf_counter()
        return not stops

    def _count(self, progress: Progress) -> None:
        seconds, updates = time.perf_counter() - self._clock, progress.update - self.update
        self.update = progress.update
        self.history.training_seconds += seconds
        for tally in (self.history.whole_run, self.history.since_log):
            tally.updates += updates
            tally.loss += progress.loss * updates
            tally.accuracy += progress.accuracy * updates
            tally.confidence += progress.confidence * updates
            if self._warm:
                tally.timed_updates += updates
                tally.timed_seconds += seconds
        self._warm = True
        plan = self._job.plan
        epoch, epochs = math.ceil(plan.epoch(self.update)), round(plan.epoch(plan.total_updates))
        speed = self.images_per_second(self.history.since_log)
        self._bar.set_description_str(f"Epoch {epoch}/{epochs}", refresh=False)
        self._bar.set_postfix_str(f"loss {progress.loss:.3f}, {speed:,.0f} images/s", refresh=False)
        self._bar.update(updates)

    def _check_skips(self) -> None:
        if self.counter("consecutive_skips") >= MAX_CONSECUTIVE_SKIPS:
            raise RunError(NEVER_FINITE)
        if self._job.runtime.settings.numerics.fp_exceptions and self.counter("skipped_updates"):
            raise RunError(
                f"fp-exceptions: a value overflowed or was invalid by update {self.update}. Lower "
                "the loss scale or the learning rate."
            )

    def _now(self) -> dict[str, float]:
        epoch = self._job.plan.epoch(self.update)
        return {"update": self.update, "epoch": epoch, "seconds": self.history.training_seconds}

    def _validate_midway(self) -> Evaluation | None:
        if self._job.runtime.validates_while_training:
            return self._validate(self._now(), self._job.weights())
        if self._job.scoring.reports_target:
            self._postponed.append((self._now(), self._job.weights()))
        return None

    def _validate(
        self, moment: dict[str, float], weights: model_weights.Weights
    ) -> Evaluation | None:
        evaluation = self._job.evaluate(weights)
        if evaluation is None:
            return None
        others = [x for x in self.history.validations if x["update"] != moment["update"]]
        self.history.validations = [*others, {**moment, "accuracy": evaluation.accuracy}]
        if self._job.scoring.mlperf_logging:
            line = {
                "time_ms": int(1000 * time.time()),
                "event_type": "POINT_IN_TIME",
                "key": "eval_accuracy",
                "value": evaluation.accuracy,
                "metadata": {"epoch_num": moment["epoch"]},
            }
            log.info(":::MLLOG %s", json.dumps(line))
        return evaluation

    def _log(self, evaluation: Evaluation | None) -> None:
        tally, self.history.since_log = self.history.since_log, Tally()
        event = {
            "update": self.update,
            "epoch": self._job.plan.epoch(self.update),
            "loss": tally.loss / tally.updates,
            "accuracy": tally.accuracy / tally.updates,
            "confidence": tally.confidence / tally.updates,
            "learning_rate": float(self._job.schedule(max(self.counter("iterations") - 1, 0))),
            "loss_scale": float(self._state["optimizer/scale"].numpy()),
            "skipped_updates": self.counter("skipped_updates"),
            "images_per_second": self.images_per_second(tally),
        }
        line = "Epoch {epoch:.4g}: loss {loss:.4f}, accuracy {accuracy:.2%}"
        line += ", {images_per_second:,.0f} images/s"
        if evaluation:
            event["validation_accuracy"] = evaluation.accuracy
            line += ", validation {validation_accuracy:.2%}"
        if self.journal:
            self.journal.write(event)
        log.info("%s", line.format(**event))

    def _save(self, replaced: model_weights.Weights) -> None:
        settings, cluster = self._job.logs, self._job.runtime.cluster
        folders = [self._directory.checkpoints] if cluster.is_chief else []
        if settings.checkpoint_output_dir and (cluster.is_chief or settings.ckpt_all_instances):
            folders.append(kept_checkpoints_folder(settings.checkpoint_output_dir, cluster.index))
        if folders:
            state = {**model_weights.read(self._state), **replaced}
            epoch, history = self._job.plan.epoch(self.update), asdict(self.history)
            architecture = self._job.architecture.to_mapping()
            Checkpoint(architecture, self.update, epoch, history, state).write(folders)
        keeps_all = settings.checkpoint_output_dir is not None
        if cluster.is_chief and not keeps_all:
            checkpoints.prune(self._directory.checkpoints, self.update, self.history.best_update)


def kept_checkpoints_folder(output_dir: str, worker: int) -> Path:
    folder = Path(output_dir).expanduser()
    return folder / f"worker-{worker}" if worker else folder
