"""The edits that the precision passes share. They change many values at once, which a local rule can't."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.inference import facts_about
from passwright.onnx.graph import weights
from passwright.onnx.graph.names import Names, rename_shadowing
from passwright.onnx.graph.walk import is_standard, nested_graphs, remove_unused, set_input
from passwright.onnx.rewriting.builder import Builder

LARGEST = 65504.0
"""The largest finite float16."""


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
        self._builder, self._released = Builder(self.facts), list[ir.Value]()

    def insert(self, before: ir.Node | None, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """A new node, as a rule would build it. It is named after its first input, and goes last without `before`."""
        result: ir.Value = self._builder.build(op_type, *inputs, **attributes)
        node, stem = self._builder.built.pop(), f"{inputs[0].name}_{op_type}"
        result.name, node.name = self._value_names.claim(stem), self._node_names.claim(stem)
        for value in node.inputs:
            if value is not None and value.graph is None:
                self._store(value, f"{stem}_constant")
        if before is None:
            self.graph.append(node)
        else:
            node.metadata_props.update(before.metadata_props)
            self.graph.insert_before(before, node)
        return result

    def derived(
        self, constant: ir.Value, compute: Callable[[np.ndarray], np.ndarray], dtype: ir.DataType | None = None
    ) -> ir.Value:
        """A new constant from an old one. A large one is computed only while it is written."""
        tensor = self.facts.tensor(constant)
        assert tensor is not None
        made = weights.derived(compute, [tensor], dtype or tensor.dtype, tensor.shape.numpy())
        return self._store(self._builder.constant(made), constant.name or "constant")

    def set_input(self, node: ir.Node, position: int, value: ir.Value) -> None:
        if (old := node.inputs[position]) is not None and old is not value:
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

    def _store(self, constant: ir.Value, name: str) -> ir.Value:
        constant.name = self._value_names.claim(name)
        self.graph.initializers.add(constant)
        return constant


def finite_peak(array: np.ndarray) -> float:
    """The greatest magnitude among its finite numbers."""
    peak = max(-float(array.min(initial=0)), float(array.max(initial=0)))
    return peak if np.isfinite(peak) else float(np.abs(array[np.isfinite(array)]).max(initial=0))
