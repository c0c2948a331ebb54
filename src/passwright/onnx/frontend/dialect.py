"""ONNX, behind the interface that the rest of passwright uses."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

import onnx
from passwright.base.errors import InputError
from passwright.base.files import DraftFile, StrPath
from passwright.base.gc import full_collections_deferred
from passwright.frontend.interface import Frontend
from passwright.onnx.analysis.facts import UNEQUAL_DIMENSIONS
from passwright.onnx.analysis.view import OnnxView
from passwright.onnx.frontend import fusing, pipelines
from passwright.onnx.graph.copying import copy_model
from passwright.onnx.graph.fingerprint import fingerprint
from passwright.onnx.graph.validity import check_expansion, first_fault, put_in_order
from passwright.onnx.graph.walk import all_graphs, is_standard, op_name
from passwright.onnx.io import reader, training, writer
from passwright.onnx.rewriting.driver import apply_rules
from passwright.passes.context import Context
from passwright.passes.dialect import Fingerprint
from passwright.passes.rules import Rule
from passwright.planning.plan import Plan
from passwright.verification.inputs import stated_ranges

if TYPE_CHECKING:
    from passwright.verification.harness import Harness

_MANY_DEFAULTS = 8


class OnnxDialect(Frontend):
    name = "onnx"

    def open(self, source: Any, *, private: bool, trust: bool = False) -> ir.Model:
        with full_collections_deferred():
            if isinstance(source, str | os.PathLike):
                return reader.read(source)
            if isinstance(source, onnx.ModelProto):
                return reader.from_proto(source)
            model: ir.Model = source
            check_expansion(model)
            if private or first_fault(source):
                put_in_order(model := copy_model(source))
            return model

    def close(self, model: ir.Model, source: Any, *, in_place: bool = False) -> Any:
        if in_place and isinstance(source, ir.Model) and source is not model:
            for part in ir.Model.__slots__:
                setattr(source, part, getattr(model, part))
            return source
        if not isinstance(source, onnx.ModelProto):
            return model
        proto = writer.to_proto(model)
        if not in_place:
            return proto
        source.CopyFrom(proto)
        return source

    def clone(self, model: ir.Model) -> ir.Model:
        with full_collections_deferred():
            return copy_model(model)

    def fingerprint(self, model: ir.Model) -> Fingerprint:
        return fingerprint(model)

    def check(self, model: ir.Model) -> None:
        if fault := first_fault(model):
            raise InputError(fault)
        onnx.checker.check_model(writer.without_weights(model))

    def lines(self, model: ir.Model) -> list[str]:
        def names(values: Iterable[ir.Value | None]) -> str:
            return ", ".join(value.name or "" if value else "" for value in values)

        lines = []
        for graph in all_graphs(model):
            lines.append(f"graph {graph.name or ''}({names(graph.inputs)}) -> {names(graph.outputs)}")
            lines += [f"  {name}: {value.dtype}{value.shape}" for name, value in graph.initializers.items()]
            for node in graph:
                plain = (each for each in node.attributes.values() if each.type is not ir.AttributeType.GRAPH)
                attributes = "".join(f", {each.name}={each.value}" for each in plain)
                lines.append(f"  {names(node.outputs)} = {op_name(node)}({names(node.inputs)}{attributes})")
        return lines

    def count(self, model: ir.Model) -> Counter[str]:
        nodes = (node for graph in all_graphs(model) for node in graph if not is_standard(node, "Constant"))
        return Counter(op_name(node) for node in nodes if node.op_identifier() not in model.functions)

    def is_model(self, candidate: object) -> bool:
        return isinstance(candidate, ir.Model)

    def around_passes(self, model: ir.Model, run: Callable[[ir.Model], ir.Model]) -> ir.Model:
        return training.keeping_its_values(model, run)

    def with_unequal_dimensions(self, model: ir.Model, names: Collection[str]) -> ir.Model:
        model.meta[UNEQUAL_DIMENSIONS] = frozenset(names)
        return model

    def rewrite(self, model: ir.Model, rules: Sequence[Rule], context: Context) -> bool:
        return apply_rules(model, rules, context)

    def builtins(self) -> Iterable[tuple[str, object]]:
        return pipelines.builtins()

    def lowerings(self) -> Iterable[tuple[str, object]]:
        return pipelines.lowerings()

    def view(self, model: ir.Model) -> OnnxView:
        return OnnxView(model)

    def fuse(self, model: ir.Model, plan: Plan) -> ir.Model:
        with full_collections_deferred():
            return fusing.fuse(model, plan)

    def harness(self, model: ir.Model, file: StrPath | None = None) -> Harness:
        from passwright.onnx.frontend.harness import OnnxHarness

        return OnnxHarness(model, files=[] if file is None else [Path(file)])

    def draft(self, model: ir.Model, path: StrPath) -> AbstractContextManager[DraftFile]:
        return writer.drafted(model, path)

    def state_ranges(self, model: ir.Model, text: str) -> None:
        model.metadata_props[stated_ranges.METADATA_KEY] = text

    def advice(self, model: ir.Model) -> list[str]:
        defaults = sum(value.is_initializer() for value in model.graph.inputs)
        if model.ir_version < 4 or defaults < _MANY_DEFAULTS:
            return []
        return [f"{defaults} weights are also inputs, so they stay overridable; --freeze-inputs lets passes fold them"]


DIALECT = OnnxDialect()
