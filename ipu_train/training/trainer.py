"""The training loop, with its log events, validations and checkpoints."""

from __future__ import annotations

import contextlib
import json
import logging
import time
from typing import ContextManager, Iterator

import numpy as np

from ipu_train.errors import RunError, UserError, counted
from ipu_train.model import weights as model_weights
from ipu_train.optimizers.loss_scale import MAX_CONSECUTIVE_SKIPS, NEVER_FINITE
from ipu_train.runs import checkpoints
from ipu_train.runs.checkpoints import Checkpoint
from ipu_train.runs.choice import Validation
from ipu_train.runs.metrics_log import Event, MetricsLogger
from ipu_train.runtime.base import Progress
from ipu_train.tasks.base import Task
from ipu_train.tasks.evaluation import Evaluation
from ipu_train.training import divergence
from ipu_train.training.build import Job
from ipu_train.training.final_weights import final_weights, has_stale_statistics, midway_weights
from ipu_train.training.history import History, Totals
from ipu_train.training.progress import ProgressDisplay
from ipu_train.training.signals import Abandoned, Interrupted, StopRequest

log = logging.getLogger(__name__)

# Graphcore's benchmarks.yml finds these three figures by their labels and units.
_TRAINING_LINE = "Epoch %.4g: loss: %.4f, %s, throughput: %.1f samples/sec"


