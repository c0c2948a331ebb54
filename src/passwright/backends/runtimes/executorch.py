"""An ExecuTorch partitioner as a support rule. It is asked about each op as it sees that, after its decompositions."""

import copy
from collections.abc import Hashable, Sequence
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Node

from passwright.backends.asking.torch_questions import (
    Question,
    can_be_asked,
    question_about,
    side_by_side,
    signature_in_place,
    signature_of,
)
from passwright.base.errors import InputError, first_line, root_cause
from passwright.base.progress import report_progress
from passwright.base.wording import counted
from passwright.fx.analysis.view import FxOp
from passwright.fx.graph.bodies import all_bodies, is_region
from passwright.fx.graph.nodes import SYMBOLS, op_of, unpacks, value_of
from passwright.fx.graph.program import program_of
from passwright.planning.support import Support, Verdict
from passwright.planning.view import GraphView, Op


class ExecuTorchSupport(Support):
    """Asks a partitioner once about each kind of call: the model's own with their neighbours, new ones alone."""

    answers_in_bulk = True

    def __init__(self, partitioner: Any) -> None:
        self.partitioner = partitioner
        self.name = type(partitioner).__name__.strip("_").removesuffix("Partitioner").lower() or "executorch"
        self._refusals: dict[Hashable, str | None] = {}
        self._queued: dict[Hashable, Question] = {}
        self._in_place: dict[Node, Hashable] = {}
        self._program: Any = None

    def for_model(self, view: GraphView) -> Support:
        if not isinstance(view.model, ExportedProgram):
            raise InputError(
                f"'{self.name}' is an ExecuTorch partitioner, which needs an ExportedProgram or a .pt2 file"
            )
        bound = copy.copy(self)
        bound.bind(view.model)
        return bound

    def bind(self, model: ExportedProgram) -> None:
        """Answer for this model from now on, and queue a question about each new kind of call in it."""
        self._program, self._in_place, top = model, {}, program_of(model)
        for program in (each for each in (top, *all_bodies(top)) if not each.in_control_flow):
            calls = (node for node in program.graph.nodes if can_be_asked(node) and not unpacks(node))
            keys = {node: signature_in_place(node, program) for node in calls}
            self._in_place |= keys
            if first := {key: node for node, key in reversed(keys.items()) if not self._is_known(key)}:
                asked = {node: key for key, node in first.items()}
                self._queued.update(dict.fromkeys(first, question_about(asked, program.state_behind, in_place=True)))

    def count_partitions(self, model: Any) -> float:
        from passwright.backends.runtimes.executorch_lowering import count_delegates

        return count_delegates(model, self.partitioner)

    def fails_on(self, op: Op) -> bool:
        """Whether lowering would fail: the op is kept whole in control flow, where few partitioners look."""
        assert isinstance(op, FxOp)
        return op.program.in_control_flow and op_of(op.node) in self.partitioner.ops_to_not_decompose(self._program)[0]

    def queue(self, op: Op) -> None:
        self._queue(op)

    def check(self, op: Op) -> Verdict:
        assert isinstance(op, FxOp)
        if op.program.in_control_flow or not can_be_asked(op.node):
            is_inlined = is_region(op.node) and not op.program.in_control_flow
            return Verdict(is_inlined, "its ops decide" if is_inlined else "control flow is left to ExecuTorch")
        if isinstance(value_of(op.node), SYMBOLS):
            return Verdict(False, "sizes are computed outside the delegates")
        if (key := self._in_place.get(op.node) or self._queue(op)) not in self._refusals:
            report_progress(f"asking {self.name} about {counted(len(self._queued), 'kind')} of op")
            self._ask(list({id(each): each for each in self._queued.values()}.values()))
            self._queued.clear()
        reason = self._refusals[key]
        return Verdict(reason is None, reason or f"{op.type} is delegated")

    def _is_known(self, key: Hashable) -> bool:
        return key in self._refusals or key in self._queued

    def _queue(self, op: Op) -> Hashable:
        assert isinstance(op, FxOp)
        key = signature_of(op.node, op.program)
        if not self._is_known(key) and can_be_asked(op.node) and not op.program.in_control_flow:
            self._queued[key] = question_about({op.node: key}, op.program.state_behind, in_place=False)
        return key

    def _ask(self, questions: Sequence[Question]) -> None:
        """Ask the questions in one program, and halve it until the calls that make ExecuTorch fail are alone."""
        from passwright.backends.runtimes.executorch_lowering import refusals

        try:
            program, keys = side_by_side(questions, self._program.range_constraints)
            refused = refusals(program, self.partitioner)
        except Exception as error:
            if len(questions) == 1 and len(questions[0].asked) > 1:
                questions = questions[0].one_by_one()
            if len(questions) > 1:
                self._ask(questions[: len(questions) // 2])
                self._ask(questions[len(questions) // 2 :])
            else:
                reason = f"ExecuTorch fails on it: {first_line(root_cause(error))}"
                self._refusals.update(dict.fromkeys(questions[0].asked.values(), reason))
        else:
            self._refusals.update({key: refused.get(name) for name, key in keys.items()})
