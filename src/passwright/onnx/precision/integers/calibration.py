"""Calibration: the grid of each value and the rounded weights of each layer, from one run over the samples."""

import math

import numpy as np
import onnx_ir as ir

from passwright.base.errors import InputError
from passwright.base.interval import Interval
from passwright.base.progress import report_progress
from passwright.onnx.analysis.bounds import Bounds
from passwright.onnx.analysis.facts import Facts
from passwright.onnx.graph.names import names_of
from passwright.onnx.graph.operators import optional_input
from passwright.onnx.precision.integers.grids import Grid, IntType, roomy_grid, tight_grid
from passwright.onnx.precision.integers.layers import Layer, layers_of
from passwright.onnx.precision.integers.observers import SamplePeaks, Spread
from passwright.onnx.precision.integers.rounding import Rounded, rounded, scales_for
from passwright.onnx.precision.integers.saturation import numbers_that_count
from passwright.onnx.precision.integers.widths import Widths
from passwright.onnx.rewriting.conditions import inputs, made_by
from passwright.verification.observers import Ranges, Statistics, Watch, joined

LARGEST_BIAS = 2**30
"""Half of what int32 holds, as the products are added to it."""
_FED_FILL = 1e5
"""A mask that is fed may hold any fill, and from this size on, all do the same."""


def watch_for_calibration(facts: Facts) -> Watch:
    graph = facts.model.graph
    values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    floats = names_of(value for value in values if facts[value].dtype == ir.DataType.FLOAT)
    watches: list[Watch] = [{Spread(): floats, SamplePeaks(): floats}]
    for layer in layers_of(facts):
        if layer.rows is not None:
            watches.append({layer.rows: names_of(inputs(node)[0] for node in layer.nodes)})
    return joined(watches)


class Calibration:
    """For one prepared model. It answers by name, and so serves all copies of that model."""

    def __init__(self, facts: Facts, statistics: Statistics, general: Widths, *, fits_samples: bool) -> None:
        """With `fits_samples`, weights are rounded to suit them, which needs some that are held out to judge by."""
        self._general, self._scheme = general, general.scheme
        self.layers = {layer.name: layer for layer in layers_of(facts)}
        self.facts, self.statistics, self._fits_samples = facts, statistics, fits_samples
        graph, self._stated = facts.model.graph, statistics[Ranges()]
        self._values = {value.name: value for value in (*graph.inputs, *(v for node in graph for v in node.outputs))}
        self._bounds = Bounds(facts, self._stated)
        self._counted = numbers_that_count(facts, self._extent)
        self._rounded: dict[tuple[object, ...], Rounded] = {}

    def grid(self, name: str | None, bits: int) -> Grid:
        """The grid of the value of this name, as an activation of so many bits."""
        value, kind = self._values[name], self._general.activation_type(bits)
        if maker := made_by(value, *self._scheme.fixed_ranges):
            return kind.spanning(*self._scheme.fixed_ranges[maker.op_type])
        # A layer that drops the low bits of its sums gives exactly 0 for silence only if its zero point has none.
        step = self._scheme.bias_step if kind.dtype.bitwidth == 16 else 1
        if (stated := self._stated.get(str(name))) is not None and math.isfinite(stated.peak):
            return kind.covering(stated).aligned(step)
        possible = self._bounds[value] if stated is None else Interval(-_FED_FILL, math.inf)
        counted = self._counted.get(value, Interval())
        possible = Interval(max(possible.low, counted.low), min(possible.high, counted.high))
        grid = self._observed_grid(value, possible, kind).aligned(step)
        if maker := made_by(value, *self._scheme.least_widths):
            return grid._replace(
                scale=max(grid.scale, self._scheme.least_widths[maker.op_type] / 2**kind.dtype.bitwidth)
            )
        return grid

    def shape_read_by(self, layer: Layer) -> tuple[int, ...]:
        """The shape of the layer's input on a sample."""
        assert layer.rows is not None
        return tuple(self.statistics[layer.rows][str(inputs(layer.nodes[0])[0].name)].shape)

    def rounded(self, name: str, integers: Widths) -> Rounded:
        """The weight of the layer of this name."""
        key = name, integers.largest_weight, integers.block, integers.activation_bits, integers.own_rounding
        if key not in self._rounded:
            report_progress("rounding the weights", list(self.layers).index(name), len(self.layers))
            self._rounded[key] = self._round(self.layers[name], integers)
        return self._rounded[key]

    def _round(self, layer: Layer, integers: Widths) -> Rounded:
        matrices = layer.as_matrices(layer.weight.numpy())
        if not np.isfinite(matrices).all():
            raise InputError(f"the weights of '{layer.name}' are not all finite, so they can't be quantised")
        if integers.own_rounding is not None:
            return integers.own_rounding(matrices, self._rows(layer) if self._fits_samples else None, bool(layer.bias))
        scales = scales_for(matrices, integers.largest_weight, integers.block)
        if integers.activation_bits is not None and not integers.block:
            scales = np.maximum(scales, self._least_scales(layer, integers.activation_bits, scales))
        if not integers.is_per_channel(layer):
            scales = np.full_like(scales, scales.max())
        rows = self._rows(layer) if integers.weight_bits < 16 and self._fits_samples else None
        return rounded(matrices, scales, integers.largest_weight, rows, has_bias=layer.bias is not None)

    def _least_scales(self, layer: Layer, bits: int, scales: np.ndarray) -> np.ndarray:
        """The least scales at which each bias fits into int32, and the kernel can still scale each channel's sums."""
        least = np.full(scales.shape, scales.max() * self._scheme.least_channel_scale, np.float32)
        for node in (node for node in layer.nodes if self.facts.tensor(node.inputs[0]) is None):
            step, result_step = (self.grid(value.name, bits).scale for value in (inputs(node)[0], node.outputs[0]))
            for_kernel = self._scheme.least_multiplier * result_step / step
            least = np.maximum(least, np.float32(min(for_kernel, scales.max())))
            if (bias := self.facts.tensor(optional_input(node, 2))) is not None and bias.size == least.size:
                least = np.maximum(least, np.abs(bias.numpy()).reshape(least.shape) / np.float32(step * LARGEST_BIAS))
        return least

    def _rows(self, layer: Layer) -> np.ndarray | None:
        """Some of the layer's inputs on the samples, in the shape [groups, count, width]."""
        seen = self.statistics.get(layer.rows, {}) if layer.rows else {}
        names = names_of(inputs(node)[0] for node in layer.nodes)
        if not (parts := [part for name in names if name in seen for part in seen[name].parts if len(part)]):
            return None
        rows = np.concatenate(parts).astype(np.float32)
        return rows.reshape(len(rows), layer.groups, -1).swapaxes(0, 1) if np.isfinite(rows).all() else None

    def _extent(self, value: ir.Value) -> Interval:
        """What a value's grid would hold if all its numbers counted."""
        if value.name not in self.statistics[Spread()] or value.producer() is None:
            return self._bounds[value]
        return self._observed_grid(value, self._bounds[value], self._general.activation_type(16)).interval

    def _observed_grid(self, value: ir.Value, possible: Interval, kind: IntType) -> Grid:
        seen, peaks = (self.statistics[each][str(value.name)] for each in (Spread(), SamplePeaks()))
        if kind.dtype.bitwidth == 16:
            return roomy_grid(seen, peaks, possible, kind, self._scheme.noise)
        return tight_grid(seen, peaks, possible, kind)
