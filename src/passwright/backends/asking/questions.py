"""Asking a runtime about single nodes. Many of them stand side by side in one model, and so share a compilation."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from passwright.backends import cache
from passwright.backends.asking.signatures import is_plain, signature_of, unit_of
from passwright.backends.piece import on_disk
from passwright.base.child_process import Failure
from passwright.base.progress import report_progress
from passwright.base.wording import counted
from passwright.onnx.analysis.boundary import Cutter
from passwright.onnx.analysis.facts import is_static
from passwright.onnx.analysis.view import OnnxOp
from passwright.onnx.frontend.harness import OnnxHarness
from passwright.onnx.graph import weights
from passwright.onnx.graph.copying import Copier
from passwright.onnx.graph.names import name_nodes
from passwright.onnx.graph.operators import BROADCASTING, RANDOM_OPS, REDUCTIONS, UNARY, attribute
from passwright.onnx.graph.subgraph import as_model
from passwright.onnx.graph.walk import defined, reads, subgraphs
from passwright.onnx.lowering.ranks import has_high_rank
from passwright.onnx.rewriting.conditions import inputs
from passwright.onnx.rewriting.editor import Editor
from passwright.verification.executable import Values

Reasons = list[str | None]
"""For each node, why the runtime does not take it, or None."""

_MISCOMPUTED = 0.02
"""No single op errs this much, relative to its result, by rounding to float16."""
_SHORT = 32
_AT_ANY_SIZE = (UNARY | BROADCASTING | REDUCTIONS) | frozenset(
    """ArgMax ArgMin BatchNormalization Cast Clip Conv Gather Gemm GlobalAveragePool InstanceNormalization
    LayerNormalization LogSoftmax MatMul PRelu Softmax Transpose""".split()  # noqa: SIM905
)
"""None of their settings names a size. A limit on sizes shows when the whole model is compiled."""
_DRAWN = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.INT8, ir.DataType.UINT8)


def can_be_asked(op: OnnxOp) -> bool:
    """Whether enough is known of the node to make a model of it."""
    return all(op.facts[value].dtype is not None and op.facts[value].dims is not None for value in reads(op.node))


def refusals(backend: Any, model: ir.Model) -> dict[str | None, str]:
    """Why the runtime refuses each node of a model that it does, by the name of the node's first output."""
    name_nodes(model.graph)
    with on_disk(model) as piece:
        return dict(backend.call_in_child(type(backend).refusals, piece))


def ask(backend: Any, ops: Sequence[OnnxOp]) -> Reasons:
    """The answers for nodes of one graph, each taken by itself. A compiler's are cached by the node's signature."""
    keys = [_cache_key(backend, op) for op in ops]
    known = {op: entry["reason"] for op, key in zip(ops, keys) if key and (entry := cache.load(key))}
    if new := [op for op in ops if op not in known]:
        report_progress(f"asking {backend.name} about {counted(len(new), 'kind')} of node")
        together = [op for op in new if _is_simple(op)]
        for group in filter(None, [together, *([op] for op in new if op not in together)]):
            known |= dict(zip(group, _by_halves(backend, group, _placed)))
        if doubtful := [op for op in together if known[op] is None and _is_worth_running(backend, op)]:
            known |= dict(zip(doubtful, _by_halves(backend, doubtful, _computed)))
    for op, key in zip(ops, keys):
        if key and op in new:
            cache.store(key, {"reason": known[op]})
    return [known[op] for op in ops]


def _is_simple(op: OnnxOp) -> bool:
    """Whether its signature says all about it, which it does not for a call or a body."""
    return not subgraphs(op.node) and op.node.op_identifier() not in op.facts.model.functions


def _cache_key(backend: Any, op: OnnxOp) -> str | None:
    is_cached = backend.toolchain is not None and backend.version is not None and _is_simple(op)
    return cache.key("answer", backend.cache_identity(), backend.name, signature_of(op)) if is_cached else None


