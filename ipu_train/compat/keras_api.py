"""One name for each thing that Keras 2.6 and Keras 3 do differently to layers and models."""

from __future__ import annotations

import collections
import contextlib
import importlib
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Iterator, Mapping, Sequence

from ipu_train.compat.backends import Array, Variable, backend
from ipu_train.compat.common import KERAS_3, Node, all_layers, copies_of, keras
from ipu_train.compat.tree import flatten
from ipu_train.lazy import tf

if TYPE_CHECKING:
    from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

if KERAS_3:
    from keras.src.applications.convnext import LayerScale
    from keras.src.backend.common import get_keras_mask, global_state
    from keras.src.backend.common.stateless_scope import in_stateless_scope
    from keras.src.backend.common.symbolic_scope import in_symbolic_scope
    from keras.src.losses.loss import squeeze_or_expand_to_same_rank
    from keras.src.models import Functional
else:
    from keras import backend as layer_names
    from keras.engine.base_layer import AddLoss, AddMetric
    from keras.engine.functional import Functional

MODEL_FILE = "model.keras" if KERAS_3 else "model.h5"
READABLE_MODEL_SUFFIXES = (".keras", ".h5") if KERAS_3 else (".h5",)
TRAINS_IN_BFLOAT16 = STOCK_BATCH_NORM_READS_MASKS = KERAS_3
# On Keras 2.6, that of `SyncBatchNormalization` too.
BATCH_NORM_BASE = keras.layers.BatchNormalization.__mro__[0 if KERAS_3 else 1]
STOCK_GROUP_NORM = keras.layers.GroupNormalization if KERAS_3 else None
DEPTHWISE_KERNEL = "kernel" if KERAS_3 else "depthwise_kernel"
EINSUM_DENSE = (keras.layers if KERAS_3 else keras.layers.experimental).EinsumDense
HARD_SWISH = "hard_silu" if KERAS_3 else None
KEEP_FLOAT32 = {"autocast" if KERAS_3 else "experimental_autocast": False}
LAYER_SCALE = LayerScale if KERAS_3 else None
FUSED_DTYPES = ("float32", "float16", "bfloat16") if KERAS_3 else ("float32", "float16")
tf_variable = backend.variable
variable_key = backend.key


# Variables.


def set_constraint(variable: Variable, constraint: keras.constraints.Constraint) -> None:
    """Gives a constraint to a variable that exists already."""
    for copy in copies_of(variable):
        setattr(copy, "constraint" if KERAS_3 else "_constraint", constraint)


def stored_value(weight: Variable) -> tf.Variable:
    """Returns a weight in its own dtype, even while a layer's call casts it."""
    if KERAS_3:
        return weight._value if isinstance(weight, keras.Variable) else weight
    return getattr(weight, "_variable", weight)


def variable_path(variable: Variable) -> str:
    """Returns the variable's name with its layer's, such as `conv1/kernel`."""
    return str(getattr(variable, "path", variable.name)).partition(":")[0]


def add_counter(layer: keras.layers.Layer, name: str) -> Variable:
    """Adds an integer weight that every replica advances alike."""
    first = "only_first_replica" if KERAS_3 else tf.VariableAggregation.ONLY_FIRST_REPLICA
    return layer.add_weight(
        name=name, shape=(), dtype="int64", initializer="zeros", trainable=False, aggregation=first
    )


def copy_trainable_flag(source: Variable, target: Variable) -> None:
    """Freezes or unfreezes `target` like `source`. On Keras 2.6, no variable's flag can change."""
    if KERAS_3:
        target.trainable = source.trainable


def freeze_own_weights(layer: keras.layers.Layer) -> None:
    """Freezes the layer's weights, but not those of the layers inside it."""
    if KERAS_3:
        for variable in layer._trainable_variables:
            variable.trainable = False
    else:
        layer._non_trainable_weights.extend(layer._trainable_weights)
        del layer._trainable_weights[:]


@contextlib.contextmanager
def listed_as_not_trainable(
    layer: keras.layers.Layer, weights: Sequence[Variable]
) -> Iterator[None]:
    """Moves these weights to the layer's `non_trainable_weights` for a while."""
    with contextlib.ExitStack() as stack:
        if KERAS_3:
            for weight in weights:
                stack.callback(setattr, weight, "trainable", weight.trainable)
                weight.trainable = False
        else:
            own = layer._trainable_weights
            others = layer._non_trainable_weights
            change = vars(layer).update
            stack.callback(change, _trainable_weights=own, _non_trainable_weights=others)
            kept = [x for x in own if id(x) not in map(id, weights)]
            change(_trainable_weights=kept, _non_trainable_weights=[*others, *weights])
        yield


# Layers and their calls.


def rename(layer: keras.layers.Layer, name: str) -> None:
    setattr(layer, "name" if KERAS_3 else "_name", name)


def set_own_trainable(layer: keras.layers.Layer, trainable: bool) -> None:
    """Sets the flag without passing it down to the layers inside."""
    layer._trainable = trainable


