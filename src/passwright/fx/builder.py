"""The `op` that a rule builds with, and the draft that holds its nodes until they are kept or taken back."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch._ops import OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node

from passwright.errors import InputError
from passwright.fx.nodes import CALLS, unpacks
from passwright.passes.base import FunctionRule, Rule
from passwright.text import suggestion

if TYPE_CHECKING:
    from passwright.fx.rewriter import Rewriter

_PROVENANCE = ("custom", "nn_module_stack", "source_fn_stack", "stack_trace", "torch_fn")


def rule(*ops: object) -> Callable[[Callable[[Node, Builder], Any]], Rule]:
    """Make `function(node, op)` a rewrite rule, called on nodes of these ops, or on every call if none is given.

    An op is a name such as "relu" or "aten.add.Tensor", or torch's own function, overload or module class.
    The function returns the node that replaces this one, a tuple for a call with several results, or None.
    """

    if any(inspect.isfunction(each) and list(inspect.signature(each).parameters)[:1] == ["node"] for each in ops):
        raise InputError('give the ops that a rule is for, as in @rule("relu")')
    return lambda function: FunctionRule(function, "fx", ops)


class Draft:
    """New nodes. They stand in the graph, just before the one to be replaced, so that any rule can look at them."""

    def __init__(self, rewriter: Rewriter, node: Node) -> None:
        self.rewriter, self.node = rewriter, node
        self._before = node.prev

    def nodes(self) -> list[Node]:
        found, node = [], self.node.prev
        while node is not self._before:
            found.append(node)
            node = node.prev
        return found[::-1]

    def calls(self) -> list[Node]:
        return [node for node in self.nodes() if node.op in CALLS and not unpacks(node)]

    def add(self, op: str, target: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None) -> Node:
        # Named after the old node, so that leaving out one rewrite renames nothing that another makes.
        word = getattr(target, "__name__", target if op == "call_method" else "part").partition(".")[0].strip("_")
        with self.node.graph.inserting_before(self.node):
            node = self.node.graph.create_node(op, target, args, kwargs, f"{self.node.name[:60]}_{word}")
        node.meta.update({key: self.node.meta[key] for key in _PROVENANCE if key in self.node.meta})
        return node

    def prune(self, keep: Callable[[Node], bool]) -> None:
        """Take back the nodes that nothing uses, so that not even their names stay taken."""
        names = self.node.graph._graph_namespace
        for node in reversed(self.nodes()):
            if not node.users and not keep(node):
                self.rewriter.erase(node)
                names._used_names.discard(node.name)
                names._obj_to_name.pop(node, None)
                names._base_count.pop(node.name.rstrip("0123456789").removesuffix("_"), None)

    def discard(self) -> None:
        self.prune(lambda node: False)


class Builder:
    """`op.add(a, b)` and `op.add.Tensor(a, b)` call ATen ops; `op(target, a, b)` calls any function or module."""

    def __init__(self, draft: Draft) -> None:
        self._draft, self._rewriter = draft, draft.rewriter

    def __getattr__(self, name: str) -> Any:
        if not hasattr(torch.ops.aten, name):
            raise AttributeError(f"ATen has no op '{name}'{suggestion(name, dir(torch.ops.aten))}")
        return _Packet(self, getattr(torch.ops.aten, name))

    def __call__(self, target: Any, /, *args: Any, **kwargs: Any) -> Node:
        args = tuple(self.constant(each) if isinstance(each, torch.Tensor) else each for each in args)
        if isinstance(target, torch.nn.Module):
            node = self._draft.add("call_module", self._rewriter.hold(target, self._draft.node.name), args, kwargs)
        else:
            node = self._draft.add("call_method" if isinstance(target, str) else "call_function", target, args, kwargs)
        if isinstance(target, OpOverloadPacket):
            node.target = self._rewriter.inference.overload_for(node)
        self._rewriter.inference.infer(node)
        return node

    def constant(self, tensor: torch.Tensor) -> Node:
        """A new weight."""
        node = self._draft.add("get_attr", self._rewriter.hold(tensor.detach(), self._draft.node.name))
        self._rewriter.inference.infer(node)
        return node

    def tensor(self, node: object) -> torch.Tensor | None:
        """The tensor that a node stands for, if it is the same on every run. Don't change it."""
        held = self._rewriter.program.state_behind(node) if isinstance(node, Node) else node
        if not isinstance(held, torch.Tensor) or isinstance(held, FakeTensor) or held.is_meta:
            return None
        if held.requires_grad and self._rewriter.program.trains:
            return None
        effects = self._rewriter.effects
        return None if effects.memory_of_state(held).written() else held.detach()


class _Packet:
    def __init__(self, builder: Builder, packet: Any) -> None:
        self._builder, self._packet = builder, packet

    def __call__(self, /, *args: Any, **kwargs: Any) -> Node:
        return self._builder(self._packet, *args, **kwargs)

    def __getattr__(self, overload: str) -> Callable[..., Node]:
        return functools.partial(self._builder, getattr(self._packet, overload))
