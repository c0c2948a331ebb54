"""The effects of a whole graph: which values share memory, where it is written, and what must stay in order."""

from __future__ import annotations

import functools
from bisect import bisect_right, insort
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Node

from passwright.fx.analysis.call_effects import ENTERS, EXITS, FRESH, Behaviour, behaviour_of, opaque
from passwright.fx.graph.nodes import CALLS, SYMBOLS, attribute_of, bodies_of, op_of, unpacks, value_of
from passwright.fx.graph.program import Program, program_of
from passwright.fx.graph.torch_internals import HigherOrderOperator, has_hooks, storage_identity
from passwright.planning.scheduling.groups import DisjointSets

_CALLER = "caller"
"""All inputs may share memory, as the caller may pass one tensor twice."""
_UNKNOWN_CODE = "unknown code"
"""It may keep what it is given, and write to it on a later call."""


@dataclass(slots=True, eq=False)
class Memory:
    """Storage that some values may share."""

    writes: list[int] = field(default_factory=list)
    """The positions of the calls that may write it, ascending."""
    is_input: bool = False
    is_state: bool = False
    is_output: bool = False

    def written(self, after: int = -1, before: float = float("inf")) -> bool:
        at = bisect_right(self.writes, after)
        return at < len(self.writes) and self.writes[at] < before

    def absorb(self, other: Memory) -> None:
        if other.writes:
            self.writes = sorted(self.writes + other.writes)
        self.is_input |= other.is_input
        self.is_state |= other.is_state
        self.is_output |= other.is_output


class Effects:
    """One analysis of a graph. `admit` and `share` keep it sound while the graph is rewritten."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.position: dict[Node, int] = {node: at for at, node in enumerate(program.graph.nodes)}
        self.behaviours = {node: behaviour_with_bodies(node) for node in self.position if node.op in CALLS}
        self.impure = {node: each for node, each in self.behaviours.items() if each is not FRESH and not each.pure}
        self.has_writes = any(each.writes or each.writes_state for each in self.impure.values())

    def memory(self, node: Node) -> Memory:
        return self._aliases.memory(node)

    def memory_of_state(self, tensor: torch.Tensor) -> Memory:
        return self._aliases.memory(_storage(tensor))

    def share(self, *nodes: Node) -> None:
        self._aliases.join(nodes)

    def admit(self, nodes: Iterable[Node], position: int) -> None:
        """Take in new nodes that stand where the node at `position` does."""
        aliases = self._aliases
        for node in nodes:
            self.position[node] = position
            if node.op in CALLS:
                behaviour = self.behaviours[node] = behaviour_with_bodies(node)
                self.has_writes |= bool(behaviour.writes or behaviour.writes_state)
            aliases.add(node)

    @property
    def switches_modes(self) -> bool:
        return bool(self._mode_edges)

    def unknown_calls(self) -> list[Node]:
        """Those of which nothing is known, so that no node may move across them."""
        return [node for node, behaviour in self.impure.items() if behaviour.barrier and behaviour.writes_state]

    def in_plain_mode(self, node: Node) -> bool:
        """False between a switch to no_grad, autocast or inference mode and the switch back."""
        return bisect_right(self._mode_edges, self.position[node]) % 2 == 0

    def constraints(self) -> Iterator[tuple[Node, list[Node]]]:
        """For each call that has any, the earlier calls that it must follow although it takes no value from them."""
        fence: list[Node] = []
        draw: list[Node] = []
        since_barrier: list[Node] = []
        since_guard: list[Node] = []
        writer: dict[Memory, Node] = {}
        readers: dict[Memory, list[Node]] = {}
        for node in self.behaviours:
            if unpacks(node):
                continue
            earlier, behaviour = list(fence), self.impure.get(node)
            if self.has_writes:
                for memory in filter(Memory.written, self._aliases.touched(node)):
                    if memory in writer:
                        earlier.append(writer[memory])
                    if memory.written(self.position[node] - 1, self.position[node] + 1):
                        earlier += readers.pop(memory, ())
                        writer[memory] = node
                    else:
                        readers.setdefault(memory, []).append(node)
            if behaviour is not None:
                if behaviour.draws:
                    earlier, draw = earlier + draw, [node]
                if behaviour.barrier:
                    earlier, since_barrier = earlier + since_barrier, []
                if behaviour.barrier or behaviour.guards:
                    earlier, since_guard, fence = earlier + since_guard, [], [node]
                elif behaviour.writes or behaviour.writes_state:
                    since_guard.append(node)  # the caller can see these after a failed check
            since_barrier.append(node)
            if earlier:
                yield node, earlier

    @functools.cached_property
    def _aliases(self) -> _Aliases:
        aliases = _Aliases(self)
        for node in self.position:
            aliases.add(node)
        for node in self.program.written_back():
            aliases.memory(node).writes.append(len(self.position))
        return aliases

    @functools.cached_property
    def _mode_edges(self) -> list[int]:
        """The positions at which the mode leaves the plain one and comes back, by turns."""
        switches = [(node, getattr(node.target, "__name__", "")) for node in self.impure]
        restored = next((node.args for node, name in reversed(switches) if name == "_set_grad_enabled"), None)
        if sum(name == "_set_grad_enabled" for _, name in switches) == 1:
            restored = None
        edges: list[int] = []
        depth, grad_switched = 0, False
        for node, name in switches:
            depth += (name in ENTERS) - (name in EXITS)
            grad_switched = node.args != restored if name == "_set_grad_enabled" else grad_switched
            if bool(depth or grad_switched) != len(edges) % 2:
                edges.append(self.position[node])
        return edges


class _Aliases:
    """Sorts nodes, and the storages of the module's tensors, into sets that may share memory."""

    def __init__(self, effects: Effects) -> None:
        self._effects = effects
        self._numbers: dict[Hashable, int] = {}
        self._memories: list[Memory] = []
        self._sets = DisjointSets()

    def memory(self, key: Hashable) -> Memory:
        return self._memories[self._root(key)]

    def join(self, keys: Iterable[Hashable]) -> None:
        first, *others = sorted(set(map(self._root, keys)))
        self._sets.join([first, *others])
        for other in others:
            self._memories[first].absorb(self._memories[other])

    def add(self, node: Node) -> None:
        if node.op in CALLS:
            self._add_call(node, self._effects.behaviours[node])
        elif node.op == "output":
            for result in node.all_input_nodes:
                self.memory(result).is_output = True
        elif (state := self._effects.program.state_behind(node)) is not None:
            self.join([node, *_storages(state)])
            self.memory(node).is_state = True
        elif not isinstance(value_of(node), (*SYMBOLS, int, float)):
            self.join([node, _CALLER])
            self.memory(node).is_input = True

    def touched(self, node: Node) -> Iterable[Memory]:
        return dict.fromkeys(map(self.memory, [*node.all_input_nodes, *_state_of(node)]))

    def _add_call(self, node: Node, behaviour: Behaviour) -> None:
        state = _state_of(node)
        for key in state:
            self.memory(key).is_state = True
        written: list[Hashable] = list(behaviour.writes)
        if behaviour.writes_state:
            written += state
        if behaviour.barrier and behaviour.writes_state:
            self.join([node, *behaviour.views, *state, _UNKNOWN_CODE])
            self.memory(node).is_state, written = True, [node]
        elif behaviour.views:
            self.join([node, *behaviour.views])
            if bodies_of(node):
                self.join([node, *state])
        for key in written:
            insort(self.memory(key).writes, self._effects.position[node])

    def _root(self, key: Hashable) -> int:
        number = self._numbers.setdefault(key, len(self._memories))
        if number == len(self._memories):
            self._memories.append(Memory())
        return self._sets.find(number)


