"""Rewriting an ONNX model for int8, in standard operators.

No scale is shared between the images of a batch, so an answer does not depend on the others.
"""

from __future__ import annotations

import collections
import enum
from typing import Iterable, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ipu_train.results.export.onnx.calibration import Range, RowSizes, measure
from ipu_train.results.export.onnx.graph import GraphBuilder

_LEVELS = 127
_ZERO = 128
# A first layer's few channels and a head's single row gain no speed from int8.
_NARROWEST_CONVOLUTION = 8
_NARROWEST_PRODUCT = 128
_SMALLEST_WEIGHT = 256
# One fixed scale is quicker than one for each row. It may be this many times as coarse.
_MOST_COARSENING = 2.5


class Extent(enum.IntEnum):
    """What computes in int8. Any other layer only stores its weights so."""

    NOTHING = 0
    PRODUCTS = 1
    CONVOLUTIONS_TOO = 2


def quantized(model: onnx.ModelProto, extent: Extent, batches: Iterable[np.ndarray]) -> bytes:
    """Gives the model in int8. The `batches` of images set the scales that are fixed."""
    rewriter = _Rewriter(model)
    convolutions = rewriter.convolutions() if extent >= Extent.CONVOLUTIONS_TOO else {}
    products = rewriter.products() if extent >= Extent.PRODUCTS else {}
    ends = {
        *(x.input[0] for x in convolutions.values()),
        *map(rewriter.end_of, convolutions.values()),
    }
    widths = {x.input[0]: rewriter.shape(x.input[1])[0] for x in products.values()}
    if ends or widths:
        rewriter.ranges, rewriter.sizes = measure(model, sorted(ends), widths, batches)
    for node in model.graph.node:
        rewriter.graph.scope = f"{node.output[0]}/int8"
        if node.output[0] in convolutions:
            rewriter.convolve(node)
        elif node.output[0] in products:
            rewriter.multiply(node)
        else:
            rewriter.keep(node)
    return rewriter.result().SerializeToString()


def weight_levels(matrix: np.ndarray, is_multiplied: bool) -> tuple[np.ndarray, np.ndarray]:
    """Rounds a matrix [depth, columns] to int8. Gives the levels, and each column's scale.

    Without VNNI, a CPU adds two neighbouring products in 16 bits. So for weights that are
    multiplied as they are, the sum of each pair of levels has to fit 8 bits too.
    """
    largest = np.abs(matrix).max(axis=0)
    if is_multiplied:
        largest = np.maximum(largest, np.abs(matrix[:-1:2] + matrix[1::2]).max(axis=0, initial=0))
    scales = np.where(largest > 0, largest / _LEVELS, 1).astype(np.float32)
    return np.rint(matrix / scales).astype(np.int8), scales


