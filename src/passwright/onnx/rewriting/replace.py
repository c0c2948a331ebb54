"""Replacing a node in the graph, under the names of what is replaced."""

import copy
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from passwright.onnx.analysis.facts import Facts
from passwright.onnx.graph import weights
from passwright.onnx.graph.names import Names, named_interfaces, rename_shadowing
from passwright.onnx.graph.walk import (
    defined,
    detach,
    nested_graphs,
    reads,
    redirect_uses,
    remove_node,
    remove_unused,
    subgraphs,
    use_count,
)
from passwright.passes.errors import Unknown


class Patch(NamedTuple):
    """A replacement that is not yet in the graph."""

    replaced: list[ir.Value]
    """The outputs of the node, and then those of other nodes that a pattern with several outputs matched."""
    values: list[ir.Value | None]
    """One for each of those; None for one that nothing uses."""
    nodes: list[ir.Node]
    """The new nodes, in running order."""
    constants: list[ir.Value]


def patch_for(node: ir.Node, returned: Any) -> Patch:
    """Gather all that is new behind what a rule returned."""
    replaced = list(node.outputs)
    problem: type[Exception] = ValueError
    if isinstance(returned, dict):
        problem = Unknown  # the fault is the match's, not the rule's
        replaced += [old for old in returned if old.producer() is not node]
        returned = list(map(returned.get, replaced))
    elif isinstance(returned, ir.Node):
        returned = returned.outputs
    values = list(returned) if isinstance(returned, list | tuple) else [returned]
    if len(values) > len(replaced) or not all(value is None or isinstance(value, ir.Value) for value in values):
        raise TypeError(f"a rule must return None, or a value for each output of its node, not {returned!r:.80}")
    values += [None] * (len(replaced) - len(values))
    for old, new in zip(node.outputs, values):
        if new is None and use_count(old):
            raise problem(f"it gave no replacement for '{old.name}', which is in use")
    nodes: dict[ir.Node, None] = {}
    constants: dict[ir.Value, None] = {}
    pending = [(value, False) for value in reversed(values) if value is not None]
    while pending:
        value, ready = pending.pop()
        producer = value.producer()
        if producer is node:
            raise problem(f"its replacement reads '{value.name}', which it replaces")
        if value.graph is not None or producer in nodes:
            continue
        if producer is None:
            if value.const_value is not None:
                constants[value] = None
        elif ready:
            nodes[producer] = None
        else:
            pending += [(value, True), *((each, False) for each in reversed(reads(producer)))]
    return Patch(replaced, values, list(nodes), list(constants))