def build_like(copy: keras.layers.Layer, original: keras.layers.Layer) -> None:
    """Builds `copy` for the input shapes that `original` was built for."""
    if KERAS_3:
        copy.build_from_config(original.get_build_config())
    else:
        copy.build(original._build_input_shape)


def stock_variance_is_unbiased(rank: int, axes: Sequence[int], fused: bool | None) -> bool:
    """Whether a stock batch norm applies Bessel's correction, as Keras 2.6's fused one does."""
    return not KERAS_3 and fused is not False and rank in (4, 5) and list(axes) in ([1], [rank - 1])


def fused_batch_norm_is_stable() -> bool:
    """Whether the fused kernel may be used here. On Keras 2.6 it always is, as the IPU needs it."""
    # XLA expands the fused kernel to E[x^2] - E[x]^2, which cancels when the mean is large.
    from tensorflow import __internal__

    return not KERAS_3 or __internal__.get_enclosing_xla_context() is None


def avoid_fused_batch_norm(layer: keras.layers.LayerNormalization) -> None:
    """Keeps Keras 2.6's layer norm from borrowing the kernel of a batch norm in training mode."""
    if not KERAS_3:
        layer._fused = False


@contextlib.contextmanager
def building_unfused_float16_layer_norms() -> Iterator[None]:
    """Lets Graphcore's Keras build a layer norm in mixed precision, which fails if it is fused."""
    kind = keras.layers.LayerNormalization
    can_fuse = kind._fused_can_be_used
    kind._fused_can_be_used = lambda x, rank: x.compute_dtype != "float16" and can_fuse(x, rank)
    try:
        yield
    finally:
        kind._fused_can_be_used = can_fuse


def weight_penalties(model: keras.layers.Layer) -> list[Array]:
    """Computes those of `model.losses` that come from weights' regularizers, and from no call."""
    if KERAS_3:
        return [x.regularizer(x.value) for x in model.trainable_weights if x.regularizer]
    penalties = (compute() for layer in all_layers(model) for compute in layer._callable_losses)
    return [penalty for penalty in penalties if penalty is not None]


def resolve_training(training: bool | Array | None) -> bool | Array | None:
    """Returns a call's training mode, which Keras 2.6 may hold in its learning phase."""
    return keras.backend.learning_phase() if training is None and not KERAS_3 else training


def takes_training(operation: keras.Operation) -> bool:
    """Whether Keras passes `training` to its `call`."""
    flag = "_call_has_training_arg" if KERAS_3 else "_expects_training_arg"
    return bool(getattr(operation, flag, False))


def confine_training_mode(layer: keras.layers.Layer) -> None:
    """Makes a call's `training` end with that call. In Keras 3.16 it holds for later layers too."""
    if not KERAS_3:
        return
    enter = layer._get_call_context
    leave = layer._maybe_reset_call_context

    def note_outer_mode() -> object:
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


def calls_leave_no_trace() -> bool:
    """Whether layers are being called for their shapes, for export or with no effect."""
    if KERAS_3 and (in_symbolic_scope() if backend.is_stateless else in_stateless_scope()):
        return True
    return backend.is_exporting()


def loss_divisor(loss: object, y: object, y_pred: object, sample_weight: object) -> Array | None:
    """Returns what a compiled loss of Keras 3 divides by, if not in proportion to the examples."""
    ops = keras.ops
    leaves = [flatten(x) for x in (loss, y, y_pred, sample_weight)]
    if any(len(x) != 1 for x in leaves):
        return None
    (function,), (labels,), (outputs,), (weights,) = leaves
    counted = get_keras_mask(outputs)
    ignored = getattr(function, "_fn_kwargs", {}).get("ignore_class")
    if ignored is not None:
        labelled = ops.not_equal(labels, ops.cast(ignored, labels.dtype))
        labelled = ops.reshape(labelled, ops.shape(outputs)[:-1])
        counted = labelled if counted is None else ops.logical_and(counted, labelled)
    if weights is None or getattr(function, "reduction", "") != "mean_with_sample_weight":
        return None if counted is None else ops.sum(ops.cast(counted, "float32"))
    weights = ops.cast(weights, "float32")
    if counted is not None:
        weights, counted = squeeze_or_expand_to_same_rank(weights, counted)
        weights = ops.where(ops.cast(counted, "bool"), weights, 0.0)
    return ops.sum(weights)


# Graphs of layers.


def is_graph_model(layer: keras.layers.Layer) -> bool:
    """Whether it is a functional or Sequential model, which can be rebuilt layer by layer."""
    return isinstance(layer, (keras.Sequential, Functional))


def is_plain_graph_model(layer: keras.Operation) -> bool:
    """Whether calling it does nothing but run its `graph_nodes`."""
    if not is_graph_model(layer) or layer.activity_regularizer:
        return False
    if type(layer).call not in (Functional.call, keras.Sequential.call):
        return False
    if KERAS_3:
        return _graph_of(layer) is not None and type(layer).__call__ is Functional.__call__
    adds_terms = any(isinstance(x, (AddLoss, AddMetric)) for x in layer.layers)
    return layer._is_graph_network and not (layer._callable_losses or adds_terms)


