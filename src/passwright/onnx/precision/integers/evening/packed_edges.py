"""Inputs and outputs that pack several tensors, such as a state, or boxes with their scores. Each part gets a scale.

The parts are brought to one size inside the model. What undoes that at the edge costs nothing, as the conversion
between floats and integers takes a scale for each part.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.evaluation import move_of, numpy_kernel
from passwright.onnx.analysis.facts import Facts, static
from passwright.onnx.graph.names import names_of
from passwright.onnx.graph.operators import RESHAPES
from passwright.onnx.graph.walk import is_standard, use_count
from passwright.onnx.precision.integers.grids import Grid
from passwright.onnx.precision.integers.layers import OperandPlace
from passwright.onnx.rewriting.conditions import inputs
from passwright.onnx.rewriting.editor import Editor
from passwright.passes.base import Pass
from passwright.verification.observers import Peaks, Statistics, Watch

_WITH_BLOCKS = 21
"""The first opset in which a scale can vary along more than one axis."""
_WORTH_A_MUL, _SMALLEST_SHARE = 1 / 8, 2.0**-12
"""A part is scaled if it is at most the first share of the largest part. The second bounds what it gains."""
_MOST_ELEMENTS = 2**22
_KEEP_ALL = (*RESHAPES, "Transpose")


class PartGrids(NamedTuple):
    """The operands and attributes of a QuantizeLinear or a DequantizeLinear whose scale varies with the place."""

    scales: np.ndarray
    zeros: np.ndarray
    attributes: dict[str, int]

    @classmethod
    def of(cls, grid: Grid, factors: np.ndarray) -> Self:
        """The grid with its scale times a factor for each element, in the fewest numbers."""
        compact = _compact(factors)
        if compact.size == max(compact.shape):
            attributes, compact = {"axis": int(np.argmax(compact.shape))}, compact.ravel()
        else:
            axis = max(range(factors.ndim), key=lambda axis: factors.shape[axis] // compact.shape[axis])
            block = factors.shape[axis] // compact.shape[axis]
            attributes, compact = {"axis": axis, "block_size": block}, factors.take(range(compact.shape[axis]), axis)
        scales = np.asarray(compact * grid.scale, np.float32)
        return cls(scales, np.full(scales.shape, grid.zero, grid.dtype.numpy()), attributes)


def edge_factors(node: ir.Node, facts: Facts) -> np.ndarray | None:
    """If the node multiplies an input or an output of the model by varying positive constants, one for each element."""
    if not is_standard(node, "Mul") or facts.opset < _WITH_BLOCKS or facts.tensor(node.inputs[1]) is None:
        return None
    source, result, factors = inputs(node)[0], node.outputs[0], facts.array(node.inputs[1])
    is_at_edge = not result.uses() if result.is_graph_output() else source.is_graph_input()
    if not is_at_edge or (source.is_graph_input() and result.is_graph_output()) or not _is_plain(source, facts):
        return None
    if facts[source].dims != facts[result].dims or not 0 < factors.min() < factors.max() < math.inf:
        return None
    return np.broadcast_to(factors, static(facts.dims(source)))


def watch_parts(facts: Facts) -> Watch:
    graph = facts.model.graph
    taken = [part for value in graph.inputs for part in _parts_taken_from(value, facts)]
    packed = [place.value for value in graph.outputs for place in _parts_packed_into(value, facts) if place.value]
    return {Peaks(): names_of([*taken, *packed])}


@dataclass(frozen=True)
class ScaleParts(Pass):
    """Scale the small parts of each input and output up to the size of the largest, by powers of two."""

    statistics: Statistics = field(repr=False)

    def run(self, model: ir.Model) -> bool:
        editor = Editor(model)
        if editor.facts.opset < _WITH_BLOCKS:
            return False
        peaks = {name: seen.high for name, seen in self.statistics[Peaks()].items()}
        changes = [_scale_input(value, peaks, editor) for value in list(model.graph.inputs)]
        changes += [_scale_output(value, peaks, editor) for value in list(model.graph.outputs)]
        return any(changes)


def _scale_input(value: ir.Value, peaks: dict[str, float], editor: Editor) -> bool:
    parts = _parts_taken_from(value, editor.facts)
    if len(parts) < 2 or not peaks.keys() >= set(names_of(parts)):
        return False
    wanted = _shares([peaks[str(part.name)] for part in parts])
    shares = np.zeros(math.prod(shape := static(editor.facts.dims(value))), np.float32)
    # Parts that overlap must agree, so the largest share spreads until they do.
    while any((shares[places] != share).any() for places, share in zip(parts.values(), wanted)):
        for places, share in zip(parts.values(), wanted):
            shares[places] = np.maximum(shares[places], share)
        wanted = [float(shares[places].max(initial=share)) for places, share in zip(parts.values(), wanted)]
    if min(wanted) == 1:
        return False
    uses, factors = value.uses(), _compact(1 / np.where(shares == 0, np.float32(1), shares).reshape(shape))
    even = editor.insert(editor.graph[0], "Mul", value, factors)
    for reader, position in uses:
        editor.set_input(reader, position, even)
    for part, share in zip(parts, wanted):
        if share < 1:
            editor.insert_after(part, "Mul", share)
    return True


def _scale_output(value: ir.Value, peaks: dict[str, float], editor: Editor) -> bool:
    places = list(_parts_packed_into(value, editor.facts))
    sizes = [peaks.get(str(place.value and place.value.name), 0) for place in places]
    shares = dict(zip(places, _shares(sizes)))
    if min(shares.values(), default=1) == 1:
        return False

    def packed(node: ir.Node, position: int) -> np.ndarray:
        source = inputs(node)[position]
        if (share := shares.get(OperandPlace(node, position))) is None:
            return made(source)
        return np.full(static(editor.facts.dims(source)), share, np.float32)

    def made(result: ir.Value) -> np.ndarray:
        node = result.producer()
        assert node is not None
        count = len(node.inputs) if node.op_type == "Concat" else 1
        return np.asarray(numpy_kernel(node, editor.facts)(*(packed(node, at) for at in range(count))))

    factors = _compact(made(value))
    for place, share in shares.items():
        if share < 1:
            editor.set_input(*place, editor.insert(place.node, "Mul", place.value, 1 / share))
    editor.insert_after(value, "Mul", factors)
    return True


def _shares(peaks: Sequence[float]) -> list[float]:
    """Each peak as a share of the largest, rounded up to a power of two. It is 1 where scaling is not worth it."""
    shares = [2.0 ** math.ceil(math.log2(peak / max(peaks))) if peak > 0 else 1.0 for peak in peaks]
    return [max(share, _SMALLEST_SHARE) if share <= _WORTH_A_MUL else 1.0 for share in shares]


def _parts_taken_from(value: ir.Value, facts: Facts) -> dict[ir.Value, np.ndarray]:
    """The values that hold some of an input's elements and are computed on, each with the places of those elements."""
    if not _is_plain(value, facts) or value.is_initializer():
        return {}
    shape, parts = static(facts.dims(value)), {}
    pending = [(value, np.arange(math.prod(shape)).reshape(shape))]
    while pending:
        part, places = pending.pop()
        moves = [None if position else move_of(reader, facts) for reader, position in part.uses()]
        if None in moves or part.is_graph_output():
            parts[part] = places.ravel()
            continue
        for (reader, _), move in zip(part.uses(), filter(None, moves)):
            pending += zip(reader.outputs, move(places))
    return parts


def _parts_packed_into(value: ir.Value, facts: Facts) -> Iterator[OperandPlace]:
    """Where computed values enter the Concats and reshapes that make this value, and nothing else."""
    node = value.producer()
    if node is None or use_count(value) != 1 or not _is_plain(value, facts):
        return
    if not is_standard(node, "Concat", *_KEEP_ALL):
        return
    for position, source in enumerate(inputs(node) if node.op_type == "Concat" else inputs(node)[:1]):
        inner = list(_parts_packed_into(source, facts))
        yield from inner if len(inner) > 1 else [OperandPlace(node, position)]


def _is_plain(value: ir.Value, facts: Facts) -> bool:
    dtype, dims, _ = facts[value]
    is_fixed = dims is not None and all(isinstance(dim, int) for dim in dims)
    return dtype == ir.DataType.FLOAT and is_fixed and 1 < math.prod(static(dims or ())) <= _MOST_ELEMENTS


def _compact(array: np.ndarray) -> np.ndarray:
    """The array with a length of 1 on each axis along which it is constant."""
    for axis in range(array.ndim):
        if (array == (first := array.take([0], axis))).all():
            array = first
    return array
