"""Changing the dtypes in which nodes compute, with a Cast only where a narrow and a wide value meet."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from passwright.onnx.graph.names import name_nodes
from passwright.onnx.graph.walk import inner_nodes, nested_graphs, reads, subgraphs
from passwright.onnx.precision.signatures import Narrower, Signature, narrow_array, narrow_attributes, narrow_signature
from passwright.onnx.rewriting.editor import Editor
from passwright.passes.base import Pass
from passwright.verification.observers import finite_peak

HALF_FLOATS = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_WORTH_A_CAST = 2**14
"""Below this many elements, a weight is too small a part of the file to be worth a further node."""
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


@dataclass(frozen=True)
class Widen(Pass):
    """Compute in float32 what the model computes in narrower floats. Its inputs and outputs keep their dtypes."""

    def run(self, model: ir.Model) -> bool:
        name_nodes(model.graph)
        wider = dict.fromkeys(HALF_FLOATS, ir.DataType.FLOAT)
        return _Narrowing(Editor(model), {str(node.name) for node in model.graph}, wider).run()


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
