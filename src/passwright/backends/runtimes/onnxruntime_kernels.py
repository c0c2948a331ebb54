"""The integer kernels of onnxruntime's CPU provider, as formats for single layers.

Without VNNI, x86 sums pairs of unsigned times signed bytes in 16 bits, which can overflow. So signed weights have
7 bits here, and weights of 8 bits are unsigned.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from passwright.onnx.graph.operators import optional_input
from passwright.onnx.precision.integers.formats import Integers
from passwright.onnx.precision.integers.layers import Layer
from passwright.onnx.precision.integers.rounding import Rounded
from passwright.onnx.precision.integers.widths import LayerBuilder
from passwright.onnx.rewriting.builder import Builder

_DOMAIN = "com.microsoft"
_LEAST_PEAK = 1e-30
_IN_INT8 = 4
"""The `accuracy_level` at which MatMulNBits quantises each block of its input too."""


def _plus_bias(product: ir.Value, node: ir.Node, op: Builder) -> Any:
    return product if (bias := optional_input(node, 2)) is None else op.Add(product, bias)


def _is_vector(bias: ir.Value | None, layer: Layer) -> bool:
    return bias is not None and layer.facts[bias].dims == (layer.shape[layer.output_axis],)


@dataclass(frozen=True)
class Dynamic(Integers):
    """The input is quantised to 8 bits on each call, by its own range."""

    by_rows: bool = False
    """Whether each row is first divided by its peak, so that one loud token does not cost the others their levels."""

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"dynamic w{self.weight_bits}" + (" by rows" if self.by_rows else "")

    def fits(self, layer: Layer) -> bool:
        return layer.is_matrix

    def size_of(self, layer: Layer) -> float:
        return layer.weight.size

    def layer_in_floats(self, layer: Layer, rounded: Rounded, op: Builder) -> LayerBuilder:
        levels, scales, zero = rounded.levels[0].T, rounded.scales.ravel(), None
        if self.weight_bits == 8:
            levels, zero = (levels.astype(np.int16) + 128).astype(np.uint8), op.constant(np.uint8(128))
        stored = op.constant(np.ascontiguousarray(levels)), op.constant(scales), zero

        def build(node: ir.Node, x: ir.Value) -> Any:
            if self.by_rows:
                peaks = op.Max(op.ReduceMax(op.Abs(x), axes=[-1]), _LEAST_PEAK)
                return _plus_bias(
                    op.Mul(op.DynamicQuantizeMatMul(op.Div(x, peaks), *stored, domain=_DOMAIN), peaks), node, op
                )
            if _is_vector(bias := optional_input(node, 2), layer):
                return op.DynamicQuantizeMatMul(x, *stored, bias, domain=_DOMAIN)
            return _plus_bias(op.DynamicQuantizeMatMul(x, *stored, domain=_DOMAIN), node, op)

        return build


@dataclass(frozen=True)
class Blocks(Integers):
    """The weight is stored in blocks with a scale each. Each block of the input is quantised by its own range."""

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"blocks of {self.block} w{self.weight_bits}"

    def layer_in_floats(self, layer: Layer, rounded: Rounded, op: Builder) -> LayerBuilder:
        channels = rounded.levels.shape[1]
        levels = (rounded.levels.astype(np.int16) + 2 ** (self.weight_bits - 1)).astype(np.uint8)
        levels = levels.reshape(channels, -1, self.block)
        if self.weight_bits == 4:
            levels = levels[..., ::2] | levels[..., 1::2] << 4
        stored = op.constant(levels), op.constant(rounded.scales[0])
        sizes = {"K": layer.width, "N": channels, "bits": self.weight_bits, "block_size": self.block}

        def build(node: ir.Node, x: ir.Value) -> Any:
            return _plus_bias(op.MatMulNBits(x, *stored, **sizes, accuracy_level=_IN_INT8, domain=_DOMAIN), node, op)

        return build


@dataclass(frozen=True)
class Static(Integers):
    """Q/DQ form at 8 bits, which the provider fuses. For a matrix, the dynamic kernel is as fast and errs less."""

    def fits(self, layer: Layer) -> bool:
        return layer.op_type == "Conv"


CPU_FORMATS = (
    Dynamic(7, None),
    Dynamic(8, None),
    Dynamic(7, None, by_rows=True),
    Dynamic(8, None, by_rows=True),
    Blocks(8, None, 128),
    Blocks(8, None, 32),
    Blocks(4, None, 32),
    Static(8, 8),
)
