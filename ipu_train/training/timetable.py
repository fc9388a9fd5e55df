"""A recipe in the one unit that the training loop knows: weight updates."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from ipu_train.errors import UserError
from ipu_train.optimizers.schedules import RecipeSchedule
from ipu_train.optimizers.settings import ScheduleSettings
from ipu_train.training.settings import LogSettings, RunSettings


@dataclass(frozen=True)
class Timetable:
    """A run's updates, and which are logged and saved.

    A period of 0 means never. Otherwise the last update is logged and saved too.
    """

    updates_per_epoch: int
    total_updates: int
    log_period: int
    checkpoint_period: int
    first_checkpoint: int

    @classmethod
    def of(
        cls, run: RunSettings, logs: LogSettings, global_batch_size: int, training_examples: int
    ) -> Timetable:
        if not run.training:
            return cls(1, 0, 0, 0, 0)
        if global_batch_size > training_examples:
            raise UserError(
                f"global-batch-size is {global_batch_size}, but there are only "
                f"{training_examples} training images. Lower it, or the micro-batch-size, "
                "num-replicas or gradient-accumulation-count that make it up."
            )
        per_epoch = run.weight_updates_per_epoch
        if per_epoch < 0:
            per_epoch = training_examples // global_batch_size

        def period(events_per_epoch: float) -> int:
            return max(round(per_epoch / events_per_epoch), 1) if events_per_epoch else 0

        return cls(
            per_epoch,
            per_epoch * run.epochs,
            period(logs.logs_per_epoch),
            period(logs.ckpts_per_epoch),
            round(logs.first_ckpt_epoch * per_epoch),
        )

    def epoch(self, update: int) -> float:
        return update / self.updates_per_epoch

    def logs_at(self, update: int) -> bool:
        period = self.log_period
        return bool(period) and (update % period == 0 or update == self.total_updates)

    def checkpoints_at(self, update: int) -> bool:
        since, period = update - self.first_checkpoint, self.checkpoint_period
        return bool(period) and since >= 0 and since % period == 0

    def report_period(self, first_update: int) -> int:
        """The most updates that a device may take in one go without passing an event."""
        marks = (
            first_update,
            self.total_updates,
            self.log_period,
            self.checkpoint_period,
            self.first_checkpoint if self.checkpoint_period else 0,
        )
        return functools.reduce(math.gcd, marks)


def learning_rate_schedule(
    settings: ScheduleSettings, timetable: Timetable, global_batch_size: int
) -> RecipeSchedule:
    parameters, warmup = settings.lr_schedule_params, settings.lr_warmup_params or {}

    def updates(epochs: float) -> int:
        return round(epochs * timetable.updates_per_epoch)

    if settings.lr_schedule in ("stepped", "lookup"):
        rates = list(parameters["values" if settings.lr_schedule == "stepped" else "rates"])
        if settings.learning_rate is not None:
            rates = [rate * settings.learning_rate / (max(rates) or 1) for rate in rates]
    elif settings.learning_rate is not None:
        rates = [settings.learning_rate]
    else:
        rates = [parameters["initial_learning_rate"] * global_batch_size]
    warmup_steps = updates(warmup.get("warmup_epochs", 0))
    warmup_steps += round(warmup.get("warmup_share", 0) * timetable.total_updates)
    shifts = warmup.get("warmup_mode", "shift") == "shift"
    decay_steps = timetable.total_updates - (warmup_steps if shifts else 0)
    if "epochs_to_total_decay" in parameters:
        decay_steps = updates(parameters["epochs_to_total_decay"])
    return RecipeSchedule(
        settings.lr_schedule,
        rates,
        boundaries=[updates(epochs) for epochs in parameters.get("boundaries", ())],
        decay_steps=decay_steps,
        end_ratio=parameters.get("end_learning_rate_ratio", 0.0),
        power=parameters.get("power", 1.0),
        warmup_steps=warmup_steps,
        shifts=shifts,
        hold_steps=timetable.updates_per_epoch if settings.lr_staircase else 1,
        epoch_steps=timetable.updates_per_epoch,
        lerp=parameters.get("lerp", False),
    )