class Trainer:
    """Takes a run's updates, and logs, validates and saves between them.

    Every worker runs one, since they validate together. Only the chief has a logger. Enter `stop`
    before training: signals are then heeded until the results are written.
    """

    def __init__(self, job: Job) -> None:
        plan = job.plan
        resumed = job.plan.resumed
        self.history = History.from_mapping(resumed.history) if resumed else History()
        self.history.is_trial = plan.is_trial
        self.update = resumed.update if resumed else 0
        self.metrics_logger: MetricsLogger | None = None
        self.stop = StopRequest()
        self._job = job
        self._plan = plan
        self._state = job.runtime.state()
        self._saved_update = self.update
        self._midway: dict[int, model_weights.Weights | None] = {}
        self._task = plan.architecture.task
        self._stream = plan.stream.without(plan.spared)
        self._calibrated: dict[int, Task] = {}
        self._warm = False
        self._validates_midway = plan.scoring.validation and job.runtime.validates_while_training
        self._checkpoints_await_scores = plan.scoring.of_checkpoints and not self._validates_midway
        cluster = job.runtime.cluster
        logs = plan.logs
        self.checkpoint_folders = [plan.directory.checkpoints] if cluster.is_chief else []
        if logs.checkpoint_output_dir and (cluster.is_chief or logs.ckpt_all_instances):
            kept = checkpoints.kept_folder(logs.checkpoint_output_dir, cluster.index)
            self.checkpoint_folders.append(kept)
        if resumed:
            self._restore(resumed)

    @property
    def last_logged(self) -> int:
        return self.update - self.history.since_log.updates

    @property
    def is_out_of_patience(self) -> bool:
        patience = self._plan.scoring.patience
        return patience is not None and self.history.validations_without_gain >= patience

    def train(self) -> None:
        """Takes the remaining updates. The last one's event waits for `finish`."""
        job = self._job
        timetable = self._plan.timetable
        updates = range(self.update, timetable.total_updates)
        if updates and self.update:
            with self.saving_if_stopped():
                self._between_updates()  # A signal may have cut this short.
        updates = range(0) if self.is_out_of_patience else updates
        self._display = ProgressDisplay(timetable, self.update, job.runtime.cluster.is_chief)
        with contextlib.closing(self._display):
            self._clock = time.perf_counter()
            if updates:
                job.runtime.train(
                    self._stream, updates, timetable.report_period(self.update), self._listen
                )
        if self.update < timetable.total_updates and not self.is_out_of_patience:
            raise Interrupted(self.stop.signal, self.update)
        with self.saving_if_stopped():
            if self.update < timetable.total_updates:
                waited = counted(self.history.validations_without_gain, "validation")
                log.info("Stopping early: the score has not improved in %s.", waited)
            self._check_convergence()
            if timetable.checkpoint_period and self._saved_update != self.update:
                with self.abandoning():
                    self._midway_weights()
                self._save()

    def final_weights(self) -> model_weights.Weights:
        applied = self.counter("iterations")
        return final_weights(self._job, self._stream, self.update, applied, self._midway_weights())

    def calibrate(self, weights: model_weights.Weights) -> Task:
        """Calibrates the task for this update's weights, and for its checkpoint."""
        task = self._job.calibrate(weights)
        self._calibrated = {self.update: task}
        return task

    def score_final(self, weights: model_weights.Weights, task: Task) -> Evaluation | None:
        if self._checkpoints_await_scores:
            self._validate_checkpoints()
            self._checkpoints_await_scores = False
        return self._validate(self._now(), weights, task) if self._plan.scoring.validation else None

    def finish(self, weights: model_weights.Weights, task: Task) -> None:
        """Logs the last update, and saves the final `weights` with their calibrated `task`."""
        if self.metrics_logger and self._plan.scoring.of_checkpoints:
            previous = [x for x in self.history.validations if x["update"] < self.update]
            self.metrics_logger.amend([self._validation_event(x) for x in previous])
        if self._plan.timetable.log_period and self.history.since_log.updates:
            self._log()
        elif self.history.validations:
            self._show_scores(self.history.validations[-1])
            if self.metrics_logger and self._plan.scoring.of_checkpoints:
                self.metrics_logger.amend([self._validation_event(self.history.validations[-1])])
        self.save_final(weights, task)

    def save_final(self, weights: model_weights.Weights, task: Task) -> None:
        """Makes these the weights that the last checkpoint predicts with, if there is one."""
        self._calibrated = {self.update: task}
        if 0 < self._saved_update == self.update:
            plan = self._plan
            is_last = self.update == plan.timetable.total_updates
            keeps_both = plan.optimizer.weight_ema > 0 or plan.is_trial or not is_last
            self._write(weights, "averaged" if keeps_both else "weights")

    @contextlib.contextmanager
    def saving_if_stopped(self) -> Iterator[None]:
        """Saves a checkpoint if a signal, or a closed pipe or terminal, ends the work inside."""
        try:
            yield
        except (Abandoned, OSError) as error:
            self._save_on_stop()
            if isinstance(error, OSError):
                raise
            raise Interrupted(self.stop.signal, self.update) from None

    def abandoning(self) -> ContextManager[None]:
        """Lets a signal end the work inside at once, unless workers must finish it together."""
        alone = self._job.runtime.cluster.size == 1
        return self.stop.abandoning() if alone else contextlib.nullcontext()

    def prune(self, is_over: bool, keeps_best: bool = True) -> None:
        """Deletes old checkpoints, unless their folder is the `checkpoint-output-dir`."""
        folder, *kept = (x.resolve() for x in self.checkpoint_folders)
        if folder not in kept:
            best = self.history.best_update if keeps_best else None
            checkpoints.prune(folder, self._plan.manifest.run_id, self.update, best, is_over)

    def counter(self, name: str) -> int:
        return int(self._state[f"optimizer/{name}"].numpy())

    def images_per_second(self, totals: Totals) -> float:
        updates = totals.timed_updates
        seconds = totals.timed_seconds
        if not updates:  # So far there is only the first execution to go by.
            updates = self.history.whole_run.updates
            seconds = self.history.training_seconds
        return updates * self._plan.stream.global_batch_size / max(seconds, 1e-9)

    def _restore(self, checkpoint: Checkpoint) -> None:
        for name, variable in self._state.items():
            if name not in checkpoint.state or checkpoint.state[name].shape != variable.shape:
                raise UserError(
                    f"The checkpoint in {self._plan.directory.path} has no {name} of shape "
                    f"{tuple(variable.shape)}, so the model has changed. Use another --run-dir."
                )
        model_weights.write(self._state, checkpoint.state)
        model_weights.load(self._job.runtime.model, checkpoint.arrays_in("weights"))

    def _listen(self, progress: Progress) -> bool:
        with self.saving_if_stopped():
            self._count(progress)
            self._check_skips()
            stops = self._job.runtime.cluster.any(self.stop.signal is not None)
            if self.update < self._plan.timetable.total_updates:
                self._between_updates()
            if stops:
                self._save_on_stop()
        self._clock = time.perf_counter()
        return not (stops or self.is_out_of_patience)

    def _between_updates(self) -> None:
        """Validates, logs and saves, as far as this update calls for that and has not had it."""
        timetable = self._plan.timetable
        history = self.history
        saves = timetable.checkpoints_at(self.update)
        needs_validation = saves and not history.validation_at(self.update)
        if needs_validation:
            with self.abandoning():
                used = self._midway_weights()
                if self._validates_midway:
                    weights = used or self._job.weights()
                    self._validate(self._now(), weights, self.calibrate(weights))
        if timetable.logs_at(self.update) and history.since_log.updates:
            self._log()
        if saves and (needs_validation or self._saved_update != self.update):
            self._save()

    def _count(self, progress: Progress) -> None:
        seconds = time.perf_counter() - self._clock
        updates = progress.update - self.update
        self.history.add(progress, updates, seconds, timed=self._warm)
        self.update = progress.update
        self._warm = True
        speed = self.images_per_second(self.history.since_log)
        self._display.show(self.update, progress.loss, speed)

    def _check_convergence(self) -> None:
        applied, skipped = map(self.counter, ("iterations", "skipped_updates"))
        runtime = self._job.runtime
        divergence.check_updates(applied, skipped, runtime.settings.numerics.auto_loss_scaling)
        if runtime.returns_results:
            guessing = self._task.guessing_loss(len(self._plan.architecture.classes))
            divergence.check_losses(self.history, guessing)

    def _check_skips(self) -> None:
        if self.counter("consecutive_skips") >= MAX_CONSECUTIVE_SKIPS:
            raise RunError(NEVER_FINITE)
        if self._plan.runtime.numerics.fp_exceptions and self.counter("skipped_updates"):
            raise RunError(
                f"fp-exceptions: a value overflowed or was invalid by update {self.update}. Lower "
                "the loss scale or the learning rate."
            )

    def _now(self) -> Validation:
        epoch = self._plan.timetable.epoch(self.update)
        return {"update": self.update, "epoch": epoch, "seconds": self.history.training_seconds}

    def _validate_checkpoints(self) -> None:
        """Scores the checkpoints that have no score, from the chief's files."""
        cluster = self._job.runtime.cluster
        history = self.history
        paths = checkpoints.list_checkpoints(self._plan.directory.checkpoints)
        due = [
            x
            for x in paths
            if self._plan.timetable.checkpoints_at(x) and not history.validation_at(x)
        ]
        for update in cluster.share(due):
            if update >= self.update:
                break
            data = cluster.broadcast(paths[update].read_bytes() if cluster.is_chief else b"")
            try:
                stored = Checkpoint.from_bytes(data, f"The checkpoint of update {update}")
            except checkpoints.DamagedCheckpointError as error:
                log.warning("%s It gets no score.", error)
                continue
            seconds = stored.history["training_seconds"]
            moment = {"update": update, "epoch": stored.epoch, "seconds": seconds}
            self._validate(moment, stored.weights, self._job.calibrate(stored.weights))
            self._show_scores(history.validation_at(update))

    def _validate(
        self, moment: Validation, weights: model_weights.Weights, task: Task
    ) -> Evaluation | None:
        evaluation = self._job.evaluate(weights, task)
        if evaluation is None:
            return None
        others = [x for x in self.history.validations if x["update"] != moment["update"]]
        scores: Validation = {
            **moment,
            **evaluation.tracked(),
            "loss": evaluation.mean_loss,
            "objective": evaluation.mean_objective,
            "score": self._merit(weights, evaluation),
        }
        self.history.validations = sorted([*others, scores], key=lambda x: x["update"])
        if self._plan.scoring.mlperf_logging:
            line = {
                "time_ms": int(1000 * time.time()),
                "event_type": "POINT_IN_TIME",
                "key": f"eval_{task.main_metric}",
                "value": scores[task.main_metric],
                "metadata": {"epoch_num": moment["epoch"]},
            }
            log.info(":::MLLOG %s", json.dumps(line))
        return evaluation

    def _merit(self, weights: model_weights.Weights, validated: Evaluation) -> float | None:
        """Gives the score for the best checkpoint and early stopping, if any images may choose."""
        plan = self._plan
        chosen = None
        if plan.selection is plan.examples.validation:
            chosen = validated
        elif plan.selection:
            chosen = self._job.evaluate(weights, validated.task, plan.selection)
        return None if chosen is None else chosen.merit(plan.runtime.loss.is_balanced)

    def _log(self) -> None:
        totals = self.history.since_log
        self.history.since_log = Totals()
        speed = self.images_per_second(totals)
        event = {
            "update": self.update,
            "epoch": self._plan.timetable.epoch(self.update),
            "loss": totals.loss / totals.updates,
            **{name: total / totals.updates for name, total in totals.metrics.items()},
            "learning_rate": float(self._job.schedule(max(self.counter("iterations") - 1, 0))),
            "loss_scale": float(self._state["optimizer/scale"].numpy()),
            "skipped_updates": self.counter("skipped_updates"),
            "images_per_second": speed,
        }
        scores = self.history.validation_at(self.update)
        if self.metrics_logger:
            self.metrics_logger.write(
                {**event, **(self._validation_event(scores) if scores else {})}
            )
        shown = self._task.training_metric_names[0]
        metric = self._task.metrics[shown].logged(event[shown])
        log.info(_TRAINING_LINE, event["epoch"], event["loss"], metric, speed)
        self._show_scores(scores)

    def _validation_event(self, scores: Validation) -> Event:
        names = (*self._task.headline_metrics, "loss")
        event: Event = {"update": scores["update"], "epoch": scores["epoch"]}
        event.update({f"validation_{x}": scores.get(x) for x in names if scores.get(x) is not None})
        scoring = self._plan.scoring
        reached = (x for x in self.history.validations if x["accuracy"] >= scoring.target_accuracy)
        if scoring.reports_target and next(reached, None) is scores:
            event["epochs_to_target"] = scores["epoch"]
        return event

    def _show_scores(self, scores: Validation | None) -> None:
        if scores is None:
            return
        log.info("Epoch %.4g: validation %s", scores["epoch"], self._task.logged(scores))

    def _midway_weights(self) -> model_weights.Weights | None:
        """Computes `midway_weights` once for each update."""
        if self.update not in self._midway:
            applied = self.counter("iterations")
            weights = midway_weights(self._job, self._stream, self.update, applied)
            self._midway = {self.update: weights}
        return self._midway[self.update]

    def _save(self) -> None:
        self._write(self._midway_weights())

    def _save_on_stop(self) -> None:
        """Saves this update, unless it is saved. No checkpoint ever has stale statistics."""
        if self._saved_update == self.update:
            return
        # A kill may follow the signal. Weights that can predict as they are do not wait.
        if not has_stale_statistics(self._job, self.counter("iterations")):
            self._write(None)
        if self._saved_update != self.update or self._midway_weights():
            self._save()

    def _write(self, used: model_weights.Weights | None, group: str = "averaged") -> None:
        """Writes a checkpoint, whose `group` holds the weights to be `used` for predictions."""
        plan = self._plan
        if self.checkpoint_folders:
            state = model_weights.read(self._state)
            averages = plan.optimizer.weight_ema > 0
            for name, values in (used or {}).items():
                if averages or not np.array_equal(values, state[f"weights/{name}"]):
                    state[f"{group}/{name}"] = values
            task = self._calibrated.get(self.update, self._task)
            Checkpoint(
                plan.architecture.with_task(task).to_mapping(),
                self.update,
                plan.timetable.epoch(self.update),
                self.history.to_mapping(),
                state,
                plan.manifest.run_id,
                str(plan.directory.path.absolute()),
            ).write(self.checkpoint_folders)
        self._saved_update = self.update
        if self._job.runtime.cluster.is_chief and not self._checkpoints_await_scores:
            self.prune(is_over=False)
