"""Copies of nodes, graphs and models that share nothing that can be changed."""

import copy
from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from passwright.onnx.graph.weights import private


class Copier:
    """Copies nodes. `values` maps old values to new; one that it does not hold is read as it is."""

    def __init__(self, bindings: Mapping[str, ir.Attr] | None = None) -> None:
        """With `bindings`, references to a function's attributes are resolved, and annotations are dropped."""
        self.values: dict[ir.Value, ir.Value | None] = {}
        self._bindings = bindings

    def value(self, old: ir.Value, *, weight: bool = True) -> ir.Value:
        # A function's annotations hold for one of its calls at best.
        annotated = self._bindings is None or old.is_graph_input() or old.is_graph_output()
        new = self.values[old] = ir.Value(
            name=old.name,
            type=copy.copy(old.type) if annotated else None,
            shape=old.shape.copy() if annotated and old.shape is not None else None,
            doc_string=old.doc_string,
            const_value=private(old.const_value) if weight and old.const_value is not None else None,
            metadata_props=dict(old.metadata_props) or None,
        )
        _copy_meta(old, new)
        return new

    def nodes(self, old: Iterable[ir.Node]) -> list[ir.Node]:
        nodes = list(old)
        outputs = [[self.value(value) for value in node.outputs] for node in nodes]
        return [self._node(node, made) for node, made in zip(nodes, outputs)]

    def body(self, graph: ir.Graph, inputs: Sequence[ir.Value | None], loose: list[ir.Node]) -> list[ir.Value | None]:
        """Copy a graph's nodes into `loose`, reading `inputs` for its own. Return what stands for its outputs."""
        self.values.update(zip(graph.inputs, [*inputs, *[None] * len(graph.inputs)]))
        for value in graph.initializers.values():
            self.value(value)
        loose += self.nodes(graph)
        return [self.values.get(value, value) for value in graph.outputs]

    def graph(self, old: ir.Graph) -> ir.Graph:
        inputs = [self.value(value) for value in old.inputs]
        initializers = self.mapped(old.initializers.values())
        nodes = self.nodes(old)
        return self.graph_like(old, inputs, self.mapped(old.outputs), nodes, initializers)

    def mapped(self, values: Iterable[ir.Value]) -> list[ir.Value]:
        return [self.values.get(value) or self.value(value) for value in values]

    @staticmethod
    def graph_like(
        old: ir.Graph,
        inputs: Sequence[ir.Value],
        outputs: Sequence[ir.Value],
        nodes: Iterable[ir.Node],
        initializers: Sequence[ir.Value] = (),
    ) -> ir.Graph:
        return ir.Graph(
            inputs,
            outputs,
            nodes=nodes,
            initializers=initializers,
            doc_string=old.doc_string,
            opset_imports=dict(old.opset_imports),
            name=old.name,
            metadata_props=dict(old.metadata_props),
        )

    def _node(self, old: ir.Node, outputs: Sequence[ir.Value]) -> ir.Node:
        new = ir.Node(
            old.domain,
            old.op_type,
            [None if value is None else self.values.get(value, value) for value in old.inputs],
            [copied for each in old.attributes.data.values() if (copied := self.attribute(each))],
            overload=old.overload,
            outputs=outputs,
            version=old.version,
            name=old.name,
            doc_string=old.doc_string,
            metadata_props=dict(old.metadata_props) or None,
            device_configurations=old.device_configurations,
        )
        _copy_meta(old, new)
        return new

    def attribute(self, old: ir.Attr) -> ir.Attr | None:
        if old.ref_attr_name is not None:
            if self._bindings is None:
                return old
            if (bound := self._bindings.get(old.ref_attr_name)) is None or bound.value is None:
                return None
            return Copier().attribute(ir.Attr(old.name, bound.type, bound.value))
        if old.type is ir.AttributeType.GRAPH:
            return ir.AttrGraph(old.name, self.graph(old.value), old.doc_string)
        if old.type is ir.AttributeType.GRAPHS:
            return ir.AttrGraphs(old.name, [self.graph(graph) for graph in old.value], old.doc_string)
        if old.type is ir.AttributeType.TENSOR:
            return ir.AttrTensor(old.name, private(old.value), old.doc_string)
        return old


def copy_function(old: ir.Function) -> ir.Function:
    graph = Copier().graph(old.graph)
    return ir.Function(old.domain, old.name, old.overload, graph=graph, attributes=list(old.attributes.values()))


def model_like(old: ir.Model, graph: ir.Graph) -> ir.Model:
    """A model with a new main graph, and copies of everything else."""
    new = ir.Model(
        graph,
        ir_version=old.ir_version,
        producer_name=old.producer_name,
        producer_version=old.producer_version,
        domain=old.domain,
        model_version=old.model_version,
        doc_string=old.doc_string,
        functions=[copy_function(function) for function in old.functions.values()],
        metadata_props=dict(old.metadata_props),
        device_configurations=old.device_configurations,
    )
    new.meta.update(old.meta)
    return new


def copy_model(old: ir.Model) -> ir.Model:
    return model_like(old, Copier().graph(old.graph))


def _copy_meta(old: ir.Value | ir.Node, new: ir.Value | ir.Node) -> None:
    if old._metadata:  # noqa: SLF001 - reading .meta would make an empty store for every value
        new.meta.update(old.meta)
