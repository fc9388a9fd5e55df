"""Keras 3's side of the seam."""

from __future__ import annotations

import collections
import contextlib
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence

from keras.src.backend.common import get_keras_mask, global_state
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.losses.loss import squeeze_or_expand_to_same_rank
from keras.src.models import Functional

from ipu_train.compat import tree
from ipu_train.compat.backends import Array, backend
from ipu_train.compat.common import (
    Node,
    all_layers,
    keras,
    nodes_in_order,
)
from ipu_train.lazy import tf

MODEL_FILE = "model.keras"
READABLE_MODEL_SUFFIXES = (".keras", ".h5")
TRAINS_IN_BFLOAT16 = True
BATCH_NORM_BASE = keras.layers.BatchNormalization
STOCK_BATCH_NORM_READS_MASKS = True
STOCK_GROUP_NORM = keras.layers.GroupNormalization
DEPTHWISE_KERNEL = "kernel"
EINSUM_DENSE = keras.layers.EinsumDense
KEEP_FLOAT32 = {"autocast": False}
FUSED_DTYPES = ("float32", "float16", "bfloat16")
tf_variable, variable_key = backend.variable, backend.key


def stock_variance_is_unbiased(rank: int, axes: Sequence[int], fused: bool | None) -> bool:
    return False


def fused_batch_norm_is_stable() -> bool:
    # XLA expands the fused kernel to E[x^2] - E[x]^2, which cancels when the mean is large.
    from tensorflow import __internal__

    return __internal__.get_enclosing_xla_context() is None


def resolve_training(training: Any) -> Any:
    return training


def calls_leave_no_trace() -> bool:
    """Whether layers are being called for their shapes, for export or with no effect."""
    is_discarded = in_symbolic_scope if backend.is_stateless else in_stateless_scope
    return is_discarded() or backend.is_exporting()


def set_constraint(variable: Any, constraint: keras.constraints.Constraint) -> None:
    variable.constraint = constraint


def loss_divisor(loss: Any, y: Any, y_pred: Any, sample_weight: Any) -> Array | None:
    """What a compiled loss divides by, where that is not in proportion to the examples."""
    ops = keras.ops
    leaves = [tree.flatten(x) for x in (loss, y, y_pred, sample_weight)]
    if any(len(x) != 1 for x in leaves):
        return None
    (loss,), (y,), (y_pred,), (sample_weight,) = leaves
    mask, counted = get_keras_mask(y_pred), None
    if mask is not None:
        counted = ops.cast(mask, "float32")
    ignored = getattr(loss, "_fn_kwargs", {}).get("ignore_class")
    if ignored is not None:
        labelled = ops.cast(ops.not_equal(y, ops.cast(ignored, y.dtype)), "float32")
        labelled = ops.reshape(labelled, ops.shape(y_pred)[:-1])
        counted = labelled if counted is None else counted * labelled
    if sample_weight is not None and getattr(loss, "reduction", "") == "mean_with_sample_weight":
        weights = ops.cast(sample_weight, "float32")
        if counted is not None:
            weights = ops.multiply(*squeeze_or_expand_to_same_rank(weights, counted))
        counted = weights
    return None if counted is None else ops.sum(counted)


def disable_autotuning(options: tf.data.Options) -> None:
    options.autotune.enabled = False


def parse_trace(trace: bytes) -> Any:
    """The profiler's file, as an XSpace message."""
    from tensorflow.tsl.profiler.protobuf import xplane_pb2

    return xplane_pb2.XSpace.FromString(trace)


def stored_value(weight: Any) -> Any:
    """A weight in its own dtype, even while a layer's call casts it."""
    return weight._value if isinstance(weight, keras.Variable) else weight


def variable_path(variable: Any) -> str:
    """Such as `conv1/kernel`."""
    return str(getattr(variable, "path", variable.name)).partition(":")[0]


def add_counter(layer: keras.layers.Layer, name: str) -> Any:
    """A weight that every replica advances alike."""
    return layer.add_weight(
        (), "zeros", "int64", trainable=False, aggregation="only_first_replica", name=name
    )


def is_graph_model(layer: keras.layers.Layer) -> bool:
    """Whether it is a functional or Sequential model, which can be rebuilt layer by layer."""
    return isinstance(layer, keras.Model) and isinstance(layer, (keras.Sequential, keras.Function))


def clone_graph(model: keras.Model, copy_layer: Callable[[Any], Any]) -> keras.Model:
    """An uncompiled model of the same graph, in the layers that `copy_layer` gives."""
    # `clone_model` would compile the clone, with an optimizer that no longer suits it.
    compiled, model.compiled = model.compiled, False
    try:
        return keras.models.clone_model(model, clone_function=copy_layer)
    finally:
        model.compiled = compiled


