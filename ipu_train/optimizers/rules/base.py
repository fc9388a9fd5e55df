"""What an update rule is given, and what it has to define.

Keras 2.6 has no AdamW, LARS or decoupled decay, and the generations place RMSprop's epsilon
differently. Writing each rule once makes a recipe mean the same on every device.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any, Callable, ClassVar, Iterable, Mapping, NamedTuple, Sequence, Tuple

from ipu_train.config.values import Parser, number
from ipu_train.lazy import tf

#: What to add to a weight, and its new slots.
Change = Tuple["tf.Tensor", Sequence["tf.Tensor"]]
#: The parser of a decay rate, such as a momentum.
DECAY = number(below=1)
#: The slot that holds a weight's moving average.
AVERAGE = "average"


class Parameter(NamedTuple):
    """One weight, its gradient with the penalties' terms, and its slots, all in float32."""

    name: str
    weight: tf.Tensor
    gradient: tf.Tensor
    slots: Sequence[tf.Tensor]
    #: How many updates were applied before this one, as an integer.
    updates: tf.Tensor
    #: Whether it mixes the channels of a layer other than the head, if the rule `needs_roles`.
    is_hidden_kernel: bool
    #: The result of the rule's `overall` in this update.
    overall: tf.Tensor | None = None


@dataclass(frozen=True)
class UpdateRule:
    """The arithmetic of an optimizer, with its hyperparameters as fields."""

    #: A parser for each key of `optimizer-params`.
    parsers: ClassVar[Mapping[str, Parser]]
    slot_names: ClassVar[tuple[str, ...]]
    needs_roles: ClassVar[bool] = False

    @classmethod
    def from_recipe(cls, parameters: Mapping[str, Any], global_batch_size: int) -> UpdateRule:
        """Returns the rule for these `optimizer-params`, or raises a `UserError`."""
        return cls(**parameters)

    def overall(self, parameters: Iterable[Parameter]) -> tf.Tensor | None:
        """Computes what each `step` of an update needs to know of all the weights together."""
        return None

    def step(self, parameter: Parameter, learning_rate: tf.Tensor) -> Change:
        """Returns what to add to the weight, and the new slots. It has no side effects."""
        raise NotImplementedError


def pickled_here(*names: str) -> Callable[[str], type]:
    """A module's `__getattr__`, for the public optimizers that stored pickles look for in it."""

    def find(name: str) -> type:
        if name not in names:
            raise AttributeError(name)
        return getattr(sys.modules["ipu_train"], name)

    return find
