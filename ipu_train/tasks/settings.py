"""The options of the loss."""

from __future__ import annotations

from dataclasses import dataclass

from ipu_train.config.option import option
from ipu_train.config.values import Choice, number


@dataclass(frozen=True)
class LossSettings:
    title = "Loss"

    label_smoothing: float = option(
        0.0,
        number(most=1),
        "The fraction of each label's probability that is spread over all classes.",
    )
    class_balance: str = option(
        "none",
        Choice("none", "logits", "weights"),
        "How rare classes get their weight. logits adds the logarithm of each class's size to its "
        "logit in the loss, and weights divides each image's loss by its class's relative size.",
    )
    confidence_penalty: float = option(
        0.0,
        number(),
        "Add this coefficient times the model's confidence, from 0 to 1, to the loss.",
    )

    @property
    def is_balanced(self) -> bool:
        return self.class_balance != "none"