def graph_nodes(model: keras.Model) -> list[Node]:
    """Returns the calls in a graph model, each after those whose outputs it reads."""

    def described(x: keras.src.ops.node.Node) -> Node:
        if KERAS_3:
            given = x.arguments
            return Node(x.operation, given.args, given.kwargs, x.input_tensors, x.outputs)
        return Node(x.layer, x.call_args, x.call_kwargs, x.keras_inputs, tf.nest.flatten(x.outputs))

    graph = _graph_of(model)
    rank = {id(x): index for index, x in enumerate(graph.operations if KERAS_3 else graph.layers)}
    nodes = []
    for _, level in sorted(graph._nodes_by_depth.items(), reverse=True):
        calls = [described(x) for x in level if not x.is_input]
        nodes += sorted(calls, key=lambda node: rank[id(node.operation)])
    return nodes


def _graph_of(model: keras.Model) -> keras.Model:
    return model._functional if KERAS_3 and isinstance(model, keras.Sequential) else model


def operations_of(model: keras.Model) -> list[keras.Operation]:
    """Returns the layers at any depth, and the bare operations, which on Keras 2.6 are layers."""
    layers = all_layers(model)
    graphs = [x for x in layers if KERAS_3 and isinstance(x, Functional)]
    operations = [x for graph in graphs for x in graph.operations]
    return list({id(x): x for x in (*layers, *operations)}.values())


def clone_graph(
    model: keras.Model, copy_layer: Callable[[keras.layers.Layer], keras.layers.Layer]
) -> keras.Model:
    """Returns an uncompiled model of the same graph, in the layers that `copy_layer` gives."""
    with contextlib.ExitStack() as stack:
        if KERAS_3:  # It would compile the clone, with an optimizer that no longer suits it.
            stack.callback(setattr, model, "compiled", model.compiled)
            model.compiled = False
        return keras.models.clone_model(model, clone_function=copy_layer)


def is_symbolic(value: object) -> bool:
    return type(value).__name__ == "KerasTensor"


def logarithm(symbol: keras.KerasTensor) -> keras.KerasTensor:
    return (keras.ops if KERAS_3 else tf.math).log(symbol)


# Names and seeds.


@contextlib.contextmanager
def building_afresh(seed: int | None) -> Iterator[None]:
    """Numbers unnamed layers as in a new process, and makes initializers follow `seed`."""
    if seed is not None:
        tf.random.set_seed(seed)
    with contextlib.ExitStack() as stack:
        if not KERAS_3:
            stack.enter_context(_global("PER_GRAPH_OBJECT_NAME_UIDS", weakref.WeakKeyDictionary()))
            stack.enter_context(_global("OBSERVED_NAMES", set()))
        else:
            stack.enter_context(_global("object_name_uids", collections.defaultdict(int)))
            if seed is not None:
                generator = keras.random.SeedGenerator(seed)
                stack.enter_context(_global("global_seed_generator", generator))
        yield


@contextlib.contextmanager
def drawing_seeds_from(model: keras.Model, next_seed: Callable[[], tf.Tensor]) -> Iterator[None]:
    """Makes the model's seed generators, and the global one, ask `next_seed` and write no state."""
    with contextlib.ExitStack() as stack:
        if KERAS_3:  # Keras 2.6 has none: its random layers use TensorFlow's ops.
            stand_in = keras.random.SeedGenerator.__new__(keras.random.SeedGenerator)
            stack.enter_context(_global("global_seed_generator", stand_in))
            generators = [x for layer in all_layers(model) for x in layer._seed_generators]
            for each in (stand_in, *generators):
                each.next = lambda ordered=True: next_seed()
                stack.callback(vars(each).pop, "next", None)
        yield


@contextlib.contextmanager
def _global(name: str, value: object) -> Iterator[None]:
    """Sets one of Keras's global values for a while."""
    holder = global_state.GLOBAL_STATE_TRACKER if KERAS_3 else layer_names
    saved = getattr(holder, name, None)
    setattr(holder, name, value)
    try:
        yield
    finally:
        setattr(holder, name, saved)


# Files, data and traces.


def saves_older_h5(path: str, arguments: Mapping[str, object]) -> bool:
    """Whether `save_weights` writes the format that goes by the order of the weights."""
    by_suffix = "h5" if path.endswith((".h5", ".hdf5", ".keras")) else "tf"
    return not KERAS_3 and (arguments.get("save_format") or by_suffix) in ("h5", "hdf5", "keras")


def save_model(model: keras.Model, path: Path) -> None:
    """Saves a model that was never compiled, in the format of `MODEL_FILE`."""
    if KERAS_3:
        model.save(path)
    else:
        model.compile()  # Or Keras warns that there are no metrics to save.
        model.save(str(path), include_optimizer=False)


def disable_autotuning(options: tf.data.Options) -> None:
    if KERAS_3:
        options.autotune.enabled = False
    else:
        options.experimental_optimization.autotune = False


def parse_trace(trace: bytes) -> XSpace:
    """Returns the content of a profiler's file."""
    package = "tensorflow.tsl" if KERAS_3 else "tensorflow.core"
    schema = importlib.import_module(f"{package}.profiler.protobuf.xplane_pb2")
    return schema.XSpace.FromString(trace)
