"""Writing nodes in Q/DQ form: each reads its floats from a DequantizeLinear, and gives them to a QuantizeLinear."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from passwright.base.interval import Interval
from passwright.onnx.graph.walk import is_standard, subgraphs, use_count
from passwright.onnx.precision.integers.calibration import LARGEST_BIAS, Calibration
from passwright.onnx.precision.integers.evening.packed_edges import PartGrids, edge_factors
from passwright.onnx.precision.integers.folding import MADE_UP_FOR
from passwright.onnx.precision.integers.grids import Grid, IntType
from passwright.onnx.precision.integers.layers import Layer, layers_inside, layers_of
from passwright.onnx.precision.integers.operands import Role, float_outputs, keeps_grid, roles
from passwright.onnx.precision.integers.rounding import rounded, scales_for
from passwright.onnx.precision.integers.widths import LayerBuilder, Widths
from passwright.onnx.rewriting.conditions import inputs, only_reader
from passwright.onnx.rewriting.editor import Editor
from passwright.passes.base import Pass

_Operands = tuple[ir.Value, ...]
"""Those of a DequantizeLinear: the integers, their scale and their zero point."""


@dataclass(frozen=True)
class Quantise(Pass):
    """Give each node of these names its format. A value's name passes to its rounded form."""

    formats: Mapping[str, Widths] = field(repr=False)
    calibration: Calibration = field(repr=False)

    def run(self, model: ir.Model) -> bool:
        _Quantiser(Editor(model), self.formats, self.calibration).run()
        return bool(self.formats)


