"""The constant numbers at which the nodes of a program change what they do."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from passwright.fx.graph.nodes import CALLS, argument, names_of, op_of, value_of
from passwright.fx.graph.program import Program
from passwright.verification.harness import Threshold
from passwright.verification.inputs.landmarks import LARGEST_BOUND, Line, landmarks, line_with_constant

_BOUND_ARGUMENTS = {
    **dict.fromkeys(("clamp", "clamp_max", "clamp_min", "clip"), ("min", "max")),
    **dict.fromkeys(("hardshrink", "softshrink"), ("lambd",)),
    **dict.fromkeys(("softplus", "threshold"), ("threshold",)),
    "hardtanh": ("min_val", "max_val"),
}
_FIXED_BOUNDS = {"hardsigmoid": (-3.0, 3.0), "hardswish": (-3.0, 3.0), "relu6": (6.0,)}
_COMPARING = frozenset(("eq", "fmax", "fmin", "ge", "gt", "le", "lt", "maximum", "minimum", "ne"))
_KEEPING = frozenset({
    "_to_copy", "_unsafe_view", "abs", "amax", "amin", "cat", "clamp", "clone", "contiguous", "expand", "flatten",
    "float", "leaky_relu", "max", "min", "permute", "relu", "reshape", "select", "slice", "squeeze", "t", "to",
    "transpose", "unsqueeze", "view",
})  # fmt: skip
"""These keep an input's elements, or its extreme ones."""


def thresholds_in(program: Program) -> Iterator[Threshold]:
    """Find the constant bounds that values computed from the inputs are held against."""
    varying = program.following_inputs()
    for node in program.graph.nodes:
        if node.op in CALLS and node in varying:
            for value, number in _bounds(node, program):
                description = f"the bound {number:g} of the {_op(node)} '{node.name}'"
                yield Threshold(value.name, number, description, _op(node) in ("eq", "ne"))


def landmarks_of(start: Node, program: Program, *, is_integer: bool) -> tuple[float, ...]:
    def bounds_on(value: Node) -> list[float]:
        return [number for user in value.users for held, number in _bounds(user, program) if held is value]

    def lines_from(value: Node) -> list[tuple[Node, Line]]:
        return [(user, line) for user in value.users if (line := _line(user, value, program)) is not None]

    return landmarks(start, bounds_on, lines_from, is_integer=is_integer)


def _op(node: Node) -> str:
    """The bare name of a call, the same for its in-place form and for its module."""
    if node.op not in CALLS:
        return ""
    name = str(overload).split(".")[1] if (overload := op_of(node)) else names_of(node)[0].rpartition(".")[2]
    return name.lower().removesuffix("_")


def _bounds(node: Node, program: Program) -> list[tuple[Node, float]]:
    """Each constant bound of a node, with the value that is held against it."""
    op = _op(node)
    if not node.args:
        return []
    if op in _COMPARING and len(node.args) == 2:
        pairs = [(node.args[at], _number(node.args[1 - at], program)) for at in (0, 1)]
    else:
        given = [_number(argument(node, name), program) for name in _BOUND_ARGUMENTS.get(op, ())]
        pairs = [(node.args[0], number) for number in (*given, *_FIXED_BOUNDS.get(op, ()))]
    return [
        (value, number)
        for value, number in pairs
        if isinstance(value, Node) and number is not None and not isinstance(value_of(value), torch.SymInt)
    ]


def _line(node: Node, value: Node, program: Program) -> Line | None:
    op = _op(node)
    if op in _KEEPING:
        return Line()
    if op == "neg":
        return Line(-1)
    operation = {"rsub": "sub", "truediv": "div"}.get(op, op)
    if operation not in ("add", "div", "mul", "sub") or len(node.args) != 2 or node.kwargs:
        return None
    position = node.args.index(value)
    if (number := _number(node.args[1 - position], program)) is None:
        return None
    return line_with_constant(operation, 1 - position if op == "rsub" else position, number)


def _number(given: Any, program: Program) -> float | None:
    """The value of a literal, or of a constant with one element."""
    while isinstance(given, Node) and _op(given) in ("detach", "lift_fresh_copy", "scalar_tensor"):
        given = given.args[0]
    if isinstance(given, Node):
        given = program.state_behind(given)
    if type(given) in (torch.Tensor, torch.nn.Parameter) and given.numel() == 1 and not given.is_meta:
        given = given.item()
    return float(given) if isinstance(given, int | float) and abs(given) < LARGEST_BOUND else None
