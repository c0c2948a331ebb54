"""Building the ATen calls that a Python function makes."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg

from passwright.fx.analysis.call_effects import behaviour_of
from passwright.fx.analysis.inference import Inference
from passwright.fx.graph.nodes import CALLS, layout, names_of, value_of
from passwright.fx.rewriting.builder import Builder
from passwright.fx.rewriting.sizes import size_from_inputs
from passwright.passes.errors import Unknown

_PLUMBING = frozenset({"aten.alias", "aten.detach", "aten.to", "aten.expand", "aten.view", "aten.reshape"})


def traced(function: Callable[..., Any], sources: Sequence[Node], inference: Inference) -> Graph:
    """The calls that the function makes of these values. It raises if they are not the same for all sizes."""
    with inference.faking(general=True), warnings.catch_warnings(action="ignore"):
        fakes = [value.detach() if isinstance(value := value_of(each), torch.Tensor) else value for each in sources]
        # Tracing before dispatch keeps whole the ops that the function calls.
        graph: Graph = make_fx(lambda *values: function(*values), pre_dispatch=True)(*fakes).graph
    for step in reversed(graph.nodes):
        if step.op in CALLS and not step.users and (behaviour_of(step).pure or "_assert_tensor" in str(step.target)):
            graph.erase_node(step)
    return graph


def copied_in(graph: Graph, sources: Sequence[Node], op: Builder) -> Any:
    """Build the calls of a graph that was traced on these values, and return its results."""
    copies = dict(zip(graph.find_nodes(op="placeholder"), sources))
    for step in graph.nodes:
        if step.op == "get_attr":
            copies[step] = op.constant(getattr(graph.owning_module, step.target))
        elif step.op in CALLS:
            copies[step] = _copy(step, copies, op)
    return map_arg(graph.output_node().args[0], copies.__getitem__)


def _copy(step: Node, copies: dict[Node, Node], op: Builder) -> Any:
    value = step.meta.get("val")
    args: Any = map_arg(step.args, copies.__getitem__)
    if not _PLUMBING.isdisjoint(names_of(step)[1]) and layout(value) == layout(value_of(args[0])):
        return args[0]
    if isinstance(value, torch.SymInt):
        with contextlib.suppress(Unknown):
            return size_from_inputs(value, op)
    twin = op.draft.add(step.op, step.target, args, map_arg(step.kwargs, copies.__getitem__))
    op.workspace.inference.record(twin, value)
    return twin
