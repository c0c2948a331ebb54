"""Running ONNX models on the reference runtime, whole or a group of nodes at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from passwright.base.errors import InputError
from passwright.onnx.analysis.boundary import Cutter
from passwright.onnx.analysis.inference import facts_about
from passwright.onnx.analysis.inputs import KEEP_VALUES, input_specs
from passwright.onnx.analysis.view import PARTITION_DOMAIN, OnnxView
from passwright.onnx.frontend.seeding import seeded
from passwright.onnx.graph import weights
from passwright.onnx.graph.copying import copy_model
from passwright.onnx.graph.names import Names, names_of
from passwright.onnx.graph.operators import ARRAY_DTYPES
from passwright.onnx.graph.validity import first_fault
from passwright.onnx.graph.walk import (
    all_graphs,
    is_standard,
    label,
    nested_graphs,
    reads,
    use_count,
)
from passwright.onnx.io.reference_session import session_for
from passwright.onnx.io.writer import model_digest
from passwright.onnx.rules.control import inline_functions
from passwright.verification.feeds import conformed
from passwright.verification.harness import Compiled, Harness, InputSpec, Members, Values

_KIND = ir.DataType


class OnnxHarness(Harness):
    suffix = ".onnx"

    @functools.cached_property
    def view(self) -> OnnxView:
        return OnnxView(self.model)

    @functools.cached_property
    def cutter(self) -> Cutter:
        return Cutter(self.view.facts)

    @functools.cached_property
    def inputs(self) -> list[InputSpec]:
        return input_specs(self.view.facts)

    def feed(self, given: Any) -> Values:
        return conformed(given, self.inputs)

    def narrowest_float(self) -> str | None:
        """onnxruntime's CPU kernels skip some roundings to these, so even an exact rewrite moves the results."""
        facts, graphs = self.view.facts, nested_graphs(self.model.graph)
        exact = {*KEEP_VALUES, "Constant", "Gather"}
        computing = (node for graph in graphs for node in graph if node.op_type not in exact)
        dtypes = {facts[value].dtype for node in computing for value in node.outputs}
        return next((each.name.lower() for each in (_KIND.BFLOAT16, _KIND.FLOAT16) if each in dtypes), None)

    def interface_change(self) -> str | None:
        for side, want, got in zip(("inputs", "outputs"), _interface(self.original.model), _interface(self.model)):
            if want != got:
                return f"the {side} are {', '.join(got)}, not {', '.join(want)}"
        return None

    def load(self) -> Callable[[Values], Values]:
        if fault := first_fault(self.model):
            raise ValueError(fault)
        return _Run(seeded(self.model, self.original.model))

    def values(self, feed: Values, forced: Values | None = None) -> Values:
        copy = copy_model(seeded(self.model, self.original.model))
        graph, facts, feed = copy.graph, facts_about(copy), dict(feed)
        made = [value for node in graph if not is_standard(node, "Constant") for value in node.outputs if value.name]
        shown = [value for value in made if facts[value].dtype in ARRAY_DTYPES or value.is_graph_output()]
        for value in shown:
            given = forced.get(value.name or "") if forced else None
            if isinstance(given, np.ndarray) and given.dtype.kind != "O" and value.uses():
                stand_in = ir.val(f"{value.name}\N{DAGGER}", ir.DataType.from_numpy(given.dtype))
                for user, position in value.uses():
                    user.replace_input_with(position, stand_in)
                graph.inputs.append(stand_in)
                feed[stand_in.name or ""] = given
        graph.outputs[:] = [*shown, *(value for value in graph.outputs if value not in shown)]
        return _Run(copy)(feed)

    def nudged(self, nudge: Callable[[np.ndarray], np.ndarray]) -> ir.Model:
        def moved(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
            if not tensor.dtype.is_floating_point():
                return tensor
            return weights.derived(nudge, [tensor], tensor.dtype, tensor.shape.numpy())

        copy = copy_model(self.model)
        for graph in all_graphs(copy):
            for value in graph.initializers.values():
                value.const_value = moved(value.const_value) if value.const_value is not None else None
            for node in graph:
                if is_standard(node, "Constant") and (held := node.attributes.get("value")) and not held.is_ref():
                    node.attributes["value"] = ir.AttrTensor("value", moved(held.value))
        return copy

    def maker(self, value: str) -> int | None:
        return next((number for number, op in enumerate(self.view.ops) if value in names_of(op.node.outputs)), None)

    def cut(self, members: Members, values: Values) -> tuple[ir.Model, Values]:
        kept, cutter = set(self._nodes(members)), Cutter(self.view.facts, folds_sizes=False)
        pending = list(kept)
        while pending:  # whatever makes a value that can't be fed comes along
            for value in cutter.inputs([pending.pop()]):
                if (
                    (maker := value.producer())
                    and maker not in kept
                    and not isinstance(values.get(value.name or ""), np.ndarray)
                ):
                    kept.add(maker)
                    pending.append(maker)
        nodes = [node for node in self.model.graph if node in kept]
        unused = [value for node in nodes for value in node.outputs if value.name and not use_count(value)]
        cut = cutter.cut(nodes, cutter.outputs(nodes) + unused, values)
        return cut, {name: values[name] for name in names_of(cut.graph.inputs) if name in values}

    def in_groups(self, overridden: Collection[str]) -> OnnxHarness:
        """On a copy, in which earlier partitions are undone and the names of nodes are unique."""
        model = copy_model(self.model)
        graph, taken = model.graph, Names(())
        if any(domain.startswith(PARTITION_DOMAIN) for domain, _, _ in model.functions):
            inline_functions(model)
        for value in graph.inputs:
            if value.name and value.name in overridden:
                del graph.initializers[value.name]
                value.const_value = None
        graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
        for node in graph:
            node.name = taken.claim(label(node))
        return OnnxHarness(model)

    def digest(self) -> str:
        return model_digest(self.model, with_weights=True)

    def edges(self, members: Members) -> tuple[tuple[str, ...], tuple[str, ...]]:
        nodes = self._nodes(members)
        return names_of(self.cutter.inputs(nodes)), names_of(self.cutter.outputs(nodes))

    def piece(self, members: Members, values: Values) -> ir.Model:
        """The group as a model, with the inputs and outputs that `edges` names."""
        nodes = self._nodes(members)
        return self.cutter.cut(nodes, self.cutter.outputs(nodes), values)

    def load_group(self, members: Members) -> Compiled | None:
        try:
            run = OnnxHarness(self.piece(members, {})).load()
        except InputError:
            raise
        except Exception:
            return None
        return lambda feed: list(run(feed).values())

    def result_names(self) -> Sequence[str]:
        return names_of(self.model.graph.outputs)

    def results(self, values: Values) -> Values:
        def result(value: ir.Value) -> Any:
            """What no node computes is copied, or the caller would hold the model's own weight or input."""
            if (tensor := self.view.facts.tensor(value)) is not None:
                return tensor.numpy().copy()
            return values[value.name or ""].copy() if value.is_graph_input() else values[value.name or ""]

        return {value.name: result(value) for value in self.model.graph.outputs}

    def ties(self) -> list[list[str]]:
        made = {value: op.name for op in self.view.ops for value in op.node.outputs}
        pairs = ((value, op.name) for op in self.view.ops for value in reads(op.node) if value in made)
        return [[made[value], reader] for value, reader in pairs if not self.cutter.can_cross(value)]

    def _nodes(self, members: Members) -> list[ir.Node]:
        return [self.view.ops[member].node for member in members]


class _Run:
    """A session in which inputs and outputs of narrow float types cross as float32, which holds them exactly."""

    def __init__(self, model: ir.Model) -> None:
        self._narrow = {v.name: v.dtype for v in (*model.graph.inputs, *model.graph.outputs) if _is_narrow(v)}
        self._outputs = names_of(model.graph.outputs)
        self._session = session_for(_widened(model) if self._narrow else model)

    def __call__(self, feed: Values) -> Values:
        feed = {name: array.astype(np.float32) if name in self._narrow else array for name, array in feed.items()}
        results = dict(zip(self._outputs, self._session.run(None, feed)))
        return results | {
            n: results[n].astype(kind.numpy()) for n, kind in self._narrow.items() if kind and n in results
        }


def _is_narrow(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.dtype not in ARRAY_DTYPES and value.const_value is None


def _widened(model: ir.Model) -> ir.Model:
    model = copy_model(model)
    graph = model.graph
    for at, value in enumerate(graph.outputs):
        if _is_narrow(value):
            cast = ir.node("Cast", [value], {"to": _KIND.FLOAT}, outputs=[ir.val(f"{value.name}\N{DOUBLE DAGGER}")])
            graph.append(cast)
            graph.outputs[at] = cast.outputs[0]
    for value in filter(_is_narrow, graph.inputs):
        cast = ir.node("Cast", [None], {"to": value.dtype}, outputs=[ir.val(f"{value.name}\N{PILCROW SIGN}")])
        value.replace_all_uses_with(cast.outputs[0])
        cast.replace_input_with(0, value)
        value.type = ir.TensorType(_KIND.FLOAT)
        graph.insert_before(graph[0], cast)
    return model


def _interface(model: ir.Model) -> Sequence[list[str]]:
    """Required inputs and outputs. An input with a default is missed only when a feed overrides it."""
    required = [value for value in model.graph.inputs if not value.is_initializer()]
    return [
        [f"{v.name}: {v.dtype.name.lower()}" if v.dtype else f"{v.name}" for v in side]
        for side in (required, model.graph.outputs)
    ]
