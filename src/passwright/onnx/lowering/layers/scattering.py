"""Writing into a tensor at fixed places, which is how exporters spell an assignment to a slice."""

import math

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.evaluation import contents_of
from passwright.onnx.analysis.facts import static
from passwright.onnx.graph.operators import attribute
from passwright.onnx.lowering.conditions import lowering_rule
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.onnx.rewriting.conditions import inputs
from passwright.passes.errors import Unknown

_MOST_ELEMENTS = 2**22


@lowering_rule("ScatterND")
def scatter_as_concat(node: ir.Node, op: Builder) -> Replacement:
    """A ScatterND that fills a fixed range along one axis is a Concat of the updates and of what lies around them."""
    (data, _, updates), places = inputs(node), _places_written(node, op)
    everywhere = np.arange(math.prod(shape := static(op.dims(data)))).reshape(shape)
    corners = zip(*(np.unravel_index(each, shape) for each in (places[0], places[-1])))
    for axis, (first, last) in enumerate(corners):
        if np.array_equal((part := everywhere.take(range(first, last + 1), axis)).ravel(), places):
            before = [op.Slice(data, starts=[0], ends=[int(first)], axes=[axis])] if first else []
            after = (
                [op.Slice(data, starts=[int(last) + 1], ends=[shape[axis]], axes=[axis])]
                if last + 1 < shape[axis]
                else []
            )
            return op.Concat(*before, op.Reshape(updates, list(part.shape)), *after, axis=axis)
    return None


@lowering_rule("ScatterND")
def scatter_as_gather(node: ir.Node, op: Builder) -> Replacement:
    """A ScatterND at fixed places picks each element from the data or from the updates."""
    (data, _, updates), places = inputs(node), _places_written(node, op)
    sources = np.arange(size := math.prod(shape := static(op.dims(data))))
    sources[places] = size + np.arange(places.size)
    both = op.Concat(op.Reshape(data, [size]), op.Reshape(updates, [places.size]), axis=0)
    return op.Reshape(op.Gather(both, sources), shape)


def _places_written(node: ir.Node, op: Builder) -> np.ndarray:
    """For each of the updates in order, its place among the data's elements."""
    shape = static(op.dims(node.inputs[0]))
    if attribute(node, "reduction", "none") != "none" or not 0 < math.prod(shape) <= _MOST_ELEMENTS:
        raise Unknown("it combines its updates, or is too large")
    indices = contents_of(node.inputs[1], op.facts)
    limits = np.array(shape[: indices.shape[-1]])
    if not indices.size or (indices >= limits).any() or (indices < -limits).any():
        raise Unknown("its indices are empty or out of range")
    places = np.arange(math.prod(shape)).reshape(shape)[tuple(np.moveaxis(indices, -1, 0))].ravel()
    if len(np.unique(places)) < places.size:
        raise Unknown("it writes twice to one place")
    return np.asarray(places)
