"""Functions and control flow."""

import onnx_ir as ir

from passwright.onnx.analysis.view import OnnxOp
from passwright.onnx.graph.copying import Copier
from passwright.onnx.graph.operators import attribute, schema
from passwright.onnx.graph.walk import remove_uncalled_functions
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.onnx.rewriting.driver import apply_rules
from passwright.onnx.rewriting.patterns import rule


@rule()
def inline(node: ir.Node, op: Builder) -> Replacement:
    """A call is its function's body, unless that was written for another opset or a backend names the function."""
    functions = op.facts.model.functions
    function = functions.get(node.op_identifier()) if functions else None
    if function is None or (op.target and any(b.lists_op(OnnxOp(node, op.facts)) for b in op.target.backends)):
        return None
    return expand(function, node, op)


def expand(function: ir.Function, call: ir.Node, op: Builder) -> Replacement:
    """A copy of a function's body for one call, if its ops mean the same in the caller's opsets."""
    ours, theirs = op.facts.opsets, function.opset_imports
    for inner in function.all_nodes():
        own = theirs.get(inner.domain, 1)
        found = [schema(inner.op_type, inner.domain, version) for version in {own, ours.get(inner.domain, own)}]
        if len(found) > 1 and (None in found or len({each.since_version for each in found if each}) > 1):
            return None
    op.imports = theirs | op.imports
    bindings = dict(function.attributes) | dict(call.attributes)
    return Copier(bindings).body(function.graph, call.inputs, op.built)[: len(call.outputs)]


@rule("If")
def take_constant_branch(node: ir.Node, op: Builder) -> Replacement:
    """If(constant) is the branch that it takes."""
    (taken,) = op.facts.ints(node.inputs[0])
    return Copier().body(attribute(node, "then_branch" if taken else "else_branch"), (), op.built)


def inline_functions(model: ir.Model) -> None:
    """Replace each call by the function's body, and drop the functions."""
    if model.functions:
        apply_rules(model, [inline])
        remove_uncalled_functions(model)
