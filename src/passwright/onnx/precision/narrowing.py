"""Changing the dtypes in which nodes compute, with a Cast only where a narrow and a wide value meet."""

import functools
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.facts import Facts, static
from passwright.onnx.graph.walk import inner_nodes, reads
from passwright.onnx.precision.signatures import narrow_array, narrow_attributes, narrow_signature
from passwright.onnx.rewriting.editor import Editor
from passwright.passes.base import Pass


@dataclass(frozen=True)
class Narrow(Pass):
    """Compute the nodes of these names in a narrower dtype. The model's inputs and outputs keep theirs."""

    nodes: Collection[str] = field(repr=False)
    wide: ir.DataType
    narrow: ir.DataType

    def run(self, model: ir.Model) -> bool:
        editor = Editor(model)
        facts = editor.facts
        signatures = {
            node: narrow_signature(node, facts, {self.wide: self.narrow} if node.name in self.nodes else {})
            for node in editor.nodes
        }
        wide = {value: facts[value].dtype for node in editor.nodes for value in (*reads(node), *node.outputs)}
        now = dict(wide)

        @functools.cache
        def converted(value: ir.Value, dtype: ir.DataType) -> ir.Value:
            if facts.tensor(value) is not None:
                return editor.derived(value, functools.partial(narrow_array, dtype), dtype)
            return editor.insert(reader, "Cast", value, to=dtype)

        reader: ir.Node | None
        for reader, signature in signatures.items():
            for user in (reader, *inner_nodes(reader)):
                for position, value in enumerate(user.inputs):
                    dtype = value and (signature.inputs.get(position) or wide.get(value))
                    if value and dtype and dtype != now[value]:
                        editor.set_input(user, position, converted(value, dtype))
            reader.attributes.update({each.name: each for each in narrow_attributes(reader, signature)})
            for position, dtype in signature.outputs.items():
                now[reader.outputs[position]], reader.outputs[position].type = dtype, ir.TensorType(dtype)
        reader = None
        for value in dict.fromkeys(editor.graph.outputs):
            if (dtype := wide.get(value)) and dtype != now[value]:
                editor.set_output(value, editor.insert(None, "Cast", value, to=dtype))
        editor.finish()
        return any(map(any, signatures.values()))


@dataclass(frozen=True)
class HideShapes(Pass):
    """Keep nodes off a device that takes every node whose shapes are fixed, wherever the model is later loaded.

    Their inputs pass through a Compress that keeps everything, after which a runtime no longer knows their length.
    """

    nodes: Collection[str] = field(repr=False)

    def run(self, model: ir.Model) -> bool:
        editor = Editor(model)
        nodes = [node for node in editor.nodes if node.name in self.nodes and _is_static(node, editor.facts)]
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


def _is_static(node: ir.Node, facts: Facts) -> bool:
    shapes = [facts[value].dims for value in (*reads(node), *node.outputs)]
    return all(dims is not None and all(isinstance(dim, int) for dim in dims) for dims in shapes)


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
