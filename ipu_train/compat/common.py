"""What both Keras generations need, and TensorFlow offers no public API for."""

from __future__ import annotations

import contextlib
import traceback
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

import keras as _keras_package
import tensorflow as tf
from tensorflow.python.framework import ops

KERAS_3 = not _keras_package.__version__.startswith("2.")

# Keras 2.6 publishes its API only under `tf.keras`.
if KERAS_3:
    import keras
else:
    from tensorflow import keras

if keras.backend.backend() != "tensorflow":
    raise ImportError("ipu_train needs Keras's TensorFlow backend: set KERAS_BACKEND=tensorflow.")

# Keras's functions that compile a loaded model, and what they call it.
_LOADERS = {"compile_from_config": "self", "load_model_from_hdf5": "model", "load": "model"}


@contextlib.contextmanager
def releasing_gradients() -> Iterator[None]:
    """Afterwards, no gradient can be taken of the graphs that were traced meanwhile.

    TensorFlow keeps each traced `custom_gradient` for ever, and with it the graph and its weights.
    """
    registry = ops._gradient_registry._registry
    before = set(registry)
    try:
        yield
    finally:
        for name in set(registry) - before:
            if name.startswith("CustomGradient-"):
                del registry[name]


def all_layers(model: keras.layers.Layer) -> list[keras.layers.Layer]:
    """The layer itself and every layer inside it, at any depth, once each."""
    return list(model._flatten_layers())


def sublayers(layer: keras.layers.Layer) -> list[keras.layers.Layer]:
    """The layers directly inside it."""
    return list(layer._flatten_layers(include_self=False, recursive=False))


def is_keras_own(kind: type) -> bool:
    return kind.__module__.startswith(("keras.", "tensorflow."))


def become(layer: keras.layers.Layer, replacement: keras.layers.Layer) -> None:
    """Turns `layer` into `replacement` wherever it is referred to, in a graph or in any code."""
    for name in ("_inbound_nodes", "_outbound_nodes"):
        stored = next(key for key in (f"{name}_value", name) if key in vars(layer))
        vars(replacement)[stored] = vars(layer)[stored]
    object.__setattr__(layer, "__class__", type(replacement))
    object.__setattr__(layer, "__dict__", vars(replacement))


