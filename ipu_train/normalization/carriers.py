"""Hands a layer's moments to the optimizer, as the gradients of its moving statistics."""

from __future__ import annotations

import collections
import threading
from dataclasses import dataclass
from typing import Any, Callable, Sequence

import tensorflow as tf

from ipu_train.compat import current_graph, in_loop_body, in_recomputation, keras
from ipu_train.normalization.pooling import Moments, Shifted, shift
from ipu_train.normalization.repair import Sent, repair

# Bounds the memory of a program that takes gradients and never applies them.
_REMEMBERED_CALLS = 256


class Carrier(keras.constraints.Constraint):
    """Tags a moving statistic with its layer.

    Our optimizers take carriers aside. Any other treats them as weights and so calls their
    constraint, which is why the tag is one.
    """

    def __init__(self, layer: Any, is_mean: bool) -> None:
        self.layer = layer
        self.is_mean = is_mean

    def __call__(self, variable: Any) -> Any:
        raise self.missing_wrapper()

    def missing_wrapper(self) -> ValueError:
        return ValueError(
            f"Layer {self.layer.name!r} leaves its moving statistics to the optimizer, and this "
            "one would train them as weights. Use ipu_train.prepare(model, optimizer, "
            "batch_config), wrap_optimizer or add_bn_moving_vars_updates_to_optimizer."
        )


def carrier_of(variable: Any) -> Carrier | None:
    constraint = getattr(variable, "constraint", None)
    return constraint if isinstance(constraint, Carrier) else None


@dataclass
class _Call:
    graph: tf.Graph | None
    link: Sequence[tf.Tensor] = ()
    followed: bool = False
    reported: Shifted | None = None


class MomentChannel(threading.local):
    """One layer's way into the backward pass. Each replica's thread has its own state.

    Autodiff sums the gradients of a shared layer's calls, where we need their weighted mean. So
    each call is chained to the one before by dummy tensors, whose gradients hand the mean so far
    backwards, and each call adds to the carriers only what it changes in that mean. The tape
    decides which calls count: those that it recorded and that the loss depends on.
    """

    def __init__(self, layer_name: str) -> None:
        self._layer_name = layer_name
        self._last_call: _Call | None = None
        self._last_count: tuple[tf.Graph | None, tf.Tensor] | None = None
        self._calls_in_forward_pass = 0
        self._in_backward_pass: list[tuple[tf.Graph | None, bool]] = []
        self._sent: collections.deque[Sent] = collections.deque(maxlen=_REMEMBERED_CALLS)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._layer_name,)

    def send(
        self,
        outputs: tf.Tensor,
        moments: Moments,
        moving_mean: tf.Tensor,
        moving_variance: tf.Tensor,
    ) -> tf.Tensor:
        """Returns `outputs`, such that differentiating them gives the carriers `moments`."""
        self._note_forward()
        call, earlier = _Call(current_graph()), self._last_call
        earlier_link: Sequence[tf.Tensor] = ()
        if earlier is not None and earlier.graph is call.graph:
            earlier.followed, earlier_link = True, earlier.link
        shifted = Shifted(*map(tf.stop_gradient, shift(moments, moving_mean)))

        def pool(*gradients: tf.Tensor) -> list[tf.Tensor]:
            own, later = Shifted(*gradients[:3]), Shifted(*gradients[3:])
            change, pooled = _merge(own, later) if call.followed else (own[:2], own)
            self._last_count = (current_graph(), pooled.count)
            # The SDK's mean takes apart a gradient that ends in a sum, even behind an identity.
            first, second = map(tf.stop_gradient, change)
            if call.reported is not None:
                self._sent.append(Sent(current_graph(), call.reported, pooled, second))
            return [first, second, *(pooled if earlier_link else ())]

        def report(upstream: tf.Tensor) -> list[tf.Tensor]:
            self._note_backward(call)
            call.reported = shifted
            return [upstream, *shifted]

        def dummies(*_: tf.Tensor) -> list[tf.Tensor]:
            return [tf.zeros(x.shape, x.dtype) for x in (*shifted, *shifted)]

        ports = _with_gradient(dummies, pool, moving_mean, moving_variance, *earlier_link)
        call.link, self._last_call = ports[3:], call
        return _with_gradient(lambda x, *_: x, report, outputs, *ports[:3])

    def last_count(self) -> tf.Tensor | None:
        """How many values the latest gradients describe, if that tensor is in reach."""
        if self._last_count is None or self._last_count[0] is not current_graph():
            return None
        return self._last_count[1]

    def repaired(self, carried: Shifted) -> Shifted:
        """The moments that were sent since the last time, where they are in reach."""
        sent = [x for x in self._sent if x.graph is current_graph()]
        self._sent.clear()
        return repair(carried, sent, self._layer_name) if sent else carried

    def _note_forward(self) -> None:
        if in_recomputation():
            if self._in_backward_pass and self._calls_in_forward_pass > 1:
                raise self._cannot_pool("in more than one tf.recompute_grad segment")
            return
        if self._in_backward_pass:
            self._in_backward_pass, self._calls_in_forward_pass = [], 0
        self._calls_in_forward_pass += 1

    def _note_backward(self, call: _Call) -> None:
        if in_loop_body(call.graph) and call.graph is not current_graph():
            raise self._cannot_pool("in a graph loop")
        recomputed = in_recomputation()
        for graph, was_recomputed in self._in_backward_pass:
            if was_recomputed != recomputed and self._calls_in_forward_pass > 1:
                raise self._cannot_pool("both inside and outside a tf.recompute_grad segment")
            if _encloses(graph, call.graph) or _encloses(call.graph, graph):
                raise self._cannot_pool("both inside and outside a tf.cond or tf.function")
        self._in_backward_pass.append((call.graph, recomputed))

    def _cannot_pool(self, where: str) -> ValueError:
        return ValueError(
            f"Layer {self._layer_name!r} is called {where}, so its calls cannot be pooled. "
            "Give each call its own layer, or call it once on the concatenated inputs."
        )


def send_nothing(outputs: tf.Tensor, *carriers: tf.Tensor) -> tf.Tensor:
    """Gives the carriers gradients of zero, with which a step can compute, unlike with None."""
    zeros = [(x.shape, x.dtype) for x in carriers]
    return _with_gradient(
        lambda x, *_: x, lambda dy: [dy, *(tf.zeros(*x) for x in zeros)], outputs, *carriers
    )


def _merge(own: Shifted, later: Shifted) -> tuple[Sequence[tf.Tensor], Shifted]:
    """What `own` changes in the weighted mean of the later calls, and the new mean."""
    count = own.count + later.count
    share = tf.math.divide_no_nan(own.count, count)
    first, second = share * (own.first - later.first), share * (own.second - later.second)
    return (first, second), Shifted(later.first + first, later.second + second, count)


def _with_gradient(forward: Callable[..., Any], backward: Callable[..., Any], *inputs: Any) -> Any:
    return tf.custom_gradient(lambda *args: (forward(*args), backward))(*inputs)


def _encloses(outer: tf.Graph | None, inner: tf.Graph | None) -> bool:
    while outer is not None and inner is not None:
        inner = getattr(inner, "outer_graph", None)
        if inner is outer:
            return True
    return False
