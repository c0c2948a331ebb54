"""A model in the plain form in which its state can be seen: without functions, fused attention or a merging If."""

from typing import NamedTuple

import onnx_ir as ir

from passwright.onnx.analysis.flows import inputs_behind
from passwright.onnx.analysis.inputs import with_copies
from passwright.onnx.decoders import fused_attention
from passwright.onnx.graph.copying import Copier
from passwright.onnx.graph.operators import attribute, optional_input
from passwright.onnx.graph.walk import is_standard, op_name, outer_reads, reads, use_count
from passwright.onnx.rewriting.builder import Builder, Replacement
from passwright.onnx.rewriting.driver import apply_rules
from passwright.onnx.rewriting.patterns import rule
from passwright.onnx.rules.cleanup import DeadCode
from passwright.onnx.rules.control import inline_functions
from passwright.passes.catalog import rules_in


class Merged(NamedTuple):
    """An If on an input, which chooses between a graph for the first call and one that reads the cache."""

    switch: ir.Value
    switch_for_cache: bool
    kept: list[str]
    """The outputs that only the graph for the first call computes."""
    read_later: list[ir.Value]
    """The inputs that only the other graph reads."""


class Opened(NamedTuple):
    merged: Merged | None
    dropped: list[ir.Value]
    """The inputs that only told a fused op the lengths of its rows. Their sizes may still be read."""
    counted: list[ir.Value]
    """The inputs from whose contents a fused op got those lengths. It takes no padding on the left."""


def open_up(model: ir.Model) -> Opened:
    """Rewrite a private model. Of a merged one, the graph with the cache stays, beside what the first call keeps."""
    inline_functions(model)
    merged = next(filter(None, (_unmerged(model, node) for node in model.graph if is_standard(node, "If"))), None)
    DeadCode().run(model)
    used = [value for value in model.graph.inputs if use_count(value)]
    grouped = (node for node in model.graph if op_name(node) == "com.microsoft:GroupQueryAttention")
    counted = inputs_behind(filter(None, (optional_input(node, 5) for node in grouped)), model.graph)
    if not apply_rules(model, rules_in([fused_attention])):
        return Opened(merged, [], [])
    DeadCode().run(model)
    read = inputs_behind(model.graph.outputs, model.graph)
    return Opened(merged, [value for value in used if value not in read], counted)


def _unmerged(model: ir.Model, node: ir.Node) -> Merged | None:
    switch = next((value for value in model.graph.inputs if node.inputs[0] in with_copies(value)), None)
    if switch is None or not all(value.is_graph_output() for value in node.outputs):
        return None
    branches = {True: attribute(node, "then_branch"), False: attribute(node, "else_branch")}
    read = {key: set(outer_reads(list(graph))).intersection(model.graph.inputs) for key, graph in branches.items()}
    for_cache = len(read[True]) >= len(read[False])
    later, first = branches[for_cache], branches[not for_cache]
    if not (read_later := [value for value in model.graph.inputs if value in read[for_cache] - read[not for_cache]]):
        return None
    is_kept = list(map(is_idle, later.outputs))
    kept = [str(value.name) for value, flag in zip(node.outputs, is_kept) if flag]

    @rule("If")
    def take_both_branches(met: ir.Node, op: Builder) -> Replacement:
        if met is not node:
            return None
        from_first, from_later = (Copier().body(graph, (), op.built) for graph in (first, later))
        return [a if flag else b for a, b, flag in zip(from_first, from_later, is_kept)]

    apply_rules(model, [take_both_branches])
    return Merged(switch, for_cache, kept, read_later)


def is_idle(output: ir.Value) -> bool:
    """Whether it is just a constant or an input."""
    while (maker := output.producer()) is not None and is_standard(maker, "Identity"):
        (output,) = reads(maker)
    return maker is None or is_standard(maker, "Constant")
