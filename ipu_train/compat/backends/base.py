"""The interface to TensorFlow, JAX or PyTorch."""

from __future__ import annotations

import contextlib
import math
from typing import TYPE_CHECKING, Any, Callable, ContextManager, Sequence, Tuple, TypeVar, Union

from ipu_train.batch_config import BatchConfig
from ipu_train.compat.common import keras

if TYPE_CHECKING:
    import jax
    import tensorflow as tf
    import torch

Array = Union["tf.Tensor", "jax.Array", "torch.Tensor"]
Variable = Union["tf.Variable", "keras.Variable"]
#: Variables, each after its gradient. A variable that the loss does not depend on has None.
GradientPairs = Sequence[Tuple[Union[Array, None], Variable]]
T = TypeVar("T")


class Backend:
    """What the library asks of a backend. The defaults suit one that runs operations at once."""

    #: Keras's operations, or those of the same names.
    ops: Any = getattr(keras, "ops", None)
    # JAX has no 64-bit types by default.
    widest_float = "float32"
    widest_integer = "int32"
    #: Whether a training step passes the values of variables along, instead of writing them.
    is_stateless = False

    # Variables and optimizers.

    def variable(self, weight: Variable) -> Variable:
        """Returns the variable that holds a Keras weight's value, which may be itself."""
        return weight

    def key(self, weight: Variable) -> str:
        """Returns a key that a variable shares only with its copies on other replicas."""
        return str(id(weight))

    def read(self, variable: Variable) -> Array:
        return variable.value

    def assign(self, variable: Variable, value: Array) -> None:
        variable.assign(value)

    def hidden_variable(
        self, layer: keras.layers.Layer, name: str, shape: Sequence[int], dtype: str, value: float
    ) -> Variable:
        """Makes a variable that each replica changes by itself, and that no file holds."""
        initializer = keras.initializers.Constant(value)
        return keras.Variable(initializer, shape, dtype, trainable=False, autocast=False, name=name)

    def is_in_reach(self, variable: Variable) -> bool:
        """Whether the running step can read the variable's current value, and change it."""
        return True

    def implementation_of(self, optimizer_class: type) -> type:
        """Returns the class of the objects that calling `optimizer_class` makes."""
        return optimizer_class

    # Arrays. A gradient may be sparse.

    def size(self, values: Array) -> Array | float:
        return float(math.prod(values.shape))

    def scalar(self, number: Array | int) -> Array:
        return self.ops.cast(number, "float32")

    def length(self, value: Array) -> Array | int | None:
        """Returns the length of the first axis, or None for what is no array or has none."""
        return value.shape[0] if getattr(value, "ndim", 0) else None

    def widened(self, gradient: Array, keep_sparse: bool = False) -> Array:
        """Returns the values in at least float32, and dense unless `keep_sparse`."""
        is_wide = keras.backend.standardize_dtype(gradient.dtype) in ("float32", "float64")
        return self.ops.convert_to_tensor(gradient, None if is_wide else "float32", sparse=False)

    def scaled(self, gradient: Array, factor: Array | float) -> Array:
        return gradient * factor

    def weighted(self, gradient: Array, weight: Array) -> Array:
        """Multiplies by the weight. At 0 it gives zeros, even from an empty batch's NaN."""
        return self.ops.where(weight == 0, 0.0, gradient * weight)

    def all_finite(self, values: Sequence[Array]) -> Array:
        ops = self.ops
        return ops.all(ops.stack([ops.all(ops.isfinite(x)) for x in values]))

    def gradients_of_sum(
        self, terms: Callable[[], Sequence[Array]], weights: Sequence[Variable]
    ) -> Sequence[Array | None]:
        """Differentiates the sum of `terms()`, which reads the weights. Call it outside a step."""
        raise NotImplementedError

    def fused_batch_norm(
        self, layer: keras.layers.Layer, inputs: Array, gamma: Array, beta: Array
    ) -> tuple[Array, Array, Array, Array] | None:
        """Returns the outputs, mean, biased variance and count, if a faster kernel applies."""
        return None

    # Running a step.

    def is_known(self, value: Array) -> bool:
        """Whether it has a value now, as opposed to when a traced step runs."""
        return True

    def static(self, scalar: Array) -> Array | float:
        """Returns the scalar as a Python number, where that is cheaper to compute with."""
        return scalar

    def run_if(
        self, condition: Array, action: Callable[[], None], written: Sequence[Variable]
    ) -> None:
        """Runs `action`, which changes only the `written` variables, if the condition holds."""
        if condition:
            action()

    def require(self, condition: Array, message: str) -> None:
        """Stops training unless the condition holds, where a running step can be stopped."""
        if not condition:
            raise FloatingPointError(message)

    def untraced(self, function: T) -> T:
        """Keeps the backend's compiler from rewriting this Python function."""
        return function

    def current_trace(self) -> object:
        """Returns the graph being traced. All code outside graphs counts as one."""
        return self

    def outside_trace(self) -> ContextManager[object]:
        return contextlib.nullcontext()

    def running_eagerly(self) -> ContextManager[object]:
        """Returns a context for forward passes that are not traced, and need no gradient."""
        return contextlib.nullcontext()

    def fitting(self, model: keras.Model) -> ContextManager[object]:
        """Returns the context in which a prepared model's `fit` runs."""
        return contextlib.nullcontext()

    def is_differentiating(self) -> bool:
        """Whether a gradient may be taken of what runs now."""
        return False

    def is_recomputing(self) -> bool:
        """Whether a backward pass is running a part of the forward pass again."""
        return False

    def is_exporting(self) -> bool:
        """Whether a model is being traced for a file, which may hold no variable but its own."""
        return False

    # The backend's own layers and optimizers.

    def wraps_batch_norm(self, layer: keras.layers.Layer) -> bool:
        """Whether the layer holds a batch norm of the backend's own."""
        return False

    def refuse_other_optimizers(self, weight: Variable) -> None:
        """Keeps the backend's own optimizers, which would move no statistics, from this weight."""

    # Replicas.

    def check_replicas(self, batch: BatchConfig) -> None:
        """Refuses a `BatchConfig` that the devices in use contradict."""
        raise NotImplementedError

    def replicas_in_sync(self) -> int:
        """How many replicas run the step by themselves."""
        return 1

    def has_strategy(self) -> bool:
        """Whether each replica runs the step by itself, as under `tf.distribute`."""
        return False

    def sum_over_replicas(self, values: list[Array]) -> list[Array]:
        return values

    def scope_of(self, variable: Variable) -> ContextManager[object]:
        """Returns the scope of the strategy that made the variable."""
        return contextlib.nullcontext()

    def replicas_per_call(self, batch: BatchConfig) -> int:
        """How many replicas' micro-batches one call of a model gets."""
        return 1

    def map_over_replicas(self, function: Callable[..., T], replicas: int, *arrays: Array) -> T:
        """Calls `function` on each replica's share of the arrays, and stacks the results."""
        raise NotImplementedError

    def once_for_all_replicas(self, action: Callable[..., object], *values: object) -> object:
        """Calls `action` once, with values that are the same on every replica."""
        return action(*values)

    def on_each_replica(self, action: Callable[[], None]) -> None:
        """Runs `action` on each replica, from within `once_for_all_replicas`."""
        action()