@contextlib.contextmanager
def replacing_outputs(callback: Callable[[str, Sequence[tf.Tensor]], Any]) -> Iterator[None]:
    """Shows `callback` the type and outputs of each op traced. It may return other outputs."""
    from tensorflow.python.framework import op_callbacks

    def on_op(
        kind: str, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> Any:
        return None if graph is None else callback(kind, outputs)

    op_callbacks.add_op_callback(on_op)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(on_op)


def current_graph() -> tf.Graph | None:
    """The graph being traced, or None in eager mode."""
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def in_loop_body(graph: tf.Graph | None) -> bool:
    return type(graph).__name__ == "WhileBodyFuncGraph"


def in_recomputation() -> bool:
    """Whether the backward pass of a `tf.recompute_grad` segment is on the call stack."""
    frames = traceback.walk_stack(None)
    return any(frame.f_code.co_name == "inner_recompute_grad" for frame, _ in frames)


def is_tape_recording() -> bool:
    from tensorflow.python import pywrap_tfe

    return not pywrap_tfe.TFE_Py_TapeSetIsEmpty()


def is_exporting() -> bool:
    """Whether a SavedModel is being traced, which may capture no variable but the model's."""
    from tensorflow.python.saved_model import save_context

    return bool(save_context.in_save_context())


def forget_traces(layer: keras.layers.Layer) -> None:
    """Makes each of its methods that is a `tf.function` trace its code afresh."""
    for kind in type(layer).__mro__:
        for method in vars(kind).values():
            if isinstance(method, tf.__internal__.function.Function):
                method._descriptor_cache.pop(layer, None)


def model_being_loaded() -> keras.Model | None:
    """The model whose optimizer Keras is restoring, which it does not tell the optimizer."""
    for frame, _ in traceback.walk_stack(None):
        model = frame.f_locals.get(_LOADERS.get(frame.f_code.co_name, ""))
        if isinstance(model, keras.Model):
            return model
    return None


def replica_variable(name: str, shape: Any, dtype: tf.DType, value: float = 0) -> tf.Variable:
    """One that each replica changes by itself. No layer tracks it, so no file holds it."""
    with tf.init_scope():
        return tf.Variable(
            tf.constant(value, dtype, shape),
            trainable=False,
            name=name,
            synchronization=tf.VariableSynchronization.ON_READ,
            aggregation=tf.VariableAggregation.SUM,
        )


def copies_of(variable: tf.Variable) -> Sequence[tf.Variable]:
    """The one on each replica."""
    return getattr(variable, "values", (variable,))


class Node(NamedTuple):
    """One call of a layer, or of a bare operation, on symbolic tensors."""

    operation: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    inputs: Sequence[Any]
    outputs: Sequence[Any]


def nodes_in_order(model: keras.Model, operations: Sequence[Any]) -> list[Any]:
    """Keras's own nodes of a functional model, each after those that it reads."""
    rank = {id(operation): index for index, operation in enumerate(operations)}
    return [
        node
        for _, nodes in sorted(model._nodes_by_depth.items(), reverse=True)
        for node in sorted(
            (node for node in nodes if not node.is_input),
            key=lambda x: rank[id(x.operation if KERAS_3 else x.layer)],
        )
    ]


def sum_over_replicas(values: list[tf.Tensor]) -> list[tf.Tensor]:
    """An all-reduce, from a replica's context."""
    replica = tf.distribute.get_replica_context()
    strategy = replica.strategy
    if not isinstance(strategy, tf.distribute.MirroredStrategy) or not all(
        "CPU" in device for device in strategy.extended.worker_devices
    ):
        return replica.all_reduce("sum", values)

    # CPUs share memory, so they need no collectives, whose keys clash in TensorFlow 2.22 as soon
    # as a process makes a second MirroredStrategy.
    def add(strategy: tf.distribute.Strategy, *spread: Any) -> list[tf.Tensor]:
        copies = map(strategy.experimental_local_results, spread)
        return [tf.add_n(list(x) * (strategy.num_replicas_in_sync // len(x))) for x in copies]

    return replica.merge_call(add, args=tuple(values))


def unique_id(variable: tf.Variable) -> str:
    """One key for a variable and for each replica's copy of it."""
    holder = getattr(variable, "handle", None) if not hasattr(variable, "values") else None
    for source in (variable, holder):
        container = getattr(source, "_distributed_container", None)
        if container is not None:
            return str(container()._unique_id)
    return str(variable._unique_id)


class _Hidden:
    """Makes an inherited attribute look absent."""

    def __get__(self, instance: object, owner: type) -> Any:
        raise AttributeError


def inert_loss_scale_optimizer() -> type:
    """A subclass of `LossScaleOptimizer` that behaves as the plain base optimizer.

    Under `mixed_float16`, `compile` wraps any optimizer that is not a `LossScaleOptimizer`
    already. That wrapper drops micro-batches (Keras 3) or unscales the moments (Keras 2.6).
    """
    scaler, plain = keras.mixed_precision.LossScaleOptimizer, keras.optimizers.Optimizer
    inherited = {name: value for cls in plain.__mro__[::-1] for name, value in vars(cls).items()}
    overrides = {}
    for cls in set(scaler.__mro__) - set(plain.__mro__):
        for name in vars(cls):
            if name not in ("__dict__", "__weakref__") and "_api_" not in name:
                overrides[name] = inherited.get(name, _Hidden())
    # The SDK's check of an optimizer follows this attribute of every LossScaleOptimizer.
    return type("InertLossScaleOptimizer", (scaler,), {**overrides, "_optimizer": None})


TWO_LOSS_SCALES = (
    "This optimizer scales the loss itself, so {other} would be a second owner of the scale. "
    "Remove it, and choose the scale with loss_scaling= or add_loss_scaling_to_optimizer."
)