def _storage(tensor: torch.Tensor) -> Hashable:
    try:
        return storage_identity(tensor)
    except RuntimeError:  # sparse tensors have none
        return id(tensor)


def _storages(state: Any) -> list[Hashable]:
    if isinstance(state, torch.nn.Module):
        return [_storage(tensor) for tensor in (*state.parameters(), *state.buffers())]
    return [_storage(state) if isinstance(state, torch.Tensor) else id(state)]


def _state_of(node: Node) -> list[Hashable]:
    return _storages(attribute_of(node)) if node.op == "call_module" else []


def behaviour_with_bodies(node: Node) -> Behaviour:
    if op_of(node) or not (bodies := bodies_of(node)):
        return behaviour_of(node)
    if (node.op != "call_module" and not isinstance(node.target, HigherOrderOperator)) or any(map(has_hooks, bodies)):
        return opaque(node)
    return _summary(node, bodies)


def _summary(node: Node, bodies: list[GraphModule]) -> Behaviour:
    """The behaviour of a call, from that of the graphs which it runs."""
    inner = [Effects(program_of(body)) for body in bodies]
    impure = [each for effects in inner for each in effects.impure.values()]
    if any(each.barrier for each in impure):
        return opaque(node)
    memories = {effects.memory(each) for effects in inner for each in effects.position}
    memories |= {e.memory_of_state(tensor) for e in inner for tensor in e.program.tensors().values()}
    arguments = tuple(node.all_input_nodes)
    writes_state = any(each.is_state and each.writes for each in memories)
    writes = any(each.is_input and each.writes for each in memories) or (writes_state and node.op != "call_module")
    shares = any(each.is_output and (each.is_input or each.is_state) for each in memories)
    return Behaviour(
        views=(node, *arguments) if shares else (),
        writes=arguments if writes else (),
        writes_state=writes_state,
        draws=any(each.draws for each in impure),
        checks=any(each.checks for each in impure),
        guards=any(each.guards for each in impure),
    )
