"""Exporting PyTorch nodes to ONNX, and telling beforehand which can be."""

import contextlib
import functools
import importlib.util
import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import onnx_ir as ir
import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from passwright.base.child_process import Failure
from passwright.base.errors import first_line, missing_extra, root_cause
from passwright.fx.analysis.view import FxView
from passwright.fx.graph.nodes import candidates_for, names_of, value_of
from passwright.fx.graph.torch_internals import OpOverload, decomposition_table, is_composite, onnx_registry, pytree
from passwright.onnx.graph.names import Names
from passwright.onnx.graph.walk import defined, nested_graphs
from passwright.planning.support import Support, Verdict
from passwright.planning.view import GraphView, Op

_DTYPES = frozenset(getattr(torch, name) for name in "bool uint8 int8 int16 int32 int64 half float double".split())  # noqa: SIM905
_CPU_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_OPSET = 20


class EffectFree(Support):
    """The nodes that can run outside eager PyTorch, with nothing that the program could notice."""

    def __init__(self, view: GraphView) -> None:
        self._effects = cast(FxView, view).effects

    def check(self, op: Op) -> Verdict:
        effects = self._effects
        if (behaviour := effects.behaviours.get(op.node)) is not None:
            if not behaviour._replace(checks=False).pure:
                return Verdict(False, "it has an effect that only eager PyTorch can have")
            if behaviour.views and effects.has_writes and effects.memory(op.node).written():
                return Verdict(False, "it is a view of memory that is written to")
        return Verdict(True, "it has no effects")


class Exportable(EffectFree):
    """The exporter's registry errs both ways, so a yes holds only once the partition is built and checked."""

    def __init__(self, view: GraphView) -> None:
        if importlib.util.find_spec("onnxscript") is None:
            raise missing_extra("running a PyTorch program on a runtime", "torch")
        super().__init__(view)

    def check(self, op: Op) -> Verdict:
        if not (verdict := super().check(op)):
            return verdict
        reason = self._objection(op.node)
        return Verdict(reason is None, reason or f"{op.type} has a form in ONNX")

    def _objection(self, node: Node) -> str | None:
        for value in pytree.tree_leaves([value_of(each) for each in (node, *node.all_input_nodes)]):
            if isinstance(value, torch.Tensor):
                if value.device.type != "cpu" or value.layout != torch.strided:
                    return "only dense tensors on the CPU are handed over"
                if value.dtype not in _DTYPES:
                    return f"{value.dtype} is not handed over"
            if isinstance(value, torch.SymFloat | torch.SymBool):
                return "symbolic floats and bools are not handed over"
            if isinstance(value, torch.Tensor | torch.SymInt) and free_unbacked_symbols(value):
                return "it has a size that depends on data"
        if not any(map(_translates, (node.target, *candidates_for(node)))):
            return "PyTorch can't export it to ONNX"
        return None


def export(module: GraphModule, inputs: Sequence[Node], outputs: Sequence[Node]) -> ir.Model:
    """The module as ONNX, with the nodes' names at its edges. Sizes cross as scalars. Raises a `Failure`."""
    try:
        # A new thread is in none of the caller's modes, such as those of torch.compile, which break tracing.
        with ThreadPoolExecutor(1) as fresh:
            model = fresh.submit(_traced, module, [value_of(node) for node in inputs]).result()
    except Exception as error:
        raise Failure("refused", f"PyTorch can't export it: {first_line(root_cause(error))}") from error
    graph = model.graph
    if (len(graph.inputs), len(graph.outputs)) != (len(inputs), len(outputs)):
        raise Failure("refused", "PyTorch exports it with other inputs or outputs")

    edges = [node.name for node in (*inputs, *outputs)]
    taken = Names([*edges, *(value.name for each in nested_graphs(graph) for value in defined(each))])
    for value in [value for each in nested_graphs(graph) for value in defined(each) if value.name in edges]:
        value.name = taken.claim(value.name or "")
    for value, node in zip(graph.inputs, inputs):
        value.name = node.name
    for at, (value, node) in enumerate(zip(list(graph.outputs), outputs)):
        op_type = "Identity" if isinstance(value_of(node), torch.Tensor) else "Squeeze"
        graph.append(last := ir.node(op_type, [value], outputs=[ir.val(node.name, value.dtype)]))
        graph.outputs[at] = last.outputs[0]
    for step in graph:
        step.metadata_props.clear()  # stack traces, which would differ between equal models
    return model


def _traced(module: GraphModule, inputs: Sequence[Any]) -> ir.Model:
    for node in module.graph.nodes:
        if node.op == "call_function" and "aten.scaled_dot_product_attention" in names_of(node)[1]:
            node.target = _attention
        elif node.op == "call_function" and f"aten.{_CPU_ATTENTION}" in names_of(node)[1]:
            node.target = _cpu_attention  # what torch.compile has made of it
    module.recompile()
    program = exported_like(module, inputs)
    with _quietly(), torch.no_grad():
        exported = torch.onnx.export(program, opset_version=_OPSET, optimize=False, verbose=False)
    assert exported is not None
    return exported.model


def exported_like(module: torch.nn.Module, inputs: Sequence[Any]) -> torch.export.ExportedProgram:
    """Export a module for inputs like these fake ones, with the same dynamic sizes."""
    # Each example is a tensor of its own, as one that is passed twice would merge the two inputs.
    examples, dynamic = (pytree.tree_map(each, tuple(inputs)) for each in (_example, _dynamic))
    with _quietly(), torch.no_grad():
        return torch.export.export(module, examples, dynamic_shapes=dynamic)


def _attention(query: Any, key: Any, value: Any, attn_mask: Any = None, *rest: Any, **options: Any) -> Any:
    """Eager PyTorch gives zeros for a query that may see no key. Its exporter leaves that out."""
    return _zeroed(
        torch.ops.aten.scaled_dot_product_attention(query, key, value, attn_mask, *rest, **options), attn_mask
    )


def _cpu_attention(*arguments: Any, **options: Any) -> Any:
    result, sums = getattr(torch.ops.aten, _CPU_ATTENTION)(*arguments, **options)
    return _zeroed(result, options.get("attn_mask")), sums


def _zeroed(result: Any, attn_mask: Any) -> Any:
    if attn_mask is None:
        return result
    visible = attn_mask if attn_mask.dtype == torch.bool else attn_mask != -math.inf
    return torch.where(visible.any(-1, keepdim=True), result, 0)


def _example(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.empty([_example(size) for size in value.shape], dtype=value.dtype)
    return value.node.hint if isinstance(value, torch.SymInt) else value


def _dynamic(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return {axis: kind for axis, size in enumerate(value.shape) if (kind := _dynamic(size))}
    return torch.export.Dim.AUTO if isinstance(value, torch.SymInt) else None


@functools.cache
def _translates(target: Any) -> bool:
    if _registry().is_registered(target):
        return True
    if not isinstance(target, OpOverload):
        return False
    return is_composite(target) or target in decomposition_table or "_assert" in str(target)


@functools.cache
def _registry() -> Any:
    with _quietly():
        return onnx_registry(_OPSET)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter reports on much that is no concern of the user, who never asked for an export."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
