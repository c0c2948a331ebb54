"""Exact rewrites that make values and weights easier to quantise."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from passwright.onnx.graph import weights
from passwright.onnx.graph.operators import RESHAPES, attribute, optional_input
from passwright.onnx.graph.walk import is_standard, use_count
from passwright.onnx.precision.integers.layers import Layer, Operand, layers_of, weight_position
from passwright.onnx.precision.integers.observers import Channels, ChannelSizes
from passwright.onnx.rewriting.conditions import inputs
from passwright.onnx.rewriting.editor import Editor
from passwright.passes.base import Pass
from passwright.passes.errors import Unknown
from passwright.verification.observers import Observer, Statistics, Watch

NORMS = ("LayerNormalization", "RMSNormalization")
_STRENGTHS = (0.3, 0.5, 0.7)
_WORTH_A_MUL = 0.6
"""A Mul of its own must leave no more than this share of the squared error."""
_FAINTEST, _WIDEST = 0.05, 32
"""A channel that the samples hardly use may be used by other inputs, so the factors are kept moderate."""

_Scaled = list[tuple[Operand, int]]
"""Constants, each with the axis along which it follows a value's channels, counted from the end."""


def _readers(layers: Sequence[Layer]) -> dict[ir.Value, list[Layer]]:
    """For each value, the layers whose weights can take a factor for each of its channels."""
    found: dict[ir.Value, list[Layer]] = {}
    for layer in layers:
        if len(layer.nodes) == 1 and layer.rows is not None and layer.groups == 1:
            found.setdefault(inputs(layer.nodes[0])[0], []).append(layer)
    return {value: each for value, each in found.items() if len(set(map(_channel_axis, each))) == 1}


def _channel_axis(layer: Layer) -> int:
    """That of its input, counted from the end."""
    return -1 if layer.is_matrix else 1 - len(layer.shape)


def watch_channels(layers: Sequence[Layer]) -> Watch:
    watch: dict[Observer, list[str]] = {}
    for value, readers in _readers(layers).items():
        watch.setdefault(Channels(_channel_axis(readers[0])), []).append(str(value.name))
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
            factors, error_left = self._factors(seen, [_weights_by_input(each, editor) for each in layers])
            earlier = _absorbers(value, axis, editor) if use_count(value) == len(layers) else None
            if error_left >= (1 if earlier else _WORTH_A_MUL if axis == -1 else 0):
                continue
            for operand, own_axis in earlier or ():
                _multiply(operand, 1 / factors, own_axis, editor)
            divided = value if earlier else editor.insert(layers[0].nodes[0], "Mul", value, 1 / factors)
            for layer in layers:
                editor.set_input(layer.nodes[0], 0, divided)
                _multiply(Operand(layer.nodes[0], 1), factors, 1 - layer.output_axis - len(layer.shape), editor)
            changed = True
        editor.finish()
        return changed

    def _factors(self, seen: ChannelSizes, matrices: Sequence[np.ndarray]) -> tuple[np.ndarray, float]:
        """The best of a few choices, with the share of the squared error that it should leave."""
        squares = seen.squares / seen.runs
        sums = [np.square(each).sum(0, np.float64) for each in matrices]

        def errors(factors: np.ndarray) -> Iterator[float]:
            step = float((seen.peaks / factors).max()) / 2**self.activation_bits
            for matrix, column_sums in zip(matrices, sums):
                steps = (matrix * factors).max(1).astype(np.float64) / 2**self.weight_bits
                yield (
                    float(steps @ steps * (squares / factors**2).sum() + step**2 * (column_sums @ factors**2)) + 1e-300
                )

        weight_peaks = _floored(np.max([each.max(0) / (each.max() or 1) for each in matrices], axis=0))
        choices = [
            _moderate(_floored(sizes) ** strength / weight_peaks ** (1 - strength))
            for sizes in (seen.peaks, np.sqrt(squares))
            for strength in _STRENGTHS
        ]
        before = np.array(list(errors(np.ones_like(choices[0]))))
        shares = [float(np.mean(list(errors(each)) / before)) for each in choices]
        return choices[int(np.argmin(shares))], min(shares) if np.isfinite(shares).all() else 1


def _floored(sizes: np.ndarray) -> np.ndarray:
    return np.asarray(sizes + _FAINTEST * (sizes.mean() or 1))


def _moderate(factors: np.ndarray) -> np.ndarray:
    return np.asarray(np.clip(factors / np.median(factors), 1 / _WIDEST, _WIDEST), np.float32)


