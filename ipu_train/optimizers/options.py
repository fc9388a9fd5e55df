"""What the `add_*` functions have asked of a wrapped optimizer. Its config stores the fields."""

from __future__ import annotations

from dataclasses import dataclass

from ipu_train.batch_config import BatchConfig
from ipu_train.optimizers.loss_scale import LossScaleSetting


@dataclass(frozen=True)
class UpdateOptions:
    loss_scale: LossScaleSetting = None
    batch: BatchConfig | None = None
    accumulates: bool = False
    moves_statistics: bool = False
    bn_momentum: float | None = None
    #: The name of the model whose batch norms `prepare` has made record their moments.
    prepared_model: str | None = None
    needs_model: bool = False
