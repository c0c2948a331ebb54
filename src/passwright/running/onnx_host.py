"""ONNX models for the runner, with onnxruntime as the fallback."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import onnx_ir as ir

from passwright.backends.base import Backend, Compiled
from passwright.backends.onnxruntime import OnnxRuntime
from passwright.backends.pieces import Cutter, model_digest, names, on_disk
from passwright.errors import InputError
from passwright.onnx.cleanup import DeadCode
from passwright.onnx.copying import copy_model
from passwright.onnx.driver import rewrite
from passwright.onnx.graphs import Names, label, reads
from passwright.onnx.harness import OnnxHarness
from passwright.onnx.inputs import input_specs
from passwright.onnx.rules.control import inline
from passwright.onnx.view import PARTITION_DOMAIN, OnnxView
from passwright.passes.context import Context
from passwright.passes.dialect import Dialect
from passwright.running.host import Host, Members
from passwright.text import first_line
from passwright.verification.feeds import conformed
from passwright.verification.harness import Values


class OnnxHost(Host):
    view: OnnxView
    fallback: Backend

    def __init__(self, model: ir.Model, overridden: frozenset[str] = frozenset()) -> None:
        """`model` is not changed, and must not be afterwards."""
        self._given, self.specs = model, input_specs(model)
        self._frozen = frozenset(spec.name for spec in self.specs if spec.default) - overridden
        self.view = OnnxView(_prepared(model, overridden))
        self.fallback, self._cutter = OnnxRuntime(), Cutter(self.view.facts)
        outputs = self.view.model.graph.outputs
        self.results = names(outputs)
        # No node makes these, so they are copied, or the caller would hold the model's own weight or input.
        self._constants = {v.name: t.numpy() for v in outputs if (t := self.view.facts.tensor(v)) is not None}
        self._echoed = {value.name for value in outputs if value.is_graph_input()} | self._constants.keys()

    @functools.cached_property
    def digest(self) -> str:
        return model_digest(self.view.model, with_weights=True)

    def feed(self, given: object) -> Values:
        return conformed(given, self.specs)

    def outputs(self, values: Values) -> Values:
        if self._echoed:
            values = values | {name: (values | self._constants)[name].copy() for name in self._echoed if name}
        return {name: values[name] for name in self.results}

    def overridden(self, feed: Values) -> frozenset[str]:
        return self._frozen.intersection(feed)

    def taking(self, overridden: frozenset[str]) -> Host:
        return OnnxHost(self._given, overridden) if overridden else self

    def ties(self) -> list[list[str]]:
        ops = self.view.ops
        made = {value: op.name for op in ops for value in op.node.outputs}
        pairs = ((value, op.name) for op in ops for value in reads(op.node) if value in made)
        return [[made[value], reader] for value, reader in pairs if not self._cutter.can_cross(value)]

    def edges(self, members: Members) -> tuple[tuple[str, ...], tuple[str, ...]]:
        nodes = self._nodes(members)
        return names(self._cutter.inputs(nodes)), names(self._cutter.outputs(nodes))

    def piece(self, members: Members, values: Values) -> ir.Model:
        nodes = self._nodes(members)
        return self._cutter.cut(nodes, self._cutter.outputs(nodes), values)

    def on_fallback(self, members: Members, threads: int | None, *, optimize: bool) -> Compiled:
        with on_disk(self.piece(members, {}), threads) as piece:
            return OnnxRuntime(optimize=optimize).compile(piece)

    def reference(self, members: Members, feeds: Sequence[Values]) -> list[Values] | None:
        piece = self.piece(members, {})
        try:
            run = OnnxHarness(piece).load(piece)
        except InputError:
            raise
        except Exception:
            return None
        try:
            return [run(feed) for feed in feeds]
        except Exception as error:
            raise self.refusal(error) from error

    def refusal(self, error: Exception) -> Exception:
        if isinstance(error, InputError):
            return error
        return InputError(f"onnxruntime can't run the model on these inputs: {first_line(error)}")

    def _nodes(self, members: Members) -> list[ir.Node]:
        return [self.view.ops[member].node for member in members]


def _prepared(given: ir.Model, overridden: frozenset[str]) -> ir.Model:
    """A copy in which earlier partitions are undone, defaults are constants or gone, and node names are unique."""
    model = copy_model(given)
    graph = model.graph
    if any(domain.startswith(PARTITION_DOMAIN) for domain, _, _ in model.functions):
        rewrite(model, [inline], Context(Dialect()))
        DeadCode().run(model)
    for value in graph.inputs:
        if value.name in overridden:
            del graph.initializers[value.name]
            value.const_value = None
    graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    taken = Names(())
    for node in graph:
        node.name = taken.claim(label(node))
    return model
