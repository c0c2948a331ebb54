"""The `rule` decorator for ONNX, and how the pattern matcher sees an ONNX graph."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import onnx_ir as ir

from passwright.base.errors import InputError
from passwright.onnx.analysis.view import OnnxOp
from passwright.onnx.graph.operators import BROADCASTING, COMMUTATIVE
from passwright.onnx.graph.walk import label, op_name, use_count
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.passes.rules import Rule, make_rule


def rule(*op_types: str) -> Callable[[Callable[..., Replacement]], Rule]:
    """Make `function(node, op, ...)` a rewrite rule for a pattern, for some op types, or for all if none is given.

    It returns what replaces the node's outputs, or None. Write an op of another domain as "domain:Op".
    """
    if not all(isinstance(each, str) for each in op_types):
        raise InputError('give the op types that a rule is for, as in @rule("Relu")')
    return make_rule("onnx", op_types, _Access)


class _Access:
    def __init__(self, op: Builder) -> None:
        self._op, self.is_constant = op, op.is_constant

    def producer(self, value: ir.Value | None) -> tuple[ir.Node, int] | None:
        return (node, value.index() or 0) if value is not None and (node := value.producer()) is not None else None

    def output(self, node: ir.Node, index: int) -> ir.Value | None:
        return node.outputs[index] if index < len(node.outputs) else None

    def inputs(self, node: ir.Node, attributes: Collection[str]) -> Sequence[ir.Value | None]:
        inputs = node.inputs
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        return inputs

    def users(self, value: ir.Value | None) -> Sequence[ir.Node]:
        return [] if value is None else [user for user in value.consumers() if user.graph is not None]

    def is_op(self, node: ir.Node, types: Sequence[str]) -> bool:
        return op_name(node) in types

    def commutes(self, node: ir.Node) -> bool:
        return node.op_type in COMMUTATIVE and not node.domain

    def attribute(self, node: ir.Node, name: str) -> object:
        return OnnxOp(node, self._op.facts).attribute(name)

    def describe(self, value: ir.Value | None) -> str:
        if value is None:
            return "a missing input"
        if self._op.is_constant(value):
            return f"the constant '{value.name}'"
        return f"the {op_name(node)} '{label(node)}'" if (node := value.producer()) else f"the input '{value.name}'"

    def number(self, value: ir.Value | None, user: ir.Node) -> Any:
        tensor = self._op.facts.tensor(value)
        if tensor is None or tensor.size != 1 or tensor.dtype == ir.DataType.STRING:
            return None
        if (rank := len(tensor.shape)) and user.op_type in BROADCASTING:
            if all(len(self._op.facts[each].dims or ()) < rank for each in user.inputs if each and each is not value):
                return None
        return self._op.array(value).flat[0]

    def has_only(self, node: ir.Node, uses: int, root: ir.Node) -> bool:
        return node.graph is root.graph and sum(map(use_count, node.outputs)) == uses
