"""Loops, for backends that have no control flow."""

import numpy as np
import onnx_ir as ir

from passwright.onnx.graph.copying import Copier
from passwright.onnx.graph.operators import attribute
from passwright.onnx.lowering.conditions import lowering_rule
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.onnx.rewriting.conditions import made_by

_MOST_ROUNDS = 32


@lowering_rule("Loop")
def unroll_loop(node: ir.Node, op: Builder) -> Replacement:
    """A Loop of up to 32 rounds, with a fixed count and no way to end early, is its body that many times."""
    (count, condition, *carried), body = node.inputs, attribute(node, "body")
    goes_on = body.outputs[0]
    while copy := made_by(goes_on, "Identity"):
        goes_on = copy.inputs[0]
    if count is None or (condition is not None and op.facts.ints(condition) != [1]):
        return None
    if not 0 < (rounds := op.facts.ints(count)[0]) <= _MOST_ROUNDS or (
        goes_on is not body.inputs[1] and op.facts.ints(goes_on) != [1]
    ):
        return None
    scanned = []
    for number in range(rounds):
        given = [op.constant(number), op.constant(np.True_), *carried]
        _, *results = Copier({}).body(body, given, op.built)
        carried, each = results[: len(carried)], results[len(carried) :]
        scanned.append([op.Unsqueeze(value, axes=[0]) for value in each])
    return [*carried, *(op.Concat(*parts, axis=0) for parts in zip(*scanned))]
