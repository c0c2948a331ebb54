"""Running PyTorch programs for the verifier. What a call does to its inputs and buffers counts as a result."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from passwright.errors import InputError
from passwright.fx.arrays import to_numpy, to_tensor
from passwright.fx.effects import Effects
from passwright.fx.inference import run_call
from passwright.fx.inputs import Inputs
from passwright.fx.nodes import CALLS, fetch, names_of, source_of, unpacks, value_of, with_unpackers
from passwright.fx.program import Program, program_of
from passwright.text import counted, first_line
from passwright.verification.harness import Harness, InputSpec, Link, Values

Observer = Callable[[Node, Any], Any]
"""Sees the result of each call, and returns what later nodes get."""


class FxHarness(Harness):
    suffix = ".pt2"

    def __init__(self, original: Any) -> None:
        super().__init__(original)
        self._program = program_of(original)
        self._inputs = Inputs(self._program)
        self._state = _written_state(Effects(self._program))

    def inputs(self) -> list[InputSpec]:
        return self._inputs.specs()

    def feeds(self, given: object) -> list[Values]:
        several = isinstance(given, list) and not all(hasattr(each, "shape") for each in given)
        return [self._inputs.feed(each) for each in (given if isinstance(given, list) and several else [given])]

    def examples(self) -> list[Values]:
        stored = getattr(self.original, "example_inputs", None)
        if not stored or any(isinstance(each, torch._subclasses.FakeTensor) for each in pytree.tree_leaves(stored)):
            return []
        return [self._inputs.feed(tuple(stored))]

    def sizes(self, wanted: dict[str, int]) -> dict[str, int]:
        return self._inputs.nearest_sizes(wanted)

    def interface_change(self, model: Any) -> str | None:
        before, after = self._program, program_of(model)
        for side, had, has in (
            ("input", before.inputs(), after.inputs()),
            ("output", _results(before), _results(after)),
        ):
            if len(has) != len(had):
                return f"the model has {counted(len(has), side)}, not {len(had)}"
        return None

    def load(self, model: Any) -> Callable[[Values], Values]:
        program = program_of(model)
        program.check()
        effects = Effects(program)
        unexpected = [path for path in _written_state(effects) if path not in self._state]

        def run(feed: Values) -> Values:
            private = _isolated(effects)
            arguments = self._inputs.arguments(feed)
            results = _interpret(private, arguments, lambda node, value: value)
            outputs: Values = {}
            for name, result in zip(self._output_names, results):
                outputs[name] = to_numpy(result if pytree.tree_is_leaf(result) else pytree.tree_leaves(result))
            for name, value in zip(self._inputs.nodes, arguments):
                if isinstance(value, torch.Tensor):
                    outputs[f"{name} after the call"] = to_numpy(value)
            before, after = program.tensors(), private.tensors()
            outputs |= {f"{path} after the call": to_numpy(after.get(path)) for path in self._state}
            changed = sum(not torch.allclose(before[p], after[p], 0, 0, equal_nan=True) for p in unexpected)
            return outputs | {"count of other weights that the call changed": np.asarray(changed)}

        return run

    def values(self, model: Any, feed: Values, forced: Values | None = None) -> Values:
        program = _isolated(Effects(program_of(model)))
        effects, seen = Effects(program), {}

        def observe(node: Node, value: Any) -> Any:
            written = effects.has_writes and effects.memory(node).written()
            array = seen[node.name] = to_numpy(
                pytree.tree_map_only(torch.Tensor, torch.clone, value) if written else value
            )
            wanted = forced.get(node.name) if forced else None
            if not isinstance(value, torch.Tensor) or not isinstance(wanted, np.ndarray):
                return value
            if (wanted.shape, wanted.dtype) != (array.shape, array.dtype) or np.array_equal(wanted, array):
                return value
            if written and effects.behaviours[node].views:  # a copy would no longer see the writes
                return value.copy_(to_tensor(wanted)) if effects.behaviours[node].writes else value
            return torch.empty_like(value).copy_(to_tensor(wanted))

        _interpret(program, self._inputs.arguments(feed), observe)
        return seen

    def nudged(self, model: Any, nudge: Callable[[np.ndarray], np.ndarray]) -> Any:
        twin = program_of(model).clone()
        for tensor in {id(each): each for each in program_of(twin).tensors().values()}.values():
            if tensor.is_floating_point() and tensor.layout == torch.strided and all(tensor.stride()):
                tensor.detach().copy_(to_tensor(np.asarray(nudge(to_numpy(tensor)))))
        return twin

    def links(self, model: Any) -> list[Link]:
        calls = (node for node in model.graph.nodes if node.op in CALLS and not unpacks(node))
        return [
            Link(
                node.name,
                names_of(node)[0],
                source_of(node),
                [each.name for each in node.all_input_nodes if each.op in CALLS],
                [each.name for each in with_unpackers(node)],
            )
            for node in calls
        ]

    def cut(self, model: Any, nodes: Collection[str], values: Values) -> tuple[Any, Values]:
        """The cut is exported, as that is what a `.pt2` file holds. Sizes and other scalars are baked in."""
        program, graph = program_of(model), Graph()
        kept = {each for node in program.graph.nodes if node.name in nodes for each in with_unpackers(node)}
        inside = [node for node in program.graph.nodes if node in kept]
        known = dict(zip(program.inputs(), self._inputs.arguments(values)))
        root = {
            f"{node.name}_module": fetch(program.module, str(node.target))
            for node in inside
            if node.op == "call_module"
        }
        copies: dict[Node, Any] = {}
        feed: dict[str, torch.Tensor] = {}
        for node in dict.fromkeys(each for user in inside for each in user.all_input_nodes if each not in kept):
            if (state := program.state_behind(node)) is not None:
                root[node.name], copies[node] = state, graph.get_attr(node.name)
                continue
            value = known[node] if node in known else _restored(node, values[node.name])
            if isinstance(value, torch.Tensor):
                copies[node] = graph.placeholder(node.name)
                feed[node.name] = value
            else:
                copies[node] = value
        for node in inside:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].target = f"{node.name}_module" if node.op == "call_module" else node.target
        graph.output(tuple(copies[node] for node in inside if not kept.issuperset(node.users)))
        module = program_of(GraphModule(root, graph)).clone()
        try:
            with warnings.catch_warnings(action="ignore"):
                exported = torch.export.export(module, tuple(each.clone() for each in feed.values()))
        except Exception as error:
            raise InputError(f"these nodes can't be exported on their own: {first_line(error)}") from error
        return exported, dict(zip(Inputs(program_of(exported)).nodes, map(to_numpy, feed.values())))

    @property
    def _output_names(self) -> list[str]:
        count = len(_results(self._program))
        return ["output"] if count == 1 else [f"output {number}" for number in range(count)]


def _results(program: Program, outputs: Callable[[Node], Any] | None = None) -> list[Any]:
    """Of the graph's outputs, as nodes or as given, those that the caller gets."""
    flat = pytree.tree_leaves(program.graph.output_node().args[0])
    flat = flat if outputs is None else [outputs(each) if isinstance(each, Node) else each for each in flat]
    chosen = program.results()
    return flat if chosen is None else [flat[at] for at in chosen]


