"""Running a program node by node in eager PyTorch, with the same random draws each time."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from passwright.fx.analysis.effects import Effects
from passwright.fx.analysis.inference import run_call
from passwright.fx.graph.nodes import CALLS
from passwright.fx.graph.program import Program, program_of
from passwright.fx.graph.torch_internals import pytree

Interceptor = Callable[[Node, Any], Any]
"""Sees the result of each call, and returns what later nodes get."""


def results_of(program: Program, outputs: Callable[[Node], Any] | None = None) -> list[Any]:
    """Of the graph's outputs, as nodes or as given, those that the caller gets."""
    flat = pytree.tree_leaves(program.graph.output_node().args[0])
    flat = flat if outputs is None else [outputs(each) if isinstance(each, Node) else each for each in flat]
    chosen = program.results()
    return flat if chosen is None else [flat[at] for at in chosen]


def written_state(effects: Effects) -> list[str]:
    if not effects.has_writes and not effects.program.written_back():
        return []
    return [path for path, tensor in effects.program.tensors().items() if effects.memory_of_state(tensor).written()]


def isolated(effects: Effects) -> Program:
    """The program itself or, if running it could change it, a copy."""
    memories = map(effects.memory, effects.position)
    may_change = effects.has_writes and any(each.is_state and each.written() for each in memories)
    return program_of(effects.program.clone()) if may_change or written_state(effects) else effects.program


_GENERATORS = threading.RLock()
"""torch's default generators belong to the whole process."""


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    """Draw the same numbers each time, and leave the caller's generators as they were."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()  # type: ignore[no-untyped-call]
    with _GENERATORS, torch.random.fork_rng(devices):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[each] for each in devices)):
            generator.manual_seed(0)
        yield


def interpret(program: Program, arguments: list[Any], intercept: Interceptor) -> list[Any]:
    live: dict[Node, Any] = dict(zip(program.inputs(), arguments))
    written_back = program.written_back()
    last_user = {each: node for node in program.graph.nodes for each in node.all_input_nodes}
    with random_state_kept(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        for node in program.graph.nodes:
            if node.op in CALLS:
                args, kwargs = map_arg(node.args, live.__getitem__), map_arg(node.kwargs, live.__getitem__)
                live[node] = intercept(node, run_call(node, args, kwargs))
                for each in node.all_input_nodes:
                    if last_user[each] is node and each not in written_back:
                        del live[each]
            elif node.op != "output" and node not in live:
                live[node] = program.state_behind(node)
        for node, at in written_back.items():
            live[node].copy_(live[program.graph.output_node().args[0][at]])  # type: ignore[index]
    return results_of(program, live.__getitem__)
