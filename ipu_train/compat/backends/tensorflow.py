"""TensorFlow, under either generation of Keras."""

from __future__ import annotations

import contextlib
import traceback
import types
from typing import Callable, ContextManager, Iterator, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.saved_model import save_context

from ipu_train.batch_config import BatchConfig
from ipu_train.compat.backends.base import Array, Backend, Variable
from ipu_train.compat.common import KERAS_3, copies_of, keras
from ipu_train.compat.poplar import is_ipu_strategy

_NAMED_AS_IN_KERAS = (
    "broadcast_to cast cond convert_to_tensor maximum ones ones_like reshape shape square stack "
    "stop_gradient unstack where zeros zeros_like"
)


class TensorFlow(Backend):
    # Keras 2.6 has no `keras.ops`. With these, both generations make the same graph.
    ops = types.SimpleNamespace(
        **{name: getattr(tf, name) for name in _NAMED_AS_IN_KERAS.split()},
        all=tf.reduce_all,
        any=tf.reduce_any,
        clip=tf.clip_by_value,
        convert_to_numpy=np.asarray,
        copy=tf.identity,
        divide_no_nan=tf.math.divide_no_nan,
        isfinite=tf.math.is_finite,
        sum=tf.reduce_sum,
    )
    widest_float = "float64"
    widest_integer = "int64"
    read = staticmethod(tf.convert_to_tensor)
    untraced = staticmethod(tf.autograph.experimental.do_not_convert)
    current_trace = staticmethod(tf.compat.v1.get_default_graph)
    outside_trace = staticmethod(tf.init_scope)
    has_strategy = staticmethod(tf.distribute.has_strategy)
    is_exporting = staticmethod(save_context.in_save_context)

    def variable(self, weight: Variable) -> tf.Variable:
        return weight.value if KERAS_3 and isinstance(weight, keras.Variable) else weight

    def key(self, weight: Variable) -> str:
        variable = self.variable(weight)
        holder = getattr(variable, "handle", None) if not hasattr(variable, "values") else None
        for source in (variable, holder):
            container = getattr(source, "_distributed_container", None)
            if container is not None:
                return str(container()._unique_id)
        return str(variable._unique_id)

    def hidden_variable(
        self, layer: keras.layers.Layer, name: str, shape: Sequence[int], dtype: str, value: float
    ) -> tf.Variable:
        with tf.init_scope():
            return tf.Variable(
                tf.constant(value, dtype, shape),
                trainable=False,
                name=name,
                synchronization=tf.VariableSynchronization.ON_READ,
                aggregation=tf.VariableAggregation.SUM,
            )

    def size(self, values: Array) -> Array:
        return tf.size(values, tf.int64)

    def length(self, value: Array) -> Array | None:
        if isinstance(value, tf.RaggedTensor):
            return value.nrows()
        is_array = tf.is_tensor(value) or hasattr(value, "ndim")
        return tf.shape(value)[0] if is_array and tf.TensorShape(value.shape).rank != 0 else None

    def widened(self, gradient: Array, keep_sparse: bool = False) -> Array:
        if isinstance(gradient, tf.IndexedSlices) and keep_sparse:
            return _with_values(gradient, self.widened(gradient.values))
        gradient = tf.convert_to_tensor(gradient)
        return gradient if gradient.dtype == tf.float64 else tf.cast(gradient, tf.float32)

    def scaled(self, gradient: Array, factor: Array | float) -> Array:
        if isinstance(gradient, tf.IndexedSlices):
            return _with_values(gradient, self.scaled(gradient.values, factor))
        return gradient * tf.cast(factor, gradient.dtype)

    def weighted(self, gradient: Array, weight: Array) -> Array:
        return tf.math.multiply_no_nan(gradient, tf.cast(weight, gradient.dtype))

    def all_finite(self, values: Sequence[Array]) -> tf.Tensor:
        return super().all_finite([getattr(x, "values", x) for x in values])

    def gradients_of_sum(
        self, terms: Callable[[], Sequence[Array]], weights: Sequence[Variable]
    ) -> Sequence[Array | None]:
        with tf.GradientTape() as tape:
            values = list(terms())
        return tape.gradient(values, [copies_of(self.variable(weight))[0] for weight in weights])

    def is_known(self, value: Array) -> bool:
        return bool(tf.executing_eagerly())

    def run_if(
        self, condition: Array, action: Callable[[], None], written: Sequence[Variable]
    ) -> None:
        if not is_ipu_strategy():
            tf.cond(condition, action, lambda: None)
            return
        # Poplar copies every input and output of a conditional, which for the weights and their
        # state can take half a chip. A selection is elementwise, like the update itself.
        before = [tf.identity(variable) for variable in written]
        action()
        for variable, old in zip(written, before):
            variable.assign(tf.where(condition, variable, old))

    def require(self, condition: Array, message: str) -> None:
        if not is_ipu_strategy():
            tf.debugging.Assert(condition, [message])

    @contextlib.contextmanager
    def running_eagerly(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
            tf.config.run_functions_eagerly(True)
            yield

    def is_differentiating(self) -> bool:
        return not pywrap_tfe.TFE_Py_TapeSetIsEmpty()

    def is_recomputing(self) -> bool:
        # `tf.recompute_grad` leaves no mark of its second run, other than its frame on the stack.
        frames = traceback.walk_stack(None)
        return any(frame.f_code.co_name == "inner_recompute_grad" for frame, _ in frames)

    def replicas_in_sync(self) -> int:
        return int(tf.distribute.get_strategy().num_replicas_in_sync)

    def check_replicas(self, batch: BatchConfig) -> None:
        replicas = self.replicas_in_sync()
        # IPUStrategy does not know its replicas.
        if batch.num_replicas != replicas and not (is_ipu_strategy() and replicas == 1):
            raise ValueError(
                f"The BatchConfig has num_replicas={batch.num_replicas}, but the "
                f"strategy runs {replicas}. Pass num_replicas=strategy.num_replicas_in_sync, and "
                "keep the global batch through gradient_accumulation_count."
            )

    def sum_over_replicas(self, values: list[tf.Tensor]) -> list[tf.Tensor]:
        """Returns each value's sum over the replicas. It needs a replica's context."""
        replica = _replica()
        strategy = replica.strategy
        if not isinstance(strategy, tf.distribute.MirroredStrategy) or not all(
            "CPU" in device for device in strategy.extended.worker_devices
        ):
            return replica.all_reduce("sum", values)

        # CPUs share memory, so they need no collectives, whose keys clash in TensorFlow 2.22 as
        # soon as a process makes a second MirroredStrategy.
        def add(strategy: tf.distribute.Strategy, *spread: object) -> list[tf.Tensor]:
            copies = map(strategy.experimental_local_results, spread)
            return [tf.add_n(list(x) * (strategy.num_replicas_in_sync // len(x))) for x in copies]

        return replica.merge_call(add, args=tuple(values))

    def scope_of(self, variable: tf.Variable) -> ContextManager[object]:
        strategy = getattr(variable, "distribute_strategy", None)
        return strategy.scope() if strategy else contextlib.nullcontext()

    def once_for_all_replicas(self, action: Callable[..., object], *values: object) -> tf.Operation:
        def merged(strategy: tf.distribute.Strategy, *spread: object) -> tf.Operation:
            def first_copy(x: object) -> tf.Tensor | float:
                return x if isinstance(x, float) else strategy.experimental_local_results(x)[0]

            action(*tf.nest.map_structure(first_copy, spread))
            return tf.no_op()

        return _replica().merge_call(merged, args=values)

    def on_each_replica(self, action: Callable[[], None]) -> None:
        tf.distribute.get_strategy().extended.call_for_each_replica(action)


def _replica() -> tf.distribute.ReplicaContext:
    replica = tf.distribute.get_replica_context()
    if replica is None:
        raise RuntimeError("Apply gradients inside strategy.run, not in a cross-replica context.")
    return replica


def _with_values(gradient: tf.IndexedSlices, values: tf.Tensor) -> tf.IndexedSlices:
    return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
