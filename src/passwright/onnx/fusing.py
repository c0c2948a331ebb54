"""Applying a plan: each partition becomes a local function, and one call to it."""

from collections.abc import Sequence

import onnx_ir as ir

from passwright.onnx import weights
from passwright.onnx.copying import Copier, model_like
from passwright.onnx.graphs import Names, inner_nodes, is_standard, outer_reads, reads, rename_shadowing
from passwright.onnx.view import PARTITION_DOMAIN, OnnxView
from passwright.planning.plan import Plan

_FIRST_IR_WITH_FUNCTIONS = 8


def fuse(model: ir.Model, plan: Plan) -> ir.Model:
    view, graph = OnnxView(model), model.graph
    plan._check_fits(view)
    stages = [(stage.backend, [view.ops[member].node for member in stage.members]) for stage in plan._stages]
    readers: dict[ir.Value, set[int]] = {value: {-1} for value in graph.outputs}
    for number, (backend, nodes) in enumerate(stages):
        for node in nodes:
            for value in reads(node):
                readers.setdefault(value, set()).add(number if backend else -1)

    # A partition gets its own copy of a Constant, unless that would store a large one twice.
    constants = {node.outputs[0]: node for node in graph if is_standard(node, "Constant")}
    shared = {
        value
        for value in constants
        if len(readers.get(value, ())) > 1 and (tensor := view.facts.tensor(value)) and tensor.size > weights.SMALL
    }
    copier = Copier()
    # Before IR version 4 weights were listed as inputs, and they must not now become overridable.
    inputs = copier.mapped(value for value in graph.inputs if model.ir_version >= 4 or not value.is_initializer())
    initializers = copier.mapped(graph.initializers.values())
    body = copier.nodes(node for value, node in constants.items() if value in shared or -1 in readers.get(value, {-1}))
    own_constants = {value: node for value, node in constants.items() if value not in shared}
    node_names = Names([*(node.name for node in graph), *(name for _, name, _ in model.functions)])
    functions: list[ir.Function] = []
    for number, (backend, nodes) in enumerate(stages):
        if backend is None:
            body += copier.nodes(nodes)
            continue
        made = [value for node in nodes for value in node.outputs if value.name]
        outputs = [value for value in made if readers.get(value, set()) - {number}] or made[-1:]
        read = outer_reads(nodes)
        name = node_names.claim(f"partition_{len(functions)}")
        arguments = [value for value in read if value not in own_constants]
        inside = [*(own_constants[value] for value in read if value in own_constants), *nodes]
        functions.append(_function(PARTITION_DOMAIN + backend, name, arguments, inside, outputs, graph))
        results = [copier.value(value) for value in outputs]
        body.append(ir.Node(functions[-1].domain, name, copier.mapped(arguments), outputs=results, name=name))

    fused = model_like(model, Copier.graph_like(graph, inputs, copier.mapped(graph.outputs), body, initializers))
    rename_shadowing(fused.graph)
    fused.functions.update({function.identifier(): function for function in functions})
    fused.opset_imports.update({function.domain: 1 for function in functions})
    fused.ir_version = max(model.ir_version, _FIRST_IR_WITH_FUNCTIONS if functions else 4)
    return fused


def _function(
    domain: str,
    name: str,
    arguments: Sequence[ir.Value],
    nodes: Sequence[ir.Node],
    outputs: Sequence[ir.Value],
    outer: ir.Graph,
) -> ir.Function:
    copier = Copier()
    inputs = [copier.value(value, weight=False) for value in arguments]
    copies = copier.nodes(nodes)
    domains = {"", *(each.domain for node in nodes for each in (node, *inner_nodes(node)))}
    imports = {used: version for used, version in outer.opset_imports.items() if used in domains}
    body = ir.Graph(inputs, copier.mapped(outputs), nodes=copies, opset_imports=imports)
    rename_shadowing(body)
    return ir.Function(domain, name, graph=body, attributes=())
