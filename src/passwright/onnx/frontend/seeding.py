"""Making the random ops of two models draw the same numbers."""

import zlib

import onnx_ir as ir

from passwright.onnx.graph.copying import copy_model
from passwright.onnx.graph.operators import RANDOM_OPS
from passwright.onnx.graph.walk import all_graphs, is_standard
from passwright.onnx.rewriting.driver import apply_rules
from passwright.onnx.rules.cleanup import DeadCode
from passwright.onnx.rules.control import inline_functions, take_constant_branch
from passwright.onnx.rules.no_ops import drop_dropout


def _drawing_ops(original: ir.Model) -> dict[str, bool]:
    """The original's random ops, and whether each ever draws. One that does not is no twin of a renamed op."""
    inline_functions(model := copy_model(original))  # or two calls would share a seed
    names = list(map(_draw_name, _random_nodes(model)))
    for node in _random_nodes(model):
        node.meta["draw"] = _draw_name(node)
    apply_rules(model, [take_constant_branch, drop_dropout])
    DeadCode().run(model)
    return dict.fromkeys(names, False) | {node.meta["draw"]: True for node in _random_nodes(model)}


def seeded(model: ir.Model, original: ir.Model) -> ir.Model:
    """The model with each random op seeded like its twin in the original: the one of its name, else by order."""
    if not _random_nodes(model):
        return model
    inline_functions(model := copy_model(model))
    nodes, twins = _random_nodes(model), _drawing_ops(original)
    present = set(map(_draw_name, nodes))
    unclaimed = (name for name, draws in twins.items() if draws and name not in present)
    for node in nodes:
        name = _draw_name(node)
        seed = zlib.crc32((name if name in twins else next(unclaimed, name)).encode()) % 2**24
        if "seed" not in node.attributes:
            kind = ir.AttributeType.INT if node.op_type == "Dropout" else ir.AttributeType.FLOAT
            node.attributes["seed"] = ir.Attr("seed", kind, seed)
    return model


def _random_nodes(model: ir.Model) -> list[ir.Node]:
    nodes = (node for graph in all_graphs(model) for node in graph if is_standard(node, *RANDOM_OPS))
    return [node for node in nodes if node.op_type != "Dropout" or len(node.inputs) > 2]


def _draw_name(node: ir.Node) -> str:
    return node.outputs[0].name or ""
