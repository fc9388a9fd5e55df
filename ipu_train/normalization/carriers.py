"""Hands a layer's moments to the optimizer, as the gradients of its moving statistics."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import Callable, NoReturn, Sequence, TypeVar

from ipu_train.batch_config import BatchConfig
from ipu_train.compat import (
    GradientPairs,
    Variable,
    all_layers,
    backend,
    current_graph,
    in_loop_body,
    is_ipu_strategy,
    keras,
)
from ipu_train.lazy import tf
from ipu_train.normalization import pooling
from ipu_train.normalization.pooling import Moments, Pool, Shifted, Statistics
from ipu_train.normalization.recording import recorder_of

# Keeps a real second moment above zero, so that zeros can mean "this layer did not run".
_PRESENT = 1e-30
_ARITHMETIC = ("Add", "AddN", "AddV2", "Sub", "Mul", "RealDiv")
T = TypeVar("T")


class Carrier(keras.constraints.Constraint):
    """Tags a moving statistic with its layer.

    Our optimizers take carriers aside. Any other treats them as weights and so calls their
    constraint, which is why the tag is one.
    """

    def __init__(self, layer: keras.layers.Layer, is_mean: bool) -> None:
        self.layer = layer
        self.is_mean = is_mean

    def __call__(self, variable: Variable) -> NoReturn:
        raise self.missing_wrapper()

    def missing_wrapper(self) -> ValueError:
        return ValueError(
            f"Layer {self.layer.name!r} leaves its moving statistics to the optimizer, and this "
            "one would train them as weights. Use ipu_train.prepare(model, optimizer, "
            "batch_config), wrap_optimizer or add_bn_moving_vars_updates_to_optimizer."
        )


def carrier_of(variable: Variable) -> Carrier | None:
    constraint = getattr(variable, "constraint", None)
    return constraint if isinstance(constraint, Carrier) else None


def carries_moments(layer: keras.layers.Layer) -> bool:
    return hasattr(layer, "defer_moments")


@dataclass
class CarriedMoments:
    """A `MomentSource` for one micro-batch. Its pools are sums about the moving mean."""

    layer: keras.layers.Layer
    #: The gradients of the two statistics.
    gradients: Statistics
    batch: BatchConfig
    #: How many micro-batches were averaged into the gradients before they got here.
    averaged: int

    def take(self) -> Shifted:
        if is_ipu_strategy():
            self._refuse_if_changed(self.gradients.variance)
        count = self.layer.micro_batch_count(self.batch.micro_batch_size)
        first, second = map(backend.widened, self.gradients)
        carried = _to_sums(Shifted(first, second, count))
        buffer = self.layer.moments_buffer()
        if buffer is None:
            return carried
        with tf.control_dependencies(list(carried)):  # Those come after the buffer is written.
            sums = buffer.read_value()
        buffer.assign(tf.zeros_like(sums))
        first, second, counts = tf.unstack(sums / self.averaged)
        noted = Shifted(first, second, tf.reduce_max(counts))
        # A function that was traced before the buffer was opened still sends gradients.
        return Shifted(*(tf.where(noted.count == 0, *pair) for pair in zip(carried, noted)))

    def merge(self, first: Pool, second: Pool) -> Shifted:
        return Shifted(*(a + b for a, b in zip(first, second)))

    def commit(self, statistics: Statistics, pool: Pool, momentum: float) -> Statistics:
        pooled = pooling.from_sums(Shifted(*pool), statistics.mean)
        pooled = pooled._replace(count=pooled.count * self.averaged)
        return pooling.moved(self.layer, statistics, pooled, momentum)

    def drop(self, statistics: Statistics, pool: Pool) -> Statistics:
        return statistics

    def _refuse_if_changed(self, gradient: tf.Tensor) -> None:
        """Refuses an altered gradient by reading the graph, as an IPU drops assertions."""
        if tf.executing_eagerly():
            return
        last = _producer(gradient)
        is_autodiff = last.type == "AddN" and all(
            _producer(x).type == "StopGradient" for x in last.inputs
        )
        # Over several micro-batches, a step may have taken the mean itself.
        is_alone = self.batch.num_micro_batches_per_weight_update == 1
        if "clip_by" in last.name or (is_alone and last.type in _ARITHMETIC and not is_autodiff):
            raise ValueError(
                f"This step clips, scales or adds to the gradients of layer {self.layer.name!r}, "
                "but on an IPU those of its moving statistics are its moments. Hand them over "
                "unchanged, and clip through the optimizer's arguments, such as clipnorm."
            )


def moments_among(pairs: GradientPairs, batch: BatchConfig, averaged: int) -> list[CarriedMoments]:
    """Returns a source for each layer whose statistics have gradients among these."""
    found: dict[keras.layers.Layer, dict[bool, tf.Tensor]] = {}
    for gradient, variable in pairs:
        carrier = carrier_of(variable)
        if carrier and gradient is not None and not recorder_of(carrier.layer):
            found.setdefault(carrier.layer, {})[carrier.is_mean] = gradient
    for layer, own in found.items():
        if len(own) != 2:
            raise ValueError(f"Pass both moving statistics of layer {layer.name!r}, or neither.")
    return [
        CarriedMoments(layer, Statistics(own[True], own[False]), batch, averaged)
        for layer, own in found.items()
    ]


def open_moments_buffers(model: keras.layers.Layer) -> None:
    for layer in filter(carries_moments, all_layers(model)):
        layer.open_moments_buffer()


def send_to_buffer(
    outputs: tf.Tensor, moments: Moments, buffer: tf.Variable, *carriers: tf.Tensor
) -> tf.Tensor:
    """Returns `outputs`, whose backward pass adds the moments to `buffer`, out of a step's reach.

    The carriers' own gradients are zeros, which add nothing to a norm.
    """
    first, second, count = _to_sums(_shift(moments, carriers[0]))
    sums = tf.stop_gradient(tf.stack([first, second, tf.ones_like(first) * count]))
    # The gradient of a conditional or a loop can use only what its forward pass has captured.
    handle = tf.convert_to_tensor(buffer.handle)

    def write(gradient: tf.Tensor) -> list[tf.Tensor]:
        added = tf.raw_ops.AssignAddVariableOp(resource=handle, value=gradient)
        with tf.control_dependencies([added]):
            counts = tf.raw_ops.ReadVariableOp(resource=handle, dtype=sums.dtype)[2]
        # Constant zeros would be folded away, and with them the order of this write and `take`.
        return [tf.reshape(tf.minimum(counts, 0), x.shape) for x in carriers]

    port = _with_gradient(lambda *_: tf.zeros(sums.shape, sums.dtype), write, *carriers)
    return _with_gradient(lambda x, _: x, lambda upstream: [upstream, sums], outputs, port)


@dataclass
class _Call:
    graph: tf.Graph | None
    link: Sequence[tf.Tensor] = ()
    followed: bool = False


class MomentChannel(threading.local):
    """Sends one layer's moments into the backward pass. Each replica's thread has its own state.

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

    def __reduce__(self) -> tuple[object, ...]:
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
        call = _Call(current_graph())
        previous = self._last_call
        previous_link: Sequence[tf.Tensor] = ()
        if previous is not None and previous.graph is call.graph:
            previous.followed = True
            previous_link = previous.link
        shifted = Shifted(*map(tf.stop_gradient, _shift(moments, moving_mean)))

        def pool(*gradients: tf.Tensor) -> list[tf.Tensor]:
            own = Shifted(*gradients[:3])
            later = Shifted(*gradients[3:])
            change, pooled = _merge(own, later) if call.followed else (own[:2], own)
            self._last_count = (current_graph(), pooled.count)
            # The SDK's mean takes apart a gradient that ends in a sum, even behind an identity.
            first, second = map(tf.stop_gradient, change)
            return [first, second, *(pooled if previous_link else ())]

        def report(upstream: tf.Tensor) -> list[tf.Tensor]:
            self._note_backward(call)
            return [upstream, *shifted]

        def dummies(*_: tf.Tensor) -> list[tf.Tensor]:
            return [tf.zeros(x.shape, x.dtype) for x in (*shifted, *shifted)]

        ports = _with_gradient(dummies, pool, moving_mean, moving_variance, *previous_link)
        call.link = ports[3:]
        self._last_call = call
        return _with_gradient(lambda x, *_: x, report, outputs, *ports[:3])

    def last_count(self) -> tf.Tensor | None:
        """Returns how many values the latest gradients describe, if that tensor is in reach."""
        if self._last_count is None or self._last_count[0] is not current_graph():
            return None
        return self._last_count[1]

    def _note_forward(self) -> None:
        if backend.is_recomputing():
            if self._in_backward_pass and self._calls_in_forward_pass > 1:
                raise self._cannot_pool("in more than one tf.recompute_grad segment")
            return
        if self._in_backward_pass:
            self._in_backward_pass = []
            self._calls_in_forward_pass = 0
        self._calls_in_forward_pass += 1

    def _note_backward(self, call: _Call) -> None:
        if in_loop_body(call.graph) and call.graph is not current_graph():
            raise self._cannot_pool("in a graph loop")
        recomputed = backend.is_recomputing()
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


