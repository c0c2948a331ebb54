"""Exporting PyTorch nodes to ONNX."""

import contextlib
import functools
import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import onnx_ir as ir
import torch
from torch.fx import GraphModule, Node

from passwright.base.child_process import Failure
from passwright.base.errors import PasswrightError, first_line, root_cause
from passwright.fx.graph.nodes import names_of, value_of
from passwright.fx.graph.torch_internals import OpOverload, decomposition_table, is_composite, onnx_registry, pytree
from passwright.onnx.frontend.pipelines import default
from passwright.onnx.graph.names import Names
from passwright.onnx.graph.walk import defined, nested_graphs, source_module

_CPU_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_OPSET = 20


def export(module: GraphModule, inputs: Sequence[Node], outputs: Sequence[Node]) -> ir.Model:
    """The module as ONNX, with the nodes' names at its edges. Sizes cross as scalars. Raises a `Failure`.

    Each ONNX node is named after the module that it came from, as in `/encoder.layer/node_add`.
    """
    model = as_onnx(module, inputs)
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
        if source := source_module(step):
            step.name = f"/{source}/{step.name}"
        step.metadata_props.clear()  # stack traces, which would differ between equal models
    return model


def as_onnx(module: GraphModule, inputs: Sequence[Node]) -> ir.Model:
    """The module as the exporter writes it, for inputs like those that the nodes give. Raises a `Failure`."""
    try:
        # A new thread is in none of the caller's modes, such as those of torch.compile, which break tracing.
        with ThreadPoolExecutor(1) as fresh:
            return fresh.submit(_traced, module, [value_of(node) for node in inputs]).result()
    except Exception as error:
        raise Failure("refused", f"PyTorch can't export it: {first_line(root_cause(error))}") from error


def simplified(model: ir.Model) -> ir.Model:
    """An exported model after the default pipeline. Raises a `Failure`."""
    try:
        result: ir.Model = default()(model, in_place=True).model
    except PasswrightError as error:
        raise Failure("refused", f"its ONNX form is not valid: {first_line(error)}") from error
    return result


def _traced(module: GraphModule, inputs: Sequence[Any]) -> ir.Model:
    for node in module.graph.nodes:
        if node.op == "call_function" and "aten.scaled_dot_product_attention" in names_of(node)[1]:
            node.target = _attention
        elif node.op == "call_function" and f"aten.{_CPU_ATTENTION}" in names_of(node)[1]:
            node.target = _cpu_attention  # what torch.compile has made of it
        elif node.op == "call_function" and _divides_integers(node):
            node.target = _integer_quotient
    module.recompile()
    program = exported_like(module, inputs)
    with exporter_silenced(), torch.no_grad():
        exported = torch.onnx.export(program, opset_version=_OPSET, optimize=False, verbose=False)
    assert exported is not None
    return exported.model


def exported_like(module: torch.nn.Module, inputs: Sequence[Any]) -> torch.export.ExportedProgram:
    """Export a module for inputs like these fake ones, with the same dynamic sizes."""
    # Each example is a tensor of its own, as one that is passed twice would merge the two inputs.
    examples, dynamic = (pytree.tree_map(each, tuple(inputs)) for each in (_example, _dynamic))
    with exporter_silenced(), torch.no_grad():
        return torch.export.export(module, examples, dynamic_shapes=dynamic)


def _attention(query: Any, key: Any, value: Any, attn_mask: Any = None, *rest: Any, **options: Any) -> Any:
    """Attend as eager PyTorch does, with zeros for a query that may see no key. Its exporter omits those."""
    result = torch.ops.aten.scaled_dot_product_attention(query, key, value, attn_mask, *rest, **options)
    return _zeroed(result, attn_mask)


def _cpu_attention(*arguments: Any, **options: Any) -> Any:
    result, sums = getattr(torch.ops.aten, _CPU_ATTENTION)(*arguments, **options)
    return _zeroed(result, options.get("attn_mask")), sums


def _zeroed(result: Any, attn_mask: Any) -> Any:
    if attn_mask is None:
        return result
    visible = attn_mask if attn_mask.dtype == torch.bool else attn_mask != -math.inf
    return torch.where(visible.any(-1, keepdim=True), result, 0)


def _divides_integers(node: Node) -> bool:
    is_division = "aten.div" in names_of(node)[1] and node.kwargs.keys() == {"rounding_mode"}
    return is_division and isinstance(value := value_of(node), torch.Tensor) and not value.is_floating_point()


def _integer_quotient(dividend: Any, divisor: Any, *, rounding_mode: str) -> Any:
    """Divide integers exactly, where the exporter would divide them in float32."""
    if rounding_mode == "trunc":
        dividend = dividend - torch.fmod(dividend, divisor)
    return torch.floor_divide(dividend, divisor)


def _example(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.empty([_example(size) for size in value.shape], dtype=value.dtype)
    return value.node.hint if isinstance(value, torch.SymInt) else value


def _dynamic(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return {axis: kind for axis, size in enumerate(value.shape) if (kind := _dynamic(size))}
    return torch.export.Dim.AUTO if isinstance(value, torch.SymInt) else None


@functools.cache
def translates(target: Any) -> bool:
    """Whether the exporter may know the op. Its registry errs both ways."""
    if _registry().is_registered(target):
        return True
    if not isinstance(target, OpOverload):
        return False
    return is_composite(target) or target in decomposition_table or "_assert" in str(target)


@functools.cache
def _registry() -> Any:
    with exporter_silenced():
        return onnx_registry(_OPSET)


@contextlib.contextmanager
def exporter_silenced() -> Iterator[None]:
    """Silence the exporter, whose reports are no concern of a user who never asked for an export."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
