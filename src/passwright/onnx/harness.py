"""Running ONNX models for verification."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from passwright.onnx import weights
from passwright.onnx.cleanup import DeadCode
from passwright.onnx.copying import Copier, copy_model, model_like
from passwright.onnx.driver import rewrite
from passwright.onnx.facts import Facts
from passwright.onnx.graphs import (
    RANDOM_OPS,
    all_graphs,
    is_standard,
    label,
    nested_graphs,
    op_name,
    outer_reads,
    reads,
    source_module,
)
from passwright.onnx.inputs import KEEP_VALUES, input_specs
from passwright.onnx.rules.control import inline, take_constant_branch
from passwright.onnx.rules.no_ops import drop_dropout
from passwright.onnx.runtime import session_for
from passwright.onnx.validity import first_fault
from passwright.passes.context import Context
from passwright.passes.dialect import Dialect
from passwright.verification.harness import Harness, InputSpec, Link, Values

_KIND = ir.DataType
_CROSS_AS_ARRAYS = frozenset(
    kind for kind in _KIND if kind and kind.numpy().kind in "biufO" and kind.numpy().isbuiltin == 1
)
"""The dtypes that onnxruntime takes and gives as NumPy arrays."""


class OnnxHarness(Harness):
    suffix = ".onnx"

    def inputs(self) -> list[InputSpec]:
        return input_specs(self.original)

    def narrowest_float(self) -> str | None:
        """onnxruntime's CPU kernels skip some roundings to these, so even an exact rewrite moves the results."""
        facts, graphs = Facts(self.original), nested_graphs(self.original.graph)
        exact = {*KEEP_VALUES, "Constant", "Gather"}
        computing = (node for graph in graphs for node in graph if node.op_type not in exact)
        dtypes = {facts[value].dtype for node in computing for value in node.outputs}
        return next((each.name.lower() for each in (_KIND.BFLOAT16, _KIND.FLOAT16) if each in dtypes), None)

    def interface_change(self, model: ir.Model) -> str | None:
        for side, want, got in zip(("inputs", "outputs"), _interface(self.original), _interface(model)):
            if want != got:
                return f"the {side} are {', '.join(got)}, not {', '.join(want)}"
        return None

    def load(self, model: ir.Model) -> Callable[[Values], Values]:
        if fault := first_fault(model):
            raise ValueError(fault)
        return _Run(self._seeded(model))

    def values(self, model: ir.Model, feed: Values, forced: Values | None = None) -> Values:
        copy = copy_model(self._seeded(model))
        graph, facts, feed = copy.graph, Facts(copy), dict(feed)
        made = [value for node in graph if not is_standard(node, "Constant") for value in node.outputs if value.name]
        shown = [value for value in made if facts[value].dtype in _CROSS_AS_ARRAYS or value.is_graph_output()]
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

    def nudged(self, model: ir.Model, nudge: Callable[[np.ndarray], np.ndarray]) -> ir.Model:
        def moved(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
            if not tensor.dtype.is_floating_point():
                return tensor
            return weights.derived(nudge, [tensor], tensor.dtype, tensor.shape.numpy())

        copy = copy_model(model)
        for graph in all_graphs(copy):
            for value in graph.initializers.values():
                value.const_value = moved(value.const_value) if value.const_value is not None else None
            for node in graph:
                if is_standard(node, "Constant") and (held := node.attributes.get("value")) and not held.is_ref():
                    node.attributes["value"] = ir.AttrTensor("value", moved(held.value))
        return copy

    def links(self, model: ir.Model) -> list[Link]:
        return [
            Link(label(node), op_name(node), source_module(node), _names(reads(node)), _names(node.outputs))
            for node in model.graph
            if not is_standard(node, "Constant")
        ]

    def cut(self, model: ir.Model, nodes: Collection[str], values: Values) -> tuple[ir.Model, Values]:
        kept = {node for node in model.graph if label(node) in nodes}
        pending = list(kept)
        while pending:  # constants come along, and so does whatever makes a value that can't be fed
            for value in reads(pending.pop()):
                maker = value.producer()
                if maker is not None and maker not in kept and not isinstance(values.get(value.name or ""), np.ndarray):
                    kept.add(maker)
                    pending.append(maker)
        ordered = [node for node in model.graph if node in kept]
        copier, facts, read = Copier(), Facts(model), outer_reads(ordered)
        fed = [value for value in read if value.name in values]
        inputs = [_typed(copier.value(value, weight=False), value, facts, values) for value in fed]
        initializers = copier.mapped(value for value in read if value.name not in values)
        copies = copier.nodes(ordered)
        made = (value for node in ordered for value in node.outputs if value.name in values)
        leaving = [v for v in made if v.is_graph_output() or not kept.issuperset(v.consumers()) or not v.uses()]
        outputs = [_typed(new, old, facts, values) for new, old in zip(copier.mapped(leaving), leaving)]
        cut = model_like(model, Copier.graph_like(model.graph, inputs, outputs, copies, initializers))
        cut.ir_version = max(cut.ir_version, 4)
        cut.meta.clear()
        return cut, {name: values[name] for name in _names(fed)}

    @functools.cached_property
    def _random_names(self) -> dict[str, bool]:
        """The original's random ops, and whether each ever draws. One that does not is no twin of a renamed op."""
        model = _draws_inlined(self.original)
        names = list(map(_draw_name, _random_nodes(model)))
        for node in _random_nodes(model):
            node.meta["draw"] = _draw_name(node)
        rewrite(model, [take_constant_branch, drop_dropout], Context(Dialect()))
        DeadCode().run(model)
        return dict.fromkeys(names, False) | {node.meta["draw"]: True for node in _random_nodes(model)}

    def _seeded(self, model: ir.Model) -> ir.Model:
        """Give each random op the seed of its twin in the original: the one of the same name, else by order."""
        if not _random_nodes(model):
            return model
        model = _draws_inlined(model)
        nodes = _random_nodes(model)
        present = set(map(_draw_name, nodes))
        unclaimed = (name for name, draws in self._random_names.items() if draws and name not in present)
        for node in nodes:
            name = _draw_name(node)
            seed = zlib.crc32((name if name in self._random_names else next(unclaimed, name)).encode()) % 2**24
            if "seed" not in node.attributes:
                kind = ir.AttributeType.INT if node.op_type == "Dropout" else ir.AttributeType.FLOAT
                node.attributes["seed"] = ir.Attr("seed", kind, seed)
        return model


class _Run:
    """A session in which inputs and outputs of narrow float types cross as float32, which holds them exactly."""

    def __init__(self, model: ir.Model) -> None:
        self._narrow = {v.name: v.dtype for v in (*model.graph.inputs, *model.graph.outputs) if _is_narrow(v)}
        self._outputs = _names(model.graph.outputs)
        self._session = session_for(_widened(model) if self._narrow else model)

    def __call__(self, feed: Values) -> Values:
        feed = {name: array.astype(np.float32) if name in self._narrow else array for name, array in feed.items()}
        results = dict(zip(self._outputs, self._session.run(None, feed)))
        return results | {
            n: results[n].astype(kind.numpy()) for n, kind in self._narrow.items() if kind and n in results
        }


def _is_narrow(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.dtype not in _CROSS_AS_ARRAYS and value.const_value is None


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


def _names(values: Iterable[ir.Value]) -> list[str]:
    return [value.name for value in values if value.name]


def _interface(model: ir.Model) -> Sequence[list[str]]:
    """Required inputs and outputs. An input with a default is missed only when a feed overrides it."""
    required = [value for value in model.graph.inputs if not value.is_initializer()]
    return [
        [f"{v.name}: {v.dtype.name.lower()}" if v.dtype else f"{v.name}" for v in side]
        for side in (required, model.graph.outputs)
    ]


def _typed(new: ir.Value, old: ir.Value, facts: Facts, values: Values) -> ir.Value:
    """Declare a value at the edge of a cut-out graph. What was dynamic stays so, as rules may ask."""
    array, dims = values[old.name or ""], facts[old].dims
    if isinstance(array, np.ndarray):
        new.type = ir.TensorType(facts[old].dtype or ir.DataType.from_numpy(array.dtype))
        known: Sequence[Any] = dims if dims is not None and len(dims) == array.ndim else [None] * array.ndim
        new.shape = ir.Shape([dim if dim is None or isinstance(dim, int) else dim.text for dim in known])
    return new


def _random_nodes(model: ir.Model) -> list[ir.Node]:
    nodes = (node for graph in all_graphs(model) for node in graph if is_standard(node, *RANDOM_OPS))
    return [node for node in nodes if node.op_type != "Dropout" or len(node.inputs) > 2]


def _draw_name(node: ir.Node) -> str:
    return node.outputs[0].name or ""


def _draws_inlined(model: ir.Model) -> ir.Model:
    """A copy in which no random op is in a function, where two calls would share its seed."""
    model = copy_model(model)
    if model.functions:
        rewrite(model, [inline], Context(Dialect()))
        called = {node.op_identifier() for node in model.graph.all_nodes()}
        if called.isdisjoint(model.functions):
            model.functions.clear()
    return model
