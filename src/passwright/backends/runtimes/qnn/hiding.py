"""Keeping nodes off the NPU, in a file that plain onnxruntime loads."""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.facts import is_static, static
from passwright.onnx.graph.walk import reads
from passwright.onnx.rewriting.editor import Editor
from passwright.passes.base import Pass


@dataclass(frozen=True)
class HideShapes(Pass):
    """Hide the shapes of the nodes of these names, since the provider takes every node whose shapes are fixed.

    Their inputs pass through a Compress that keeps everything, after which a runtime no longer knows their length.
    """

    nodes: Collection[str] = field(repr=False)

    def run(self, model: ir.Model) -> bool:
        editor = Editor(model)
        nodes = [node for node in editor.nodes if node.name in self.nodes and is_static(node, editor.facts)]
        dims = {value: static(editor.facts.dims(value)) for node in nodes for value in (*reads(node), *node.outputs)}
        inside, hidden = set(nodes), dict[ir.Value, ir.Value]()
        for node in nodes:
            for position, value in enumerate(node.inputs):
                if value and value.producer() not in inside and editor.facts.tensor(value) is None:
                    hidden[value] = hidden.get(value) or _hide_shape(value, dims[value], node, editor)
                    editor.set_input(node, position, hidden[value])
        for node in nodes:
            for value in node.outputs:
                _show_shape(value, dims[value], inside, editor)
        return bool(hidden)


def _hide_shape(value: ir.Value, dims: list[int], reader: ir.Node, editor: Editor) -> ir.Value:
    if dims:
        return editor.insert(reader, "Compress", value, np.ones(dims[0], bool), axis=0)
    vector = editor.insert(reader, "Reshape", value, np.ones(1, np.int64))
    return editor.insert(reader, "Squeeze", _hide_shape(vector, [1], reader, editor))


def _show_shape(value: ir.Value, dims: list[int], inside: set[ir.Node], editor: Editor) -> None:
    outside = [(user, position) for user, position in value.uses() if user not in inside]
    if outside or value.is_graph_output():
        shown = editor.insert(None, "Reshape", value, np.array(dims, np.int64))
        editor.graph.insert_after(value.producer(), shown.producer())  # type: ignore[arg-type]
        for user, position in outside:
            editor.set_input(user, position, shown)
        if value.is_graph_output():
            editor.set_output(value, shown)
    value.shape = None