def _by_halves(backend: Any, ops: Sequence[OnnxOp], trial: Callable[[Any, Sequence[OnnxOp]], Reasons]) -> Reasons:
    """Try the nodes together and, where that fails as a whole, each half of them."""
    try:
        return trial(backend, ops)
    except Failure as failure:
        if len(ops) > 1:
            middle = len(ops) // 2
            return _by_halves(backend, ops[:middle], trial) + _by_halves(backend, ops[middle:], trial)
        # Another runtime's crash is left for the check of the partition, which writes a reproducer.
        is_refusal = failure.kind == "refused" or backend.toolchain is not None
        return [f"{backend.name} refuses it: {failure.detail}" if is_refusal else None]


def _placed(backend: Any, ops: Sequence[OnnxOp]) -> Reasons:
    if len(ops) == 1:
        return [_placed_alone(backend, ops[0])]
    refused = set(map(_number_in, _refused_in(backend, _side_by_side(ops), ops)))
    # A refusal is confirmed alone, as a runtime can't always tell which node it left out.
    return [_by_halves(backend, [op], _placed)[0] if at in refused else None for at, op in enumerate(ops)]


def _placed_alone(backend: Any, op: OnnxOp) -> str | None:
    """Only a refusal is confirmed at the true size, at which a compiler may take minutes to accept one node."""
    if backend.toolchain is not None and _can_shrink(op):
        with contextlib.suppress(Failure):
            if not _refused_in(backend, _alone(op, is_small=True), [op]):
                return None
    return next(iter(_refused_in(backend, _alone(op, is_small=False), [op]).values()), None)


def _refused_in(backend: Any, model: ir.Model, ops: Sequence[OnnxOp]) -> dict[str | None, str]:
    """The runtime's refusals, but for those of the nodes that were only put around the questions."""
    around = {"DequantizeLinear", "Neg", "QuantizeLinear"} - {op.type for op in ops}
    ignored = {node.outputs[0].name for node in model.graph if node.op_type in around}
    return {name: reason for name, reason in refusals(backend, model).items() if name not in ignored}


def _is_worth_running(backend: Any, op: OnnxOp) -> bool:
    """A toolchain is given whole models, so no check of a partition would find a miscomputed one."""
    if backend.toolchain is None or backend.toolchain.runs_on is None or is_plain(op) or op.type in RANDOM_OPS:
        return False
    if len(unit_of(op)) > 1:  # its grids may be made up
        return False
    fed = [op.facts[value] for value in Cutter(op.facts).inputs([op.node])]
    return all(dtype in _DRAWN and all(isinstance(dim, int) for dim in dims or ()) for dtype, dims, _ in fed)


def _computed(backend: Any, ops: Sequence[OnnxOp]) -> Reasons:
    model, reasons = _side_by_side(ops), Reasons([None] * len(ops))
    feed, expected = _random_feed(model), Values()
    with contextlib.suppress(Failure), OnnxHarness(model).load() as reference:
        expected = reference(feed)
    with on_disk(model) as piece:
        actual = dict(zip(piece.outputs, backend.call_in_child(lambda there: there.compile(piece)(feed))))
    for name, want in expected.items():
        if isinstance(want, np.ndarray) and want.dtype.kind == "f" and not _is_close(want, actual[name]):
            reasons[_number_in(name)] = f"{backend.name} takes it, but computes it wrongly"
    return reasons


def _is_close(want: np.ndarray, got: np.ndarray) -> bool:
    if want.shape != got.shape:
        return False
    counts = np.abs(want) < np.finfo(np.float16).max
    distance = np.linalg.norm(got[counts].astype(np.float64) - want[counts])
    return bool(distance <= _MISCOMPUTED * np.linalg.norm(want[counts].astype(np.float64)))


def _random_feed(model: ir.Model) -> Values:
    rng, feed = np.random.default_rng(0), Values()
    for value in (value for value in model.graph.inputs if not value.is_initializer()):
        assert value.dtype is not None and value.shape is not None
        low, high = (value.dtype.min, value.dtype.max) if value.dtype.is_integer() else (-1, 1)
        feed[str(value.name)] = np.asarray(rng.uniform(low, high, value.shape.numpy())).astype(value.dtype.numpy())
    return feed


