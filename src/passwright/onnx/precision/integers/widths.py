"""The widths of a node's weights and activations, and the integers that a chip has for each."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from passwright.onnx.graph.operators import attribute, optional_input
from passwright.onnx.precision.integers.grids import IntType
from passwright.onnx.precision.integers.layers import Layer
from passwright.onnx.precision.integers.operands import Role
from passwright.onnx.precision.integers.rounding import Rounded, Rounding
from passwright.onnx.rewriting.builder import Builder
from passwright.planning.chips import IntScheme

LayerBuilder = Callable[[ir.Node, ir.Value], Any]
"""Builds what stands for one of a layer's nodes, on a given input."""

ON_ANY_CPU = IntScheme(saturates=True)
"""The scheme where no chip states one. Without VNNI, x86 sums pairs of 8-bit products in 16 bits."""


def types_by_width(names: tuple[str, ...]) -> dict[int, ir.DataType]:
    return {dtype.bitwidth: dtype for dtype in (ir.DataType[name.upper()] for name in names)}


@dataclass(frozen=True)
class Widths:
    """How one node is quantised. With no `activation_bits` it is a layer, computed as `layer_in_floats` says."""

    weight_bits: int
    activation_bits: int | None
    block: int = 0
    """How many weights of a channel share a scale, if not all."""
    adapts: bool = False
    """Whether the search may give layers more bits, or activations fewer."""
    scheme: IntScheme = field(default=ON_ANY_CPU, hash=False)
    """The integers of the chip that it is for."""
    factor_bits: int | None = None
    """Those of the second of two activations that are multiplied, if they are fewer."""
    in_two_bytes: bool = False
    """Whether a table of 16 bits is stored as two of 8, which a chip may look up far more quickly."""

    @property
    def name(self) -> str:
        if self.adapts:
            return f"int{self.weight_bits}"
        return f"w{'8+8' if self.in_two_bytes else self.weight_bits}a{self.activation_bits or 32}" + (
            f"b{self.block}" if self.block else ""
        )

    @property
    def largest_weight(self) -> int:
        """The greatest magnitude of a weight's integers."""
        is_at_risk = self.scheme.saturates and (self.weight_bits, self.activation_bits) == (8, 8)
        return self._peak(7 if is_at_risk else self.weight_bits)

    @property
    def own_rounding(self) -> Rounding | None:
        """How a kernel rounds its weights, if not in the usual way. Formats with equal ones share the result."""
        return None

    @property
    def dropped(self) -> int:
        """By how much a layer's integer sums come out too low, on average."""
        dropped_bits: Mapping[Any, int] = self.scheme.dropped_bits if self.activation_bits == 16 else {}
        return int(2 ** dropped_bits.get(f"int{self.weight_bits}", 0)) // 2

    def with_bits(self, weight_bits: int, activation_bits: int | None, block: int = 0) -> Self:
        """A fixed format for the same chip."""
        return dataclasses.replace(
            self, weight_bits=weight_bits, activation_bits=activation_bits, block=block, adapts=False
        )

    def fits(self, layer: Layer) -> bool:
        """Whether the layer can have the format."""
        if self.in_two_bytes:
            return layer.is_table
        return not self.block or (layer.is_matrix and layer.width % self.block == 0)

    def is_per_channel(self, layer: Layer) -> bool:
        """Whether each channel has its own scale. In a grouped ConvTranspose, no axis runs over all channels."""
        is_grouped = layer.op_type == "ConvTranspose" and attribute(layer.nodes[0], "group", 1) > 1
        return self.scheme.per_channel and not is_grouped

    def size_of(self, layer: Layer) -> float:
        """The bytes that the layer's weight takes."""
        if layer.is_table:
            return layer.weight.size * self.type_for(Role.TABLE).dtype.itemsize
        return layer.weight.size * (self.weight_bits + (32 / self.block if self.block else 0)) / 8

    def activation_type(self, bits: int) -> IntType:
        """The chip's widest integers for values that have at most so many bits, or else its narrowest."""
        dtype = _widest(self.scheme.activations, bits)
        peak = self._peak(dtype.bitwidth) if dtype.is_signed() and self.scheme.symmetric else None
        return IntType(dtype, peak, self.scheme.avoids_zero_point_0 and dtype.is_signed())

    def type_for(self, role: Role) -> IntType:
        """The integers that stand for an input."""
        bits = (self.factor_bits if role is Role.FACTOR else None) or self.activation_bits or 8
        if role is Role.WEIGHT:
            return IntType(ir.DataType[f"INT{self.weight_bits}"], self.largest_weight)
        if role is Role.BIAS:
            return IntType(ir.DataType.INT32)
        if role in (Role.FACTOR, Role.GAIN) and self.scheme.factors is not None:
            dtype = _widest(self.scheme.factors, bits)
            return IntType(dtype, self._peak(dtype.bitwidth) if dtype.is_signed() else None)
        # The rows of a table keep their integers once they are looked up.
        return self.activation_type(self.weight_bits if role is Role.TABLE else bits)

    def weight_from(self, layer: Layer, rounded: Rounded, op: Builder) -> tuple[ir.Value, ...]:
        """The operands of the weight's DequantizeLinear."""
        dtype = self.type_for(Role.WEIGHT).dtype.numpy()
        scales = rounded.scales.ravel() if self.is_per_channel(layer) else np.array(rounded.scales.max())
        if self.block:
            scales = np.ascontiguousarray(np.moveaxis(rounded.scales[0], 0, layer.output_axis))
        levels, zero = layer.from_matrices(rounded.levels), -int(self.scheme.avoids_zero_point_0)
        arrays = (levels + zero if zero else levels).astype(dtype), scales, np.full(scales.shape, zero, dtype)
        return tuple(map(op.constant, arrays))

    def weight_attributes(self, layer: Layer) -> Mapping[str, int]:
        """Those of the weight's DequantizeLinear."""
        return {"axis": 1 - layer.output_axis, "block_size": self.block} if self.block else {"axis": layer.output_axis}

    def layer_in_floats(self, layer: Layer, rounded: Rounded, op: Builder) -> LayerBuilder:
        """How to compute the layer with the rounded weight, from floats to floats."""
        stored = self.weight_from(layer, rounded, op)

        def build(node: ir.Node, x: ir.Value) -> Any:
            weight = op.DequantizeLinear(*stored, **self.weight_attributes(layer))
            return op.like(node, x, weight, optional_input(node, 2))

        return build

    def _peak(self, bits: int) -> int:
        return min(int(2 ** (bits - 1)) - 1, self.scheme.largest_int16)


def _widest(names: tuple[str, ...], bits: int) -> ir.DataType:
    types = types_by_width(names)
    return types[max((width for width in types if width <= bits), default=min(types))]
