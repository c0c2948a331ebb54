"""Passes that tidy a whole model at once."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

import onnx_ir as ir

from passwright.onnx.graph import weights
from passwright.onnx.graph.names import rename_shadowing
from passwright.onnx.graph.operators import stored_tensor
from passwright.onnx.graph.walk import (
    all_graphs,
    is_standard,
    nested_graphs,
    redirect_uses,
    remove_node,
    remove_uncalled_functions,
    remove_unused,
    use_count,
)
from passwright.passes.base import Pass


@dataclass(frozen=True)
class DeadCode(Pass):
    """Remove the nodes, weights and functions that no output needs."""

    def run(self, model: ir.Model) -> bool:
        changed = False
        for graph in reversed(all_graphs(model)):
            made = [value for node in graph for value in node.outputs]
            count = len(graph.initializers)
            removed, _ = remove_unused(v for v in (*graph.initializers.values(), *made) if not use_count(v))
            changed |= bool(removed) or count != len(graph.initializers)
        return remove_uncalled_functions(model) or changed


@dataclass(frozen=True)
class LiftConstants(Pass):
    """Turn Constant nodes into initializers. A model before IR version 4, where those were inputs, is upgraded."""

    def run(self, model: ir.Model) -> bool:
        changed = model.ir_version < 4
        for graph in nested_graphs(model.graph):
            if model.ir_version < 4:
                graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
            for node in graph:
                if is_standard(node, "Constant") and not (old := node.outputs[0]).is_graph_output():
                    if old.name and (tensor := stored_tensor(old, 4)) is not None:
                        new = ir.val(old.name, tensor.dtype, tensor.shape.numpy(), const_value=weights.private(tensor))
                        new.metadata_props.update(old.metadata_props)
                        graph.initializers.add(new)
                        redirect_uses(old, new)
                        remove_node(node)
                        changed = True
        model.ir_version = max(model.ir_version, 4)
        return changed


@dataclass(frozen=True)
class ShareWeights(Pass):
    """Keep one of each set of initializers that are equal bit for bit."""

    def run(self, model: ir.Model) -> bool:
        changed = False
        for graph in nested_graphs(model.graph):
            candidates = (v for v in graph.initializers.values() if not (v.is_graph_input() or v.is_graph_output()))
            groups = [{value: tensor for value in candidates if (tensor := stored_tensor(value, 4)) is not None}]
            # Each test is dearer than the last, and only weights that still have a possible twin take it.
            for test in (lambda tensor: (tensor.dtype, tensor.shape.dims), weights.sample, weights.content):
                groups = [part for group in groups for part in _split(group, test) if len(part) > 1]
            for kept, *twins in groups:
                for twin in twins:
                    redirect_uses(twin, kept)
                    del graph.initializers[twin.name or ""]
                    changed = True
        if changed:
            rename_shadowing(model.graph)
        return changed


def _split(
    group: dict[ir.Value, ir.TensorProtocol], test: Callable[[ir.TensorProtocol], Hashable]
) -> Iterable[dict[ir.Value, ir.TensorProtocol]]:
    parts: dict[Hashable, dict[ir.Value, ir.TensorProtocol]] = {}
    for value, tensor in group.items():
        parts.setdefault(test(tensor), {})[value] = tensor
    return parts.values()
