"""Cutting nodes out of an ONNX model, as a model of their own."""

from __future__ import annotations

import contextlib
import functools
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from passwright.backends import cache
from passwright.backends.base import Piece
from passwright.onnx import weights, writer
from passwright.onnx.cleanup import DeadCode
from passwright.onnx.copying import Copier, model_like
from passwright.onnx.facts import Facts
from passwright.onnx.graphs import defined, inner_nodes, outer_reads
from passwright.onnx.harness import _CROSS_AS_ARRAYS
from passwright.onnx.runtime import session_from

_FIRST_IR_WITH_CONSTANT_WEIGHTS = 4


class Cutter:
    """Weights and constants go with each piece that reads them. All else is an input."""

    def __init__(self, facts: Facts) -> None:
        self._facts, self._model = facts, facts.model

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
        """Sizes that are known count too: many runtimes need an op's axes or target shape to be constant."""
        if (tensor := self._facts.tensor(value)) is not None:
            return tensor
        dtype, dims, elements = self._facts[value]
        if dtype is None or elements is None or not all(isinstance(each, int) for each in (*elements, *(dims or ()))):
            return None
        return weights.from_array(np.array(elements, dtype.numpy()).reshape(dims))  # type: ignore[arg-type]

    def can_cross(self, value: ir.Value) -> bool:
        """Whether it can go from one piece to another as a NumPy array."""
        return self._dtype(value) in _CROSS_AS_ARRAYS or self.constant(value) is not None

    def cut(
        self, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value], seen: Mapping[str, Any] | None = None
    ) -> ir.Model:
        """`seen` holds inputs from a run, which tell the ranks that inference does not."""
        copier, inputs, initializers = Copier(), [], []
        inside = set(nodes)
        passed_on = [value for value in outputs if value.producer() not in inside]
        for value in dict.fromkeys([*outer_reads(nodes), *passed_on]):
            new = copier.value(value, weight=value.is_initializer())
            new.name = new.name or f"operand {len(copier.values)}"  # what a rewrite proposes has no name yet
            if (tensor := self.constant(value)) is None:
                inputs.append(self._declared(new, value, (seen or {}).get(value.name or "")))
            elif not value.is_initializer():
                new.const_value = weights.private(tensor)
                self._declared(new, value)
            if new.const_value is not None:
                initializers.append(new)
        copies = copier.nodes(nodes)
        results = [self._declared(new, old) for new, old in zip(copier.mapped(outputs), outputs)]
        graph = Copier.graph_like(self._model.graph, inputs, results, copies, initializers)
        graph.name = graph.name or "piece"
        graph.opset_imports.update(self._facts.opsets)
        piece = model_like(self._model, graph)
        piece.ir_version = max(piece.ir_version, _FIRST_IR_WITH_CONSTANT_WEIGHTS)
        piece.meta.clear()
        DeadCode().run(piece)
        return piece

    def _declared(self, new: ir.Value, old: ir.Value, seen: object = None) -> ir.Value:
        if (dtype := self._dtype(old)) is not None:
            new.type, dims = ir.TensorType(dtype), self._facts[old].dims
            if dims is None and isinstance(seen, np.ndarray):
                new.shape = ir.Shape([None] * seen.ndim)
            elif not (old.is_graph_input() and old.graph is self._model.graph):  # annotations may be stale
                new.shape = None if dims is None else ir.Shape([d if isinstance(d, int) else d.text for d in dims])
        return new

    def _dtype(self, value: ir.Value) -> ir.DataType | None:
        """None if it is no tensor, or if nobody knows."""
        if (dtype := self._facts[value].dtype) is not None:
            return dtype
        if value.type is not None:
            return value.dtype if isinstance(value.type, ir.TensorType) else None
        return self._runtime_dtypes.get(value.name) if value.graph is self._model.graph else None

    @functools.cached_property
    def _runtime_dtypes(self) -> dict[str | None, ir.DataType]:
        """onnxruntime knows ops that ONNX does not."""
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


@contextlib.contextmanager
def on_disk(model: ir.Model, threads: int | None = None) -> Iterator[Piece]:
    with tempfile.TemporaryDirectory(prefix="passwright-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "piece.onnx")
        writer.write(model, path)
        yield Piece(path, names(model.graph.inputs), names(model.graph.outputs), threads)


def names(values: Sequence[ir.Value]) -> tuple[str, ...]:
    return tuple(value.name or "" for value in values)


def model_digest(model: ir.Model, *, with_weights: bool) -> str:
    """Equal for equal models, across processes."""
    large = writer.large_weights(model)
    skeleton = writer.skeleton(model, "", dict.fromkeys(large, 0)).SerializeToString(deterministic=True)
    return cache.digest(weights._digest(iter([skeleton])), [weights.content(t) for t in large.values() if with_weights])
