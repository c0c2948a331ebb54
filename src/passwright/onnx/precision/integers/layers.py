"""Layers: the nodes that multiply by a constant weight, or look up its rows."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.facts import Facts
from passwright.onnx.graph.operators import attribute, optional_input
from passwright.onnx.graph.walk import inner_nodes, is_standard, use_count
from passwright.onnx.precision.integers.observers import Rows

_SMALLEST_TABLE = 4096


class OperandPlace(NamedTuple):
    node: ir.Node
    position: int

    @property
    def value(self) -> ir.Value | None:
        return optional_input(self.node, self.position)


@dataclass(frozen=True)
class Layer:
    """One weight, with all the nodes that use it in one way. They share their format."""

    nodes: tuple[ir.Node, ...]
    weight: ir.TensorProtocol
    facts: Facts

    @property
    def name(self) -> str:
        return str(self.nodes[0].name)

    @property
    def op_type(self) -> str:
        return self.nodes[0].op_type

    @property
    def is_table(self) -> bool:
        return self.op_type == "Gather"

    @property
    def is_matrix(self) -> bool:
        return self.op_type in ("Gemm", "MatMul")

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.weight.shape.numpy())

    @property
    def output_axis(self) -> int:
        """The weight's axis along which the channels of the result lie."""
        return _output_axis(self.nodes[0])

    @property
    def groups(self) -> int:
        return int(attribute(self.nodes[0], "group", 1)) if self.op_type == "Conv" else 1

    @property
    def width(self) -> int:
        """How many products each result sums."""
        return math.prod(self.shape) // self.shape[self.output_axis]

    def as_matrices(self, array: np.ndarray) -> np.ndarray:
        """An array in the weight's shape, as one matrix for each group, with a row for each channel of the result."""
        return np.moveaxis(array, self.output_axis, 0).reshape(self.groups, -1, self.width)

    def from_matrices(self, matrices: np.ndarray) -> np.ndarray:
        others = [size for axis, size in enumerate(self.shape) if axis != self.output_axis]
        return np.ascontiguousarray(np.moveaxis(matrices.reshape(-1, *others), 0, self.output_axis))

    @property
    def rows(self) -> Rows | None:
        """The observer of what the weight is multiplied by, if there is one."""
        if self.op_type != "Conv":
            return Rows() if self.is_matrix else None
        node, kernel = self.nodes[0], self.shape[2:]
        dilations = tuple(attribute(node, "dilations", [1] * len(kernel)))
        is_same = attribute(node, "auto_pad", "").startswith("SAME")
        halves = [((size - 1) * gap + 1) // 2 * is_same for size, gap in zip(kernel, dilations)]
        return Rows(kernel, dilations, tuple(attribute(node, "pads", halves * 2)))

    @property
    def bias(self) -> OperandPlace | None:
        """Where a constant for each channel can be added for free. Nothing need be there yet."""
        node, result = self.nodes[0], self.nodes[0].outputs[0]
        if len(self.nodes) > 1 or self.rows is None:
            return None
        if self.op_type != "MatMul":
            place = OperandPlace(node, 2)
        elif use_count(result) == 1 and result.uses() and is_standard((use := next(iter(result.uses()))).node, "Add"):
            place = OperandPlace(use.node, 1 - use.idx)
        else:
            return None
        tensor = self.facts.tensor(place.value)
        is_vector = tensor is not None and tuple(tensor.shape.numpy()) == (self.shape[self.output_axis],)
        return place if place.node.graph is node.graph and (place.value is None or is_vector) else None


def weight_position(node: ir.Node, facts: Facts) -> int | None:
    """Which input is the node's weight. None if it is no layer."""
    position = 0 if is_standard(node, "Gather") else 1
    if not is_standard(node, "Conv", "ConvTranspose", "Gather", "Gemm", "MatMul"):
        return None
    weight = facts.tensor(node.inputs[position])
    if weight is None or weight.dtype != ir.DataType.FLOAT or not weight.size:
        return None
    if node.op_type == "Gather":
        is_table = len(weight.shape) == 2 and weight.size >= _SMALLEST_TABLE and attribute(node, "axis", 0) == 0
        return position if is_table and weight.shape[1] != 1 else None
    is_scaled = attribute(node, "alpha", 1.0) != 1 or attribute(node, "beta", 1.0) != 1 or attribute(node, "transA", 0)
    return None if is_scaled or (node.op_type == "MatMul" and len(weight.shape) != 2) else position


def layers_of(facts: Facts) -> list[Layer]:
    """Those of the main graph."""
    return _layers_among(facts.model.graph, facts)


def layers_inside(node: ir.Node, facts: Facts) -> list[Layer]:
    """Those in the bodies of an If, a Loop or a Scan that multiply by their weights."""
    return [layer for layer in _layers_among(inner_nodes(node), facts) if not layer.is_table]


def _layers_among(nodes: Iterable[ir.Node], facts: Facts) -> list[Layer]:
    users: dict[tuple[ir.Value | None, str, int, int], list[ir.Node]] = {}
    for node in nodes:
        if (position := weight_position(node, facts)) is not None:
            way = node.op_type, _output_axis(node), attribute(node, "group", 1)
            users.setdefault((node.inputs[position], *way), []).append(node)
    return [
        Layer(tuple(nodes), weight, facts) for (value, *_), nodes in users.items() if (weight := facts.tensor(value))
    ]


def _output_axis(node: ir.Node) -> int:
    return 0 if node.op_type in ("Conv", "Gather") or attribute(node, "transB", 0) else 1
