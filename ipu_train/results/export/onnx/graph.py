"""Building an ONNX graph, a node at a time."""

from __future__ import annotations

import collections
from typing import NamedTuple

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

OPSET = 17
_IR_VERSION = 8


class Value(NamedTuple):
    """A tensor by its name. Keras has the channels last, and ONNX's convolutions first."""

    name: str
    channels_first: bool = False


class GraphBuilder:
    """Collects nodes and constants, and names each after its `scope`."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.scope = ""
        self._counts: collections.Counter[str] = collections.Counter()
        self._transposed: dict[Value, Value] = {}

    def add(self, op: str, *inputs: str | ArrayLike, **attributes: object) -> str:
        """Adds a node, and gives its output's name. An input that is no name is a float32."""
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        output = self._name(op)
        self.nodes.append(helper.make_node(op, names, [output], output, **attributes))  # type: ignore[arg-type]
        return output

    def constant(self, values: ArrayLike, dtype: DTypeLike = np.float32) -> str:
        name = self._name("constant")
        self.constants.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def integers(self, values: ArrayLike) -> str:
        return self.constant(values, np.int64)

    def laid_out(self, value: Value, channels_first: bool = False) -> str:
        """Gives a tensor in this layout. Only images have the other one."""
        if value.channels_first == channels_first:
            return value.name
        if value not in self._transposed:
            order = (0, 3, 1, 2) if channels_first else (0, 2, 3, 1)
            other = Value(self.add("Transpose", value.name, perm=order), channels_first)
            self._transposed[value] = other
            self._transposed[other] = value
        return self._transposed[value].name

    def name_output(self, value: str, name: str) -> None:
        self.nodes.append(helper.make_node("Identity", [value], [name], name))

    def model(
        self, inputs: list[onnx.ValueInfoProto], outputs: list[onnx.ValueInfoProto]
    ) -> onnx.ModelProto:
        graph = helper.make_graph(self.nodes, "classifier", inputs, outputs, self.constants)
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)

    def _name(self, kind: str) -> str:
        stem = f"{self.scope}/{kind}"
        self._counts[stem] += 1
        return f"{stem}_{self._counts[stem]}"