def is_plain_graph_model(layer: Any) -> bool:
    """Whether calling it does nothing but run its `graph_nodes`."""
    graph = layer._functional if isinstance(layer, keras.Sequential) else layer
    return (
        isinstance(graph, Functional)
        and type(layer).call in (Functional.call, keras.Sequential.call)
        and type(layer).__call__ is Functional.__call__
        and not layer.activity_regularizer
    )


def is_symbolic(value: Any) -> bool:
    return isinstance(value, keras.KerasTensor)


def takes_training(operation: Any) -> bool:
    return getattr(operation, "_call_has_training_arg", False)


def confine_training_mode(layer: keras.layers.Layer) -> None:
    """Keras 3.16 lets one call's `training=False` hold for every layer that runs after it."""
    enter, leave = layer._get_call_context, layer._maybe_reset_call_context

    def note_outer_mode() -> Any:
        context = enter()
        vars(context).setdefault("outer_modes", []).append(context.get_value("training"))
        return context

    def restore_outer_mode() -> None:
        context = enter()
        context.set_value("training", context.outer_modes.pop())
        leave()

    vars(layer).update(
        _get_call_context=note_outer_mode, _maybe_reset_call_context=restore_outer_mode
    )


def operations_of(model: keras.Model) -> list[Any]:
    """The layers of a model at any depth, and the bare operations of its graphs."""
    layers = all_layers(model)
    operations = [x for layer in layers if isinstance(layer, Functional) for x in layer.operations]
    return list({id(x): x for x in (*layers, *operations)}.values())


def logarithm(symbol: Any) -> Any:
    return keras.ops.log(symbol)


def rename(layer: keras.layers.Layer, name: str) -> None:
    layer.name = name


def freeze_own_weights(layer: keras.layers.Layer) -> None:
    """Leaves the layers inside it as they are."""
    for variable in layer._trainable_variables:
        variable.trainable = False


@contextlib.contextmanager
def building_afresh(seed: int | None) -> Iterator[None]:
    """Unnamed layers are numbered as in a new process, and initializers follow `seed`."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_global("object_name_uids", collections.defaultdict(int)))
        if seed is not None:
            tf.random.set_seed(seed)
            stack.enter_context(_global("global_seed_generator", keras.random.SeedGenerator(seed)))
        yield


@contextlib.contextmanager
def drawing_seeds_from(model: keras.Model, next_seed: Callable[[], tf.Tensor]) -> Iterator[None]:
    """The model's seed generators, and the global one, ask `next_seed` and write no state."""
    stand_in = keras.random.SeedGenerator.__new__(keras.random.SeedGenerator)
    generators = [stand_in, *(x for layer in all_layers(model) for x in layer._seed_generators)]
    for generator in generators:
        generator.next = lambda ordered=True: next_seed()
    try:
        with _global("global_seed_generator", stand_in):
            yield
    finally:
        for generator in generators:
            vars(generator).pop("next", None)


@contextlib.contextmanager
def _global(name: str, value: Any) -> Iterator[None]:
    saved = global_state.get_global_attribute(name)
    global_state.set_global_attribute(name, value)
    try:
        yield
    finally:
        global_state.set_global_attribute(name, saved)


def graph_nodes(model: keras.Model) -> list[Node]:
    model = model._functional if isinstance(model, keras.Sequential) else model
    return [
        Node(x.operation, x.arguments.args, x.arguments.kwargs, x.input_tensors, x.outputs)
        for x in nodes_in_order(model, model.operations)
    ]


def avoid_fused_batch_norm(layer: keras.layers.LayerNormalization) -> None:
    """This generation's layer never borrows the kernel of a batch norm."""


def build_like(copy: keras.layers.Layer, original: keras.layers.Layer) -> None:
    copy.build_from_config(original.get_build_config())


def set_own_trainable(layer: keras.layers.Layer, trainable: bool) -> None:
    """Sets the flag without passing it down to the layers inside."""
    layer._trainable = trainable


def copy_trainable_flag(source: Any, target: Any) -> None:
    """Between two variables."""
    target.trainable = source.trainable


@contextlib.contextmanager
def listed_as_not_trainable(layer: keras.layers.Layer, weights: Sequence[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for weight in weights:
            stack.callback(setattr, weight, "trainable", weight.trainable)
            weight.trainable = False
        yield


def saves_older_h5(path: str, arguments: dict[str, Any]) -> bool:
    """Whether `save_weights` writes the format that goes by the order of the weights."""
    return False


def save_model(model: keras.Model, path: Path) -> None:
    model.save(path)
