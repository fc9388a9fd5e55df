"""Keras 2.6's side of the seam."""

from __future__ import annotations

import contextlib
import weakref
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence

import tensorflow as tf

from ipu_train.compat.backends import backend
from ipu_train.compat.common import (
    Node,
    all_layers,
    copies_of,
    keras,
    nodes_in_order,
)

MODEL_FILE = "model.h5"
READABLE_MODEL_SUFFIXES = (".h5",)
TRAINS_IN_BFLOAT16 = False
# That of `SyncBatchNormalization` too.
BATCH_NORM_BASE = keras.layers.BatchNormalization.__base__
STOCK_BATCH_NORM_READS_MASKS = False
STOCK_GROUP_NORM = None
DEPTHWISE_KERNEL = "depthwise_kernel"
EINSUM_DENSE = keras.layers.experimental.EinsumDense
KEEP_FLOAT32 = {"experimental_autocast": False}
FUSED_DTYPES = ("float32", "float16")
tf_variable, variable_key = backend.variable, backend.key


def stock_variance_is_unbiased(rank: int, axes: Sequence[int], fused: bool | None) -> bool:
    """The stock layer applies Bessel's correction exactly where it takes the fused kernel."""
    return fused is not False and rank in (4, 5) and list(axes) in ([1], [rank - 1])


def fused_batch_norm_is_stable() -> bool:
    return True  # As the stock layer; the IPU's distributed batch norm needs this kernel.


def resolve_training(training: Any) -> Any:
    return keras.backend.learning_phase() if training is None else training


def calls_leave_no_trace() -> bool:
    """Whether layers are being called for export."""
    return backend.is_exporting()


def set_constraint(variable: Any, constraint: keras.constraints.Constraint) -> None:
    for copy in copies_of(variable):
        copy._constraint = constraint


def loss_divisor(loss: Any, y: Any, y_pred: Any, sample_weight: Any) -> tf.Tensor | None:
    """This generation's losses divide by all their values, whatever the masks and weights."""
    return None


def disable_autotuning(options: tf.data.Options) -> None:
    options.experimental_optimization.autotune = False


def parse_trace(trace: bytes) -> Any:
    """The profiler's file, as an XSpace message."""
    from tensorflow.core.profiler.protobuf import xplane_pb2

    return xplane_pb2.XSpace.FromString(trace)


def stored_value(weight: Any) -> Any:
    """A weight in its own dtype, even while a layer's call casts it."""
    return getattr(weight, "_variable", weight)


def variable_path(variable: Any) -> str:
    """Such as `conv1/kernel`."""
    return str(variable.name).partition(":")[0]


def add_counter(layer: keras.layers.Layer, name: str) -> Any:
    """A weight that every replica advances alike."""
    aggregation = tf.VariableAggregation.ONLY_FIRST_REPLICA
    return layer.add_weight(name, (), tf.int64, "zeros", trainable=False, aggregation=aggregation)


def is_graph_model(layer: keras.layers.Layer) -> bool:
    """Whether it is a functional or Sequential model, which can be rebuilt layer by layer."""
    return isinstance(layer, keras.Sequential) or getattr(layer, "_is_graph_network", False)


def clone_graph(model: keras.Model, copy_layer: Callable[[Any], Any]) -> keras.Model:
    """An uncompiled model of the same graph, in the layers that `copy_layer` gives."""
    return keras.models.clone_model(model, clone_function=copy_layer)


def is_plain_graph_model(layer: Any) -> bool:
    """Whether calling it does nothing but run its `graph_nodes`."""
    from keras.engine.base_layer import AddLoss, AddMetric
    from keras.engine.functional import Functional

    return (
        getattr(layer, "_is_graph_network", False)
        and type(layer).call in (Functional.call, keras.Sequential.call)
        and not (layer._callable_losses or layer.activity_regularizer)
        and not any(isinstance(x, (AddLoss, AddMetric)) for x in layer.layers)
    )


def is_symbolic(value: Any) -> bool:
    return type(value).__name__ == "KerasTensor"


def takes_training(operation: Any) -> bool:
    return bool(operation._expects_training_arg)


def confine_training_mode(layer: keras.layers.Layer) -> None:
    """In this generation, a call's `training` already ends with that call."""


def operations_of(model: keras.Model) -> list[Any]:
    """The layers of a model at any depth. This generation's bare operations are layers too."""
    return all_layers(model)


def logarithm(symbol: Any) -> Any:
    return tf.math.log(symbol)


def rename(layer: keras.layers.Layer, name: str) -> None:
    layer._name = name


def freeze_own_weights(layer: keras.layers.Layer) -> None:
    """Leaves the layers inside it as they are."""
    layer._non_trainable_weights.extend(layer._trainable_weights)
    del layer._trainable_weights[:]


@contextlib.contextmanager
def building_afresh(seed: int | None) -> Iterator[None]:
    """Unnamed layers are numbered as in a new process, and initializers follow `seed`."""
    from keras import backend as names

    saved = names.PER_GRAPH_OBJECT_NAME_UIDS, names.OBSERVED_NAMES
    names.PER_GRAPH_OBJECT_NAME_UIDS, names.OBSERVED_NAMES = weakref.WeakKeyDictionary(), set()
    if seed is not None:
        tf.random.set_seed(seed)
    try:
        yield
    finally:
        names.PER_GRAPH_OBJECT_NAME_UIDS, names.OBSERVED_NAMES = saved


@contextlib.contextmanager
def drawing_seeds_from(model: keras.Model, next_seed: Callable[[], tf.Tensor]) -> Iterator[None]:
    """This generation's random layers have no seed generators. They use TensorFlow's ops."""
    yield


def graph_nodes(model: keras.Model) -> list[Node]:
    return [
        Node(x.layer, x.call_args, x.call_kwargs, x.keras_inputs, tf.nest.flatten(x.outputs))
        for x in nodes_in_order(model, model.layers)
    ]


def avoid_fused_batch_norm(layer: keras.layers.LayerNormalization) -> None:
    """The layer otherwise borrows the kernel of a batch norm in training mode."""
    layer._fused = False


def build_like(copy: keras.layers.Layer, original: keras.layers.Layer) -> None:
    copy.build(original._build_input_shape)


def set_own_trainable(layer: keras.layers.Layer, trainable: bool) -> None:
    """Sets the flag without passing it down to the layers inside."""
    layer._trainable = trainable


def copy_trainable_flag(source: Any, target: Any) -> None:
    """This generation cannot freeze a variable once it is made."""


@contextlib.contextmanager
def listed_as_not_trainable(layer: keras.layers.Layer, weights: Sequence[Any]) -> Iterator[None]:
    lists = {x: vars(layer)[x] for x in ("_trainable_weights", "_non_trainable_weights")}
    vars(layer).update(
        _trainable_weights=[x for x in layer._trainable_weights if id(x) not in map(id, weights)],
        _non_trainable_weights=[*layer._non_trainable_weights, *weights],
    )
    try:
        yield
    finally:
        vars(layer).update(lists)


def saves_older_h5(path: str, arguments: dict[str, Any]) -> bool:
    """Whether `save_weights` writes the format that goes by the order of the weights."""
    by_suffix = "h5" if path.endswith((".h5", ".hdf5", ".keras")) else "tf"
    return (arguments.get("save_format") or by_suffix) in ("h5", "hdf5", "keras")


def save_model(model: keras.Model, path: Path) -> None:
    model.compile()  # Or Keras warns that there are no metrics to save.
    model.save(str(path), include_optimizer=False)
