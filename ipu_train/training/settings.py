"""The options of a run as a whole, and `Settings`, which gathers those of every part."""

from __future__ import annotations

import os
from dataclasses import dataclass

from ipu_train.config.option import filled, option, options_of, part, values_of
from ipu_train.config.values import boolean, integer, number, or_auto, text
from ipu_train.data.settings import DataSettings
from ipu_train.errors import UserError
from ipu_train.model.settings import ModelSettings
from ipu_train.optimizers.settings import OptimizerSettings, ScheduleSettings
from ipu_train.runs.settings import SinkSettings
from ipu_train.runtime.settings import RuntimeSettings

# An epoch's order and random draws are made at once.
MAX_EPOCH_IMAGES = 50_000_000
MAX_BATCH_PIXELS = 500_000_000
_OF_THE_MODEL = ("pixel-norm", "freeze-batch-norm")


@dataclass(frozen=True)
class RunSettings:
    title = "Run"

    run_dir: str | None = option(
        None, text, "The folder for the results, by default runs/RECIPE.", may_change=True
    )
    num_epochs: int | str = option(
        1,
        or_auto(integer()),
        "Passes over the data. Raise it to continue a run. auto gives 30 for up to 80 images, 6 "
        "for 2,000, and 2 from 12,000 on.",
    )
    fit_batch: bool = option(
        False, boolean, "Shrink the batch if it is larger than the training data.", may_change=True
    )
    weight_updates_per_epoch: int = option(
        -1, integer(-1), "An epoch's length in updates; -1 is one pass over the data."
    )
    training: bool = option(True, boolean, "Train the model. If false, only validate it.")
    seed: int | None = option(
        None,
        integer(0, 2**32 - 1),
        "Fixes the initial weights, image order, augmentation and dropout. By default it is "
        "random.",
    )

    @property
    def epochs(self) -> int:
        """`num_epochs`, once it is no longer `auto`."""
        return int(self.num_epochs)

    @staticmethod
    def displace(values: dict[str, object], given: dict[str, object]) -> None:
        if {"global-batch-size", "gradient-accumulation-count"} & set(given):
            values["fit-batch"] = False

    def check(self) -> None:
        if self.weight_updates_per_epoch == 0:
            raise UserError("weight-updates-per-epoch cannot be 0: give a positive number, or -1.")


@dataclass(frozen=True)
class ValidationSettings:
    title = "Validation"

    validation: bool = option(
        True, boolean, "Score the model on the validation images.", may_change=True
    )
    tta: bool = option(
        False,
        boolean,
        "Test-time augmentation: also score the mean logits of three shifts, and with flip of "
        "their mirror images.",
        may_change=True,
    )
    patience: int | None = option(
        None,
        integer(),
        "Stop after this many validations without a better main score (with class-balance, "
        "balanced accuracy).",
        may_change=True,
    )
    target_accuracy: float = option(
        0.759, number(most=1), "The validation accuracy that sweep reports on.", may_change=True
    )
    sweep: bool = option(
        False,
        boolean,
        "Report the epochs and seconds needed to reach target-accuracy.",
        may_change=True,
    )
    mlperf_logging: bool = option(
        False, boolean, "As sweep, with an MLLOG line for each validation.", may_change=True
    )
    checkpoint_input_dir: str | None = option(
        None,
        text,
        "Validate each checkpoint in this folder. When training, it must be checkpoint-output-dir.",
        may_change=True,
    )

    @property
    def reports_target(self) -> bool:
        return self.sweep or self.mlperf_logging

    @property
    def of_checkpoints(self) -> bool:
        """Whether every checkpoint needs a score, even where that has to wait for the end."""
        return self.validation and (self.reports_target or bool(self.checkpoint_input_dir))

    @staticmethod
    def displace(values: dict[str, object], given: dict[str, object]) -> None:
        if given.get("validation") is False:
            values["tta"] = False

    def check(self) -> None:
        if self.tta and not self.validation:
            raise UserError(
                "tta scores the validation images: turn validation on, or leave it out."
            )
        if self.reports_target and not self.validation:
            raise UserError(
                "sweep and mlperf-logging report on validation accuracy: turn validation on."
            )


