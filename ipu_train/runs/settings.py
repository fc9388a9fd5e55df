"""The options for where log events go besides `metrics.jsonl`."""

from __future__ import annotations

from dataclasses import dataclass

from ipu_train.config.option import option
from ipu_train.config.values import ListOf, boolean, text


@dataclass(frozen=True)
class SinkSettings:
    tensorboard: bool = option(
        False, boolean, "Write TensorBoard events to the run directory.", may_change=True
    )
    wandb: bool = option(False, boolean, "Log to Weights & Biases.", may_change=True)
    wandb_run_name: str | None = option(
        None, text, "The run's name in Weights & Biases.", may_change=True
    )
    wandb_tags: tuple[str, ...] = option(
        (), ListOf(text), "The run's tags in Weights & Biases.", may_change=True
    )
