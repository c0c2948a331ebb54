"""Calibration: the grid of each value and the rounded weights of each layer, from one run over the samples."""

import math
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from passwright.base.errors import InputError
from passwright.base.interval import Interval
from passwright.base.progress import report_progress
from passwright.onnx.analysis.bounds import Bounds
from passwright.onnx.analysis.facts import Facts
from passwright.onnx.graph.names import names_of
from passwright.onnx.graph.operators import optional_input
from passwright.onnx.graph.walk import is_standard, use_count
from passwright.onnx.precision.integers.formats import Integers
from passwright.onnx.precision.integers.grids import UNSIGNED, Grid, grid_for
from passwright.onnx.precision.integers.layers import Layer, layers_of
from passwright.onnx.precision.integers.observers import Spread
from passwright.onnx.precision.integers.rounding import Rounded, rounded, scales_for
from passwright.onnx.rewriting.conditions import inputs, made_by
from passwright.verification.observers import Ranges, Statistics, Watch, joined

LARGEST_BIAS = 2**30
"""Half of what int32 holds, as the products are added to it."""
_FED_FILL = 1e5
"""A mask that is fed may hold any fill, and from this size on, all do the same."""


def watch_for_calibration(facts: Facts) -> Watch:
    graph = facts.model.graph
    values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    watches: list[Watch] = [{Spread(): names_of(value for value in values if facts[value].dtype == ir.DataType.FLOAT)}]
    for layer in layers_of(facts):
        if layer.rows is not None:
            watches.append({layer.rows: names_of(inputs(node)[0] for node in layer.nodes)})
    return joined(watches)


class Calibration:
    """For one prepared model. It answers by name, and so serves all copies of that model."""

    def __init__(self, facts: Facts, statistics: Statistics, *, fits_samples: bool) -> None:
        """If it `fits_samples`, weights are rounded to suit them, which needs some that are held out to judge by."""
        self.layers = {layer.name: layer for layer in layers_of(facts)}
        self._facts, self._statistics, self._fits_samples = facts, statistics, fits_samples
        graph, self._stated = facts.model.graph, statistics[Ranges()]
        self._values = {value.name: value for value in (*graph.inputs, *(v for node in graph for v in node.outputs))}
        self._bounds = Bounds(facts, {v: self._stated[str(v.name)] for v in graph.inputs if v.name in self._stated})
        self._rounded: dict[tuple[object, ...], Rounded] = {}

    def grid(self, name: str | None, bits: int) -> Grid:
        value, dtype = self._values[name], UNSIGNED[bits]
        # Qualcomm's kernels for these have grids of their own, and a model's output would be read by the wrong one.
        if made_by(value, "HardSigmoid", "Sigmoid", "Softmax"):
            return Grid(2.0**-bits, 0, dtype)
        if made_by(value, "Tanh"):
            return Grid(2.0 ** (1 - bits), 2 ** (bits - 1), dtype)
        if (stated := self._stated.get(str(name))) is not None and math.isfinite(stated.peak):
            return Grid.covering(stated, dtype)
        possible = self._bounds[value] if stated is None else Interval(-_FED_FILL, math.inf)
        return grid_for(self._statistics[Spread()][str(name)], self._as_read(value, possible), bits)

    def shape_read_by(self, layer: Layer) -> tuple[int, ...]:
        """The shape of the layer's input on a sample."""
        assert layer.rows is not None
        return tuple(self._statistics[layer.rows][str(inputs(layer.nodes[0])[0].name)].shape)

    def rounded(self, name: str, integers: Integers) -> Rounded:
        """The weight of the layer of this name."""
        key = name, integers.largest_weight, integers.block, integers.activation_bits
        if key not in self._rounded:
            report_progress(f"rounding the weights of '{name}'")
            self._rounded[key] = self._round(self.layers[name], integers)
        return self._rounded[key]

    def _round(self, layer: Layer, integers: Integers) -> Rounded:
        matrices = layer.as_matrices(layer.weight.numpy())
        if not np.isfinite(matrices).all():
            raise InputError(f"the weights of '{layer.name}' are not all finite, so they can't be quantised")
        scales = scales_for(matrices, integers.largest_weight, integers.block)
        if integers.activation_bits is not None and not integers.block:
            scales = np.maximum(scales, self._least_scales(layer, integers.activation_bits, scales.shape))
        rows = self._rows(layer) if integers.weight_bits < 16 and self._fits_samples else None
        return rounded(matrices, scales, integers.largest_weight, rows, has_bias=layer.bias is not None)

    def _least_scales(self, layer: Layer, bits: int, shape: tuple[int, ...]) -> np.ndarray:
        """Those at which each bias fits into int32."""
        least = np.zeros(shape, np.float32)
        for node in layer.nodes:
            bias = self._facts.tensor(optional_input(node, 2))
            if bias is not None and bias.size == least.size and self._facts.tensor(node.inputs[0]) is None:
                step = self.grid(inputs(node)[0].name, bits).scale
                least = np.maximum(least, np.abs(bias.numpy()).reshape(shape) / np.float32(step * LARGEST_BIAS))
        return least

    def _rows(self, layer: Layer) -> np.ndarray | None:
        """Of shape [groups, count, width]."""
        seen = self._statistics.get(layer.rows, {}) if layer.rows else {}
        names = names_of(inputs(node)[0] for node in layer.nodes)
        if not (parts := [part for name in names if name in seen for part in seen[name].parts if len(part)]):
            return None
        rows = np.concatenate(parts).astype(np.float32)
        return rows.reshape(len(rows), layer.groups, -1).swapaxes(0, 1) if np.isfinite(rows).all() else None

    def _as_read(self, value: ir.Value, possible: Interval) -> Interval:
        """The numbers that count. A value whose only reader clips it need hold no others."""
        readers: Iterable[ir.Node] = value.consumers() if use_count(value) == 1 else ()
        for reader in readers:
            has_floor = is_standard(reader, "Max") and all(v is value or self._facts.tensor(v) for v in reader.inputs)
            if reader.graph is value.graph and (has_floor or is_standard(reader, "Relu")):
                return Interval(max(possible.low, min(self._bounds[reader.outputs[0]].low, 0)), possible.high)
        return possible
