"""The options of the update rule and of the learning rate."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, Collection

from ipu_train.config.option import option
from ipu_train.config.values import Choice, ListOf, boolean, check_keys, mapping, number
from ipu_train.errors import UserError
from ipu_train.optimizers.rules import RULES

_PLAIN_SGD = {"momentum": 0.0}
_SCHEDULE_KEYS = {
    "const": ("initial_learning_rate",),
    "cosine": ("initial_learning_rate", "epochs_to_total_decay"),
    "polynomial": (
        "initial_learning_rate",
        "epochs_to_total_decay",
        "end_learning_rate_ratio",
        "power",
    ),
    "stepped": ("boundaries", "values"),
    "lookup": ("rates", "lerp"),
}
_schedule_params = mapping(
    initial_learning_rate=number(),
    epochs_to_total_decay=number(),
    end_learning_rate_ratio=number(),
    power=number(),
    boundaries=ListOf(number()),
    values=ListOf(number()),
    rates=ListOf(number()),
    lerp=boolean,
)


@dataclass(frozen=True)
class OptimizerSettings:
    title = "Optimizer"

    optimizer: str = option("sgd", Choice(*RULES), "The update rule.")
    optimizer_params: dict[str, Any] = option(
        _PLAIN_SGD,
        mapping(**{key: x for rule in RULES.values() for key, x in rule.parsers.items()}),
        "Each rule's keys are "
        + "; ".join(f"{name}: {', '.join(rule.parsers)}" for name, rule in RULES.items())
        + ".",
    )
    l2_regularization: float = option(
        0.0, number(), "Add this coefficient times each weight to its gradient."
    )
    weight_decay: float = option(
        0.0, number(), "Decoupled weight decay, as in AdamW, scaled by the learning rate."
    )
    clip_norm: float = option(0.0, number(), "Clip the gradients' global norm to this; 0 is off.")
    weight_ema: float = option(
        0.0,
        number(below=1),
        "Score and save a moving average of the weights, with this decay per update and fresh "
        "batch-norm statistics; 0 is off.",
    )
    l1l2_avg: dict[str, float] | None = option(
        None,
        mapping(l1=number(), l2=number()),
        "Penalize each kernel's mean absolute value (key l1) and mean square (key l2).",
    )

    @staticmethod
    def displace(values: dict[str, Any], given: dict[str, Any]) -> None:
        if "optimizer" in given:
            rule = RULES[given["optimizer"]]
            _keep_keys(values, "optimizer-params", rule.parsers)
            # A rule that has momentum by default needs it, so that beats the option's default.
            if getattr(rule, "momentum", 0) and values["optimizer-params"] == _PLAIN_SGD:
                values["optimizer-params"] = {}

    def check(self) -> None:
        taken = RULES[self.optimizer].parsers
        check_keys("optimizer-params", self.optimizer_params, self.optimizer, taken)

    def check_batch(self, global_batch_size: int) -> None:
        """Refuses parameters that the rule cannot use at this batch size."""
        RULES[self.optimizer].from_recipe(self.optimizer_params, global_batch_size)

    def rule(self, global_batch_size: int) -> tuple[type, dict[str, object]]:
        """Returns the optimizer's class, and its arguments but for the learning rate and seed."""
        from ipu_train.optimizers.rule_optimizer import RecipeOptimizer  # It loads TensorFlow.

        rule = RULES[self.optimizer].from_recipe(self.optimizer_params, global_batch_size)
        return RecipeOptimizer, {
            "rule_name": self.optimizer,
            "fields": asdict(rule),
            "l2": self.l2_regularization,
            "decoupled_decay": self.weight_decay,
            "kernel_penalty": self.l1l2_avg,
            "weight_ema": self.weight_ema,
            **({"global_clipnorm": self.clip_norm} if self.clip_norm else {}),
        }


@dataclass(frozen=True)
class ScheduleSettings:
    title = "Learning rate"

    learning_rate: float | None = option(
        None, number(), "The peak learning rate, overriding the schedule's."
    )
    lr_schedule: str = option("const", Choice(*_SCHEDULE_KEYS), "How the learning rate changes.")
    lr_schedule_params: dict[str, Any] = option(
        {"initial_learning_rate": 0.0001},
        _schedule_params,
        "const, cosine and polynomial take initial_learning_rate, which is multiplied by the "
        "global batch size. cosine and polynomial take epochs_to_total_decay (the rest of the "
        "run), and polynomial end_learning_rate_ratio (0) and power (1). stepped takes "
        "boundaries, in epochs, and values, with one more entry. lookup takes rates, one per "
        "epoch, and lerp (false) to interpolate.",
    )
    lr_warmup_params: dict[str, Any] | None = option(
        None,
        mapping(
            warmup_mode=Choice("shift", "mask"), warmup_epochs=number(), warmup_share=number(most=1)
        ),
        "Raise the learning rate linearly for warmup_epochs, or for warmup_share of the run. "
        "warmup_mode shift delays the schedule meanwhile; mask does not.",
    )
    lr_staircase: bool = option(
        False, boolean, "Change the learning rate only between epochs, in the warm-up too."
    )

    @staticmethod
    def displace(values: dict[str, Any], given: dict[str, Any]) -> None:
        if {"initial_learning_rate", "values", "rates"} & set(given.get("lr-schedule-params", ())):
            values["learning-rate"] = None
        if "lr-schedule" in given:
            _keep_keys(values, "lr-schedule-params", _SCHEDULE_KEYS[given["lr-schedule"]])

    def check(self) -> None:
        kind = self.lr_schedule
        parameters = self.lr_schedule_params
        check_keys("lr-schedule-params", parameters, kind, _SCHEDULE_KEYS[kind])
        if kind == "stepped":
            boundaries = parameters.get("boundaries", ())
            rates = parameters.get("values", ())
            if len(rates) != len(boundaries) + 1 or list(boundaries) != sorted(set(boundaries)):
                raise UserError(
                    "lr-schedule-params: stepped needs rising boundaries, and one more of values."
                )
        elif kind == "lookup":
            if not parameters.get("rates"):
                raise UserError("lr-schedule-params: lookup needs rates, a list of one or more.")
        elif self.learning_rate is None and "initial_learning_rate" not in parameters:
            raise UserError("Give learning-rate, or initial_learning_rate in lr-schedule-params.")
        warmup = set(self.lr_warmup_params or ())
        if warmup and len(warmup - {"warmup_mode"}) != 1:
            raise UserError("lr-warmup-params needs warmup_epochs or warmup_share, and not both.")


def _keep_keys(values: dict[str, Any], option: str, keys: Collection[str]) -> None:
    values[option] = {key: value for key, value in values[option].items() if key in keys}
