"""Support that comes from asking a runtime about an ONNX model."""

from typing import Any, cast

from passwright.backends import cache
from passwright.backends.asking.questions import ask, can_be_asked, refusals
from passwright.backends.asking.signatures import kind_of
from passwright.base.child_process import Failure
from passwright.onnx.analysis.view import OnnxOp, OnnxView
from passwright.onnx.graph.copying import copy_model
from passwright.onnx.graph.quantisation import has_grids
from passwright.onnx.graph.walk import reads
from passwright.onnx.io.writer import model_digest
from passwright.planning.support import Support, Verdict
from passwright.planning.view import GraphView, Op

_FEW = 24
"""Up to this many unknown kinds of node are asked about by themselves, which spares writing out the weights."""

_Answers = dict[str, str | None]
"""For each kind of node, why the runtime refuses it, or None."""


class RuntimeSupport(Support):
    """The runtime is asked about one node of each kind by itself, so none is refused for what stands before it.

    Nodes that a rewrite only proposes get an answer too. `answers` outlives this object.
    """

    def __init__(self, backend: Any, view: GraphView, answers: _Answers) -> None:
        self._backend, self._view, self._answers = backend, cast(OnnxView, view), answers
        self._surveyed = False

    def check(self, op: Op) -> Verdict:
        assert isinstance(op, OnnxOp)
        kind = self._kind(op)
        if kind not in self._answers and not self._surveyed:
            self._surveyed = True
            self._survey()
        if kind not in self._answers:
            self._answers |= self._asked({kind: op})
        if (reason := self._answers.get(kind)) is None:
            return Verdict(True, f"{self._backend.name} takes {op.type}")
        return Verdict(False, self._backend.why_refused(op) or reason)

    def goes_by_signature(self) -> bool:
        return True

    def _kind(self, op: OnnxOp) -> str:
        return kind_of(op, is_fussy=self._backend.toolchain is not None)

    def _asked(self, ops: dict[str, OnnxOp]) -> _Answers:
        known = {kind: op for kind, op in ops.items() if can_be_asked(op) and not self._is_folded(op)}
        return dict.fromkeys(ops) | dict(zip(known, ask(self._backend, list(known.values()))))

    def _is_folded(self, op: OnnxOp) -> bool:
        """Whether it only dequantises a weight, which a compiler that fuses takes as a part of the layer."""
        is_weight = op.type == "DequantizeLinear" and op.facts.tensor(op.node.inputs[0]) is not None
        return is_weight and self._backend.toolchain is not None and self._backend.toolchain.fuses_patterns

    def _survey(self) -> None:
        """Answer for every node of the model, as it is now."""
        view = OnnxView(copy_model(self._view.model))
        ops = [(self._kind(op), op) for op in cast(list[OnnxOp], view.ops) if self._backend.check(op)]
        ops.sort(key=lambda pair: -sum(map(view.nbytes, reads(pair[1].node))))  # the smallest of each kind is kept
        unknown = {kind: op for kind, op in ops if kind not in self._answers}
        # A quantised op is taken or refused with its neighbours, so only the whole model tells.
        toolchain = self._backend.toolchain
        if toolchain is not None and not toolchain.fuses_patterns and not has_grids(view.model):
            self._answers |= self._asked(unknown)
        elif not self._answers or len(unknown) > _FEW:
            self._answers |= self._cleared_in_whole(view, ops)

    def _cleared_in_whole(self, view: OnnxView, ops: list[tuple[str, OnnxOp]]) -> _Answers:
        """One question about the whole model clears most nodes. The rest are asked about by themselves."""
        key = cache.key("answers", self._backend.cache_identity(), model_digest(view.model, with_weights=False))
        is_cached = self._backend.version is not None
        if is_cached and (stored := cache.load(key)) is not None:
            return dict(stored)
        answers: _Answers = dict.fromkeys(kind for kind, _ in ops)
        try:
            refused = refusals(self._backend, view.model)
        except Failure:
            answers |= self._asked(dict(ops))
        else:
            suspects = [(kind, op, refused[v.name]) for kind, op in ops for v in op.node.outputs if v.name in refused]
            answers |= {kind: reason for kind, _, reason in suspects}
            answers |= self._asked({kind: op for kind, op, _ in suspects if can_be_asked(op)})
        if is_cached:
            cache.store(key, answers)
        return answers