def _weights_by_input(layer: Layer, editor: Editor) -> np.ndarray:
    """The greatest magnitude that links each channel of the result, in a row, with each of the input."""
    sizes = np.moveaxis(np.abs(editor.facts.array(layer.nodes[0].inputs[1])), layer.output_axis, 0)
    return np.asarray(sizes.reshape(*sizes.shape[:2], -1).max(2))


def _multiply(operand: Operand, factors: np.ndarray, axis: int, editor: Editor) -> None:
    spread, tensor = factors.reshape(-1, *[1] * (-axis - 1)), editor.facts.tensor(operand.value)
    assert tensor is not None and operand.value is not None
    shape = np.broadcast_shapes(tensor.shape.numpy(), spread.shape)
    scaled = weights.derived(functools.partial(np.multiply, spread), [tensor], tensor.dtype, shape)
    editor.set_input(*operand, editor.store(editor.op.constant(scaled), str(operand.value.name)))


def _absorbers(value: ir.Value, axis: int, editor: Editor) -> _Scaled | None:
    """The constants that scale each channel of the value when they are scaled. None if there are no such."""
    node, facts = value.producer(), editor.facts
    if node is None or node.domain or any(map(use_count, node.outputs[1:])):
        return None
    constants = [at for at, each in enumerate(node.inputs) if facts.tensor(each) is not None]

    def through(position: int) -> _Scaled | None:
        source = inputs(node)[position]
        return _absorbers(source, axis, editor) if use_count(source) == 1 else None

    try:
        channels = facts.dims(value)[axis]
        if is_standard(node, "LeakyRelu", "Relu") or (node.op_type == "MaxPool" and axis == 1 - len(facts.dims(value))):
            return through(0)
        if node.op_type in RESHAPES:
            return through(0) if axis == -1 and facts.dims(node.inputs[0])[-1:] == (channels,) else None
        if node.op_type == "Mul" and constants:
            return [(Operand(node, constants[0]), axis)]
        if (
            node.op_type == "Add"
            and len(constants) == 1
            and facts.dims(node.inputs[1 - constants[0]])[axis] == channels
        ):
            return (rest := through(1 - constants[0])) and [(Operand(node, constants[0]), axis), *rest]
    except (IndexError, Unknown):
        return None
    has_bias = optional_input(node, 2) is not None
    if 1 not in constants or (has_bias and 2 not in constants):
        return None
    bias = [(Operand(node, 2), -1)] if has_bias else []
    if node.op_type in NORMS:
        return [(Operand(node, 1), -1), *bias] if axis == -1 else None
    if node.op_type == "Conv" and axis == 1 - len(facts.dims(value)):
        return [(Operand(node, 1), axis - 1), *bias]
    if node.op_type in ("Gemm", "MatMul") and axis == -1 and weight_position(node, facts):
        return [(Operand(node, 1), -2 if attribute(node, "transB", 0) else -1), *bias]
    return None


class ScaleRows(Pass):
    """Divide each row of an embedding by its peak, and multiply by that again once it is looked up."""

    def run(self, model: ir.Model) -> bool:
        editor = Editor(model)
        tables = [layer for layer in layers_of(editor.facts) if layer.is_table]
        for layer in tables:
            table, array = inputs(layer.nodes[0])[0], layer.weight.numpy()
            peaks = np.maximum(array.max(1, keepdims=True), -array.min(1, keepdims=True))
            # The peaks are quantised too, so a tiny one is raised.
            peaks = np.maximum(peaks, peaks.max() / 2**6 or 1)
            even = editor.derived(table, lambda rows, peaks=peaks: rows / peaks)  # type: ignore[misc]
            stored = editor.store(editor.op.constant(peaks), f"{table.name}_peaks")
            for node in layer.nodes:
                editor.set_input(node, 0, even)
                editor.insert_after(node.outputs[0], "Mul", editor.insert(node, "Gather", stored, node.inputs[1]))
        editor.finish()
        return bool(tables)


class SplitNormScales(Pass):
    """Give a norm a scale of ones, and multiply and add after it. A scale inside it might get only 8 bits."""

    def run(self, model: ir.Model) -> bool:
        editor = Editor(model)
        norms = [node for node in editor.nodes if is_standard(node, *NORMS) and editor.facts.tensor(node.inputs[1])]
        for node in norms:
            scale, bias = inputs(node)[1], optional_input(node, 2)
            scaled = editor.insert_after(node.outputs[0], "Mul", scale)
            if bias is not None:
                editor.insert_after(scaled, "Add", bias)
            editor.set_input(node, 1, editor.derived(scale, np.ones_like))
            node.resize_inputs(2)
        return bool(norms)
