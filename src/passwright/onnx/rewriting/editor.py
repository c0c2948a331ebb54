"""In-place edits, for passes that change many values at once, which a local rule can't."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.inference import facts_about
from passwright.onnx.graph import weights
from passwright.onnx.graph.names import Names, rename_shadowing
from passwright.onnx.graph.walk import is_standard, nested_graphs, remove_unused, set_input
from passwright.onnx.rewriting.builder import Builder


class Editor:
    """Edits the main graph in place. Values keep their names, so that they can be compared before and after."""

    def __init__(self, model: ir.Model) -> None:
        self.graph = model.graph
        rename_shadowing(self.graph)
        if model.ir_version < 4:  # where every weight had to be an input too
            self.graph.inputs[:] = [value for value in self.graph.inputs if not value.is_initializer()]
            model.ir_version = 4
        self.facts = facts_about(model)
        self.nodes = [node for node in self.graph if not is_standard(node, "Constant")]
        """Those that were there at the start."""
        self._value_names = Names.of_values(nested_graphs(self.graph))
        self._node_names = Names(node.name for node in self.graph)
        self.op, self._released = Builder(self.facts), list[ir.Value]()

    def insert(self, before: ir.Node | ir.Graph | None, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """A new node, as a rule would build it. It is named after its first input, and placed as by `insert_built`."""
        result: ir.Value = self.op.build(op_type, *inputs, **attributes)
        self.insert_built(before, inputs[0].name)
        return result

    def insert_built(self, before: ir.Node | ir.Graph | None, stem: str | None) -> None:
        """Put all that `op` has built before a node, or at the end of a body. With None, that of the main graph."""
        for node in self.op.built:
            name = f"{stem}_{node.op_type}"
            self.graph.opset_imports.setdefault(node.domain, 1)
            node.outputs[0].name, node.name = self.new_name(name), self._node_names.claim(name)
            for value in node.inputs:
                if value is not None and value.graph is None:
                    self.store(value, f"{name}_constant")
            if isinstance(before, ir.Node):
                node.metadata_props.update(before.metadata_props)
                before.prepend(node)
            else:
                (self.graph if before is None else before).append(node)
        self.op.built.clear()

    def insert_after(self, value: ir.Value, op_type: str, *others: Any, **attributes: Any) -> ir.Value:
        """A new node on a computed value. All that read the value now read the result, which also takes its name."""
        return self.put_after(value, lambda: self.insert(None, op_type, value, *others, **attributes))

    def insert_choice_after(self, value: ir.Value, condition: ir.Value, otherwise: Any) -> ir.Value:
        """Like `insert_after`, with `Where(condition, value, otherwise)` as the new node."""
        return self.put_after(value, lambda: self.insert(None, "Where", condition, value, otherwise))

    def put_after(self, value: ir.Value, build: Callable[[], ir.Value]) -> ir.Value:
        """Like `insert_after`, with the one node that `build` inserts at the end of the graph."""
        uses, maker = value.uses(), value.producer()
        assert maker is not None
        result = build()
        self.graph.insert_after(maker, self.graph[-1])
        for user, position in uses:
            set_input(user, position, result)
        value.name, result.name = result.name, value.name
        result.type, result.shape, result.doc_string, value.shape = value.type, value.shape, value.doc_string, None
        if value.is_graph_output():
            self.graph.outputs[:] = [result if each is value else each for each in self.graph.outputs]
        return result

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Put all that `op` has built before the node that makes `old`, and `new` in its place, under its name."""
        self.insert_built(old.producer(), old.name)
        for user, position in old.uses():
            set_input(user, position, new)
        self.set_output(old, new)
        self._released.append(old)

    def new_name(self, wanted: str) -> str:
        """A name that no value has."""
        return self._value_names.claim(wanted)

    def derived(
        self, constant: ir.Value, compute: Callable[[np.ndarray], np.ndarray], dtype: ir.DataType | None = None
    ) -> ir.Value:
        """A new constant from an old one. A large one is computed only while it is written."""
        tensor = self.facts.tensor(constant)
        assert tensor is not None
        made = weights.derived(compute, [tensor], dtype or tensor.dtype, tensor.shape.numpy())
        return self.store(self.op.constant(made), constant.name or "constant")

    def set_input(self, node: ir.Node, position: int, value: ir.Value) -> None:
        if (old := node.inputs[position]) is not value:
            if old is not None:
                self._released.append(old)
            set_input(node, position, value)

    def set_output(self, old: ir.Value, new: ir.Value) -> None:
        """Return `new` in the place of `old`, under its name."""
        old.name, new.name = new.name, old.name
        new.shape, new.doc_string, new.type = old.shape, old.doc_string, ir.TensorType(self.facts.dtype(new))
        self.graph.outputs[:] = [new if value is old else value for value in self.graph.outputs]

    def finish(self) -> None:
        """Drop what the edits left unused."""
        remove_unused(self._released)

    def store(self, constant: ir.Value, name: str) -> ir.Value:
        """Make a constant that `op` has built a weight of the graph."""
        constant.name = self._value_names.claim(name)
        self.graph.initializers.add(constant)
        return constant
