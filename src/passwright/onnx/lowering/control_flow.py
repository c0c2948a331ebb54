"""Loops and branches, for backends that have no control flow."""

import math

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.facts import Facts, axes_in, static
from passwright.onnx.graph.copying import Copier
from passwright.onnx.graph.operators import BROADCASTING, REDUCTIONS, RESHAPES, UNARY, attribute
from passwright.onnx.graph.walk import inner_nodes, op_name
from passwright.onnx.lowering.conditions import lowering_rule
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.onnx.rewriting.conditions import inputs, made_by

_MOST_ROUNDS = 32
_NEVER_FAIL = (UNARY | BROADCASTING | REDUCTIONS | RESHAPES) - {"Div", "Mod"} | frozenset(
    """AveragePool BatchNormalization Cast Clip Concat Constant Conv ConvTranspose Expand Gemm GlobalAveragePool
    Identity LayerNormalization LogSoftmax MatMul MaxPool Pad Slice Softmax Split Tile Transpose""".split()  # noqa: SIM905
)
"""At fixed shapes, these run on any values. So they may run where the model would have skipped them."""


@lowering_rule("Loop")
def unroll_loop(node: ir.Node, op: Builder) -> Replacement:
    """A Loop of up to 32 rounds, with a fixed count and no way to end early, is its body that many times."""
    (count, condition, *carried), body = node.inputs, attribute(node, "body")
    goes_on = body.outputs[0]
    while copy := made_by(goes_on, "Identity"):
        goes_on = copy.inputs[0]
    if count is None or (condition is not None and op.facts.ints(condition) != [1]):
        return None
    if not 0 < (rounds := op.facts.ints(count)[0]) <= _MOST_ROUNDS:
        return None
    if goes_on is not body.inputs[1] and op.facts.ints(goes_on) != [1]:
        return None
    scanned = []
    for number in range(rounds):
        given = [op.constant(number), op.constant(np.True_), *carried]
        _, *results = Copier({}).body(body, given, op.built)
        carried, each = results[: len(carried)], results[len(carried) :]
        scanned.append([op.Unsqueeze(value, axes=[0]) for value in each])
    return [*carried, *(op.Concat(*parts, axis=0) for parts in zip(*scanned))]


@lowering_rule("Scan")
def unroll_scan(node: ir.Node, op: Builder) -> Replacement:
    """A Scan of up to 32 rounds is its body that many times, from opset 9."""
    body, count = attribute(node, "body"), attribute(node, "num_scan_inputs")
    carried, sequences = list(node.inputs[:-count]), inputs(node)[-count:]
    given = zip(sequences, attribute(node, "scan_input_axes", [0] * count))
    axes = [axes_in([axis], len(op.dims(sequence)))[0] for sequence, axis in given]
    (rounds,) = static([op.dims(sequences[0])[axes[0]]])
    if op.opset < 9 or not 0 < rounds <= _MOST_ROUNDS:
        return None
    scanned, directions = [], attribute(node, "scan_input_directions", [0] * count)
    for number in range(rounds):
        places = [rounds - 1 - number if back else number for back in directions]
        rows = [op.Gather(each, op.constant(place), axis=axis) for each, place, axis in zip(sequences, places, axes)]
        results = Copier({}).body(body, [*carried, *rows], op.built)
        carried, made = results[: len(carried)], results[len(carried) :]
        scanned.append(made)
    zeros, stacked = [0] * len(scanned[0]), []
    settings = attribute(node, "scan_output_axes", zeros), attribute(node, "scan_output_directions", zeros)
    for parts, given_axis, back in zip(zip(*scanned), *settings):
        (axis,) = axes_in([given_axis], len(op.dims(parts[0])) + 1)
        ordered = reversed(parts) if back else parts
        stacked.append(op.Concat(*(op.Unsqueeze(part, axes=[axis]) for part in ordered), axis=axis))
    return [*carried, *stacked]


@lowering_rule("If")
def if_as_where(node: ir.Node, op: Builder) -> Replacement:
    """An If whose branches give the same fixed shapes, and can't fail, computes both and picks with a Where."""
    (condition,) = inputs(node)
    if not all(_never_fails(inner, op.facts) for inner in inner_nodes(node)):
        return None
    then, otherwise = (Copier().body(attribute(node, name), (), op.built) for name in ("then_branch", "else_branch"))
    if any(static(op.dims(a)) != static(op.dims(b)) for a, b in zip(then, otherwise)):
        return None
    chooses = op.Reshape(condition, np.zeros(0, np.int64)) if op.dims(condition) else condition
    return [op.Where(chooses, a, b) for a, b in zip(then, otherwise)]


def _never_fails(node: ir.Node, facts: Facts) -> bool:
    shapes = [static(facts.dims(value)) for value in (*node.inputs, *node.outputs) if value is not None]
    if op_name(node) in RESHAPES:
        return math.prod(shapes[0]) == math.prod(shapes[-1])
    if op_name(node) == "Div":
        return facts.dtype(node.inputs[0]).is_floating_point()
    if op_name(node) == "Gather":
        return facts.tensor(node.inputs[1]) is not None
    return op_name(node) in _NEVER_FAIL
