"""The `rule` decorators for PyTorch, and how the pattern matcher sees an FX graph."""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch.fx import Node

from passwright.base.errors import InputError
from passwright.fx.analysis.view import FxOp
from passwright.fx.graph.nodes import CALLS, names_of, nodes_in, position_of, unpacks, with_unpackers
from passwright.fx.io.arrays import to_numpy
from passwright.fx.rewriting.builder import Builder
from passwright.passes.rules import Rule, make_rule
from passwright.planning.support import op_key

_COMMUTATIVE = ("add", "eq", "logical_and", "logical_or", "maximum", "minimum", "mul", "ne")


def rule(*ops: object) -> Callable[[Callable[..., Any]], Rule]:
    """Make `function(node, op, ...)` a rewrite rule for a pattern, for some ops, or for every call if none is given.

    An op is a name such as "relu" or "aten.add.Tensor", or torch's own function, overload or module class.
    The function returns the node that replaces this one, a tuple for a call with several results, or None.
    """
    if any(inspect.isfunction(each) and list(inspect.signature(each).parameters)[:1] == ["node"] for each in ops):
        raise InputError('give the ops that a rule is for, as in @rule("relu")')
    return make_rule("fx", ops, _Access)


def lowering_rule(*ops: object) -> Callable[[Callable[..., Any]], Rule]:
    """Like `rule`, for another way to compute an op, which the `lower` pass tries where a backend refuses the op."""

    def decorate(function: Callable[..., Any]) -> Rule:
        made = rule(*ops)(function)
        made.is_lowering = True
        return made

    return decorate


class _Access:
    """A value is a node, or any other positional argument."""

    def __init__(self, op: Builder) -> None:
        self._op = op

    def producer(self, value: Any) -> tuple[Node, int] | None:
        if not isinstance(value, Node) or value.op not in CALLS:
            return None
        return value.args[:2] if unpacks(value) else (value, 0)  # type: ignore[return-value]

    def output(self, node: Node, index: int) -> Node | None:
        return next((user for user in node.users if unpacks(user) and user.args[1] == index), None if index else node)

    def inputs(self, node: Node, attributes: Collection[str]) -> Sequence[Any]:
        """A keyword argument, such as `alpha` or `rounding_mode`, counts too, so that no rule overlooks it."""
        named = {position_of(node, name) for name in attributes}
        positional = [each for at, each in enumerate(node.args) if at not in named]
        return positional + [each for name, each in node.kwargs.items() if name not in attributes]

    def users(self, value: Any) -> Sequence[Node]:
        return [user for user in getattr(value, "users", ()) if user.op in CALLS]

    def is_op(self, node: Node, types: Sequence[str]) -> bool:
        return any(op_key(each) in names_of(node)[1] for each in types)

    def commutes(self, node: Node) -> bool:
        return self.is_op(node, _COMMUTATIVE) and not node.kwargs

    def attribute(self, node: Node, name: str) -> object:
        return FxOp(node, self._op.workspace.scope).attribute(name)

    def is_constant(self, value: Any) -> bool:
        return not isinstance(value, Node) or self._op.tensor(value) is not None

    def describe(self, value: Any) -> str:
        return f"the {names_of(made[0])[0]} '{made[0]}'" if (made := self.producer(value)) else f"'{value}'"

    def number(self, value: Any, user: Node) -> Any:
        if (tensor := self._op.tensor(value)) is not None and not tensor.dim():
            return to_numpy(tensor)[()]
        return value if isinstance(value, int | float) else None

    def has_only(self, node: Node, uses: int, root: Node) -> bool:
        results = with_unpackers(node)
        readers = {user for each in results for user in each.users}.difference(results)
        return sum(each in results for user in readers for each in nodes_in((user.args, user.kwargs))) == uses
