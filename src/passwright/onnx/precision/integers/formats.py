"""The integer formats."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from passwright.base.interval import EMPTY, Interval
from passwright.onnx.analysis.facts import Fact, Facts
from passwright.onnx.analysis.inference import facts_about
from passwright.onnx.analysis.view import OnnxOp
from passwright.onnx.graph import weights
from passwright.onnx.graph.names import names_of
from passwright.onnx.graph.operators import optional_input
from passwright.onnx.graph.walk import is_standard
from passwright.onnx.precision.angles import TabulateAngles
from passwright.onnx.precision.floats import RoundingFormat
from passwright.onnx.precision.integers.equalising import EqualiseChannels, watch_channels
from passwright.onnx.precision.integers.grids import LARGEST_INT16, UNSIGNED, Grid
from passwright.onnx.precision.integers.layers import Layer, layers_of, weight_position
from passwright.onnx.precision.integers.observers import LEAST_FILL, OpenScores
from passwright.onnx.precision.integers.operands import Role, float_outputs, is_quantisable, keeps_grid, roles
from passwright.onnx.precision.integers.preparing import ScaleRows, SplitNormScales, TransposeWeights
from passwright.onnx.precision.integers.rounding import Rounded
from passwright.onnx.precision.integers.streams import TameStreams, watch_streams
from passwright.onnx.precision.mask_shifts import ShiftMasks, SplitFedMasks, UnfoldMasks
from passwright.onnx.precision.masks import SOFTMAXES, RepairMasks
from passwright.onnx.rewriting.builder import Builder
from passwright.passes.base import Pass
from passwright.verification.observers import Ranges, Statistics, Watch, joined

LayerBuilder = Callable[[ir.Node, ir.Value], Any]
"""Builds what stands for one of a layer's nodes, on a given input."""

BLOCK = 32
_CLOSED = 12
"""A score this far below another gets less than one 16-bit step of the Softmax."""


@dataclass(frozen=True)
class Integers(RoundingFormat):
    """Quantised weights and activations, in Q/DQ form. Weights are symmetric, with a scale for each channel.

    With no `activation_bits`, only layers have the format, and each is computed as `layer_in_floats` says.
    """

    weight_bits: int
    activation_bits: int | None
    block: int = 0
    """How many weights of a channel share a scale, if not all."""
    adapts: bool = False
    """Whether the search may give layers more bits, or activations fewer."""
    has_int16: bool = True
    """Whether a weight, a norm's scale or a MatMul's second operand may have 16 bits."""
    saturates: bool = True
    """Whether pairs of 8-bit products may be summed in 16 bits, as on x86 without VNNI. Weights then give up a bit."""

    truncates: bool = False
    """Whether its 16-bit kernels drop the low bits of their sums, as Qualcomm's do. Biases make up for it."""

    approximations = ("erf_by_quintic",)
    largest = math.inf

    @property
    def name(self) -> str:  # type: ignore[override]
        if self.adapts:
            return f"int{self.weight_bits}"
        return f"w{self.weight_bits}a{self.activation_bits or 32}" + (f"b{self.block}" if self.block else "")

    @property
    def largest_weight(self) -> int:
        """The greatest magnitude of a weight's integers."""
        is_at_risk = self.saturates and (self.weight_bits, self.activation_bits) == (8, 8)
        return min(int(2 ** (self.weight_bits - (2 if is_at_risk else 1))) - 1, LARGEST_INT16)

    @property
    def dropped(self) -> int:
        """By how much a layer's integer sums come out too low, on average."""
        if not self.truncates or self.activation_bits != 16:
            return 0
        return {8: 2**7, 16: 2**15}.get(self.weight_bits, 0)

    def with_bits(self, weight_bits: int, activation_bits: int | None, block: int = 0) -> Integers:
        """A fixed format for the same device."""
        return dataclasses.replace(
            self, weight_bits=weight_bits, activation_bits=activation_bits, block=block, adapts=False
        )

    def ladder(self) -> list[Integers]:
        """The formats that the search may give a layer, from the smallest up."""
        rungs = [(4, 0), (4, BLOCK), (8, 0), *([(16, 0)] if self.has_int16 else [])]
        if not self.adapts:
            return [self]
        return [self.with_bits(bits, self.activation_bits, block) for bits, block in rungs if bits >= self.weight_bits]

    def fits(self, layer: Layer) -> bool:
        """Whether the layer can have the format."""
        return not self.block or (layer.is_matrix and layer.width % self.block == 0)

    def size_of(self, layer: Layer) -> float:
        """The bytes that the layer's weight takes."""
        bits = max(self.weight_bits, 8) if layer.is_table else self.weight_bits + (32 / self.block if self.block else 0)
        return layer.weight.size * bits / 8

    def dtype_for(self, role: Role) -> ir.DataType:
        """That of the integers which stand for an input."""
        is_wide = self.activation_bits == 16 and self.has_int16
        return {
            Role.DATA: UNSIGNED[self.activation_bits or 8],
            Role.WEIGHT: ir.DataType[f"INT{self.weight_bits}"],
            Role.TABLE: UNSIGNED[max(self.weight_bits, 8)],
            # Qualcomm's compiler takes an unsigned 16-bit factor for an 8-bit one, and refuses such a gain.
            Role.FACTOR: ir.DataType.INT16 if is_wide else ir.DataType.UINT8,
            Role.GAIN: ir.DataType.INT16 if is_wide else ir.DataType.UINT8,
            Role.BIAS: ir.DataType.INT32,
        }[role]

    def rounded_inputs(self, node: ir.Node, facts: Facts) -> Collection[int]:
        return roles(node, facts) if is_quantisable(node, facts) else ()

    def twin(self, op: OnnxOp) -> OnnxOp | None:
        node, facts = op.node, op.facts
        if not is_quantisable(node, facts) or not (self.activation_bits or weight_position(node, facts)):
            return None
        return op if self.activation_bits is None else _between_dq_and_q(op, self)

    def repairs(self) -> Sequence[Pass]:
        if self.activation_bits is None:
            return [TransposeWeights()]
        return [TransposeWeights(), UnfoldMasks(), SplitFedMasks(), *([] if self.has_int16 else [SplitNormScales()])]

    def watch(self, model: ir.Model) -> Watch:
        scores = (node.inputs[0] for node in model.graph if is_standard(node, *SOFTMAXES))
        facts = facts_about(model)
        return joined(
            [{OpenScores(): names_of(filter(None, scores))}, watch_channels(layers_of(facts)), watch_streams(facts)]
        )

    def scalings(self, statistics: Statistics) -> Sequence[Pass]:
        # Headroom takes some of 16 bits, and the layers that matter get wider weights.
        weight_bits = 8 if self.adapts else self.weight_bits
        equalising = EqualiseChannels(statistics, weight_bits, 11 if self.activation_bits == 16 else 8)
        if self.activation_bits is None:
            return [equalising]
        scores = EMPTY
        for each in statistics.get(OpenScores(), {}).values():
            scores = scores.hull(each)
        # The repair levels all that lies below half of the fill, which no open score may reach.
        fill = -2 * (_CLOSED + 2 * scores.hull(Interval(0, 0)).peak)
        masks = [ShiftMasks(fill), RepairMasks(fill, LEAST_FILL)]
        return [*masks, TabulateAngles(statistics[Ranges()]), ScaleRows(), equalising, TameStreams(statistics)]

    def weight_from(self, layer: Layer, rounded: Rounded, op: Builder) -> tuple[ir.Value, ...]:
        """The operands of the weight's DequantizeLinear."""
        dtype = self.dtype_for(Role.WEIGHT).numpy()
        scales = rounded.scales.ravel()
        if self.block:
            scales = np.ascontiguousarray(np.moveaxis(rounded.scales[0], 0, layer.output_axis))
        arrays = layer.from_matrices(rounded.levels).astype(dtype), scales, np.zeros(scales.shape, dtype)
        return tuple(map(op.constant, arrays))

    def weight_attributes(self, layer: Layer) -> Mapping[str, int]:
        """Those of the weight's DequantizeLinear."""
        return {"axis": 1 - layer.output_axis, "block_size": self.block} if self.block else {"axis": layer.output_axis}

    def layer_in_floats(self, layer: Layer, rounded: Rounded, op: Builder) -> LayerBuilder:
        """How to compute the layer with the rounded weight, from floats to floats."""
        stored = self.weight_from(layer, rounded, op)

        def build(node: ir.Node, x: ir.Value) -> Any:
            weight = op.DequantizeLinear(*stored, **self.weight_attributes(layer))
            attributes: dict[str, Any] = dict(node.attributes)
            return op.build(node.op_type, x, weight, optional_input(node, 2), **attributes)

        return build


