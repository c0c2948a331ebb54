"""An ExecuTorch partitioner as a support rule. It is asked about each op as it sees that, after its decompositions."""

import copy
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_arg

from passwright.backends.torch_export import exported_like
from passwright.base.errors import InputError, first_line, root_cause
from passwright.base.progress import report_progress
from passwright.base.wording import counted
from passwright.fx.analysis.view import FxOp
from passwright.fx.graph.nodes import call_key, layout, op_of, value_of
from passwright.planning.support import Support, Verdict
from passwright.planning.view import GraphView, Op

_NUMBER = "passwright_question"


class _Question(NamedTuple):
    """A call out of its graph. Its arguments refer to nodes, for each of which it holds a weight or a fake value."""

    target: Any
    arguments: Any
    weights: dict[Node, torch.Tensor]
    values: dict[Node, Any]


class ExecuTorchSupport(Support):
    """The model's own nodes are asked about where they stand. New ones are asked about by themselves, many at once."""

    answers_in_bulk = True

    def __init__(self, partitioner: Any) -> None:
        self._partitioner = partitioner
        self.name = type(partitioner).__name__.strip("_").removesuffix("Partitioner").lower() or "executorch"
        self._by_graph: dict[Hashable, dict[str, str]] = {}
        self._by_call: dict[Hashable, str | None] = {}
        self._queued: dict[Hashable, _Question] = {}
        self._in_place: dict[Node, str | None] = {}

    def for_model(self, view: GraphView) -> Support:
        from passwright.backends.runtimes.executorch_lowering import refusals

        if not isinstance(view.model, ExportedProgram):
            raise InputError(
                f"'{self.name}' is an ExecuTorch partitioner, which needs an ExportedProgram or a .pt2 file"
            )
        if (key := _graph_key(view.model)) not in self._by_graph:
            report_progress(f"asking {self.name} about the program")
            try:
                self._by_graph[key] = refusals(view.model, self._partitioner)
            except Exception as error:
                raise InputError(f"ExecuTorch can't lower the program: {first_line(root_cause(error))}") from error
        bound = copy.copy(self)
        bound._in_place = {op.node: self._by_graph[key].get(op.name) for op in view.ops}  # noqa: SLF001
        return bound

    def count_partitions(self, model: Any) -> float:
        from passwright.backends.runtimes.executorch_lowering import count_delegates

        return count_delegates(model, self._partitioner)

    def queue(self, op: Op) -> None:
        self._queue(op)

    def check(self, op: Op) -> Verdict:
        if op.node in self._in_place:
            reason = self._in_place[op.node]
        else:
            if (key := self._queue(op)) not in self._by_call:
                report_progress(f"asking {self.name} about {counted(len(self._queued), 'other op')}")
                self._ask(list(self._queued))
            reason = self._by_call[key]
        return Verdict(reason is None, reason or f"{op.type} is delegated")

    def _queue(self, op: Op) -> Hashable:
        assert isinstance(op, FxOp)
        node, sources = op.node, op.node.all_input_nodes
        weights = {each: held for each in sources if isinstance(held := op.state_behind(each), torch.Tensor)}
        values = {each: value_of(each) for each in sources if each not in weights}
        described = map_arg(
            (node.args, node.kwargs), lambda n: repr((n in weights, layout(value_of(n), strides=False)))
        )
        if (key := (node.target, repr(described))) not in self._by_call:
            self._queued[key] = _Question(op_of(node) or node.target, (node.args, node.kwargs), weights, values)
        return key

    def _ask(self, keys: Sequence[Hashable]) -> None:
        """In one program, which is halved until the calls that make ExecuTorch fail are alone."""
        from passwright.backends.runtimes.executorch_lowering import refusals

        questions = [self._queued[key] for key in keys]
        try:
            with torch.fx.traceback.preserve_node_meta():
                program = exported_like(
                    _SideBySide(questions), [[v for each in questions for v in each.values.values()]]
                )
            numbers = {node.name: node.meta.get("custom", {}).get(_NUMBER) for node in program.graph.nodes}
            refused = {numbers[name]: reason for name, reason in refusals(program, self._partitioner).items()}
        except Exception as error:
            if len(keys) > 1:
                self._ask(keys[: len(keys) // 2])
                self._ask(keys[len(keys) // 2 :])
                return
            refused = {0: f"ExecuTorch fails on it: {first_line(root_cause(error))}"}
        for number, key in enumerate(keys):
            self._by_call[key] = refused.get(number)
            del self._queued[key]


def _graph_key(program: ExportedProgram) -> Hashable:
    return tuple((node.name, call_key(node), layout(value_of(node))) for node in program.graph.nodes)


class _SideBySide(torch.nn.Module):
    """The calls of some questions, each with inputs of its own, and marked with its number."""

    def __init__(self, questions: Sequence[_Question]) -> None:
        super().__init__()
        self._questions = questions
        for number, question in enumerate(questions):
            for position, weight in enumerate(question.weights.values()):
                self.register_buffer(f"weight_{number}_{position}", weight.detach())

    def forward(self, inputs: Sequence[Any]) -> list[Any]:
        results, remaining = [], iter(inputs)
        for number, question in enumerate(self._questions):
            given = {node: next(remaining) for node in question.values}
            given |= {node: getattr(self, f"weight_{number}_{at}") for at, node in enumerate(question.weights)}
            args, kwargs = map_arg(question.arguments, given.__getitem__)
            with torch.fx.traceback.annotate({_NUMBER: number}):
                results.append(question.target(*args, **kwargs))
        return results
