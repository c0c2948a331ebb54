"""The graphs inside `cond`, `while_loop`, `scan` and `map`, and inside `no_grad` and autocast regions."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from passwright.fx.graph.nodes import VALUE_KEYS, attribute_of
from passwright.fx.graph.program import Program
from passwright.fx.graph.torch_internals import HigherOrderOperator

_CONTROL_FLOW = {"cond": 3, "while_loop": 3, "scan": 3, "map_impl": 2}
"""The position of the list of operands that are the same each time a body runs. They are its last inputs."""
_REGIONS = {"wrap_with_set_grad_enabled": 2, "wrap_with_autocast": 5}
"""The position from which on all arguments are such operands."""


def higher_order_name(node: Node) -> str:
    return node.target.__name__ if isinstance(node.target, HigherOrderOperator) else ""


def is_control_flow(node: Node) -> bool:
    return higher_order_name(node) in _CONTROL_FLOW


def is_region(node: Node) -> bool:
    return higher_order_name(node) in _REGIONS


def bodies_at(call: Node, outer: Program) -> list[Body]:
    """List the bodies of a control-flow call or a region. Empty if another call shares one."""
    if not (is_control_flow(call) or is_region(call)):
        return []
    held = _graphs_of(call)
    readers = (each for each in outer.graph.find_nodes(op="get_attr") if each.target in {n.target for n in held})
    if sum(len(each.users) for each in readers) != len(held):
        return []
    return [Body(outer, call, str(each.target)) for each in held]


def bodies_in(program: Program) -> list[Body]:
    """List the bodies of a program's own calls, but not those nested in them."""
    calls = dict.fromkeys(user for node in program.graph.find_nodes(op="get_attr") for user in node.users)
    return [body for call in sorted(calls) for body in bodies_at(call, program)]


def all_bodies(program: Program) -> Iterator[Body]:
    for body in bodies_in(program):
        yield body
        yield from all_bodies(body)


class Body(Program):
    """A graph inside a call. It holds no weights: it takes them as inputs, from the call."""

    def __init__(self, outer: Program, call: Node, name: str) -> None:
        super().__init__(outer.model, getattr(outer.module, name))
        self.outer, self.call, self.is_exported = outer, call, outer.is_exported
        self.prefix = f"{outer.prefix}{name}."
        self.in_control_flow: bool = is_control_flow(call) or outer.in_control_flow
        is_autocast = higher_order_name(call) == "wrap_with_autocast"
        self.in_autocast: bool = call.args[2] is True if is_autocast else outer.in_autocast
        self._needed = {each for each in self._operands() if each.users}

    @functools.cached_property
    def trains(self) -> bool:
        return self.outer.trains

    def inputs(self) -> list[Node]:
        return [node for node in super().inputs() if self.state_behind(node) is None]

    def state_behind(self, node: Node) -> Any:
        if node.op != "placeholder":
            return super().state_behind(node)
        operand = self._operands().get(node)
        return self.outer.state_behind(operand) if isinstance(operand, Node) else None

    def mode(self) -> contextlib.AbstractContextManager[Any]:
        """A block in which ops give the dtypes that they give in here."""
        if higher_order_name(self.call) != "wrap_with_autocast":
            return contextlib.nullcontext()
        device, dtype, enabled = self.call.args[:3]
        return torch.autocast(device, dtype, enabled, cache_enabled=False)  # type: ignore[arg-type]

    def hand_out_weights(self) -> None:
        """Make the weights that were put on the body operands of its call, and drop the operands that they replace."""
        modules, operands = [attribute_of(each) for each in _graphs_of(self.call)], list(_fixed_operands(self.call))
        for node in list(self.graph.find_nodes(op="get_attr")):
            if isinstance(weight := attribute_of(node), torch.Tensor):
                path = self.outer.hold(weight, str(node.target))
                with self.outer.graph.inserting_before(self.call):
                    operands.append(self.outer.graph.get_attr(path))
                operands[-1].meta = _values_in(node)
                added = {module: _with_input(module, path, _values_in(node)) for module in modules}
                node.replace_all_uses_with(added[self.module])
                self.graph.erase_node(node)
                self.forget({str(node.target)})
        inputs = [list(module.graph.find_nodes(op="placeholder"))[::-1] for module in modules]
        dropped = []
        for operand, *taken in zip(operands[::-1], *inputs):
            is_weight = isinstance(operand, Node) and self.outer.state_behind(operand) is not None
            if is_weight and not self._needed.isdisjoint(taken) and not any(each.users for each in taken):
                dropped.append(operand)
                for each in taken:
                    each.graph.erase_node(each)
        self._set_operands([each for each in operands if each not in dropped])
        for operand in (each for each in dict.fromkeys(dropped) if not each.users):
            self.outer.release(operand)
        for module in modules:
            module.recompile()

    def release(self, weight: Node) -> None:
        """An input stays until no body of the call reads it."""
        if weight.op != "placeholder":
            super().release(weight)

    def _operands(self) -> dict[Node, Any]:
        placeholders = list(self.graph.find_nodes(op="placeholder"))
        return dict(zip(placeholders[::-1], _fixed_operands(self.call)[::-1]))

    def _set_operands(self, operands: Sequence[Any]) -> None:
        call, name = self.call, higher_order_name(self.call)
        if name in _REGIONS:
            call.args = (*call.args[: _REGIONS[name]], *operands)
        else:
            kind = list if isinstance(call.args[_CONTROL_FLOW[name]], list) else tuple
            call.update_arg(_CONTROL_FLOW[name], kind(operands))


def _graphs_of(call: Node) -> list[Node]:
    given = (each for each in call.args if isinstance(each, Node) and each.op == "get_attr")
    return [each for each in given if isinstance(attribute_of(each), GraphModule)]


def _fixed_operands(call: Node) -> Sequence[Any]:
    name = higher_order_name(call)
    return call.args[_REGIONS[name] :] if name in _REGIONS else call.args[_CONTROL_FLOW[name]]  # type: ignore[return-value]


def _values_in(node: Node) -> dict[str, Any]:
    return {key: node.meta[key] for key in VALUE_KEYS if key in node.meta}


def _with_input(module: GraphModule, name: str, meta: dict[str, Any]) -> Node:
    """A new last input."""
    with module.graph.inserting_before(next(node for node in module.graph.nodes if node.op != "placeholder")):
        placeholder = module.graph.placeholder(f"c_{name}")
    placeholder.target, placeholder.meta = placeholder.name, meta
    return placeholder
