"""Sequences and optionals, which few backends take, as plain tensors."""

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.arguments import axis_of
from passwright.onnx.analysis.facts import axes_in, static
from passwright.onnx.graph.operators import attribute, optional_input
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.onnx.rewriting.conditions import inputs, made_by
from passwright.onnx.rewriting.patterns import rule
from passwright.passes.errors import Unknown

_MOST_PARTS = 256


@rule("SequenceAt(split := shared(SplitToSequence(...)), _)")
def index_split(node: ir.Node, op: Builder, split: ir.Node) -> Replacement:
    """SequenceAt(SplitToSequence(x), i) = Split(x)[i], where the sizes of the parts are fixed."""
    x, indices = split.inputs[0], op.facts.ints(node.inputs[1])
    if len(indices) != 1:
        return None
    axis = axis_of(split, op.facts)
    parts = _part_sizes(split, axis, op)
    (index,) = axes_in(indices, len(parts))
    if not attribute(split, "keepdims", 1):
        # With sizes given, the standard ignores keepdims and onnxruntime does not.
        return op.Gather(x, op.constant(index), axis=axis) if optional_input(split, 1) is None else None
    return op.Split(x, split=parts, axis=axis, outputs=len(parts))[index] if len(parts) > 1 else x


def _part_sizes(split: ir.Node, axis: int, op: Builder) -> list[int]:
    given = optional_input(split, 1)
    if given is not None and op.dims(given):
        return op.facts.ints(given)
    (length,), (each,) = static([op.dims(split.inputs[0])[axis]]), [1] if given is None else op.facts.ints(given)
    if each <= 0 or length > each * _MOST_PARTS:
        raise Unknown
    return [min(each, length - start) for start in range(0, length, each)]


@rule("SequenceAt", "SequenceLength", "ConcatFromSequence")
def read_known_sequence(node: ir.Node, op: Builder) -> Replacement:
    """An item, the length or the concatenation of a sequence that was built item by item needs no sequence."""
    items = _items(node.inputs[0])
    if node.op_type == "SequenceLength":
        return op.constant(len(items))
    if node.op_type == "SequenceAt":
        return items[axes_in(op.facts.ints(node.inputs[1]), len(items))[0]]
    axis = attribute(node, "axis")
    if attribute(node, "new_axis", 0):
        return None  # an Unsqueeze for each item would be more nodes
    return op.Concat(*items, axis=axis) if items else None


def _items(sequence: ir.Value | None) -> list[ir.Value]:
    appended = []
    while (insert := made_by(sequence, "SequenceInsert")) and optional_input(insert, 2) is None:
        sequence, item = inputs(insert)[:2]
        appended.append(item)
    if not (start := made_by(sequence, "SequenceConstruct", "SequenceEmpty")):
        raise Unknown
    return [*inputs(start), *reversed(appended)]


@rule("OptionalGetElement", "OptionalHasElement")
def read_known_optional(node: ir.Node, op: Builder) -> Replacement:
    """Where the graph shows whether an optional holds a value, the test is a constant and the element is that value."""
    given = optional_input(node, 0)
    wrapping = made_by(given, "Optional")
    if given is not None and not wrapping:
        op.dtype(given)  # only a plain tensor has one
    element = optional_input(wrapping, 0) if wrapping else given
    return op.constant(np.array(element is not None)) if node.op_type == "OptionalHasElement" else element
