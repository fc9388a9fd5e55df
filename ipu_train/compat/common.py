"""What both Keras generations need, and neither offers a public API for."""

from __future__ import annotations

import contextlib
import traceback
from typing import Any, Callable, Iterator, Mapping, NamedTuple, NoReturn, Sequence

import keras as _keras_package

from ipu_train.lazy import tf

KERAS_3 = not _keras_package.__version__.startswith("2.")

# Keras 2.6 publishes its API only under `tf.keras`.
if KERAS_3:
    import keras
else:
    from tensorflow import keras

# Keras's functions that compile a loaded model, and what they call it.
_LOADERS = {"compile_from_config": "self", "load_model_from_hdf5": "model", "load": "model"}


@contextlib.contextmanager
def releasing_gradients() -> Iterator[None]:
    """Frees the graphs that are traced meanwhile. No gradient can be taken of them afterwards.

    TensorFlow keeps each traced `custom_gradient` for ever, and with it the graph and its weights.
    """
    from tensorflow.python.framework import ops

    registry = ops._gradient_registry._registry
    before = set(registry)
    try:
        yield
    finally:
        for name in set(registry) - before:
            if name.startswith("CustomGradient-"):
                del registry[name]


def require_tensorflow(feature: str) -> None:
    """Refuses the named feature if Keras runs on another backend."""
    if keras.backend.backend() != "tensorflow":
        raise ImportError(
            f"{feature} needs Keras's TensorFlow backend: set KERAS_BACKEND=tensorflow. On "
            f"{keras.backend.backend()}, train stock layers and optimizers with ipu_train.prepare."
        )


def all_layers(model: keras.layers.Layer) -> list[keras.layers.Layer]:
    """Returns the layer itself and every layer inside it, at any depth, once each."""
    return list(model._flatten_layers())


def sublayers(layer: keras.layers.Layer) -> list[keras.layers.Layer]:
    """Returns the layers directly inside the layer."""
    return list(layer._flatten_layers(include_self=False, recursive=False))


def is_keras_own(kind: type) -> bool:
    return kind.__module__.startswith(("keras.", "tensorflow."))


def become(layer: keras.layers.Layer, replacement: keras.layers.Layer) -> None:
    """Turns `layer` into `replacement` wherever it is referred to, in a graph or in any code."""
    # A user's model may hold the layer in a closure or any container, where no replacement could
    # be put. So the object itself changes class. Only a run's own model is treated so.
    for name in ("_inbound_nodes", "_outbound_nodes"):
        stored = next(key for key in (f"{name}_value", name) if key in vars(layer))
        vars(replacement)[stored] = vars(layer)[stored]
    object.__setattr__(layer, "__class__", type(replacement))
    object.__setattr__(layer, "__dict__", vars(replacement))


@contextlib.contextmanager
def replacing_outputs(callback: Callable[[str, Sequence[tf.Tensor]], object]) -> Iterator[None]:
    """Shows `callback` the type and outputs of each op traced. It may return other outputs."""
    from tensorflow.python.framework import op_callbacks

    def on_op(
        kind: str,
        inputs: object,
        attrs: object,
        outputs: Sequence[tf.Tensor],
        op_name: object = None,
        graph: object = None,
    ) -> object:
        return None if graph is None else callback(kind, outputs)

    op_callbacks.add_op_callback(on_op)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(on_op)


def current_graph() -> tf.Graph | None:
    """Returns the graph being traced, or None in eager mode."""
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def in_loop_body(graph: tf.Graph | None) -> bool:
    return type(graph).__name__ == "WhileBodyFuncGraph"


def forget_traces(layer: keras.layers.Layer) -> None:
    """Makes each of its methods that is a `tf.function` trace its code afresh."""
    for kind in type(layer).__mro__:
        for method in vars(kind).values():
            if hasattr(method, "_descriptor_cache"):
                method._descriptor_cache.pop(layer, None)


def model_being_loaded() -> keras.Model | None:
    """Returns the model whose optimizer Keras is restoring, if it is loading one."""
    # Keras's own `load_model` calls no code of ours but the optimizer's, and gives that only
    # variables, which do not lead to their layers. Its frames are the one way to the model.
    for frame, _ in traceback.walk_stack(None):
        model = frame.f_locals.get(_LOADERS.get(frame.f_code.co_name, ""))
        if isinstance(model, keras.Model):
            return model
    return None


def copies_of(variable: tf.Variable) -> Sequence[tf.Variable]:
    """Returns the variable's copy on each replica."""
    return getattr(variable, "values", (variable,))


class Node(NamedTuple):
    """One call of a layer, or of a bare operation, on symbolic tensors."""

    operation: keras.Operation
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    inputs: Sequence[keras.KerasTensor]
    outputs: Sequence[keras.KerasTensor]


class _Hidden:
    """Makes an inherited attribute look absent."""

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError


def inert_loss_scale_optimizer() -> type:
    """Makes a subclass of `LossScaleOptimizer` that behaves as the plain base optimizer.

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
