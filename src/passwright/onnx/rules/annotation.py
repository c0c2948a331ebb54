"""Writing what inference found into the model, for other tools and runtimes to read."""

from dataclasses import dataclass

import onnx_ir as ir

from passwright.onnx.analysis.facts import Fact, Facts
from passwright.onnx.analysis.inference import facts_about
from passwright.onnx.analysis.sizes import Dim, Size
from passwright.onnx.graph.walk import nested_graphs
from passwright.passes.base import Pass

Declared = int | ir.SymbolicDim


@dataclass(frozen=True)
class InferShapes(Pass):
    """Annotate each value with its dtype and shape. Dimension names stay, unless inference contradicts them.

    Only with `name_dimensions` does a dynamic dimension that had no name get one. Told that two are equal,
    onnxruntime fuses SkipLayerNormalization, which on a CPU is slower than the two nodes that it replaces.
    """

    name_dimensions: bool = False

    def run(self, model: ir.Model) -> bool:
        facts, changed = facts_about(model), False
        names = input_dimension_names(model, facts)
        for graph in nested_graphs(model.graph):
            for node in graph:
                for value in node.outputs:
                    # What an output declares is part of the interface.
                    if value.name and not (value.is_graph_output() and value.type is not None):
                        add_names = self.name_dimensions or value.is_graph_output()
                        changed |= annotate(value, facts[value], names, add_names=add_names)
        return changed


def input_dimension_names(model: ir.Model, facts: Facts) -> dict[Dim, str]:
    pairs = (pair for value in model.graph.inputs for pair in zip(facts[value].dims or (), value.shape or ()))
    return {dim: str(old) for dim, old in pairs if isinstance(dim, Size) and _is_of_inputs(dim)}


def annotate(value: ir.Value, fact: Fact, names: dict[Dim, str], *, add_names: bool = True) -> bool:
    before = value.type, value.shape
    if fact.dtype is not None and value.dtype != fact.dtype:
        value.type = ir.TensorType(fact.dtype)
    if fact.dims is not None and fact.dtype is not None:
        old = value.shape if value.shape is not None and len(value.shape) == len(fact.dims) else [None] * len(fact.dims)
        dims = [_declared(dim, was, names, add_names) for dim, was in zip(fact.dims, old)]
        if value.shape is None or value.shape != dims:
            value.shape = ir.Shape(dims)
    return value.type is not before[0] or value.shape is not before[1]


def _declared(dim: Dim, old: Declared | None, names: dict[Dim, str], add_names: bool) -> Declared | str | None:
    if isinstance(dim, int):
        return dim
    if not _is_of_inputs(dim):
        return old
    if old is None or (isinstance(old, ir.SymbolicDim) and old.value is None):
        return names.get(dim, dim.text) if add_names else None
    return old if isinstance(old, ir.SymbolicDim) and old.value not in names.values() else names.get(dim, dim.text)


def _is_of_inputs(dim: Size) -> bool:
    return all(atom.kind == "named" for atom in dim.atoms())
