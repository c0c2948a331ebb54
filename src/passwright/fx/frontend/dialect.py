"""PyTorch programs for the pass manager, the planner and the verifier."""

import os
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule
from torch.fx.node import map_arg

from passwright.base.errors import InputError
from passwright.base.files import DraftFile, StrPath
from passwright.frontend.interface import Frontend
from passwright.fx.analysis.effects import Effects
from passwright.fx.analysis.inference import Inference
from passwright.fx.analysis.view import FxView
from passwright.fx.frontend import fusing
from passwright.fx.graph.nodes import (
    CALLS,
    VALUE_KEYS,
    attribute_of,
    bodies_of,
    call_key,
    layout,
    names_of,
    tensor_digest,
    unpacks,
    value_of,
)
from passwright.fx.graph.program import Exported, Program, program_of
from passwright.fx.io import archives
from passwright.passes.base import read_outcome, takes_program
from passwright.passes.context import Context
from passwright.passes.dialect import Fingerprint
from passwright.passes.rules import Rule
from passwright.planning.plan import Plan
from passwright.verification.harness import Harness
from passwright.verification.inputs import stated_ranges


class FxDialect(Frontend):
    """Passes work on the GraphModule or the ExportedProgram itself."""

    name = "fx"

    def __init__(self) -> None:
        self._settled: weakref.WeakKeyDictionary[Graph, dict[str, Hashable]] = weakref.WeakKeyDictionary()
        """The calls in each graph when its recorded values were last known to be true."""

    def open(self, source: Any, *, private: bool, trust: bool = False) -> Any:
        if isinstance(source, str | os.PathLike):
            return self._settle(archives.load(source, trust=trust))
        return self.clone(source) if private else source

    def close(self, model: Any, source: Any, *, in_place: bool = False) -> Any:
        if in_place and model is not source and isinstance(source, GraphModule | ExportedProgram):
            vars(source).update(vars(model))
            if isinstance(source, GraphModule):
                source.graph = model.graph
            return source
        return model

    def clone(self, model: Any) -> Any:
        return self._settle(program_of(model).clone())

    def fingerprint(self, model: Any) -> Fingerprint:
        program = program_of(model)
        weights = tuple((path, tensor_digest(tensor)) for path, tensor in sorted(program.tensors().items()))
        parts = tuple(
            (path, _structure(part.graph) if isinstance(part, GraphModule) else (type(part), part.extra_repr()))
            for path, part in program.module.named_modules()
        )
        modes = tuple(part.training for part in program.module.modules())
        details = tuple(
            (node.name, layout(value_of(node)), *sorted(map(str, node.meta))) for node in program.graph.nodes
        )
        structure: Any = parts, modes, weights
        return Fingerprint(structure, details)

    def check(self, model: Any) -> None:
        program_of(model).check()

    def lines(self, model: Any) -> list[str]:
        parts = program_of(model).module.named_modules()
        graphs = [(path, part.graph) for path, part in parts if isinstance(part, GraphModule)]
        return [f"{path}{path and ': '}{node.format_node()}" for path, graph in graphs for node in graph.nodes]

    def count(self, model: Any) -> Counter[str]:
        return Counter(_op_types(model.graph))

    def is_model(self, candidate: object) -> bool:
        return isinstance(candidate, GraphModule | ExportedProgram)

    def call(self, function: Callable[[Any], Any], model: Any) -> Any:
        """torch's passes take a GraphModule, also where it belongs to an exported program. Some take the program."""
        program = program_of(model)
        if takes_program(function):
            if not isinstance(program, Exported):
                raise InputError("it takes an ExportedProgram, and the model is a GraphModule")
            if not isinstance(function, type):
                return function(model)
            function = function(model)
        returned = function(program.module)
        result, changed = read_outcome(returned, program.module)
        if isinstance(result, GraphModule):
            _inherit_input_values(program.graph, result.graph)
        if not isinstance(program, Exported) or not isinstance(result, GraphModule):
            return returned
        result = model if result is program.module else program.with_module(result)
        return result if changed is None else (result, bool(changed))

    def around_passes(self, model: Any, run: Callable[[Any], Any]) -> Any:
        archives.inherit_origin(result := run(model), model)
        return result

    def refresh(self, model: Any) -> Any:
        program = program_of(model)
        settled, calls = self._settled.get(program.graph, {}), _calls(program.graph)
        if list(settled.items()) != list(calls.items()):
            program.graph.lint()
            _update_values(program, {name for name, key in calls.items() if settled.get(name) != key})
            program.update_signature()
            program.module.recompile()
            return self._settle(model)
        for part in program.module.children():
            if isinstance(part, GraphModule):
                part.recompile()
        return model

    def rewrite(self, model: Any, rules: Sequence[Rule], context: Context) -> bool:
        from passwright.fx.rewriting.driver import apply_rules

        return apply_rules(model, rules, context)

    def builtins(self) -> Iterable[tuple[str, object]]:
        from passwright.fx.frontend.pipelines import builtins

        return builtins()

    def state_ranges(self, model: Any, text: str) -> None:
        meta = program_of(model).module.meta
        meta["custom"] = {**meta.get("custom", {}), stated_ranges.METADATA_KEY: text}  # the only key that a file keeps

    def advice(self, model: Any) -> list[str]:
        return FxView(model).cautions()

    def view(self, model: Any) -> FxView:
        return FxView(model)

    def fuse(self, model: Any, plan: Plan) -> Any:
        return fusing.fuse(model, plan)

    def harness(self, model: Any, file: StrPath | None = None) -> Harness:
        from passwright.fx.frontend.harness import FxHarness

        return FxHarness(model)

    def draft(self, model: Any, path: StrPath) -> AbstractContextManager[DraftFile]:
        return archives.drafted(model, path)

    def _settle(self, model: Any) -> Any:
        self._settled[model.graph] = _calls(model.graph)
        return model


def _calls(graph: Graph) -> dict[str, Hashable]:
    """For each node, what its recorded value depends on, and whether it has one."""
    calls: dict[str, Hashable] = {node.name: (call_key(node), value_of(node) is None) for node in graph.nodes}
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(weight := attribute_of(node), torch.Tensor):
            calls[node.name] = calls[node.name], layout(weight)
    return calls


def _inherit_input_values(old: Graph, new: Graph) -> None:
    """Copy the inputs' recorded values to a pass's new graph. All other values follow from these."""
    before, after = old.find_nodes(op="placeholder"), new.find_nodes(op="placeholder")
    if len(before) == len(after):
        for source, node in zip(before, after):
            node.meta = {key: source.meta[key] for key in VALUE_KEYS if key in source.meta} | node.meta


def _update_values(program: Program, changed: set[str]) -> None:
    inference = Inference(program.graph)
    if inference.mode is not None:
        inference.propagate(Effects(program), [node for node in program.graph.nodes if node.name in changed])


def _structure(graph: Graph) -> Hashable:
    numbers = {node: f"%{at}" for at, node in enumerate(graph.nodes)}
    return tuple(
        (node.op, node.op == "placeholder" or node.target, repr(map_arg((node.args, node.kwargs), numbers.get)))
        for node in numbers
    )


def _op_types(graph: Graph) -> Iterator[str]:
    for node in graph.nodes:
        if node.op in CALLS and not unpacks(node):
            yield names_of(node)[0]
            for body in bodies_of(node):
                yield from _op_types(body.graph)


DIALECT = FxDialect()
