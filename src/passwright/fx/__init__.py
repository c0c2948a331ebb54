"""Rules for PyTorch programs."""

from collections.abc import Callable
from typing import Any

from passwright.errors import InputError
from passwright.passes.base import FunctionRule, Rule
from passwright.planning.support import op_key

__all__ = ["rule"]


def rule(*ops: object) -> Callable[[Callable[[Any, Any], Any]], Rule]:
    """Make a rule of a function `(node, op)`, to be called on `torch.fx.Node`s of these ops; with none, on every call.

    An op is a name such as "relu" or "aten.add.Tensor", or torch's own function, overload or module class.
    The function returns the node that replaces this one, a tuple of nodes for a call with several results,
    or None. `op.add(a, b)` and so on build new nodes.
    """

    def decorate(function: Callable[[Any, Any], Any]) -> Rule:
        if not callable(function):
            raise InputError('write @rule("relu") or @rule(), with parentheses')
        return FunctionRule(function, "fx", tuple(map(op_key, ops)))

    return decorate
