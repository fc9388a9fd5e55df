"""The loss scale, and the count of updates skipped for values that are not finite."""

from __future__ import annotations

import math
import numbers
import threading
import weakref
from typing import Any, Callable, Union

import tensorflow as tf

LossScaleSetting = Union[float, str, None]

DYNAMIC = "dynamic"
MAX_CONSECUTIVE_SKIPS = 50
_SKIPPED = (
    "Training stopped: {} skipped because their gradients or batch statistics were not finite. "
    "Check the data for NaN and infinity, and lower the learning rate or a static loss scale."
)
NEVER_FINITE = _SKIPPED.format(f"{MAX_CONSECUTIVE_SKIPS} weight updates in a row were")
ALL_SKIPPED = _SKIPPED.format("all weight updates were")

_INITIAL_SCALE = 2.0**15
_SMALLEST_SCALE, _LARGEST_SCALE = 1.0, 2.0**24
_UPDATES_BEFORE_DOUBLING = 2000


def checked_loss_scale(value: object) -> float | str:
    if isinstance(value, str) and value == DYNAMIC:
        return DYNAMIC
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not 0 < float(value) < math.inf
    ):
        raise ValueError(f"The loss scale must be a positive number or 'dynamic', not {value!r}.")
    return float(value)


def initial_scale(setting: LossScaleSetting) -> float:
    return _INITIAL_SCALE if setting == DYNAMIC else float(setting or 1)


class LossScale:
    """A dynamic scale halves on a skipped update, and doubles after a long run of good ones."""

    def __init__(self, setting: LossScaleSetting, add_state: Callable[..., tf.Variable]) -> None:
        self._dynamic = setting == DYNAMIC
        self.scale = add_state("loss_scale", (), "float32", initial_scale(setting))
        self.skipped_updates = add_state("skipped_updates", (), "int64", 0)
        self.consecutive_skips = add_state("consecutive_skips", (), "int64", 0)
        self.good_updates = add_state("good_updates", (), "int64", 0)

    def variables(self) -> dict[str, tf.Variable]:
        names = ("scale", "skipped_updates", "consecutive_skips", "good_updates")
        return {name: getattr(self, name) for name in names}

    def record(self, applied: tf.Tensor) -> None:
        skipped = tf.cast(tf.logical_not(applied), tf.int64)
        self.skipped_updates.assign_add(skipped)
        self.consecutive_skips.assign((self.consecutive_skips + 1) * skipped)
        if self._dynamic:
            good_updates = (self.good_updates + 1) * (1 - skipped)
            grows = good_updates >= _UPDATES_BEFORE_DOUBLING
            scale = self.scale * tf.where(applied, tf.where(grows, 2.0, 1.0), 0.5)
            self.scale.assign(tf.clip_by_value(scale, _SMALLEST_SCALE, _LARGEST_SCALE))
            self.good_updates.assign(tf.where(grows, tf.zeros_like(good_updates), good_updates))


class _ScaleInForce(threading.local):
    """The scale of the loss being differentiated, for a layer that adds to its gradients.

    Such a layer forgets it in the forward pass, which comes before the loss is scaled.
    """

    _scale: tf.Variable | tf.Tensor | None = None

    def note(self, scale: tf.Variable | tf.Tensor) -> None:
        self._scale = scale

    def forget(self) -> None:
        self._scale = None

    def read(self) -> tf.Tensor:
        return tf.convert_to_tensor(1.0 if self._scale is None else self._scale)


scale_in_force = _ScaleInForce()


class ScaledLossTracker:
    """Tells whether the gradients being applied come from a scaled loss.

    They do if the loss was scaled in the same graph (eager mode counts as one), or in a graph that
    has left its gradients for another to apply. So a hand-written step that never scales is told
    apart even from a `fit` that used the same optimizer before.
    """

    def __init__(self) -> None:
        self._scaled: weakref.WeakSet[Any] = weakref.WeakSet()
        self._unapplied: weakref.WeakSet[Any] = weakref.WeakSet()
        self._unscaled: weakref.WeakSet[Any] = weakref.WeakSet()

    def note_scaling(self) -> None:
        graph = tf.compat.v1.get_default_graph()
        self._scaled.add(graph)
        self._unapplied.add(graph)

    def note_unscaling(self) -> None:
        self._unscaled.add(tf.compat.v1.get_default_graph())

    def note_applying(self) -> tuple[bool, bool]:
        """Whether the loss was scaled, and whether the step has unscaled the gradients itself."""
        graph = tf.compat.v1.get_default_graph()
        was_scaled = graph in self._scaled or bool(self._unapplied)
        was_unscaled = bool(self._unscaled)
        self._unapplied.discard(graph)
        self._unscaled.discard(graph)
        return was_scaled, was_unscaled
