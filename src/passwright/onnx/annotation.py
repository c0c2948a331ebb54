"""Writing what inference found into the model, for other tools and runtimes to read."""

from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from passwright.onnx.facts import Fact, Facts
from passwright.onnx.graphs import nested_graphs
from passwright.onnx.sizes import Dim, Size
from passwright.passes.base import Pass

Declared = int | ir.SymbolicDim


@dataclass(frozen=True)
class InferShapes(Pass):
    """Annotate each value with its dtype and shape. Dimension names stay, unless inference contradicts them."""

    def run(self, model: ir.Model) -> bool:
        facts, changed = Facts(model), False
        names = input_dimension_names(model, facts)
        for graph in nested_graphs(model.graph):
            for node in graph:
                for value in node.outputs:
                    # What an output declares is part of the interface.
                    if value.name and not (value.is_graph_output() and value.type is not None):
                        changed |= annotate(value, facts[value], names)
        return changed


def input_dimension_names(model: ir.Model, facts: Facts) -> dict[Dim, str]:
    pairs = (pair for value in model.graph.inputs for pair in zip(facts[value].dims or (), value.shape or ()))
    return {dim: str(old) for dim, old in pairs if isinstance(dim, Size) and _is_of_inputs(dim)}


def annotate(value: ir.Value, fact: Fact, names: dict[Dim, str]) -> bool:
    before = value.type, value.shape
    if fact.dtype is not None and value.dtype != fact.dtype:
        value.type = ir.TensorType(fact.dtype)
    if fact.dims is not None and fact.dtype is not None:
        old = value.shape if value.shape is not None and len(value.shape) == len(fact.dims) else [None] * len(fact.dims)
        dims = [_declared(dim, was, names, names.values()) for dim, was in zip(fact.dims, old)]
        if value.shape is None or value.shape != dims:
            value.shape = ir.Shape(dims)
    return value.type is not before[0] or value.shape is not before[1]


def _declared(dim: Dim, old: Declared | None, names: dict[Dim, str], taken: Collection[str]) -> Declared | str | None:
    if isinstance(dim, int):
        return dim
    is_own_name = isinstance(old, ir.SymbolicDim) and old.value is not None and old.value not in taken
    return old if is_own_name or not _is_of_inputs(dim) else names.get(dim, dim.text)


def _is_of_inputs(dim: Size) -> bool:
    return all(atom.kind == "named" for atom in dim.atoms())
