"""Deciding the edges of a group of nodes that is to run alone: its inputs, outputs and weights, and their types."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from passwright.onnx.analysis.facts import Facts
from passwright.onnx.graph import weights
from passwright.onnx.graph.operators import ARRAY_DTYPES
from passwright.onnx.graph.subgraph import as_model, subgraph
from passwright.onnx.graph.walk import defined, inner_nodes, is_standard, outer_reads, reads, remove_unused
from passwright.onnx.io import writer
from passwright.onnx.io.reference_session import session_from


class Cutter:
    """Cuts pieces out of a model. Weights and constants go with each piece; all else is an input."""

    def __init__(self, facts: Facts, *, folds_sizes: bool = True) -> None:
        """With `folds_sizes`, known sizes are constants too, as many runtimes need an op's axes or target to be."""
        self._facts, self._model, self._folds_sizes = facts, facts.model, folds_sizes

    def inputs(self, nodes: Sequence[ir.Node]) -> list[ir.Value]:
        return [value for value in outer_reads(nodes) if self.constant(value) is None]

    def outputs(self, nodes: Sequence[ir.Node]) -> list[ir.Value]:
        """What the model returns, and what other nodes will take as inputs."""
        inside = {each for node in nodes for each in (node, *inner_nodes(node))}
        return [
            value
            for node in nodes
            for value in node.outputs
            if value.is_graph_output() or (not inside.issuperset(value.consumers()) and self.constant(value) is None)
        ]

    def constant(self, value: ir.Value) -> ir.TensorProtocol | None:
        if (tensor := self._facts.tensor(value)) is not None or not self._folds_sizes:
            return tensor
        dtype, dims, elements = self._facts[value]
        if dtype is None or elements is None or not all(isinstance(each, int) for each in (*elements, *(dims or ()))):
            return None
        return weights.from_array(np.array(elements, dtype.numpy()).reshape(dims))  # type: ignore[arg-type]

    def can_cross(self, value: ir.Value) -> bool:
        """Whether it can go from one piece to another as a NumPy array."""
        return self._dtype(value) in ARRAY_DTYPES or self.constant(value) is not None

    def running_order(self) -> list[ir.Node]:
        """Order the nodes, with what depends on weights alone just before its first user, to cross no cut."""
        users: dict[ir.Value, list[ir.Node]] = {}
        live = {value for value in self._model.graph.inputs if not value.is_initializer()}
        kept, wanted = [], set(self._model.graph.outputs)
        for node in (node for node in reversed(self._model.graph) if not is_standard(node, "Constant")):
            if not wanted.isdisjoint(node.outputs):  # others only compute sizes that are known anyway
                kept.append(node)
                for value in self.inputs([node]):
                    wanted.add(value)
                    users.setdefault(value, []).append(node)
        for node in reversed(kept):
            if not live.isdisjoint(reads(node)):
                live.update(node.outputs)
        places: dict[ir.Node, tuple[int, int]] = {}
        for back, node in enumerate(kept):
            first_use = min((places[user][0] for v in node.outputs for user in users.get(v, ())), default=-back)
            places[node] = (first_use if live.isdisjoint(node.outputs) else -back, -back)
        return sorted(places, key=places.__getitem__)

    def cut(
        self, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value], seen: Mapping[str, Any] | None = None
    ) -> ir.Model:
        """The nodes that the outputs need, as a model. `seen` holds values from a run, which tell unknown ranks."""

        def declare(new: ir.Value, old: ir.Value) -> None:
            if (dtype := self._dtype(old)) is not None:
                new.type, dims = ir.TensorType(dtype), self._facts[old].dims
                if dims is None and isinstance(array := (seen or {}).get(old.name or ""), np.ndarray):
                    new.shape = ir.Shape([None] * array.ndim)
                elif not (old.is_graph_input() and old.graph is self._model.graph):  # annotations may be stale
                    new.shape = None if dims is None else ir.Shape([d if isinstance(d, int) else d.text for d in dims])

        graph = subgraph(nodes, outputs, self.constant, declare)
        remove_unused([value for node in graph for value in node.outputs])
        piece = as_model(graph, self._model)
        if self._facts.opsets is not self._model.opset_imports:  # the nodes are a function's
            piece.opset_imports.update(self._facts.opsets)
        return piece

    def _dtype(self, value: ir.Value) -> ir.DataType | None:
        """None if it is no tensor, or if nobody knows."""
        if (dtype := self._facts[value].dtype) is not None:
            return dtype
        if value.type is not None:
            return value.dtype if isinstance(value.type, ir.TensorType) else None
        return self._runtime_dtypes.get(value.name) if value.graph is self._model.graph else None

    @functools.cached_property
    def _runtime_dtypes(self) -> dict[str | None, ir.DataType]:
        """Ask onnxruntime for the dtypes of the values, as it knows ops that ONNX does not."""
        proto = writer.without_weights(self._model)
        for value in defined(self._model.graph):
            if value.name and value.producer() and value.type is None and not value.is_graph_output():
                proto.graph.output.add().name = value.name
        try:
            outputs = session_from(proto.SerializeToString(), threads=1).get_outputs()
        except Exception:
            return {}
        tensors = ((each.name, re.fullmatch(r"tensor\((\w+)\)", each.type)) for each in outputs)
        return {name: ir.DataType[found[1].upper()] for name, found in tensors if found}
