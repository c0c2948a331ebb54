"""Shape arithmetic, worked out symbolically."""

from collections.abc import Container

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis import sizes
from passwright.onnx.analysis.arguments import slices
from passwright.onnx.analysis.shape_values import OPS
from passwright.onnx.graph.operators import INT64_MAX, attribute
from passwright.onnx.graph.walk import reads, use_count
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.onnx.rewriting.conditions import inputs
from passwright.onnx.rewriting.patterns import rule
from passwright.onnx.rewriting.size_builder import SizeBuilder, known_sizes, reshape_target

_DEEPEST = 24


@rule(*OPS)
def fold_known_size(node: ir.Node, op: Builder) -> Replacement:
    """Shape arithmetic that gives the same numbers at every input size is a constant."""
    dtype, dims, elements = op.facts[node.outputs[0]]
    if elements is None or not all(isinstance(each, int) for each in elements) or all(map(op.is_constant, node.inputs)):
        return None
    return op.constant(np.reshape(elements, dims or ()), dtype)  # type: ignore[arg-type]


@rule(*OPS)
def share_size(node: ir.Node, op: Builder) -> Replacement:
    """Shape arithmetic that gives the same sizes as an earlier node, at every input size, is that node."""
    output = node.outputs[0]
    fact = op.facts[output]
    if fact.elements is None:
        return None
    earlier = known_sizes(op).get(fact)
    if earlier is not None and op.precedes(earlier, node) and not _would_delay(output, earlier, op):
        return None if earlier.is_graph_output() and output.is_graph_output() else earlier
    known_sizes(op)[fact] = output
    return None


@rule(*OPS)
def shorten_size(node: ir.Node, op: Builder) -> Replacement:
    """Sizes are read from the first tensor that has them, if that takes fewer nodes or spares a later tensor."""
    dtype, dims, elements = op.facts[node.outputs[0]]
    if elements is None or dims is None or dtype != ir.DataType.INT64 or all(map(op.is_constant, node.inputs)):
        return None
    spared = _spared(node)
    if spared == 1 and node.op_type != "Shape":
        return None
    made = SizeBuilder(node, op).tensor(elements, dims)
    if node.op_type == "Shape" and len(op.built) == 1 and op.built[0].op_type == "Shape":
        return made if op.built[0].inputs[0] is not node.inputs[0] else None
    if _would_delay(node.outputs[0], made, op):
        return None
    kept = {value.producer() for new in op.built for value in new.inputs if value} | {made.producer()}
    return made if len(op.built) < _spared(node, kept, set(op.built)) else None


def _would_delay(old: ir.Value, new: ir.Value, op: Builder) -> bool:
    """Whether, toward a backend, a size that was ready up front would come to wait for a computed tensor."""

    def waits(value: ir.Value) -> bool:
        makers = [maker] if (maker := value.producer()) else []
        for node in makers:
            if node.op_type == "Shape" and node.predecessors():
                return True
            makers += [each for each in node.predecessors() if each not in makers and len(makers) < _DEEPEST]
        return False

    return op.target is not None and waits(new) and not waits(old)


def _spared(root: ir.Node, kept: Container[object] = (), ignored: Container[object] = ()) -> int:
    """How many nodes would go with `root`."""
    gone = [root]
    for node in gone:
        if len(gone) >= _DEEPEST or node.op_type == "Shape":
            continue
        for value in reads(node):
            maker = value.producer()
            if maker is None or maker in gone or maker in kept or len(maker.outputs) > 1 or use_count(value) > _DEEPEST:
                continue
            users = (user for user in value.consumers() if user not in ignored)
            if maker.op_type != "Constant" and not value.is_graph_output() and all(user in gone for user in users):
                gone.append(maker)
    return len(gone)


@rule("Range")
def scalar_range_bounds(node: ir.Node, op: Builder) -> Replacement:
    """A Range's one-element vectors become scalars. onnxruntime takes them only while it can't infer their rank."""
    is_vector = [op.facts[value].dims == (1,) for value in inputs(node)]
    scalars = [op.Squeeze(value, axes=[0]) if flag else value for value, flag in zip(node.inputs, is_vector)]
    return op.copy(node, *scalars) if any(is_vector) else None


@rule("Reshape")
def constant_reshape_target(node: ir.Node, op: Builder) -> Replacement:
    """A computed Reshape target is a constant, where 0 and -1 say the same at every input size."""
    x, shape = node.inputs
    if op.is_constant(shape):
        return None
    entries, source = op.facts.elements(shape), op.facts[inputs(node)[0]].dims or ()
    inferred = entries.index(-1) if -1 in entries else None
    wanted = list(op.dims(node.outputs[0]))
    if (target := reshape_target(source, wanted, inferred)) is None:
        return None
    return op.copy(node, x, target, allowzero=None if not attribute(node, "allowzero") else 0)


@rule("Expand")
def constant_expand_target(node: ir.Node, op: Builder) -> Replacement:
    """A computed Expand target is a constant, where only fixed dimensions grow."""
    x, shape = node.inputs
    if op.is_constant(shape):
        return None
    wanted = op.dims(node.outputs[0])
    source = (1,) * (len(wanted) - len(op.dims(x))) + op.dims(x)
    target = [1 if have == want else want for have, want in zip(source, wanted)]
    return op.copy(node, x, target) if all(isinstance(each, int) for each in target) else None


@rule("Slice")
def constant_slice_bounds(node: ir.Node, op: Builder) -> Replacement:
    """A computed Slice bound is a constant, where it lies a fixed way from the end of its axis, or beyond it."""
    is_constant = all(value is None or op.is_constant(value) for value in node.inputs[1:])
    if is_constant or op.dtype(node.inputs[1]).bitwidth < 64:
        return None

    def constant(bound: sizes.Dim, dim: sizes.Dim) -> sizes.Dim:
        if isinstance(bound, int):
            return bound
        if sizes.at_most(dim, bound):
            return INT64_MAX
        return bound - dim if sizes.least(bound) >= 0 and isinstance(bound - dim, int) else bound

    dims, cuts = op.dims(node.inputs[0]), slices(node, op.facts)
    starts = [constant(start, dims[axis]) for axis, (start, _, _) in cuts.items()]
    ends = [constant(end, dims[axis]) for axis, (_, end, _) in cuts.items()]
    if any(step < 0 for _, _, step in cuts.values()) or not all(isinstance(each, int) for each in (*starts, *ends)):
        return None
    return op.copy(node, node.inputs[0], starts, ends, list(cuts), [step for _, _, step in cuts.values()])
