"""Rewriting an ONNX model for int8, in standard operators.

No scale is shared between the images of a batch, so an answer does not depend on the others.
"""

from __future__ import annotations

import collections
import enum
import functools
from typing import Iterable, NamedTuple, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ipu_train.results.export.onnx.calibration import Activations, Range, measure
from ipu_train.results.export.onnx.graph import GraphBuilder
from ipu_train.results.export.onnx.rounding import (
    LevelGrid,
    Rounding,
    choose_rounding,
    weight_levels,
)

# A first layer's few channels and a head's single row gain no speed from int8.
_NARROWEST_CONVOLUTION = 8
_NARROWEST_PRODUCT = 128
_SMALLEST_WEIGHT = 256


class Extent(enum.IntEnum):
    """What computes in int8. Any other layer only stores its weights so."""

    NOTHING = 0
    PRODUCTS = 1
    CONVOLUTIONS_TOO = 2


def quantized(model: onnx.ModelProto, extent: Extent, batches: Iterable[np.ndarray]) -> bytes:
    """Gives the model in int8. The `batches` of images set the scales that are fixed."""
    rewriter = _Rewriter(model)
    convolutions = rewriter.convolutions() if extent >= Extent.CONVOLUTIONS_TOO else {}
    products = rewriter.products if extent >= Extent.PRODUCTS else {}
    ends = {
        *(x.input[0] for x in convolutions.values()),
        *map(rewriter.end_of, convolutions.values()),
    }
    widths = {x.input[0]: rewriter.shape(x.input[1])[0] for x in products.values()}
    if ends or widths:
        rewriter.ranges, rewriter.rows = measure(model, sorted(ends), widths, batches)
    for node in model.graph.node:
        rewriter.graph.scope = f"{node.output[0]}/int8"
        if node.output[0] in convolutions:
            rewriter.convolve(node)
        elif node.output[0] in products:
            rewriter.multiply(node)
        elif node.output[0] not in rewriter.absorbed:
            rewriter.keep(node)
    return rewriter.result().SerializeToString()


class _Operand(NamedTuple):
    """The names of a product's left levels, and of the rows' peaks if those divided them."""

    levels: str
    rounding: Rounding
    peaks: str | None


