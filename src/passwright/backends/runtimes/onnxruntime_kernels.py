"""The integer kernels of onnxruntime's CPU provider, as formats for single layers.

Without VNNI, x86 sums pairs of unsigned times signed bytes in 16 bits, which can overflow. A pair is the products
at 2k and 2k + 1 along the input. So signed weights have 7 bits here, or else 8 with the sum of each pair within 127.
Other weights of 8 bits are unsigned, which some CPUs take longer over.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from passwright.backends.runtimes.onnxruntime_weights import KernelRounding, rotation
from passwright.onnx.graph.operators import optional_input
from passwright.onnx.precision.integers.formats import Integers
from passwright.onnx.precision.integers.layers import Layer
from passwright.onnx.precision.integers.rounding import Rounded, Rounding
from passwright.onnx.precision.integers.widths import LayerBuilder
from passwright.onnx.rewriting.builder import Builder

_DOMAIN = "com.microsoft"
_LEAST_PEAK = 1e-30
_IN_INT8 = 4
"""The `accuracy_level` at which MatMulNBits quantises each block of its input too."""
_SMALL_ROTATION, _LARGE_ROTATION = 32, 128
"""Rotating n channels together takes n products for each, and shrinks an outlier by the root of n."""


class _Input(NamedTuple):
    """What a kernel reads in the place of a layer's input."""

    value: ir.Value
    peaks: ir.Value | None
    """What its rows were divided by."""


def _plus(product: ir.Value, bias: ir.Value | None, op: Builder) -> Any:
    return product if bias is None else op.Add(product, bias)


def _biases(node: ir.Node, layer: Layer, rounded: Rounded, op: Builder) -> tuple[ir.Value | None, ir.Value | None]:
    """What to add to the product: a vector with a number for each channel, which a kernel can take, and any other."""
    bias = optional_input(node, 2)
    is_vector = bias is not None and layer.facts[bias].dims == (layer.shape[layer.output_axis],)
    if rounded.at_centre is None:
        return (bias, None) if is_vector else (None, bias)
    if is_vector and op.is_constant(bias):
        return op.constant(op.array(bias) + rounded.at_centre), None
    return op.constant(rounded.at_centre), bias


def _stored_rotation(size: int, op: Builder) -> ir.Value:
    """The matrix as a constant, of which a model needs only one."""
    stored: dict[int, ir.Value] = op.memo(rotation)
    if size not in stored:
        stored[size] = op.constant(rotation(size))
    return stored[size]


@dataclass(frozen=True)
class Dynamic(Integers):
    """The input is quantised to 8 bits on each call, by its own range."""

    by_rows: bool = False
    """Whether each row is first divided by its peak, so that one loud token does not cost the others their levels."""

    in_pairs: bool = False
    """Whether 8-bit weights are signed, and small enough in pairs that their products can't overflow."""
    rotated: int = 0
    """How many channels of the centred input are rotated together, if any."""

    @property
    def name(self) -> str:  # type: ignore[override]
        words = [f"dynamic w{self.weight_bits}"]
        if self.in_pairs:
            words.append("in pairs")
        if self.rotated:
            words.append(f"rotated {self.rotated}")
        if self.by_rows:
            words.append("by rows")
        return " ".join(words)

    @property
    def own_rounding(self) -> Rounding | None:
        if not (self.in_pairs or self.rotated):
            return None
        return KernelRounding(self.largest_weight, self.in_pairs, self.rotated)

    def is_finer_than(self, other: Integers) -> bool:
        if not isinstance(other, Dynamic) or (self.rotated, self.by_rows) != (other.rotated, other.by_rows):
            return False
        return (self.weight_bits, not self.in_pairs) > (other.weight_bits, not other.in_pairs)

    def fits(self, layer: Layer) -> bool:
        return layer.is_matrix and layer.width % (self.rotated or 1) == 0

    def size_of(self, layer: Layer) -> float:
        return layer.weight.size

    def layer_in_floats(self, layer: Layer, rounded: Rounded, op: Builder) -> LayerBuilder:
        levels, scales, zero = rounded.levels[0].T, rounded.scales.ravel(), None
        if self.weight_bits == 8 and not self.in_pairs:
            levels, zero = (levels.astype(np.int16) + 128).astype(np.uint8), op.constant(np.uint8(128))
        stored = op.constant(np.ascontiguousarray(levels)), op.constant(scales), zero

        def build(node: ir.Node, x: ir.Value) -> Any:
            vector, other = _biases(node, layer, rounded, op)
            x, peaks = self._shared_input(node, x, rounded.centre, op)
            if peaks is None:
                return _plus(op.DynamicQuantizeMatMul(x, *stored, vector, domain=_DOMAIN), other, op)
            product = op.Mul(op.DynamicQuantizeMatMul(x, *stored, domain=_DOMAIN), peaks)
            return _plus(_plus(product, vector, op), other, op)

        return build

    def _shared_input(self, node: ir.Node, x: ir.Value, centre: np.ndarray | None, op: Builder) -> _Input:
        """Prepare the input, unless that was done in the same way for an earlier node of the same graph."""
        prepared: dict[object, _Input] = op.memo(Dynamic)
        key = x, self.rotated, self.by_rows, None if centre is None else centre.tobytes()
        if key not in prepared or prepared[key].value.graph is not node.graph:
            prepared[key] = self._input(x, centre, op)
        return prepared[key]

    def _input(self, x: ir.Value, centre: np.ndarray | None, op: Builder) -> _Input:
        if centre is not None:
            x = op.Sub(x, centre)
        if self.rotated:
            blocks = op.MatMul(op.Reshape(x, [-1, self.rotated]), _stored_rotation(self.rotated, op))
            x = op.Reshape(blocks, op.Shape(x), allowzero=1)
        if not self.by_rows:
            return _Input(x, None)
        peaks = op.Max(op.ReduceMax(op.Abs(x), axes=[-1]), _LEAST_PEAK)
        return _Input(op.Div(x, peaks), peaks)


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
            product = op.MatMulNBits(x, *stored, **sizes, accuracy_level=_IN_INT8, domain=_DOMAIN)
            return _plus(product, optional_input(node, 2), op)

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
    Dynamic(8, None, rotated=_SMALL_ROTATION),
    Dynamic(8, None, rotated=_SMALL_ROTATION, by_rows=True),
    Dynamic(8, None, rotated=_LARGE_ROTATION, by_rows=True),
    Dynamic(8, None, in_pairs=True),
    Dynamic(8, None, in_pairs=True, by_rows=True),
    Dynamic(8, None, in_pairs=True, rotated=_SMALL_ROTATION),
    Dynamic(8, None, in_pairs=True, rotated=_SMALL_ROTATION, by_rows=True),
    Dynamic(8, None, in_pairs=True, rotated=_LARGE_ROTATION, by_rows=True),
    Blocks(8, None, 128),
    Blocks(8, None, 32),
    Blocks(4, None, 32),
    Static(8, 8),
)