def _shift(moments: Moments, moving_mean: tf.Tensor) -> Shifted:
    """Returns the moments about the moving mean, which unlike variances pool by averaging."""
    first = moments.mean - moving_mean
    second = moments.variance + tf.square(first) + _PRESENT
    if not tf.get_static_value(moments.count):
        # A replica's share of a short last batch may be empty.
        first, second = (tf.where(moments.count > 0, x, tf.zeros_like(x)) for x in (first, second))
    return Shifted(first, second, moments.count)


def _to_sums(shifted: Shifted) -> Shifted:
    """Weights the moments by their count, so that micro-batches and replicas simply add."""
    count = tf.cast(shifted.count, shifted.first.dtype)
    count = tf.where(tf.reduce_any(tf.not_equal(shifted.second, 0)), count, tf.zeros_like(count))
    return Shifted(shifted.first * count, shifted.second * count, count)


def _producer(tensor: tf.Tensor) -> tf.Operation:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor.op


def _merge(own: Shifted, later: Shifted) -> tuple[Sequence[tf.Tensor], Shifted]:
    """Returns what `own` changes in the weighted mean of the later calls, and the new mean."""
    count = own.count + later.count
    share = tf.math.divide_no_nan(own.count, count)
    first = share * (own.first - later.first)
    second = share * (own.second - later.second)
    return (first, second), Shifted(later.first + first, later.second + second, count)


def _with_gradient(
    forward: Callable[..., T], backward: Callable[..., list[tf.Tensor]], *inputs: tf.Tensor
) -> T:
    return tf.custom_gradient(lambda *args: (forward(*args), backward))(*inputs)


def _encloses(outer: tf.Graph | None, inner: tf.Graph | None) -> bool:
    while outer is not None and inner is not None:
        inner = getattr(inner, "outer_graph", None)
        if inner is outer:
            return True
    return False