def _written_state(effects: Effects) -> list[str]:
    if not effects.has_writes and not effects.program.written_back():
        return []
    return [path for path, tensor in effects.program.tensors().items() if effects.memory_of_state(tensor).written()]


def _isolated(effects: Effects) -> Program:
    """The program itself or, if running it could change it, a copy."""
    may_change = effects.has_writes and any(
        effects.memory(n).is_state and effects.memory(n).written() for n in effects.position
    )
    return program_of(effects.program.clone()) if may_change or _written_state(effects) else effects.program


@contextlib.contextmanager
def _same_conditions() -> Iterator[None]:
    """Equal random draws on each run, and the caller's generator and modes as they were afterwards."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()  # type: ignore[no-untyped-call]
    with torch.random.fork_rng(devices), torch.no_grad(), torch.autocast("cpu", enabled=False):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[each] for each in devices)):
            generator.manual_seed(0)
        yield


def _interpret(program: Program, arguments: list[Any], observe: Observer) -> list[Any]:
    live: dict[Node, Any] = dict(zip(program.inputs(), arguments))
    written_back = program.written_back()
    last_user = {each: node for node in program.graph.nodes for each in node.all_input_nodes}
    with _same_conditions():
        for node in program.graph.nodes:
            if node.op in CALLS:
                args, kwargs = map_arg(node.args, live.__getitem__), map_arg(node.kwargs, live.__getitem__)
                live[node] = observe(node, run_call(node, args, kwargs))
                for each in node.all_input_nodes:
                    if last_user[each] is node and each not in written_back:
                        del live[each]
            elif node.op != "output" and node not in live:
                live[node] = program.state_behind(node)
        for node, at in written_back.items():
            live[node].copy_(live[program.graph.output_node().args[0][at]])  # type: ignore[index]
    return _results(program, live.__getitem__)


def _restored(node: Node, value: Any) -> Any:
    """A value as torch had it. An array of no dimensions is a tensor, unless the node gives a number."""
    if isinstance(value, list):
        return [each.item() if np.ndim(each) == 0 else to_tensor(each) for each in value]
    if not isinstance(value, np.ndarray):
        return value
    recorded = value_of(node)
    is_number = value.dtype in (np.int64, np.bool_) if recorded is None else not isinstance(recorded, torch.Tensor)
    return value.item() if value.ndim == 0 and is_number else to_tensor(value)
