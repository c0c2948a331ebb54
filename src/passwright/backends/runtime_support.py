"""Support that comes from asking a runtime about an ONNX model."""

from typing import Any, cast

import onnx_ir as ir

from passwright.backends import cache
from passwright.backends.piece import on_disk
from passwright.base.child_process import Failure
from passwright.onnx.analysis.boundary import Cutter
from passwright.onnx.analysis.view import OnnxOp, OnnxView
from passwright.onnx.graph.copying import copy_model
from passwright.onnx.graph.fingerprint import attribute_key
from passwright.onnx.graph.names import name_nodes
from passwright.onnx.graph.walk import is_quantised, reads, subgraphs
from passwright.onnx.io.writer import model_digest
from passwright.planning.support import Support, Verdict
from passwright.planning.view import GraphView, Op

_FEW = 24
"""Up to this many unknown kinds of node are asked about one by one, which spares writing out the weights."""


class RuntimeSupport(Support):
    """One question about the whole model clears most nodes. The rest are asked about alone.

    So a node is never refused for what stands before it, and nodes that a rewrite only proposes get an answer too.
    `answers` holds a reason or None for each kind of node, and outlives this object.
    """

    def __init__(self, backend: Any, view: GraphView, answers: dict[str, str | None]) -> None:
        self._backend, self._view, self._answers = backend, cast(OnnxView, view), answers
        self._surveyed = False

    def check(self, op: Op) -> Verdict:
        assert isinstance(op, OnnxOp)
        kind = _kind(op)
        if kind not in self._answers and not self._surveyed:
            self._surveyed = True
            # A quantised op is taken or refused with its neighbours, so only the whole model tells.
            if not self._backend.compiles_to_answer or is_quantised(self._view.model):
                self._survey()
        if kind not in self._answers:
            self._answers[kind] = self._refusal_alone(op, None)
        reason = self._answers[kind]
        return Verdict(reason is None, reason or f"{self._backend.name} takes {op.type}")

    def _survey(self) -> None:
        """Answer for every node of the model, as it is now."""
        view = OnnxView(copy_model(self._view.model))
        ops = [(_kind(op), op) for op in cast(list[OnnxOp], view.ops)]
        if self._answers and len({kind for kind, _ in ops} - self._answers.keys()) <= _FEW:
            return
        key = cache.key("answers", self._backend.cache_identity(), model_digest(view.model, with_weights=False))
        cached = self._backend.version is not None
        if (answers := cache.load(key) if cached else None) is None:
            answers = dict.fromkeys(kind for kind, _ in ops)
            answers |= {kind: self._refusal_alone(op, why) for kind, (op, why) in self._suspects(view, ops).items()}
            if cached:
                cache.store(key, answers)
        self._answers.update(answers)

    def _suspects(self, view: OnnxView, ops: list[tuple[str, OnnxOp]]) -> dict[str, tuple[OnnxOp, str | None]]:
        """One node of each kind that the runtime does not take within the whole model, with its reason."""
        try:
            refused = self._ask(view.model)
        except Failure:
            return {kind: (op, None) for kind, op in ops}
        return {kind: (op, refused[v.name]) for kind, op in ops for v in op.node.outputs if v.name in refused}

    def _refusal_alone(self, op: OnnxOp, otherwise: str | None) -> str | None:
        """`otherwise` is the answer for a node of which too little is known to make a model of it."""
        facts, outputs = op.facts, [value for value in op.node.outputs if value.name != ""]
        if any(facts[value].dtype is None or facts[value].dims is None for value in reads(op.node)):
            return otherwise
        model = Cutter(facts).cut([op.node], outputs)
        try:
            return next(iter(self._ask(model).values()), None)
        except Failure as failure:
            # A crash is left for the check of the partition, which writes a reproducer.
            return f"{self._backend.name} refuses it: {failure.detail}" if failure.kind == "refused" else None

    def _ask(self, model: ir.Model) -> dict[str | None, str]:
        name_nodes(model.graph)
        with on_disk(model) as piece:
            return dict(self._backend.call_in_child(type(self._backend).refusals, piece))


def _kind(op: OnnxOp) -> str:
    """Equal for nodes that a runtime is expected to treat alike."""
    node, facts = op.node, op.facts

    def operand(value: ir.Value | None) -> object:
        if value is None:
            return None
        dtype, dims, _ = facts[value]
        tensor = facts.tensor(value)
        steers = tensor is not None and tensor.dtype == ir.DataType.INT64 and tensor.size <= 8  # axes, pads, steps
        signs = sorted({int(each) < 0 for each in facts.array(value).flat}) if steers else tensor is not None
        return dtype, None if dims is None else [isinstance(dim, int) for dim in dims], signs

    plain = {name: key for name, key in attribute_key(node) if isinstance(key, str)}  # type: ignore[attr-defined]
    bodies = [inner.op_type for body in subgraphs(node) for inner in body.all_nodes()]
    return cache.digest(op.type, op.opset, plain, bodies, list(map(operand, node.inputs)), len(node.outputs))
