"""The options of the loss."""

from __future__ import annotations

from dataclasses import dataclass

from ipu_train.config.option import option
from ipu_train.config.values import Choice, number


@dataclass(frozen=True)
class LossSettings:
    title = "Loss"

    label_smoothing: float = option(
        0.0, number(most=1), "The fraction of each label that is spread over all classes."
    )
    class_balance: str = option(
        "none",
        Choice("none", "logits", "weights"),
        "Favour rare classes. logits adds each class's log size to its logit in the loss, weights "
        "divides each image's loss by its class's relative size, and none does neither.",
    )
    confidence_penalty: float = option(
        0.0, number(), "Add this times the model's confidence (0 to 1) to the loss."
    )

    @property
    def is_balanced(self) -> bool:
        return self.class_balance != "none"
