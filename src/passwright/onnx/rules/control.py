"""Functions and control flow."""

import onnx_ir as ir

from passwright.onnx.builder import Builder, Replacement, rule
from passwright.onnx.copying import Copier
from passwright.onnx.graphs import schema
from passwright.onnx.operators import attribute
from passwright.onnx.view import OnnxOp


@rule()
def inline(node: ir.Node, op: Builder) -> Replacement:
    """A call is its function's body, unless that was written for another opset or a backend names the function."""
    functions = op._facts.model.functions
    function = functions.get(node.op_identifier()) if functions else None
    if function is None or (op._target and any(b._lists(OnnxOp(node, op._facts)) for b in op._target.backends)):
        return None
    return expand(function, node, op)


def expand(function: ir.Function, call: ir.Node, op: Builder) -> Replacement:
    """A copy of a function's body for one call, if its ops mean the same in the caller's opsets."""
    ours, theirs = op._facts.opsets, function.opset_imports
    for inner in function.all_nodes():
        own = theirs.get(inner.domain, 1)
        found = [schema(inner.op_type, inner.domain, version) for version in {own, ours.get(inner.domain, own)}]
        if len(found) > 1 and (None in found or len({each.since_version for each in found if each}) > 1):
            return None
    op._imports = theirs | op._imports
    bindings = dict(function.attributes) | dict(call.attributes)
    return Copier(bindings).body(function.graph, call.inputs, op._built)[: len(call.outputs)]


@rule("If")
def take_constant_branch(node: ir.Node, op: Builder) -> Replacement:
    """If(constant) is the branch that it takes."""
    (taken,) = op._facts.ints(node.inputs[0])
    return Copier().body(attribute(node, "then_branch" if taken else "else_branch"), (), op._built)
