"""Where a chip mixes 8-bit integers with floats: which nodes beside its quantised layers get integers too.

Only layers gain much by them, and 8 bits are too few for a norm or a Softmax. So another node is quantised just where
that spares two conversions: on the way from some quantised layers to others.
"""

from collections.abc import Collection

import onnx_ir as ir

from passwright.onnx.analysis.facts import Facts
from passwright.onnx.graph.operators import selected_inputs
from passwright.onnx.graph.walk import is_standard


def may_join_layers(node: ir.Node) -> bool:
    """Whether the node loses little in 8 bits."""
    moves = selected_inputs(node) == [0] and not is_standard(node, "Gather", "Where")
    return moves or is_standard(node, "Add", "Clip", "Concat", "MaxPool", "Relu")


def between_layers(facts: Facts, layers: Collection[str], others: Collection[str]) -> set[str]:
    """The names of those `others` that lie between these quantised `layers`, and of the Relus that end one."""
    fed: dict[ir.Node, None] = {}
    for node in facts.model.graph:
        makers = (each.producer() for each in node.inputs if each is not None and facts.tensor(each) is None)
        if node.name in layers or (node.name in others and all(each in fed for each in makers)):
            fed[node] = None
    joined = {node for node in fed if node.name in layers}
    for node in reversed(fed):
        ends_layer = is_standard(node, "Relu") and all(each.name in layers for each in node.predecessors())
        is_output = any(value.is_graph_output() for value in node.outputs)
        if ends_layer or (not is_output and joined.issuperset(node.successors())):
            joined.add(node)
    return {str(node.name) for node in joined if node.name in others}