class _Quantiser:
    def __init__(self, editor: Editor, formats: Mapping[str, Widths], calibration: Calibration) -> None:
        self._editor, self._op, self._facts, self._calibration = editor, editor.op, editor.facts, calibration
        self._formats = {node: formats[str(node.name)] for node in editor.nodes if node.name in formats}
        self._layers = {node: layer for layer in layers_of(editor.facts) for node in layer.nodes}
        self._held: dict[ir.Value, dict[ir.DataType, tuple[_Operands, Grid]]] = {}
        """For each float, the integers that stand for it. The first are the ones that its maker gives."""
        self._weights: dict[tuple[str, Widths], _Operands] = {}
        self._tables: dict[ir.Value, tuple[ir.Value, ir.Value]] = {}
        self._constants = functools.cache(lambda grid: tuple(map(self._op.constant, grid.operands)))

    def run(self) -> None:
        editor = self._editor
        for layer in dict.fromkeys(layer for node, layer in self._layers.items() if node in self._formats):
            self._correct_bias(layer)
        plans = {node: (roles(node, self._facts), float_outputs(node, self._facts)) for node in self._formats}
        builders = functools.cache(self._builder)
        for node, integers in self._formats.items():
            if subgraphs(node):
                self._round_weights_inside(node, integers)
            elif integers.activation_bits is None:
                editor.replace(node.outputs[0], builders(self._layers[node], integers)(node, inputs(node)[0]))
            elif integers.in_two_bytes and integers.activation_bits == 16:
                self._look_up_in_two_bytes(node, integers)
            elif integers.scheme.converts_on_cpu and self._fold_into_conversion(node, integers):
                continue
            elif node.outputs[0].uses() or node.outputs[0].is_graph_output() or len(node.outputs) > 1:
                self._quantise(node, integers, *plans[node])
        editor.finish()

    def _builder(self, layer: Layer, integers: Widths) -> LayerBuilder:
        return integers.layer_in_floats(layer, self._calibration.rounded(layer.name, integers), self._op)

    def _round_weights_inside(self, owner: ir.Node, integers: Widths) -> None:
        """Nothing observes the values in a body, so only its weights become integers, each the nearest one."""
        integers = integers.with_bits(8 if integers.adapts else integers.weight_bits, None)
        for layer in layers_inside(owner, self._facts):
            matrices, largest = layer.as_matrices(layer.weight.numpy()), integers.largest_weight
            if not np.isfinite(matrices).all():
                continue
            nearest = rounded(matrices, scales_for(matrices, largest, 0), largest, None, has_bias=False)
            stored = integers.weight_from(layer, nearest, self._op)
            weight = self._op.DequantizeLinear(*stored, **integers.weight_attributes(layer))
            self._editor.insert_built(owner, layer.name)
            for node in layer.nodes:
                self._editor.set_input(node, 1, weight)

    def _fold_into_conversion(self, node: ir.Node, integers: Widths) -> bool:
        """If the node scales the parts of an input or an output, make that the conversion's work. Return whether."""
        if (factors := edge_factors(node, self._facts)) is None or integers.activation_bits is None:
            return False
        op, source, result = self._op, inputs(node)[0], node.outputs[0]
        if source.is_graph_input():
            grid = self._calibration.grid(result.name, integers.activation_bits)
            parts = PartGrids.of(grid, 1 / factors)
            levels = op.QuantizeLinear(source, parts.scales, parts.zeros, **parts.attributes)
            self._editor.replace(result, scaled := op.DequantizeLinear(levels, *self._constants(grid)))
            self._held[scaled] = {grid.dtype: ((levels, *self._constants(grid)), grid)}
        elif held := self._held.get(source):
            (levels, *_), grid = next(iter(held.values()))
            parts = PartGrids.of(grid, factors)
            self._editor.replace(result, op.DequantizeLinear(levels, parts.scales, parts.zeros, **parts.attributes))
        return source.is_graph_input() or source in self._held

    def _correct_bias(self, layer: Layer) -> None:
        if (place := layer.bias) is None:
            return
        shift = self._calibration.rounded(layer.name, self._formats[layer.nodes[0]]).shift
        if shift is not None:
            bias = shift if place.value is None else self._facts.array(place.value) + shift
            place.node.resize_inputs(max(len(place.node.inputs), place.position + 1))
            self._editor.set_input(*place, self._editor.store(self._op.constant(bias), f"{layer.name}_bias"))

    def _quantise(self, node: ir.Node, integers: Widths, found: Mapping[int, Role], results: list[ir.Value]) -> None:
        assert integers.activation_bits is not None
        scales: dict[int, np.ndarray] = {}
        grids: dict[int, Grid] = {}
        for position, role in found.items():
            value, attributes = node.inputs[position], dict[str, int]()
            assert value is not None
            if role is Role.WEIGHT:
                operands = self._weight(self._layers[node], integers)
                attributes |= integers.weight_attributes(self._layers[node])
                if integers.scheme.multiplier_bits and 0 in scales and not integers.block:
                    operands = self._for_short_multiplier(operands, scales[0], results[0], integers)
            elif role is Role.BIAS and not integers.block and self._fits_int32(value, scales[0] * scales[1]):
                dropped = integers.dropped if found[1] is Role.WEIGHT else 0
                operands, attributes = self._bias(value, scales[0] * scales[1], dropped, integers), {"axis": 0}
            else:
                kind = integers.type_for(Role.DATA if role is Role.BIAS else role)
                least = self._least_gain_scale(node, found, scales) if role is Role.GAIN else 0
                operands, grids[position] = self._integers_for(value, kind, node, least)
            scales[position] = self._facts.array(operands[1])
            self._read(node, position, operands, attributes)
        for value in results:
            if keeps_grid(node, integers.scheme):
                self._round(value, grids[0])
            elif (relu := _absorbing_relu(value, integers)) is not None:
                self._round_in_place_of(relu, self._result_grid(value, integers))
            else:
                self._round(value, self._result_grid(value, integers))

    def _result_grid(self, value: ir.Value, integers: Widths) -> Grid:
        assert integers.activation_bits is not None
        relu = _absorbing_relu(value, integers)
        return self._calibration.grid((value if relu is None else relu.outputs[0]).name, integers.activation_bits)

    def _for_short_multiplier(
        self, weight: _Operands, input_scale: np.ndarray, result: ir.Value, integers: Widths
    ) -> _Operands:
        """Nudge a weight's scales, so that the kernel holds the factor from its sums to its result exactly."""
        levels, scales, zeros = weight
        ratio = input_scale.astype(np.float64) / self._result_grid(result, integers).scale
        fraction, exponent = np.frexp(self._facts.array(scales) * ratio)
        bits = integers.scheme.multiplier_bits
        multipliers = np.ldexp(np.rint(np.ldexp(fraction, bits)), exponent - bits)
        return levels, self._op.constant(np.asarray(multipliers / ratio, np.float32)), zeros

    def _look_up_in_two_bytes(self, node: ir.Node, integers: Widths) -> None:
        """Look up the rows in a table of bytes, and in one of what that leaves, and add the two."""
        op, (table, indices), byte, wide = (
            self._op,
            inputs(node),
            integers.activation_type(8),
            integers.activation_type(16),
        )
        coarse = byte.holding(self._facts.array(table))
        fine = byte.covering(Interval(-coarse.scale / 2, coarse.scale / 2))

        def on(grid: Grid, value: ir.Value) -> Any:
            return op.DequantizeLinear(op.QuantizeLinear(value, *self._constants(grid)), *self._constants(grid))

        if table not in self._tables:
            rest = self._editor.derived(table, lambda array: fine.levels(coarse.remainder(array)), fine.dtype)
            self._tables[table] = self._editor.derived(table, coarse.levels, coarse.dtype), rest
        parts = []
        for grid, levels in zip((coarse, fine), self._tables[table]):
            rows = op.Gather(op.DequantizeLinear(levels, *self._constants(grid)), indices)
            parts.append(on(wide.covering(grid.interval), on(grid, rows)))
        self._editor.replace(node.outputs[0], total := op.Add(*parts))
        self._facts.assume(total, self._facts[node.outputs[0]])
        self._round(total, wide.covering(coarse.interval))

    def _read(self, node: ir.Node, position: int, operands: _Operands, attributes: Mapping[str, int]) -> None:
        """Each reader has a DequantizeLinear of its own, to be compiled with. The last keeps the name."""
        value = inputs(node)[position]
        if not ((maker := value.producer()) and tuple(maker.inputs) == operands and use_count(value) == 1):
            read = self._op.DequantizeLinear(*operands, **attributes)
            self._editor.insert_built(node, value.name)
            self._editor.set_input(node, position, read)

    def _weight(self, layer: Layer, integers: Widths) -> _Operands:
        if (key := (layer.name, integers)) not in self._weights:
            self._weights[key] = integers.weight_from(layer, self._calibration.rounded(*key), self._op)
        return self._weights[key]

    def _fits_int32(self, bias: ir.Value, scale: np.ndarray) -> bool:
        array = self._facts.array(bias)
        return scale.size in (1, array.size) and bool((np.abs(array) < 1.99 * LARGEST_BIAS * scale).all())

    def _bias(self, bias: ir.Value, scale: np.ndarray, dropped: int, integers: Widths) -> _Operands:
        """A kernel that drops the low bits of its sums also cuts them off its bias, so that is rounded to spare it."""
        unit = integers.scheme.bias_step if dropped else 1
        levels = np.rint((self._facts.array(bias) / scale.astype(np.float64) + dropped) / unit) * unit
        operands = tuple(
            map(self._op.constant, (levels.astype(np.int32), np.asarray(scale), np.zeros(scale.shape, np.int32)))
        )
        if dropped:
            operands[0].metadata_props[MADE_UP_FOR] = str(dropped)
        return operands

    def _least_gain_scale(self, norm: ir.Node, found: Mapping[int, Role], scales: Mapping[int, np.ndarray]) -> float:
        """The least scale at which the norm's bias fits into int32."""
        if found.get(2) is not Role.BIAS:
            return 0
        return float(np.abs(self._facts.array(norm.inputs[2])).max() / scales[0] / LARGEST_BIAS)

    def _integers_for(self, value: ir.Value, kind: IntType, reader: ir.Node, least: float) -> tuple[_Operands, Grid]:
        """Quantise a value to this type, unless that was done. A constant gets a scale of at `least` this."""
        held, dtype = self._held.setdefault(value, {}), kind.dtype
        if dtype in held and held[dtype][1].scale >= least:
            return held[dtype]
        if self._facts.tensor(value) is not None:
            grid = kind.holding(self._facts.array(value))
            grid = grid._replace(scale=max(grid.scale, least))
            levels = self._editor.derived(value, grid.levels, dtype)
        else:
            bits, source = dtype.bitwidth, value
            grid = self._calibration.grid(value.name, bits)
            if grid.dtype != dtype:
                grid = kind.covering(grid.interval)
            if held:
                source = self._op.DequantizeLinear(*next(iter(held.values()))[0])
            levels = self._op.QuantizeLinear(source, *self._constants(grid))
            self._editor.insert_built(reader, value.name)
        held[dtype] = (levels, *self._constants(grid)), grid
        return held[dtype]

    def _round(self, value: ir.Value, grid: Grid) -> None:
        levels = self._editor.insert_after(value, "QuantizeLinear", *self._constants(grid))
        read = self._editor.insert_after(levels, "DequantizeLinear", *self._constants(grid))
        value.name, levels.name = (self._editor.new_name(f"{read.name}_{each}") for each in ("float", "integers"))
        levels.type = ir.TensorType(grid.dtype)
        self._held[read] = {grid.dtype: ((levels, *self._constants(grid)), grid)}

    def _round_in_place_of(self, relu: ir.Node, grid: Grid) -> None:
        """A grid that starts at 0 does what the Relu did."""
        grid = grid._replace(zero=int(grid.dtype.min))
        levels = self._op.QuantizeLinear(relu.inputs[0], *self._constants(grid))
        read = self._op.DequantizeLinear(levels, *self._constants(grid))
        self._editor.replace(relu.outputs[0], read)
        self._held[read] = {grid.dtype: ((levels, *self._constants(grid)), grid)}


def _absorbing_relu(value: ir.Value, integers: Widths) -> ir.Node | None:
    """The value's only reader, if that is a Relu for which a grid that starts at 0 can stand."""
    reader = only_reader(value)
    can_start_at_0 = integers.type_for(Role.DATA).peak is None
    return reader if can_start_at_0 and reader is not None and is_standard(reader, "Relu") else None
