"""Running a chain of TensorFlow's elementwise ops as one kernel, in one pass over the memory."""

from __future__ import annotations

from typing import Hashable, NamedTuple, Sequence

import tensorflow as tf

from ipu_train.kernels.binding import NativeKernels, shaped

#: The types of op that can be fused, in the order of `Operation` in `elementwise.h`.
OPERATIONS = ("AddV2", "Sub", "Mul", "RealDiv", "DivNoNan", "Neg", "Square", "Sqrt")


def fused(kernels: NativeKernels, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Gives the same values as these tensors of a graph, which all have one shape.

    The ops that led to them stay in the graph, which drops those that nothing else reads. The
    results have no gradient.
    """
    if not tf.inside_function():
        return list(tensors)
    chain = _Chain(tensors)
    if len(chain.steps) < 2:
        return list(tensors)
    operands = sorted(chain.operands.values(), key=_is_scalar)
    values = [*(x.ref() for x in operands), *chain.steps]
    numbers = {value: number for number, value in enumerate(values)}
    steps = [
        [OPERATIONS.index(step.operation), numbers[step.left], numbers[step.right]]
        for step in chain.steps.values()
    ]
    wanted = [x.ref() for x in tensors if x.ref() in chain.steps]
    results = kernels.run(
        "Elementwise",
        tf.float32,
        steps=steps,
        wanted=[numbers[x] for x in wanted],
        operands=operands,
        M=len(wanted),
    )
    computed = dict(zip(wanted, results))
    return [shaped(computed.get(x.ref(), x), x.shape) for x in tensors]


class _Step(NamedTuple):
    """An operation on two values, each a tensor's reference or the key of a partial sum."""

    operation: str
    left: Hashable
    right: Hashable


class _Chain:
    """The elementwise steps that lead to some tensors, in their order, and what those read."""

    def __init__(self, tensors: Sequence[tf.Tensor]) -> None:
        self.steps: dict[Hashable, _Step] = {}
        self.operands: dict[Hashable, tf.Tensor] = {}
        for tensor in filter(_is_step, tensors):
            self._add(tensor)

    def _add(self, tensor: tf.Tensor) -> Hashable:
        key = tensor.ref()
        if not _is_step(tensor):
            self.operands[key] = tensor
        elif key not in self.steps:
            inputs = [self._add(x) for x in tensor.op.inputs]
            operation = "AddV2" if tensor.op.type == "AddN" else tensor.op.type
            left = inputs[0]
            for place, term in enumerate(inputs[1:-1]):
                self.steps[key, place] = _Step(operation, left, term)
                left = (key, place)
            self.steps[key] = _Step(operation, left, inputs[-1])
        return key


def _is_step(tensor: tf.Tensor) -> bool:
    """Whether it is computed place by place, from scalars and from arrays of its own shape."""
    shape = tensor.shape
    is_sum = tensor.op.type == "AddN" and len(tensor.op.inputs) > 1
    if (
        not (is_sum or tensor.op.type in OPERATIONS)
        or tensor.dtype != tf.float32
        or _is_scalar(tensor)
    ):
        return False
    is_aligned = all(_is_scalar(x) or x.shape == shape for x in tensor.op.inputs)
    return is_aligned and bool(shape.num_elements())


def _is_scalar(tensor: tf.Tensor) -> bool:
    return tensor.shape.rank == 0
