"""Making the random ops of two models draw the same numbers."""

import zlib

import onnx_ir as ir

import onnx
from passwright.onnx.graph.copying import copy_model
from passwright.onnx.graph.operators import RANDOM_OPS
from passwright.onnx.graph.walk import all_graphs, is_standard
from passwright.onnx.io.extras import nested_protos
from passwright.onnx.rewriting.driver import apply_rules
from passwright.onnx.rules.cleanup import DeadCode
from passwright.onnx.rules.control import inline_functions, take_constant_branch
from passwright.onnx.rules.no_ops import drop_dropout


def random_nodes(model: ir.Model) -> list[ir.Node]:
    nodes = (node for graph in all_graphs(model) for node in graph if is_standard(node, *RANDOM_OPS))
    return [node for node in nodes if node.op_type != "Dropout" or len(node.inputs) > 2]


def seeds_for(model: ir.Model, original: ir.Model) -> dict[str, int]:
    """A seed for each random op, by its first output: that of its twin in the original, found by name or else by order.

    No random op may be in a function, where two calls would share its seed.
    """
    names = list(map(_output_name, random_nodes(model)))
    if not names:
        return {}
    if original.functions:
        inline_functions(original := copy_model(original))
    twins = set(map(_output_name, random_nodes(original)))
    unclaimed = iter(() if twins.issuperset(names) else [name for name in _drawing(original) if name not in names])
    return {name: zlib.crc32((name if name in twins else next(unclaimed, name)).encode()) % 2**24 for name in names}


def plant_seeds(proto: onnx.ModelProto, seeds: dict[str, int]) -> None:
    if not seeds:
        return
    for node in (node for graph in nested_protos(proto.graph) for node in graph.node if node.op_type in RANDOM_OPS):
        if node.output[0] in seeds and all(each.name != "seed" for each in node.attribute):
            kind = int if node.op_type == "Dropout" else float
            node.attribute.append(onnx.helper.make_attribute("seed", kind(seeds[node.output[0]])))


def seeded(model: ir.Model) -> ir.Model:
    """The model, or a copy whose random ops draw what they do on the reference."""
    if not random_nodes(model):
        return model
    inline_functions(model := copy_model(model))
    seeds = seeds_for(model, model)
    for node in random_nodes(model):
        kind = ir.AttributeType.INT if node.op_type == "Dropout" else ir.AttributeType.FLOAT
        node.attributes.setdefault("seed", ir.Attr("seed", kind, seeds[_output_name(node)]))
    return model


def _drawing(original: ir.Model) -> list[str]:
    """The random ops that ever draw. One that does not is no twin of a renamed op."""
    model = copy_model(original)
    for node in random_nodes(model):
        node.meta["draw"] = _output_name(node)
    apply_rules(model, [take_constant_branch, drop_dropout])
    DeadCode().run(model)
    return [node.meta["draw"] for node in random_nodes(model)]


def _output_name(node: ir.Node) -> str:
    return node.outputs[0].name or ""