@dataclass(frozen=True)
class LogSettings:
    title = "Logs and checkpoints"

    logs_per_epoch: float = option(
        1.0, number(), "Log lines per epoch, such as 2 or 1/4; 0 is none.", may_change=True
    )
    ckpts_per_epoch: float = option(
        1.0,
        number(),
        "Checkpoints per epoch, each validated, such as 2 or 1/4; 0 is none.",
        may_change=True,
    )
    first_ckpt_epoch: float = option(
        0.0, number(), "The epoch at which checkpoints begin.", may_change=True
    )
    checkpoint_output_dir: str | None = option(
        None, text, "Also keep every checkpoint in this folder.", may_change=True
    )
    ckpt_all_instances: bool = option(
        False,
        boolean,
        "Every worker writes to checkpoint-output-dir, not only the first.",
        may_change=True,
    )
    clean_dir: bool = option(
        False, boolean, "Delete the run's checkpoints when it finishes.", may_change=True
    )
    profile: bool = option(
        False,
        boolean,
        "Before training, show where an update's time goes, also in profile.txt.",
        may_change=True,
    )
    sinks: SinkSettings = part(SinkSettings)

    def check(self) -> None:
        if self.ckpt_all_instances and not self.checkpoint_output_dir:
            raise UserError("ckpt-all-instances needs checkpoint-output-dir.")


@dataclass(frozen=True)
class Settings:
    """All options. Only the code that assembles a run sees them all; each part gets its own."""

    run: RunSettings = part(RunSettings)
    data: DataSettings = part(DataSettings)
    model: ModelSettings = part(ModelSettings)
    optimizer: OptimizerSettings = part(OptimizerSettings)
    schedule: ScheduleSettings = part(ScheduleSettings)
    scoring: ValidationSettings = part(ValidationSettings)
    logs: LogSettings = part(LogSettings)
    runtime: RuntimeSettings = part(RuntimeSettings)

    @property
    def left_unset(self) -> list[str]:
        """The options that are still to get a default from the data set or the model."""
        values = values_of(self)
        return [name for name in (*self.data.defaults, *_OF_THE_MODEL) if values[name] is None]

    def with_defaults(self) -> Settings:
        """Fills in `left_unset`, but for the values that only the user's own model can tell."""
        model = self.model
        defaults = self.data.defaults
        if not model.spec.is_users_code:
            defaults["pixel-norm"] = self.data.source.pixel_norm
        if not model.spec.is_users_code or model.init_from or not model.fit_head:
            defaults["freeze-batch-norm"] = False
        return filled(self, defaults)

    def check(self) -> None:
        """Checks the rules that span parts."""
        self.optimizer.check_batch(self.runtime.batch.global_batch_size)
        self._check_sizes()
        validates = self.scoring.validation and self.logs.ckpts_per_epoch
        if self.scoring.patience and self.run.training and not validates:
            raise UserError(
                "patience counts validations, which come with the checkpoints: turn validation on, "
                "and set ckpts-per-epoch above 0."
            )
        if self.run.training:
            self.runtime.pipeline.check_training(self.runtime.batch.config)
        if not self.run.training and not self.scoring.validation:
            raise UserError("training and validation are both false, which leaves nothing to do.")
        scored = self.scoring.checkpoint_input_dir
        kept = self.logs.checkpoint_output_dir
        if scored and self.run.training and not (kept and _resolved(kept) == _resolved(scored)):
            raise UserError(
                "checkpoint-input-dir validates the checkpoints in it: add --training false, or "
                "give it as checkpoint-output-dir too. To start from a checkpoint, use --init-from."
            )

    def _check_sizes(self) -> None:
        batch = self.runtime.batch
        height, width, _ = self.data.input_shape
        if self.run.weight_updates_per_epoch * batch.global_batch_size > MAX_EPOCH_IMAGES:
            raise UserError(
                f"weight-updates-per-epoch times global-batch-size is over {MAX_EPOCH_IMAGES:,} "
                "images, the most for one epoch. Lower it, and raise num-epochs instead."
            )
        sizes = {
            "micro-batch-size": batch.normalized_together,
            "validation-micro-batch-size": batch.validation_size,
        }
        for name, size in sizes.items():
            if size * height * width > MAX_BATCH_PIXELS:
                raise UserError(
                    f"{name} {size} at {height}x{width} is over {MAX_BATCH_PIXELS:,} pixels, the "
                    "most for one forward pass. Lower it, or the image-size."
                )


def _resolved(folder: str) -> str:
    return os.path.realpath(os.path.expanduser(folder))


OPTIONS = options_of(Settings)
