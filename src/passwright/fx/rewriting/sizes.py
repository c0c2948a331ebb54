"""Building the nodes that compute a dynamic size, from the program's inputs alone."""

import functools
import operator
from typing import Any

import torch
from torch.fx import Node

from passwright.fx.graph.nodes import layout, value_of
from passwright.fx.rewriting.builder import Builder
from passwright.passes.errors import Unknown

_OPERATORS = {"Add": operator.add, "FloorDiv": operator.floordiv, "Mul": operator.mul}


def size_from_inputs(size: int | torch.SymInt, op: Builder) -> Any:
    """A number or a node that is ready before any partition runs. Raises `Unknown` if no input tells the size."""
    return size if isinstance(size, int) else _built(layout(size), op)


def _built(expression: Any, op: Builder) -> Any:
    if expression.is_Integer:
        return int(expression)
    graph, before = op.workspace.program.graph, op.draft.node
    inputs = list(graph.find_nodes(op="placeholder"))
    readers = graph.find_nodes(op="call_function", target=torch.ops.aten.sym_size.int)
    for node in (*inputs, *(each for each in readers if each.args[0] in inputs and each < before)):
        if isinstance(value_of(node), torch.SymInt) and layout(value_of(node)) == expression:
            return node
    for node in (each for each in inputs if isinstance(value_of(each), torch.Tensor)):
        if expression in (sizes := [layout(size) for size in value_of(node).shape]):
            return op.sym_size.int(node, sizes.index(expression))
    if (combine := _OPERATORS.get(type(expression).__name__)) is None:
        raise Unknown("no input tells one of its sizes")
    parts: list[Node | int] = [_built(each, op) for each in expression.args]
    return functools.reduce(lambda a, b: op(combine, a, b), parts)
