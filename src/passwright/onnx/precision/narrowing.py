"""Changing the dtypes in which nodes compute, with a Cast only where a narrow and a wide value meet."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.facts import is_static, static
from passwright.onnx.graph.walk import inner_nodes, nested_graphs, reads, subgraphs
from passwright.onnx.precision.signatures import Narrower, Signature, narrow_array, narrow_attributes, narrow_signature
from passwright.onnx.rewriting.editor import Editor
from passwright.passes.base import Pass
from passwright.verification.observers import finite_peak

HIDES_A_SHAPE = "it keeps a neighbour off the device, by hiding that one's shapes"
"""The doc string of each node that `HideShapes` adds."""
_WORTH_A_CAST = 2**14
_Casts = dict[tuple[ir.Value, ir.DataType], ir.Value]
"""The values that stand for others in another dtype, as far as a graph can read them."""


@dataclass(frozen=True)
class Narrow(Pass):
    """Compute the nodes of these names in a narrower dtype. The model's inputs and outputs keep theirs."""

    nodes: Collection[str] = field(repr=False)
    wide: ir.DataType
    narrow: ir.DataType

    def run(self, model: ir.Model) -> bool:
        return _Narrowing(Editor(model), self.nodes, {self.wide: self.narrow}).run()


class _Narrowing:
    """A node's bodies are converted whole with it, or not at all."""

    def __init__(self, editor: Editor, names: Collection[str], narrower: Narrower) -> None:
        self._editor, self._narrower, facts = editor, narrower, editor.facts
        self._signatures: dict[ir.Node, Signature] = {}
        for node in editor.nodes:
            signature = self._signatures[node] = narrow_signature(node, facts, narrower if node.name in names else {})
            for inner in inner_nodes(node):
                self._signatures[inner] = narrow_signature(inner, facts, narrower if any(signature) else {})
        edges = (value for graph in nested_graphs(editor.graph) for value in (*graph.inputs, *graph.outputs))
        used = (value for node in self._signatures for value in (*node.inputs, *node.outputs) if value is not None)
        self._wide = {value: facts[value].dtype for value in (*edges, *used)}
        self._now = dict(self._wide)

    def run(self) -> bool:
        editor = self._editor
        self._convert(editor.nodes, {})
        for value in dict.fromkeys(editor.graph.outputs):
            if (dtype := self._wide[value]) and dtype != self._now[value]:
                editor.set_output(value, editor.insert(None, "Cast", value, to=dtype))
        editor.finish()
        return any(map(any, self._signatures.values()))

    def _convert(self, nodes: Sequence[ir.Node], casts: _Casts) -> None:
        for node in nodes:
            signature, outer = self._signatures[node], set(reads(node))
            for reader in (node, *inner_nodes(node)):  # what a body reads from outside is converted outside
                for position, value in enumerate(reader.inputs):
                    dtype = self._signatures[reader].inputs.get(position) or (value and self._wide[value])
                    if value in outer and value and dtype:
                        self._editor.set_input(reader, position, self._as(value, dtype, node, casts))
            for body in subgraphs(node):
                self._convert_body(body, self._narrower if any(signature) else {}, dict(casts))
            node.attributes.update({each.name: each for each in narrow_attributes(node, signature)})
            for position, dtype in signature.outputs.items():
                self._retype(node.outputs[position], dtype)

    def _convert_body(self, body: ir.Graph, narrower: Narrower, casts: _Casts) -> None:
        for value in body.inputs:
            if (wide := self._wide[value]) and wide in narrower:
                self._retype(value, narrower[wide])
        self._convert(list(body), casts)
        for position, value in enumerate(list(body.outputs)):
            if (wide := self._wide[value]) and (dtype := narrower.get(wide, wide)) != self._now[value]:
                body.outputs[position] = cast = self._editor.insert(body, "Cast", value, to=dtype)
                cast.type, cast.shape = ir.TensorType(dtype), value.shape

    def _as(self, value: ir.Value, dtype: ir.DataType, reader: ir.Node, casts: _Casts) -> ir.Value:
        if dtype == self._now[value]:
            return value
        if (value, dtype) not in casts and self._editor.facts.tensor(value) is not None:
            casts[value, dtype] = self._editor.derived(value, functools.partial(narrow_array, dtype), dtype)
        elif (value, dtype) not in casts:
            casts[value, dtype] = self._editor.insert(reader, "Cast", value, to=dtype)
        self._wide[casts[value, dtype]] = self._now[casts[value, dtype]] = dtype
        return casts[value, dtype]

    def _retype(self, value: ir.Value, dtype: ir.DataType) -> None:
        self._now[value], value.type = dtype, ir.TensorType(dtype)


@dataclass(frozen=True)
class StoreNarrow(Pass):
    """Store large weights in the dtype that a device rounds them to anyway. A runtime folds the Cast when it loads."""

    off_device: Collection[str] = field(repr=False)
    """The names of the nodes whose weights stay as they are."""
    wide: ir.DataType
    narrow: ir.DataType

    def run(self, model: ir.Model) -> bool:
        editor, changed = Editor(model), False
        for weight in list(editor.graph.initializers.values()):
            tensor, uses = editor.facts.tensor(weight), weight.uses()
            if tensor is None or tensor.dtype != self.wide or tensor.size < _WORTH_A_CAST or weight.is_graph_output():
                continue
            if not uses or any(user.graph is not editor.graph or user.name in self.off_device for user, _ in uses):
                continue
            if finite_peak(tensor.numpy()) <= self.narrow.max:
                stored = editor.derived(weight, functools.partial(narrow_array, self.narrow), self.narrow)
                widened = editor.insert(editor.graph[0], "Cast", stored, to=self.wide)
                for user, position in uses:
                    editor.set_input(user, position, widened)
                changed = True
        editor.finish()
        return changed


@dataclass(frozen=True)
class HideShapes(Pass):
    """Keep nodes off a device that takes every node whose shapes are fixed, wherever the model is later loaded.

    Their inputs pass through a Compress that keeps everything, after which a runtime no longer knows their length.
    """

    nodes: Collection[str] = field(repr=False)

    def run(self, model: ir.Model) -> bool:
        editor = Editor(model)
        nodes = [node for node in editor.nodes if node.name in self.nodes and is_static(node, editor.facts)]
        dims = {value: static(editor.facts.dims(value)) for node in nodes for value in (*reads(node), *node.outputs)}
        inside, hidden, others = set(nodes), dict[ir.Value, ir.Value](), set(editor.graph)
        for node in nodes:
            for position, value in enumerate(node.inputs):
                if value and value.producer() not in inside and editor.facts.tensor(value) is None:
                    hidden[value] = hidden.get(value) or _hide_shape(value, dims[value], node, editor)
                    editor.set_input(node, position, hidden[value])
        for node in nodes:
            for value in node.outputs:
                _show_shape(value, dims[value], inside, editor)
        for added in set(editor.graph) - others:
            added.doc_string = HIDES_A_SHAPE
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