class _Rewriter:
    """Copies a model's nodes in order, each as it is or in int8."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.graph = GraphBuilder()
        self.ranges: dict[str, Range] = {}
        self.rows: dict[str, Activations] = {}
        #: The outputs of the nodes that a product has taken in.
        self.absorbed: set[str] = set()
        self._model = model
        self._constants = {x.name: x for x in model.graph.initializer}
        self._makers = {x.output[0]: x for x in model.graph.node}
        self._readers = collections.defaultdict(list)
        for node in model.graph.node:
            for name in node.input:
                self._readers[name].append(node)
        self._rounded: dict[str, str] = {}
        self._rescaled_norms: set[str] = set()
        self._left_operands: dict[str, _Operand] = {}

    def shape(self, name: str) -> Sequence[int]:
        """Gives the shape of a float32 constant, or none for any other tensor."""
        constant = self._constants.get(name)
        return constant.dims if constant and constant.data_type == TensorProto.FLOAT else ()

    def convolutions(self) -> dict[str, onnx.NodeProto]:
        found = (x for x in self._with_weights("Conv", 4) if all(map(self.shape, x.input[1:])))
        return {x.output[0]: x for x in found if self._channels_of(x) >= _NARROWEST_CONVOLUTION}

    @functools.cached_property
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
            steps = scales * LevelGrid.covering(self.ranges[images]).step
            whole = np.clip(np.rint(self._values(name) / steps), -(2**30), 2**30)
            inputs.append(self._dequantized(whole.astype(np.int32), steps))
        graph.scope += "/result"
        self._append(node, inputs)

    def multiply(self, node: onnx.NodeProto) -> None:
        """Writes a product, with any bias and any scale for each column that follow it."""
        graph = self.graph
        left, rounding, peaks = self._left_operand(node.input[0])
        end, bias = self._absorb(node, "Add")
        end, factors = self._absorb(end, "Mul")
        levels, scales = weight_levels(rounding.weights(self._values(node.input[1])), True)
        if factors is not None:
            scales = scales * factors
        zero = graph.constant(rounding.grid.zero, np.uint8)
        sums = graph.add("MatMulInteger", left, graph.constant(levels, np.int8), zero)
        steps = graph.add("Mul", self._one, scales * rounding.grid.step)
        y = graph.add("Mul", graph.add("Cast", sums, to=TensorProto.FLOAT), steps)
        if peaks:
            y = graph.add("Mul", y, peaks)
        if bias is not None:
            y = graph.add("Add", y, bias if factors is None else bias * factors)
        graph.name_output(y, end.output[0])

    def result(self) -> onnx.ModelProto:
        graph = self.graph
        read = {name for node in graph.nodes for name in node.input}
        replaced = self._rescaled_norms - read
        graph.nodes = [node for node in graph.nodes if node.output[0] not in replaced]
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
            grid = self._constants_of(LevelGrid.covering(self.ranges[name]))
            levels = self.graph.add("QuantizeLinear", name, *grid)
            self._rounded[name] = self.graph.add("DequantizeLinear", levels, *grid)
        return self._rounded[name]

    def _constants_of(self, grid: LevelGrid) -> tuple[str, str]:
        return self.graph.constant(grid.step), self.graph.constant(grid.zero, np.uint8)

    def _dequantized(self, levels: np.ndarray, scales: np.ndarray) -> str:
        graph = self.graph
        zeros = graph.constant(np.zeros(len(scales)), levels.dtype)
        return graph.add(
            "DequantizeLinear", graph.constant(levels, levels.dtype), scales, zeros, axis=0
        )

    @functools.cached_property
    def _one(self) -> str:
        """A 1 that is no constant.

        ONNX Runtime fuses a product with its scale and bias only if the scale is itself a product,
        and would fold one of constants first.
        """
        size = self.graph.add("Size", self._model.graph.input[0].name)
        return self.graph.add("Sign", self.graph.add("Cast", size, to=TensorProto.FLOAT))

    def _absorb(self, node: onnx.NodeProto, op: str) -> tuple[onnx.NodeProto, np.ndarray | None]:
        """Gives the `op` that alone reads a node and its vector, or else the node and None."""
        readers = self._readers[node.output[0]]
        if [x.op_type for x in readers] != [op] or len(self.shape(readers[0].input[1])) != 1:
            return node, None
        self.absorbed.add(readers[0].output[0])
        return readers[0], self._values(readers[0].input[1])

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

    def _left_operand(self, name: str) -> _Operand:
        """Rounds a tensor once, for all the products that read it."""
        if name not in self._left_operands:
            readers = [x for x in self._readers[name] if x.output[0] in self.products]
            matrix = np.hstack([self._values(x.input[1]) for x in readers])
            rounding = choose_rounding(self.rows[name], matrix, self._is_from_norm(name))
            graph = self.graph
            x = self._divided(name, rounding.divisors)
            peaks = None
            if rounding.by_row:
                peaks = graph.add("ReduceMax", graph.add("Abs", x), axes=[-1])
                peaks = graph.add("Add", peaks, 1e-20)
                x = graph.add("Div", x, peaks)
            levels = graph.add("QuantizeLinear", x, *self._constants_of(rounding.grid))
            self._left_operands[name] = _Operand(levels, rounding, peaks)
        return self._left_operands[name]

    def _is_from_norm(self, name: str) -> bool:
        maker = self._makers.get(name)
        if maker is None or maker.op_type != "LayerNormalization" or name in self._rounded:
            return False
        return all(map(self.shape, maker.input[1:]))

    def _divided(self, name: str, divisors: np.ndarray | None) -> str:
        """Divides each channel. A layer norm does that at no cost."""
        if divisors is None:
            return self._rounded.get(name, name)
        if not self._is_from_norm(name):
            return self.graph.add("Mul", self._rounded.get(name, name), 1 / divisors)
        self._rescaled_norms.add(name)
        norm = self._makers[name]
        source, *weights = norm.input
        divided = (self._values(x) / divisors for x in weights)
        attributes = {x.name: helper.get_attribute_value(x) for x in norm.attribute}
        source = self._rounded.get(source, source)
        return self.graph.add("LayerNormalization", source, *divided, **attributes)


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
