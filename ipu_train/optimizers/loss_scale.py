"""Scaling the loss, and telling whether a step has done so."""

from __future__ import annotations

import functools
import math
import numbers
import threading
import warnings
import weakref
from typing import Callable, Union

from ipu_train.compat import Array, Variable, backend, is_ipu_strategy, keras, ops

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


def scaled(loss: Array, setting: LossScaleSetting, variable: Variable) -> Array:
    """Returns the loss, in at least float32, times the scale that `variable` holds."""
    # Outside a scope, a step that JAX compiles would keep the value that it was traced with.
    is_stale = backend.is_stateless and not (
        backend.is_differentiating() and backend.is_in_reach(variable)
    )
    if is_stale and setting == DYNAMIC:
        raise ValueError(
            "On JAX, a dynamic loss scale is a part of the step's state. Call scale_loss within "
            "keras.StatelessScope(zip(optimizer.variables, optimizer_variables))."
        )
    scale = initial_scale(setting) if is_stale else backend.read(variable)
    # The gradient of a pipeline stage can capture no variable.
    scale_in_force.note(scale if is_ipu_strategy() else variable)
    loss = backend.widened(loss)
    return loss * ops.cast(scale, loss.dtype)


class _ScaleInForce(threading.local):
    """The scale of the loss being differentiated, for a layer that adds to its gradients.

    Such a layer forgets it in the forward pass, which comes before the loss is scaled.
    """

    _scale: Array = None

    def note(self, scale: Array) -> None:
        self._scale = scale

    def forget(self) -> None:
        self._scale = None

    def read(self) -> Array:
        return ops.convert_to_tensor(1.0 if self._scale is None else self._scale)


scale_in_force = _ScaleInForce()


@functools.lru_cache(maxsize=None)
def follow_keras_loss_scales() -> None:
    """Has Keras's own optimizers tell `scale_in_force` their scales, and changes no result.

    It has to wrap their classes' methods, since no layer is told which optimizer trains it, and
    `compile` adds a `LossScaleOptimizer` unasked.
    """
    for kind in (keras.mixed_precision.LossScaleOptimizer, keras.optimizers.Optimizer):
        for name in ("scale_loss", "get_scaled_loss"):
            if hasattr(kind, name):
                setattr(kind, name, _noting_scale(getattr(kind, name)))


def _noting_scale(scale_loss: Callable[[object, Array], Array]) -> Callable[[object, Array], Array]:
    @functools.wraps(scale_loss)
    def noting(self: object, loss: Array) -> Array:
        if callable(loss):  # Its forward pass is still to come.
            return lambda: noting(self, loss())
        result = scale_loss(self, loss)
        if result is not loss:
            scale_in_force.note(scale_loss(self, ops.convert_to_tensor(1.0)))
        return result

    del noting.__wrapped__  # Given the method as an argument, `tf.function` would unwrap it.
    return noting


class ScaledLossTracker:
    """Tells whether the gradients being applied come from a scaled loss.

    They do if the loss was scaled in the same graph (eager mode counts as one), or in a graph that
    has left its gradients for another to apply. So a hand-written step that never scales is told
    apart even from a `fit` that used the same optimizer before.
    """

    def __init__(self, setting: LossScaleSetting) -> None:
        self._is_on = setting is not None
        #: The answer for the latest gradients.
        self.latest = self._is_on
        self._scaled: weakref.WeakSet[object] = weakref.WeakSet()
        self._unapplied: weakref.WeakSet[object] = weakref.WeakSet()
        self._unscaled: weakref.WeakSet[object] = weakref.WeakSet()

    def note_scaling(self) -> None:
        self._scaled.add(backend.current_trace())
        self._unapplied.add(backend.current_trace())

    def note_unscaling(self) -> None:
        self._unscaled.add(backend.current_trace())

    def note_end_of_fit(self) -> None:
        self._scaled.discard(backend.current_trace())

    def note_applying(self) -> bool:
        """Notes an update, and returns whether its gradients still have to be unscaled."""
        graph = backend.current_trace()
        was_scaled = graph in self._scaled or bool(self._unapplied)
        if self._is_on and not was_scaled:
            warnings.warn(
                "This step does not call optimizer.scale_loss(loss), so it trains without loss "
                "scaling. Take the gradients of the scaled loss; the optimizer unscales them.",
                stacklevel=2,
            )
        self.latest = was_scaled and not self._unscaled
        self._unapplied.discard(graph)
        self._unscaled.discard(graph)
        return self.latest
