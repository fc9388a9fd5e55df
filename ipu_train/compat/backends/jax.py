"""JAX, where a step reads and writes variables only through a `keras.StatelessScope`."""

from __future__ import annotations

import contextlib
import types
from typing import Callable, Iterator, Sequence

import jax
from keras.src.backend.common.stateless_scope import get_stateless_scope

from ipu_train.batch_config import BatchConfig
from ipu_train.compat.backends.base import Array, Backend, T, Variable
from ipu_train.compat.common import keras
from ipu_train.compat.overriding import override
from ipu_train.errors import counted


class Jax(Backend):
    is_stateless = True

    def hidden_variable(
        self, layer: keras.layers.Layer, name: str, shape: Sequence[int], dtype: str, value: float
    ) -> Variable:
        variable = super().hidden_variable(layer, name, shape, dtype, value)
        # The state of a seed generator is the one thing that a step carries and no file holds.
        list.append(layer._seed_generators, types.SimpleNamespace(state=variable))
        return variable

    def is_in_reach(self, variable: Variable) -> bool:
        scope = get_stateless_scope()
        return scope is None or scope.get_current_value(variable) is not None

    def scalar(self, number: Array | int) -> Array:
        with jax.ensure_compile_time_eval():
            return jax.numpy.float32(number)

    def length(self, value: Array) -> int | None:
        length = super().length(value)
        return length if isinstance(length, int) else None  # In an export, it is symbolic.

    def gradients_of_sum(
        self, terms: Callable[[], Sequence[Array]], weights: Sequence[Variable]
    ) -> Sequence[Array | None]:
        def total(values: list[Array]) -> Array:
            with keras.StatelessScope(list(zip(weights, values))):
                return jax.numpy.stack([term.sum() for term in terms()]).sum()

        return jax.grad(total)([weight.value for weight in weights])

    def is_known(self, value: Array) -> bool:
        return not isinstance(value, jax.core.Tracer)

    def run_if(
        self, condition: Array, action: Callable[[], None], written: Sequence[Variable]
    ) -> None:
        if self.is_known(condition):
            return super().run_if(condition, action, written)

        def read() -> list[Array]:
            return [variable.value for variable in written]

        def run() -> list[Array]:
            action()
            return read()

        for variable, value in zip(written, jax.lax.cond(condition, lambda: _isolated(run), read)):
            variable.assign(value)

    def require(self, condition: Array, message: str) -> None:
        if self.is_known(condition):
            super().require(condition, message)

    @contextlib.contextmanager
    def fitting(self, model: keras.Model) -> Iterator[None]:
        # Keras empties the variables before the first step, so refusing that step would lose the
        # weights. A compiled step frees their memory in any case.
        undo = override(model, "_purge_model_variables", lambda *_: None)
        try:
            yield
        except jax.errors.UnexpectedTracerError as error:
            raise ValueError(
                "On JAX, a layer with state, such as a batch norm, cannot be trained within "
                "keras.remat, a RematScope or a traced loop. Call it outside."
            ) from error
        finally:
            undo()

    def is_differentiating(self) -> bool:
        return get_stateless_scope() is not None

    def check_replicas(self, batch: BatchConfig) -> None:
        if jax.sharding.get_abstract_mesh().manual_axes:
            raise ValueError(
                "Under jax.pmap or shard_map, each device would pool its own moments. Use "
                "keras.distribution.DataParallel, or jax.jit on sharded arrays."
            )
        distribution = keras.distribution.distribution()
        replicas = distribution.num_model_replicas if distribution else jax.device_count()
        if replicas % batch.num_replicas:
            raise ValueError(
                f"The BatchConfig has num_replicas={batch.num_replicas}, but JAX has "
                f"{counted(replicas, 'device')} to split a batch over. Pass that number, and keep "
                "the global batch through gradient_accumulation_count."
            )

    def replicas_per_call(self, batch: BatchConfig) -> int:
        return batch.num_replicas

    def map_over_replicas(self, function: Callable[..., T], replicas: int, *arrays: Array) -> T:
        shares = [x.reshape(replicas, x.shape[0] // replicas, *x.shape[1:]) for x in arrays]
        return jax.vmap(lambda *own: _isolated(lambda: function(*own)))(*shares)


def _isolated(function: Callable[[], T]) -> T:
    """Runs it on the current values of all variables, and discards what it writes to them."""
    outer = get_stateless_scope()
    with keras.StatelessScope() as scope:
        scope.state_mapping.update(outer.state_mapping if outer else {})
        return function()
