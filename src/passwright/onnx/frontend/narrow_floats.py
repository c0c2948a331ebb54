"""Making onnxruntime's CPU provider round float16 and bfloat16 as a device does, and take them at a model's edges."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.facts import Facts
from passwright.onnx.analysis.inference import facts_about
from passwright.onnx.analysis.inputs import KEEP_VALUES
from passwright.onnx.graph.operators import ARRAY_DTYPES
from passwright.onnx.graph.walk import all_graphs, nested_graphs, set_input, subgraphs
from passwright.verification.executable import Values

_KIND = ir.DataType
NARROW_FLOATS = (_KIND.BFLOAT16, _KIND.FLOAT16)


def mentioned_dtypes(model: ir.Model) -> set[ir.DataType | None]:
    """Those that its inputs, weights and attributes bring in. All other values get theirs from these."""
    found: set[ir.DataType | None] = set()
    for graph in all_graphs(model):
        found.update(value.dtype for value in (*graph.inputs, *graph.outputs))
        found.update(value.const_value.dtype for value in graph.initializers.values() if value.const_value is not None)
        for held in (each for node in graph for each in node.attributes.data.values() if each.value is not None):
            if held.type is ir.AttributeType.TENSOR:
                found.add(held.value.dtype)
            elif held.name in ("dtype", "output_dtype", "to") and held.value in NARROW_FLOATS:
                found.add(_KIND(held.value))
    return found


def force_rounding(model: ir.Model) -> None:
    """Round each narrow result. The provider computes most float16 ops in float32, and drops casts between.

    It does have a float16 Identity. It would widen one that stands alone, but not two in a row.
    """
    facts, exact = facts_about(model), {*KEEP_VALUES, "Constant"} - {"Cast"}
    for graph in nested_graphs(model.graph):
        for node in [node for node in graph if node.op_type not in exact]:
            if node.op_type != "Cast" and not node.domain and not subgraphs(node):
                if _compute_bfloat16_in_float32(node, graph, facts):
                    continue
            is_narrow_op = any(value and facts[value].dtype in NARROW_FLOATS for value in node.inputs)
            for value in node.outputs:
                dtype = facts[value].dtype
                is_presumed = dtype is None and is_narrow_op and node.domain == "com.microsoft"
                if value.uses() and (dtype in NARROW_FLOATS or is_presumed):
                    _round(value, node, graph)


def _compute_bfloat16_in_float32(node: ir.Node, graph: ir.Graph, facts: Facts) -> bool:
    """The provider has few bfloat16 kernels, so widen the inputs and round the results. False if there are none."""
    narrow = [value for value in dict.fromkeys(node.inputs) if value and facts[value].dtype == _KIND.BFLOAT16]
    results = [value for value in node.outputs if facts[value].dtype == _KIND.BFLOAT16]
    if not narrow:
        return False
    stem = node.outputs[0].name
    for value in narrow:
        cast = ir.node("Cast", [value], {"to": _KIND.FLOAT}, outputs=[ir.val(f"{value.name} (wide for {stem})")])
        graph.insert_before(node, cast)
        for position in [at for at, each in enumerate(node.inputs) if each is value]:
            set_input(node, position, cast.outputs[0])
    for value in results:
        cast = ir.node("Cast", [None], {"to": _KIND.BFLOAT16}, outputs=[ir.val(value.name, _KIND.BFLOAT16)])
        value.replace_all_uses_with(cast.outputs[0], replace_graph_outputs=True)
        cast.replace_input_with(0, value)
        value.name, value.type = f"{value.name} (wide)", None
        graph.insert_after(node, cast)
        _round(cast.outputs[0], cast, graph)
    return True


def _round(value: ir.Value, node: ir.Node, graph: ir.Graph) -> None:
    uses, result = value.uses(), value
    for name in (f"{value.name} (rounding)", f"{value.name} (rounded)"):
        copy = ir.node("Identity", [result], outputs=[ir.val(name)], name=name)
        graph.insert_after(node, copy)
        node, result = copy, copy.outputs[0]
    for user, position in uses:
        set_input(user, position, result)


def lacks_numpy_type(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.dtype not in ARRAY_DTYPES and value.const_value is None


def narrow_edges(model: ir.Model) -> dict[str | None, np.dtype[Any]]:
    """The inputs and outputs that `widen_edges` changes, with their own dtypes."""
    edges = (*model.graph.inputs, *model.graph.outputs)
    return {value.name: value.dtype.numpy() for value in edges if value.dtype and lacks_numpy_type(value)}


def widened(feed: Values, narrow: Collection[str | None]) -> Values:
    return {name: each.astype(np.float32) if name in narrow else each for name, each in feed.items()}


def narrowed(outputs: Values, narrow: Mapping[str | None, np.dtype[Any]]) -> Values:
    return {name: each.astype(narrow[name]) if name in narrow else each for name, each in outputs.items()}


def widen_edges(model: ir.Model) -> None:
    """Inputs and outputs that onnxruntime has no NumPy type for cross as float32, which holds them exactly."""
    graph = model.graph
    for at, value in enumerate(graph.outputs):
        if lacks_numpy_type(value):
            cast = ir.node("Cast", [value], {"to": _KIND.FLOAT}, outputs=[ir.val(value.name, _KIND.FLOAT)])
            value.name = f"{value.name} (narrow)"
            graph.append(cast)
            graph.outputs[at] = cast.outputs[0]
    for value in filter(lacks_numpy_type, graph.inputs):
        cast = ir.node("Cast", [None], {"to": value.dtype}, outputs=[ir.val(f"{value.name} (narrow)")])
        value.replace_all_uses_with(cast.outputs[0])
        cast.replace_input_with(0, value)
        value.type = ir.TensorType(_KIND.FLOAT)
        graph.insert_before(graph[0], cast)