def _alone(op: OnnxOp, *, is_small: bool) -> ir.Model:
    unit = unit_of(op)
    results = [value for node in unit for value in node.outputs if value.name != ""]
    model = Cutter(op.facts).cut(unit, [value for value in results if not set(value.consumers()) & set(unit)])
    if is_small and _can_shrink(op):
        _shrink(model.graph, model.graph[unit.index(op.node)])
    if len(unit) > 1:
        _move_inward(model, op)
    return model


def _move_inward(model: ir.Model, asked: OnnxOp) -> None:
    """Put an op before each input of a quantised node. A compiler treats it otherwise at a model's edge."""
    editor = Editor(model)
    # Its first input has the type of an activation, which any op can make. Another may be a conversion from that.
    first = inputs(unit_of(asked)[0])[0]
    is_signed = bool((dtype := asked.facts[first].dtype) and dtype.is_integer() and dtype.is_signed())
    for reader in [node for node in editor.nodes if node.op_type == "DequantizeLinear"]:
        levels, *grid = reader.inputs
        if levels is None or levels.dtype is None or not levels.is_graph_input():
            continue
        activation = ir.DataType[f"{'INT' if is_signed else 'UINT'}{levels.dtype.bitwidth}"]
        op, own = editor.op, (grid[0], np.zeros((), activation.numpy()))
        made = op.QuantizeLinear(op.Neg(op.DequantizeLinear(levels, *own)), *own)
        if levels.dtype != activation:
            made = op.QuantizeLinear(op.DequantizeLinear(made, *own), *grid)
        levels.type = ir.TensorType(activation)
        editor.insert_built(reader, levels.name)
        editor.set_input(reader, 0, made)


def _can_shrink(op: OnnxOp) -> bool:
    """Whether the node means the same with shorter axes. A scale for each channel or block would not fit them."""
    node = op.node
    if op.type not in _AT_ANY_SIZE or has_high_rank(node, op.facts) or not is_static(node, op.facts):
        return False
    if any(op.facts[inputs(grid)[1]].dims for grid in unit_of(op) if grid is not node):
        return False
    return bool(max(attribute(node, "dilations", [1])) * max(attribute(node, "kernel_shape", [1])) <= _SHORT)


def _shrink(graph: ir.Graph, node: ir.Node) -> None:
    """Cut each long axis of the node's operands short, since a compiler's time grows with them."""
    is_grouped = attribute(node, "group", 1) > 1
    for position, operand in enumerate(node.inputs):
        if operand is None or (position and is_grouped):
            continue
        dequantiser = operand.producer()
        value = operand if dequantiser is None else inputs(dequantiser)[0]
        whole = (value.const_value or value).shape.numpy()  # type: ignore[union-attr]
        dims = [dim if axis == 1 and is_grouped else min(dim, _SHORT) for axis, dim in enumerate(whole)]
        value.shape = ir.Shape(dims)
        if value.const_value is not None:
            part = value.const_value.numpy()[tuple(map(slice, dims))]
            value.const_value = weights.from_array(
                np.asarray(part % 2 if node.op_type == "Gather" and position else part)
            )
    for each in graph:
        for value in each.outputs:
            value.shape = None


def _side_by_side(ops: Sequence[OnnxOp]) -> ir.Model:
    """One model in which the nodes share nothing. The names of each one's values start with its number."""
    graph, parts = ir.Graph([], [], nodes=[]), [_alone(op, is_small=True) for op in ops]
    for number, part in enumerate(parts):
        for place, value in enumerate([value for value in defined(part.graph) if value.name]):
            value.name = f"{number}/{place}"
        copier = Copier()
        graph.inputs.extend(copier.mapped(part.graph.inputs))
        for weight in copier.mapped(part.graph.initializers.values()):
            graph.initializers.add(weight)
        graph.extend(copier.nodes(part.graph))
        graph.outputs.extend(copier.mapped(part.graph.outputs))
    return as_model(graph, parts[0])


def _number_in(name: str | None) -> int:
    return int(str(name).partition("/")[0])
