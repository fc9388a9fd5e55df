"""PyTorch, in one process."""

from __future__ import annotations

import functools
import types
from typing import Any, Callable, Sequence

import torch
from keras.src.backend.torch.ops.core import get_device
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ipu_train.batch_config import BatchConfig
from ipu_train.compat.backends.base import Array, Backend, Variable
from ipu_train.compat.common import keras

_NAMED_AS_IN_KERAS = "all any clip ones_like square stack where zeros_like"
_DEFERRED = "_defers_statistics"
_WORTH_A_COPY = 2**16


def _cast(value: Array, dtype: str | torch.dtype) -> torch.Tensor:
    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    if torch.is_tensor(value):
        return value.to(dtype)
    return torch.full((), value, dtype=dtype, device=get_device())


@functools.lru_cache(maxsize=None)
def _watch_optimizers() -> None:
    """Makes every optimizer of `torch.optim` refuse the weights of a deferred batch norm."""

    def check(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if any(hasattr(x, _DEFERRED) for group in optimizer.param_groups for x in group["params"]):
            raise ValueError(
                "An optimizer of torch.optim would leave the batch-norm statistics of a prepared "
                "model unmoved. Train it with the optimizer that ipu_train.prepare returned."
            )

    register_optimizer_step_pre_hook(check)


class Torch(Backend):
    # On the small tensors of an update, Keras's checks would take longer than the operations.
    ops = types.SimpleNamespace(
        **{
            **vars(keras.ops),
            **{name: getattr(torch, name) for name in _NAMED_AS_IN_KERAS.split()},
            "cast": _cast,
            "copy": torch.clone,
            "maximum": torch.clamp_min,
            "stop_gradient": torch.detach,
            "unstack": torch.unbind,
        }
    )
    widest_float = "float32" if torch.backends.mps.is_available() else "float64"
    untraced = staticmethod(torch.compiler.disable)
    running_eagerly = staticmethod(torch.no_grad)
    is_differentiating = staticmethod(torch.is_grad_enabled)

    def static(self, scalar: Array) -> float:
        return float(scalar)

    def read(self, variable: Variable) -> Array:
        return variable._value

    def assign(self, variable: Variable, value: Array) -> None:
        stored = variable._value
        if value.numel() > _WORTH_A_COPY and value._base is None and value.dtype == stored.dtype:
            stored.data = value  # A new sum of gradients, which nothing else refers to.
        else:
            stored.data.copy_(value)

    def widened(self, gradient: Array, keep_sparse: bool = False) -> Array:
        return gradient.to_dense().to(torch.promote_types(gradient.dtype, torch.float32))

    def implementation_of(self, optimizer_class: Any) -> type:
        return type(optimizer_class.__new__(optimizer_class))

    def weighted(self, gradient: Array, weight: Array) -> Array:
        return gradient * weight if weight else torch.zeros_like(gradient)

    def all_finite(self, values: Sequence[Array]) -> Array:
        # One pass over each tensor, where `isfinite` takes several. NaN reaches both ends.
        ends = [end for x in values if x.numel() for end in torch.aminmax(x)]
        return torch.stack(ends).isfinite().all()

    def gradients_of_sum(
        self, terms: Callable[[], Sequence[Array]], weights: Sequence[Variable]
    ) -> Sequence[Array | None]:
        with torch.enable_grad():
            total = torch.stack([term.sum() for term in terms()]).sum()
        return torch.autograd.grad(total, [weight.value for weight in weights], allow_unused=True)

    def fused_batch_norm(
        self, layer: keras.layers.Layer, inputs: Array, gamma: Array, beta: Array
    ) -> tuple[Array, Array, Array, Array] | None:
        count = inputs.numel() // len(gamma)
        if count < 2 or inputs.dtype != getattr(torch, layer.compute_dtype):
            return None
        mean, variance = torch.zeros_like(gamma), torch.zeros_like(gamma)
        outputs = torch.nn.functional.batch_norm(
            inputs.movedim(layer.axis, 1), mean, variance, gamma, beta, True, 1.0, layer.epsilon
        )
        # The kernel reports the variance with Bessel's correction.
        biased = variance * ((count - 1) / count)
        return outputs.movedim(1, layer.axis), mean, biased, mean.new_tensor(count)

    def is_recomputing(self) -> bool:
        return torch._C._current_graph_task_id() != -1

    def is_exporting(self) -> bool:
        return torch.compiler.is_exporting() or torch.jit.is_tracing()

    def wraps_batch_norm(self, layer: keras.layers.Layer) -> bool:
        modules = layer.modules() if isinstance(layer, keras.layers.TorchModuleWrapper) else ()
        return any(getattr(x, "running_mean", None) is not None for x in modules)

    def refuse_other_optimizers(self, weight: Variable) -> None:
        _watch_optimizers()
        setattr(weight._value, _DEFERRED, True)

    def check_replicas(self, batch: BatchConfig) -> None:
        processes = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        if max(processes, batch.num_replicas) > 1:
            raise ValueError(
                "On PyTorch, ipu_train does not pool moments over replicas, so it refuses "
                "torch.distributed and num_replicas above 1. Train in one process with a higher "
                "gradient_accumulation_count, or set KERAS_BACKEND to jax or tensorflow."
            )

    def on_each_replica(self, action: Callable[[], None]) -> None:
        with torch.no_grad():
            action()