class Replacer:
    """Edits one scope: the main graph or a function's body, with the subgraphs inside it."""

    def __init__(self, root: ir.Graph, facts: Facts) -> None:
        self._root, self._facts = root, facts
        graphs = nested_graphs(root)
        self._value_names = Names.of_values(graphs)
        self._node_names = Names(node.name for graph in graphs for node in graph)
        self._may_shadow = len(graphs) > 1
        # Functions have no initializers, and before IR version 4 every initializer was an input.
        self._has_initializers = root is facts.model.graph and facts.model.ir_version >= 4
        self._output_positions: dict[ir.Graph, dict[ir.Value, list[int]]] = {}
        self._pools: dict[ir.Graph, dict[Hashable, ir.Value]] = {}

    def can_take_name(self, old: ir.Value, new: ir.Value) -> bool:
        """Whether `new` can stand as the graph output `old`, without a node between them."""
        producer = new.producer()
        if producer is None or new.is_graph_output():
            return False
        return producer.graph is None or (producer.graph is old.graph and not self._value_names.is_shared(old.name))

    def fits_opset(self, node: ir.Node, patch: Patch) -> bool:
        """Whether the opset can hold a patch. Before 9 a Constant needs floats, before 14 an Identity tensors."""
        if self._facts.opset >= 14:
            return True
        outputs = {old: new for old, new in zip(patch.replaced, patch.values) if old.is_graph_output() and new}
        as_nodes = [each for each in patch.constants if not self._has_initializers or each in outputs.values()]
        if self._facts.opset < 9 and not all(self._facts.dtype(each).is_floating_point() for each in as_nodes):
            return False
        copied = (old for old, new in outputs.items() if not self.can_take_name(old, new))
        return all(isinstance(old.type, ir.TensorType | None) for old in copied)

    def apply(
        self, node: ir.Node, patch: Patch, follows: Callable[[ir.Node], bool]
    ) -> tuple[list[ir.Node], list[ir.Node], list[ir.Value]]:
        """Returns the nodes that came, the nodes that read a replacement, and the values that lost a user.

        Only a user that `follows` the node can read a replacement. Any other keeps the old value.
        """
        graph = node.graph
        assert graph is not None
        if self._may_shadow:  # not before now, as a run without rewrites must change nothing
            rename_shadowing(self._root)
            self._value_names, self._may_shadow = Names.of_values(nested_graphs(self._root)), False
        added, users, heirs = list(patch.nodes), [], {}
        values = list(patch.values)
        for constant in patch.constants:
            stored = self._store(constant, graph, node, values, added)
            values = [stored if value is constant else value for value in values]
        for old, new in zip(patch.replaced, values):
            if new is None or not use_count(old):
                continue
            if old.is_graph_output() and (new in heirs or not self.can_take_name(old, new)):
                added.append(ir.Node("", "Identity", [new]))
                new = added[-1].outputs[0]
            if (new.producer() in added or old.is_graph_output()) and new not in heirs:
                heirs[new] = old
            earlier = [use for use in old.uses() if old.producer() is not node and not follows(use.node)]
            users += [use.node for use in old.uses()]
            redirect_uses(old, new)
            if old.is_graph_output():
                self._replace_output(graph, old, new)
            for user, position in earlier:
                user.replace_input_with(position, old)
        for new, old in heirs.items():
            self._succeed(new, old)
            if old.producer() is not node:  # it may live on
                old.name = self._value_names.claim(f"{old.name}_old")

        released = detach(node)
        for each in added:
            # Blank names, or the graph would make up its own.
            each.name = each.name or ""
            for value in each.outputs:
                value.name = "\0" if value.name is None else value.name
        graph.insert_before(node, added)
        remove_node(node)
        others = patch.replaced[len(node.outputs) :]
        removed, lost = remove_unused([*released, *others, *(value for value in values if value is not None)])
        for gone in (node, *removed):
            self._release(gone)
        added = [each for each in added if each.graph is not None]
        self._name(added, node, heirs)
        return added, users, lost

    def _replace_output(self, graph: ir.Graph, old: ir.Value, new: ir.Value) -> None:
        if graph not in self._output_positions:
            self._output_positions[graph] = {}
            for position, value in enumerate(graph.outputs):
                self._output_positions[graph].setdefault(value, []).append(position)
        positions = self._output_positions[graph]
        positions[new] = positions.pop(old)
        for position in positions[new]:
            graph.outputs[position] = new

    def _store(
        self,
        constant: ir.Value,
        graph: ir.Graph,
        node: ir.Node,
        values: Sequence[ir.Value | None],
        added: list[ir.Node],
    ) -> ir.Value:
        """Make a constant part of the graph, or find its equal there."""
        tensor = constant.const_value
        assert tensor is not None
        replaced = next((old for old, new in zip(node.outputs, values) if new is constant), None)
        stored = constant
        if not self._has_initializers or (replaced is not None and replaced.is_graph_output()):
            added.insert(0, ir.Node("", "Constant", [], [ir.AttrTensor("value", tensor)]))
            stored = added[0].outputs[0]
        else:
            key = weights.content(tensor) if tensor.size <= weights.SMALL else None
            twin = self._pool(graph).get(key)
            if twin is not None and twin.is_initializer():
                stored = twin
            else:
                constant.const_value = weights.private(tensor)
                if replaced is not None and not self._value_names.is_shared(replaced.name) and replaced.name:
                    constant.name = replaced.name
                else:
                    constant.name = self._value_names.claim(constant.name or f"{node.outputs[0].name}_constant")
                graph.initializers.add(constant)
                if key:
                    self._pool(graph)[key] = constant
        if stored is not constant:
            constant.replace_all_uses_with(stored)
        return stored

    def _pool(self, graph: ir.Graph) -> dict[Hashable, ir.Value]:
        if graph not in self._pools:
            self._pools[graph] = {}
            for value in graph.initializers.values():
                if (tensor := self._facts.tensor(value)) is not None and tensor.size <= weights.SMALL:
                    self._pools[graph].setdefault(weights.content(tensor), value)
        return self._pools[graph]

    def _succeed(self, new: ir.Value, old: ir.Value) -> None:
        new.name, new.doc_string = old.name, old.doc_string
        new.type, new.shape = copy.copy(old.type), old.shape
        new.metadata_props.update(old.metadata_props)
        new.meta.update(old.meta)
        if self._facts.peek(new) is None or new.graph is None:
            self._facts.inherit(new, old)

    def _release(self, node: ir.Node) -> None:
        """Free the names of a removed node, but not of its top-level values, which verification matches by name."""
        self._node_names.release(node.name)
        for graph in _inside([node]):
            for value in defined(graph):
                self._value_names.release(value.name)
            for inner in graph:
                self._node_names.release(inner.name)

    def _name(self, added: Sequence[ir.Node], old: ir.Node, heirs: dict[ir.Value, ir.Value]) -> None:
        stem = old.outputs[0].name
        for node in reversed(added):
            is_last = node is added[-1]
            if wanted := node.name or (old.name and (old.name if is_last else f"{old.name}_{node.op_type}")):
                node.name = self._node_names.claim(wanted)
            node.doc_string = node.doc_string or old.doc_string
            node.metadata_props.update(old.metadata_props | node.metadata_props)
            for value in node.outputs:
                if value not in heirs and value.name:
                    value.name = self._value_names.claim(f"{stem}_{node.op_type}" if value.name == "\0" else value.name)
        fixed = named_interfaces(added)
        for graph in _inside(added):
            for value in [value for value in defined(graph) if value not in fixed]:
                value.name = value.name and self._value_names.claim(value.name)


def _inside(nodes: Iterable[ir.Node]) -> list[ir.Graph]:
    return [graph for node in nodes for body in subgraphs(node) for graph in nested_graphs(body)]
