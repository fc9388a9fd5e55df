"""Moving the sums of a training step onto our kernels, once its gradients are traced.

Both functions change the graph that is being traced. Their results have no gradient.
"""

from __future__ import annotations

import collections
from typing import Sequence

import tensorflow as tf

from ipu_train.kernels.binding import NativeKernels, shaped

# The places of `earlier` and `dfilter` in `DenseBackward`.
_EARLIER = 4
_KERNEL_GRADIENT = 1


def accumulated(
    kernels: NativeKernels, totals: Sequence[tf.Tensor], gradients: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """Gives each total plus its gradient, where a total may still be the scalar 0.

    A dense layer adds to the total as it multiplies, if nothing else reads that gradient.
    """
    uses = collections.Counter(x.ref() for x in gradients)

    def add(total: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
        if gradient.dtype != tf.float32 or not _is_array(gradient):
            return total + gradient
        if uses[gradient.ref()] > 1 or not _is_unread_kernel_gradient(gradient):
            return shaped(kernels.run("Add", tf.float32, x=total, y=gradient), gradient.shape)
        _replace_input(gradient.op, _EARLIER, total)
        return gradient

    return [add(*pair) for pair in zip(totals, gradients)]


def take_over_sums(kernels: NativeKernels, graph: tf.Graph) -> None:
    """Replaces the sums of activations in bfloat16, which TensorFlow rounds one by one."""
    for op in filter(_sums_activations, graph.get_operations()):
        result = op.outputs[0]
        total, *terms = op.inputs
        for term in terms:
            total = shaped(kernels.run("Add", tf.bfloat16, x=total, y=term), result.shape)
        for reader in result.consumers():
            for place, tensor in enumerate(list(reader.inputs)):
                if tensor is result:
                    _replace_input(reader, place, total)


def _is_unread_kernel_gradient(tensor: tf.Tensor) -> bool:
    is_ours = tensor.op.type.endswith("DenseBackward") and tensor.value_index == _KERNEL_GRADIENT
    return is_ours and not tensor.consumers()


def _sums_activations(op: tf.Operation) -> bool:
    if op.type not in ("AddN", "AddV2") or op.outputs[0].dtype != tf.bfloat16:
        return False
    result = op.outputs[0]
    return _is_array(result) and all(x.shape == result.shape for x in op.inputs)


def _is_array(tensor: tf.Tensor) -> bool:
    """Whether its shape is known, and it is neither a scalar nor empty."""
    return bool(tensor.shape.rank and tensor.shape.num_elements())


def _replace_input(op: tf.Operation, place: int, tensor: tf.Tensor) -> None:
    op._update_input(place, tensor)  # No public function rewires a graph.