def _between_dq_and_q(op: OnnxOp, integers: Integers) -> OnnxOp:
    """A loose node like this one in Q/DQ form, with made-up numbers."""
    node, facts, build = op.node, op.facts, Builder(op.facts)
    found = roles(node, facts)

    def like(value: ir.Value, dtype: ir.DataType | None = None) -> ir.Value:
        fact, tensor = facts[value], facts.tensor(value)
        if tensor is not None and dtype is not None:
            shape = tensor.shape.numpy()
            tensor = weights.derived(lambda _: np.ones(shape, np.int8), [tensor], dtype, shape)
        facts.assume(made := ir.Value(const_value=tensor), fact if dtype is None else Fact(dtype, fact.dims))
        return made

    operands: list[ir.Value | None] = []
    attributes: Mapping[str, int]
    shape: Sequence[int]
    scale_shape: Sequence[int] = ()
    for position, value in enumerate(node.inputs):
        if value is None or position not in found:
            operands.append(value and like(value))
            continue
        dtype, attributes = integers.dtype_for(found[position]), {}
        if found[position] is Role.WEIGHT and (tensor := facts.tensor(value)):
            layer = Layer((node,), tensor, facts)
            attributes, scale_shape = integers.weight_attributes(layer), [layer.shape[layer.output_axis]]
            blocks = [size if axis == layer.output_axis else size // BLOCK for axis, size in enumerate(layer.shape)]
            shape = blocks if integers.block else scale_shape
        elif found[position] is Role.BIAS:
            shape, attributes = scale_shape, {"axis": 0}
        else:
            shape = ()
        scale = np.full(shape, 2.0**-16 if found[position] is Role.BIAS else 2.0**-8, np.float32)
        operands.append(build.DequantizeLinear(like(value, dtype), scale, np.zeros(shape, dtype.numpy()), **attributes))
        facts.assume(build.built[-1].outputs[0], Fact(ir.DataType.FLOAT, facts[value].dims))
    outputs = [ir.Value(name=value.name) for value in node.outputs]
    twin = ir.Node("", node.op_type, operands, node.attributes.values(), outputs=outputs, name=node.name)
    result = integers.dtype_for(Role.TABLE if Role.TABLE in found.values() else Role.DATA)
    grid = Grid(2.0**-8 if keeps_grid(node) else 2.0**-7, 0, result)
    for old, new in zip(node.outputs, outputs):
        facts.assume(new, facts[old])
        if old in float_outputs(node, facts):
            facts.assume(build.QuantizeLinear(new, *grid.operands), Fact(result, facts[old].dims))
    return OnnxOp(twin, facts)
