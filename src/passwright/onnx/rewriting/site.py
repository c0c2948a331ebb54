"""The nodes around a rewrite, as a small model on which it can be checked by itself."""

import graphlib
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import onnx_ir as ir

from passwright.onnx.analysis.facts import INFERRED_DIMENSIONS, Facts
from passwright.onnx.analysis.sizes import Size
from passwright.onnx.graph import weights
from passwright.onnx.graph.fingerprint import attribute_key
from passwright.onnx.graph.operators import COMPARISONS
from passwright.onnx.graph.subgraph import as_model, subgraph
from passwright.onnx.graph.walk import op_name, reads, use_count
from passwright.onnx.rewriting.conditions import made_by
from passwright.onnx.rewriting.replace import Patch

_PIECEWISE = COMPARISONS | frozenset(
    """Abs Ceil Celu Clip Elu Floor HardSigmoid HardSwish IsInf IsNaN LeakyRelu Max Min Mod PRelu Relu Round Selu Shrink
    Sign ThresholdedRelu Where""".split()  # noqa: SIM905
)
_MOST_NODES = 128
_MOST_ELEMENTS = 2**22


class OnnxSite(NamedTuple):
    node: ir.Node
    patch: Patch
    facts: Facts

    def signature(self) -> Hashable:
        def operand(value: ir.Value | None) -> Hashable:
            if value is None:
                return None
            (dtype, dims, _), tensor, maker = self.facts[value], self.facts.tensor(value), value.producer()
            small = tensor is not None and (tensor.size > 8 or weights.content(tensor))
            return dtype, dims and tuple(dim == 1 for dim in dims), small, maker and maker.op_type

        nodes = (self.node, *self.patch.nodes)
        return tuple((op_name(each), attribute_key(each), *map(operand, each.inputs)) for each in nodes)

    def has_edges(self, rule: Any) -> bool:
        node, facts = self.node, self.facts
        if not rule.is_lowering and not any(each.op_type in _PIECEWISE for each in (node, *self.patch.nodes)):
            return False
        twin = not self.patch.nodes and (value := self.patch.values[0]) and made_by(value, node.op_type)
        is_constant = all(each is None or facts.tensor(each) is not None for each in node.inputs)
        return not (twin or is_constant or facts[node.outputs[0]].elements is not None)

    def excerpt(self, depth: int) -> ir.Model | None:
        facts, nodes = self.facts, self._region(depth)
        symbols: dict[str, int] = {}

        def declare(new: ir.Value, old: ir.Value) -> None:
            dtype, dims, _ = facts[old]
            if dtype is not None and new.producer() is None:
                new.type = ir.TensorType(dtype)
                if dims is not None:
                    new.shape = ir.Shape([dim if isinstance(dim, int) else _spelled(dim, symbols) for dim in dims])

        outputs = [value for value in self.patch.replaced if use_count(value)]
        if len(nodes) > _MOST_NODES or not outputs:
            return None
        graph = subgraph(nodes, outputs, facts.tensor, declare)
        for value in graph.inputs:
            value.shape = value.shape if value.shape is not None else ir.Shape([None])
            if math.prod(dim for dim in value.shape if isinstance(dim, int)) > _MOST_ELEMENTS:
                return None
        for at, value in enumerate(graph.outputs):  # a rule may treat an output of the graph in another way
            result = ir.val(f"{value.name} out", value.dtype)
            graph.append(ir.node("Identity", [value], outputs=[result], name=f"out {at}"))
            graph.outputs[at] = result
        model = as_model(graph, facts.model)
        model.opset_imports.update(facts.opsets)
        model.meta[INFERRED_DIMENSIONS] = True
        return model

    def _region(self, depth: int) -> list[ir.Node]:
        """In running order. Sizes come with all that computes them, as random numbers would not do."""
        found: dict[ir.Node, int] = {}

        def visit(node: ir.Node, left: int) -> None:
            if found.get(node, -1) >= left or len(found) > _MOST_NODES:
                return
            for value in reads(node):
                if (maker := value.producer()) and self.facts.tensor(value) is None:
                    if left or self.facts[value].elements is not None or self.facts[value].dtype is None:
                        visit(maker, max(left - 1, 0))
            found[node] = left

        for value in self.patch.replaced:
            visit(value.producer() or self.node, depth)
        order = graphlib.TopologicalSorter({n: [m for v in reads(n) if (m := v.producer()) in found] for n in found})
        return [node for node in order.static_order() if node is not None]


def _spelled(dim: Size, symbols: dict[str, int]) -> str:
    """The size as arithmetic on plain names, which the generator of inputs can read."""
    terms = []
    for atoms, factor in dim.terms.items():
        names = [f"d{symbols.setdefault(atom.text, len(symbols))}" for atom in atoms]
        terms.append("*".join(names if factor == 1 and atoms else [str(factor), *names]))
    return " + ".join(terms)
