"""What a rule is given: `op`, which builds new nodes and reads constants."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from passwright.base.wording import suggestion
from passwright.fx.graph.edge import as_edge_op
from passwright.fx.graph.torch_internals import FakeTensor, OpOverloadPacket
from passwright.fx.rewriting.workspace import Draft


class Builder:
    """`op.add(a, b)` and `op.add.Tensor(a, b)` call ATen ops; `op(target, a, b)` calls any function or module."""

    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        """The nodes that the rule has built so far."""
        self.workspace = draft.workspace
        """The program, with its effects and its inference."""
        self._has_read_trainable = False

    def __getattr__(self, name: str) -> Any:
        if not hasattr(torch.ops.aten, name):
            raise AttributeError(f"ATen has no op '{name}'{suggestion(name, dir(torch.ops.aten))}")
        return _Packet(self, getattr(torch.ops.aten, name))

    def __call__(self, target: Any, /, *args: Any, **kwargs: Any) -> Node:
        args = tuple(self.constant(each) if isinstance(each, torch.Tensor) else each for each in args)
        if isinstance(target, torch.nn.Module):
            node = self.draft.add("call_module", self.workspace.hold(target, self.draft.node.name), args, kwargs)
        else:
            node = self.draft.add("call_method" if isinstance(target, str) else "call_function", target, args, kwargs)
        if isinstance(target, OpOverloadPacket):
            overload = self.workspace.inference.overload_for(node)
            node.target = as_edge_op(overload) if self.workspace.is_edge else overload
        self.workspace.inference.infer(node)
        return node

    def constant(self, tensor: torch.Tensor) -> Node:
        """A new weight. It is a trainable parameter if the rule has read one."""
        weight = tensor.detach()
        if self._has_read_trainable and weight.is_floating_point():
            weight = torch.nn.Parameter(weight)
        node = self.draft.add("get_attr", self.workspace.hold(weight, self.draft.node.name))
        self.workspace.inference.infer(node)
        return node

    def tensor(self, node: object) -> torch.Tensor | None:
        """The tensor that a node stands for, if it is the same on every run. Don't change it."""
        held = self.workspace.program.state_behind(node) if isinstance(node, Node) else node
        if not isinstance(held, torch.Tensor) or isinstance(held, FakeTensor) or held.is_meta:
            return None
        if held.requires_grad and self.workspace.program.trains:
            return None
        self._has_read_trainable |= held.requires_grad
        return None if self.workspace.is_written(held) else held.detach()


class _Packet:
    def __init__(self, builder: Builder, packet: Any) -> None:
        self._builder, self._packet = builder, packet

    def __call__(self, /, *args: Any, **kwargs: Any) -> Node:
        return self._builder(self._packet, *args, **kwargs)

    def __getattr__(self, overload: str) -> Callable[..., Node]:
        return functools.partial(self._builder, getattr(self._packet, overload))
