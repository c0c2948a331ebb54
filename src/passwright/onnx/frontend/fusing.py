"""Applying a plan: each partition becomes a local function, and one call to it."""

import onnx_ir as ir

from passwright.onnx.analysis.view import PARTITION_DOMAIN, OnnxView
from passwright.onnx.graph import weights
from passwright.onnx.graph.copying import Copier, model_like
from passwright.onnx.graph.names import Names, rename_shadowing
from passwright.onnx.graph.subgraph import subgraph
from passwright.onnx.graph.walk import inner_nodes, is_standard, outer_reads, reads
from passwright.onnx.io import training
from passwright.planning.plan import Plan

_FIRST_IR_WITH_FUNCTIONS = 8


def fuse(model: ir.Model, plan: Plan) -> ir.Model:
    view, graph = OnnxView(model), model.graph
    plan.placement.check_fits(view)
    segments = [(backend, [view.ops[each].node for each in members]) for backend, members in plan.placement.segments]
    readers: dict[ir.Value, set[int]] = {value: {-1} for value in (*graph.outputs, *training.values_named(model))}
    for number, (backend, nodes) in enumerate(segments):
        for node in nodes:
            for value in reads(node):
                readers.setdefault(value, set()).add(number if backend else -1)

    # A partition gets its own copy of a Constant, unless that would store a large one twice.
    constants = {node.outputs[0]: node for node in graph if is_standard(node, "Constant")}
    read_twice = (value for value in constants if len(readers.get(value, ())) > 1)
    shared = {value for value in read_twice if (tensor := view.facts.tensor(value)) and tensor.size > weights.SMALL}
    copier = Copier()
    # Before IR version 4 weights were listed as inputs, and they must not now become overridable.
    inputs = copier.mapped(value for value in graph.inputs if model.ir_version >= 4 or not value.is_initializer())
    initializers = copier.mapped(graph.initializers.values())
    body = copier.nodes(node for value, node in constants.items() if value in shared or -1 in readers.get(value, {-1}))
    own_constants = {value: node for value, node in constants.items() if value not in shared}
    node_names = Names([*(node.name for node in graph), *(name for _, name, _ in model.functions)])
    functions: list[ir.Function] = []
    for number, (backend, nodes) in enumerate(segments):
        if backend is None:
            body += copier.nodes(nodes)
            continue
        made = [value for node in nodes for value in node.outputs if value.name]
        outputs = [value for value in made if readers.get(value, set()) - {number}] or made[-1:]
        read = outer_reads(nodes)
        name = node_names.claim(f"partition_{len(functions)}")
        arguments = [value for value in read if value not in own_constants]
        inside = [*(own_constants[value] for value in read if value in own_constants), *nodes]
        domains = {"", *(each.domain for node in inside for each in (node, *inner_nodes(node)))}
        cut = subgraph(inside, outputs)
        cut.opset_imports.update({used: version for used, version in graph.opset_imports.items() if used in domains})
        rename_shadowing(cut)
        functions.append(ir.Function(PARTITION_DOMAIN + backend, name, graph=cut, attributes=()))
        results = [copier.value(value) for value in outputs]
        body.append(ir.Node(functions[-1].domain, name, copier.mapped(arguments), outputs=results, name=name))

    fused = model_like(model, Copier.graph_like(graph, inputs, copier.mapped(graph.outputs), body, initializers))
    rename_shadowing(fused.graph)
    fused.functions.update({function.identifier(): function for function in functions})
    fused.opset_imports.update({function.domain: 1 for function in functions})
    fused.ir_version = max(model.ir_version, _FIRST_IR_WITH_FUNCTIONS if functions else 4)
    return fused