class _Rewriter:
    """Copies a model's nodes in order, each as it is or in int8."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.graph = GraphBuilder()
        self.ranges: dict[str, Range] = {}
        self.sizes: dict[str, RowSizes] = {}
        self._model = model
        self._constants = {x.name: x for x in model.graph.initializer}
        self._readers = collections.defaultdict(list)
        for node in model.graph.node:
            for name in node.input:
                self._readers[name].append(node)
        self._rounded: dict[str, str] = {}
        self._left_operands: dict[str, tuple[str, np.ndarray, str | None]] = {}

    def shape(self, name: str) -> Sequence[int]:
        """Gives the shape of a float32 constant, or none for any other tensor."""
        constant = self._constants.get(name)
        return constant.dims if constant and constant.data_type == TensorProto.FLOAT else ()

    def convolutions(self) -> dict[str, onnx.NodeProto]:
        found = (x for x in self._with_weights("Conv", 4) if all(map(self.shape, x.input[1:])))
        return {x.output[0]: x for x in found if self._channels_of(x) >= _NARROWEST_CONVOLUTION}

    def products(self) -> dict[str, onnx.NodeProto]:
        inferred = _ranks(self._model)
        return {
            x.output[0]: x
            for x in self._with_weights("MatMul", 2)
            if min(self.shape(x.input[1])) >= _NARROWEST_PRODUCT and inferred.get(x.input[0], 0) > 2
        }

    def end_of(self, convolution: onnx.NodeProto) -> str:
        """Gives its output, or that of a ReLU after it, which a runtime does in the same step."""
        readers = self._readers[convolution.output[0]]
        is_clipped = len(readers) == 1 and readers[0].op_type in ("Relu", "Clip")
        return (readers[0] if is_clipped else convolution).output[0]

    def keep(self, node: onnx.NodeProto) -> None:
        inputs = [self._stored(x, node.op_type) for x in node.input]
        self._append(node, inputs)

    def convolve(self, node: onnx.NodeProto) -> None:
        graph = self.graph
        images, kernel, *bias = node.input
        weights = self._values(kernel)
        by_tap = weights.transpose(2, 3, 1, 0)
        levels, scales = weight_levels(by_tap.reshape(-1, len(weights)), is_multiplied=True)
        levels = levels.reshape(by_tap.shape).transpose(3, 2, 0, 1)
        inputs = [self._round(images), self._dequantized(levels, scales)]
        for name in bias:
            steps = scales * _step_and_zero(self.ranges[images])[0]
            whole = np.clip(np.rint(self._values(name) / steps), -(2**30), 2**30)
            inputs.append(self._dequantized(whole.astype(np.int32), steps))
        graph.scope += "/result"
        self._append(node, inputs)

    def multiply(self, node: onnx.NodeProto) -> None:
        graph = self.graph
        rounded, channel_steps, row_steps = self._left_operand(node.input[0])
        weights = self._values(node.input[1]) * channel_steps[:, None]
        levels, scales = weight_levels(weights, is_multiplied=True)
        y = graph.add("MatMul", rounded, self._dequantized(levels, scales, axis=1))
        graph.name_output(graph.add("Mul", y, row_steps) if row_steps else y, node.output[0])

    def result(self) -> onnx.ModelProto:
        graph = self.graph
        used = {name for node in graph.nodes for name in node.input}
        graph.constants += [x for name, x in self._constants.items() if name in used]
        result = graph.model(list(self._model.graph.input), list(self._model.graph.output))
        result.metadata_props.extend(self._model.metadata_props)
        return result

    def _with_weights(self, op: str, rank: int) -> list[onnx.NodeProto]:
        nodes = self._model.graph.node
        return [x for x in nodes if x.op_type == op and len(self.shape(x.input[1])) == rank]

    def _channels_of(self, convolution: onnx.NodeProto) -> int:
        groups = next((x.i for x in convolution.attribute if x.name == "group"), 1)
        return groups * self.shape(convolution.input[1])[1]

    def _values(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self._constants[name])

    def _append(self, node: onnx.NodeProto, inputs: Sequence[str]) -> None:
        copy = helper.make_node(node.op_type, inputs, node.output, node.name)
        copy.attribute.extend(node.attribute)
        self.graph.nodes.append(copy)
        for name in node.output:
            if name in self.ranges:
                self._round(name)

    def _round(self, name: str) -> str:
        """Takes a tensor to 8 bits and back, once. All later nodes read the result."""
        if name not in self._rounded:
            step, zero = _step_and_zero(self.ranges[name])
            scale = self.graph.constant(step), self.graph.constant(zero, np.uint8)
            levels = self.graph.add("QuantizeLinear", name, *scale)
            self._rounded[name] = self.graph.add("DequantizeLinear", levels, *scale)
        return self._rounded[name]

    def _dequantized(self, levels: np.ndarray, scales: np.ndarray, axis: int = 0) -> str:
        graph = self.graph
        zeros = graph.constant(np.zeros(len(scales)), levels.dtype)
        return graph.add(
            "DequantizeLinear", graph.constant(levels, levels.dtype), scales, zeros, axis=axis
        )

    def _stored(self, name: str, op: str) -> str:
        """Gives an input of a node that stays in float32. A runtime widens weights as it loads."""
        shape = self.shape(name)
        if (
            op not in ("Conv", "MatMul", "Gemm")
            or len(shape) < 2
            or np.prod(shape) < _SMALLEST_WEIGHT
        ):
            return self._rounded.get(name, name)
        weights = self._values(name)
        if op == "Conv":
            levels, scales = weight_levels(weights.reshape(len(weights), -1).T, is_multiplied=False)
            levels = levels.T
            scales = scales.reshape(-1, *[1] * (weights.ndim - 1))
        else:
            levels, scales = weight_levels(weights.reshape(-1, shape[-1]), is_multiplied=False)
        stored = self.graph.constant(levels.reshape(shape), np.int8)
        return self.graph.add("Mul", self.graph.add("Cast", stored, to=TensorProto.FLOAT), scales)

    def _left_operand(self, name: str) -> tuple[str, np.ndarray, str | None]:
        """Gives it rounded within -1 and 1, each channel's factor, and any tensor of each row's.

        A large channel leaves half of its excess to the weights (Xiao et al., 2023).
        """
        if name not in self._left_operands:
            graph = self.graph
            peaks, sample = self.sizes[name]
            steps = np.sqrt(np.maximum(peaks, 1e-3 * peaks.max() + 1e-20))
            x = self._rounded.get(name, name)
            largest = (peaks / steps).max()
            row_steps = None
            if largest <= _MOST_COARSENING * np.median(np.abs(sample / steps).max(axis=1)):
                steps = steps * max(largest, 1e-10)
                shares = graph.add("Mul", x, 1 / steps)
            else:
                x = graph.add("Mul", x, 1 / steps)
                peak = graph.add("ReduceMax", graph.add("Abs", x), axes=[-1])
                row_steps = graph.add("Add", peak, 1e-20)
                shares = graph.add("Div", x, row_steps)
            scale = graph.constant(1 / _LEVELS), graph.constant(_ZERO, np.uint8)
            rounded = graph.add(
                "DequantizeLinear", graph.add("QuantizeLinear", shares, *scale), *scale
            )
            self._left_operands[name] = rounded, steps, row_steps
        return self._left_operands[name]


def _step_and_zero(bounds: Range) -> tuple[np.float32, int]:
    low = min(bounds.low, 0)
    step = np.float32(max(bounds.high - low, -low, 1e-10) / 255)
    return step, round(-low / step)


def _ranks(model: onnx.ModelProto) -> dict[str, int]:
    """Infers the number of each tensor's axes, from a copy that lacks the large constants."""
    graph = model.graph
    small = [x for x in graph.initializer if np.prod(x.dims) < _SMALLEST_WEIGHT]
    large = [x for x in graph.initializer if np.prod(x.dims) >= _SMALLEST_WEIGHT]
    inputs = [helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in large]
    light = helper.make_graph(graph.node, "light", [*graph.input, *inputs], graph.output, small)
    inferred = onnx.shape_inference.infer_shapes(
        helper.make_model(light, opset_imports=model.opset_import)
    )
    return {x.name: len(x.type.tensor_type.shape.dim) for x in inferred.graph.value_info}
