"""Evening out the channels of a layer's input against its weights, which is exact."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from passwright.onnx.graph.walk import use_count
from passwright.onnx.precision.integers.evening.absorbing import absorbers, multiply
from passwright.onnx.precision.integers.layers import Layer, OperandPlace, layers_of
from passwright.onnx.precision.integers.observers import ChannelPeaks, Channels, ChannelSizes
from passwright.onnx.rewriting.conditions import inputs
from passwright.onnx.rewriting.editor import Editor
from passwright.passes.base import Pass
from passwright.verification.observers import Observer, Statistics, Watch

_STRENGTHS = (0.3, 0.5, 0.7)
"""The shares of the unevenness that may move into the weights. SmoothQuant found the middle one best on most models."""
_ROOMS = (3, 12)
"""How many times larger than on the samples an edge case may leave a value. Less costs the weights more."""
_TELLING_ROWS = 8
"""Fewer numbers than this say nothing of how large their channel may get."""
_WORTH_A_MUL = 0.6
"""A Mul of its own must leave no more than this share of the squared error."""
_FAINTEST, _WIDEST = 0.2, 32
"""A channel that the samples hardly use may be used by other inputs, so the factors are kept moderate."""


def _readers(layers: Sequence[Layer]) -> dict[ir.Value, list[Layer]]:
    """For each value, the layers whose weights can take a factor for each of its channels."""
    found: dict[ir.Value, list[Layer]] = {}
    for layer in layers:
        if len(layer.nodes) == 1 and layer.rows is not None:
            found.setdefault(inputs(layer.nodes[0])[0], []).append(layer)
    return {value: each for value, each in found.items() if len(set(map(_channel_axis, each))) == 1}


def _channel_axis(layer: Layer) -> int:
    """That of its input, counted from the end."""
    return -1 if layer.is_matrix else 1 - len(layer.shape)


def watch_channels(layers: Sequence[Layer]) -> Watch:
    watch: dict[Observer, list[str]] = {}
    for value, readers in _readers(layers).items():
        for observer in (Channels(axis := _channel_axis(readers[0])), ChannelPeaks(axis)):
            watch.setdefault(observer, []).append(str(value.name))
    return watch


@dataclass(frozen=True)
class EqualiseChannels(Pass):
    """Divide each channel of a layer's input by a factor, and multiply the layer's weights for it by the same.

    That moves outliers from activations into weights (Xiao et al., "SmoothQuant", 2022), and gives the weights of large
    inputs more levels. The division goes into the layer or norm before where it can (Nagel et al., 2019).
    """

    statistics: Statistics = field(repr=False)
    weight_bits: int
    activation_bits: int

    def run(self, model: ir.Model) -> bool:
        editor, changed = Editor(model), False
        for value, layers in _readers(layers_of(editor.facts)).items():
            axis = _channel_axis(layers[0])
            if (seen := self.statistics.get(Channels(axis), {}).get(str(value.name))) is None or not seen.peaks.any():
                continue
            extremes = self.statistics[ChannelPeaks(axis)][str(value.name)] if self.activation_bits > 8 else seen.peaks
            # A depthwise layer has a scale for each channel of its input, so its weights lose nothing.
            strengths = (*_STRENGTHS, 1) if any(each.groups > 1 for each in layers) else _STRENGTHS
            factors, error_left = self._factors(
                seen, extremes, [_weights_by_input(each, editor) for each in layers], strengths
            )
            earlier = absorbers(value, axis, editor) if use_count(value) == len(layers) else None
            if error_left >= (1 if earlier else _WORTH_A_MUL if axis == -1 else 0):
                continue
            for operand, own_axis in earlier or ():
                multiply(operand, 1 / factors, own_axis, editor)
            divided = value if earlier else editor.insert(layers[0].nodes[0], "Mul", value, 1 / factors)
            for layer in layers:
                editor.set_input(layer.nodes[0], 0, divided)
                _multiply_by_input(layer, factors, editor)
            changed = True
        editor.finish()
        return changed

    def _factors(
        self, seen: ChannelSizes, extremes: np.ndarray, matrices: Sequence[np.ndarray], strengths: Sequence[float]
    ) -> tuple[np.ndarray, float]:
        """The best of a few choices, with the share of the squared error that it should leave.

        The value's grid must hold the `extremes` of its channels.
        """
        squares = seen.squares / seen.runs
        sums = [np.square(each).sum(0, np.float64) for each in matrices]

        def errors(factors: np.ndarray) -> Iterator[float]:
            step = float((extremes / factors).max()) / 2**self.activation_bits
            for matrix, column_sums in zip(matrices, sums):
                steps = (matrix * factors).max(1).astype(np.float64) / 2**self.weight_bits
                yield (
                    float(steps @ steps * (squares / factors**2).sum() + step**2 * (column_sums @ factors**2)) + 1e-300
                )

        weight_peaks = _floored(np.max([each.max(0) / (each.max() or 1) for each in matrices], axis=0))
        choices = [
            _moderate(
                _floored(sizes, max(_FAINTEST, _TELLING_ROWS / seen.rows)) ** strength / weight_peaks ** (1 - strength)
            )
            for sizes in (seen.peaks, np.sqrt(squares))
            for strength in strengths
        ]
        # A channel that is huge on an edge case alone gets a factor that brings it near the others.
        choices += [
            np.maximum(each, extremes / (room * (seen.peaks / each).max())) for each in choices for room in _ROOMS
        ]
        before = np.array(list(errors(np.ones_like(choices[0]))))
        shares = [float(np.mean(list(errors(each)) / before)) for each in choices]
        return choices[int(np.argmin(shares))], min(shares) if np.isfinite(shares).all() else 1


def _floored(sizes: np.ndarray, share: float = _FAINTEST) -> np.ndarray:
    return np.asarray(sizes + share * (sizes.mean() or 1))


def _moderate(factors: np.ndarray) -> np.ndarray:
    return np.asarray(np.clip(factors / np.median(factors), 1 / _WIDEST, _WIDEST), np.float32)


def _weights_by_input(layer: Layer, editor: Editor) -> np.ndarray:
    """The greatest magnitude that links each channel of the result, in a row, with each of the input."""
    sizes = np.moveaxis(np.abs(editor.facts.array(layer.nodes[0].inputs[1])), layer.output_axis, 0)
    by_group = sizes.reshape(layer.groups, -1, sizes.shape[1], math.prod(sizes.shape[2:])).max(3)
    return np.asarray(np.einsum("goi,gh->gohi", by_group, np.eye(layer.groups, dtype=np.float32))).reshape(
        len(sizes), -1
    )


def _multiply_by_input(layer: Layer, factors: np.ndarray, editor: Editor) -> None:
    """Multiply the layer's weights by a factor for each channel of its input."""
    if layer.groups > 1:
        factors = factors.reshape(layer.groups, -1).repeat(layer.shape[0] // layer.groups, 0)
    multiply(OperandPlace(layer.nodes[0], 1), factors, 1 - layer.output_axis - len(layer.shape), editor)
