"""Finding the nodes that cause a device's error. Each is judged by its effect on the model's outputs.

One run on the device shows every value. The reference then computes each node from the device's own inputs, and
the difference is the error that this node adds. Added to a clean run, that error shows its effect on the outputs.
"""

import bisect
import contextlib
import functools
import heapq
import itertools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from passwright.base.child_process import Failure
from passwright.base.progress import report_progress
from passwright.measuring.inputs.case import Case
from passwright.measuring.testbed import Testbed
from passwright.onnx.analysis.boundary import Cutter
from passwright.onnx.analysis.inference import facts_about
from passwright.onnx.graph.copying import copy_model
from passwright.onnx.graph.walk import is_standard, label, op_name, reads
from passwright.onnx.rewriting.editor import Editor
from passwright.verification.diagnosis import ErrorSource
from passwright.verification.executable import Executable, Values

_MOST_RUNS = 160
"""Enough to halve a few thousand nodes down to the worst dozen."""
_NEARBY = 3
"""The patterns that compilers fuse are seldom longer."""
_SHOWN = (ir.DataType.BOOL, ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64)


class Share(NamedTuple):
    """Some nodes, and the error that the outputs would have if only those erred."""

    error: float
    nodes: Sequence[ir.Node]

    def named(self) -> ErrorSource:
        return ErrorSource(op_name(self.nodes[0]), tuple(map(label, self.nodes)), self.error)


class _LocalError(NamedTuple):
    """A node's error: its result is `where(kept, exact, 0) + added`. `kept` is False where a float overflowed,
    and where an integer is wrong.
    """

    kept: np.ndarray
    added: np.ndarray


_NO_ERROR = _LocalError(np.ones((), bool), np.zeros((), np.float32))


class Attribution(contextlib.ExitStack):
    """Splits the error of one case among the nodes. It keeps a model loaded, so use it in a `with` block."""

    def __init__(self, wide: ir.Model, on_device: ir.Model, testbed: Testbed, case: Case, largest: float) -> None:
        """`wide` is the model in float32, and `on_device` is what the testbed runs. They share their names.

        A number above `largest` overflows on the device.
        """
        super().__init__()
        self._reference, self._on_device, self._testbed = testbed.original.rewritten(wide), on_device, testbed
        self._case, self._feed, self._judge, self._largest = case, case.feed, testbed.judge, largest
        self._nodes: list[ir.Node] = [op.node for op in self._reference.view.ops]
        self._values = {value.name: value for node in on_device.graph for value in node.outputs}
        self._facts = facts_about(on_device)

    def by_op_type(self) -> list[Share]:
        """The share of the error that each op type causes, worst first."""
        kinds: dict[str, list[ir.Node]] = {}
        for node in self._erring:
            kinds.setdefault(op_name(node), []).append(node)
        return sorted((Share(self._effect(nodes), nodes) for nodes in kinds.values()), key=lambda share: -share.error)

    def by_node(self, wanted: int) -> list[Share]:
        """The shares of the `wanted` worst nodes, and of the others in groups, worst first.

        They are found by halving the worst group again and again, which takes far fewer runs than there are nodes.
        """
        pending = [(-share.error, number, share) for number, share in enumerate(self.by_op_type())]
        alone: list[Share] = []
        runs = len(pending)
        while pending and len(alone) < wanted and runs < max(_MOST_RUNS, 8 * wanted):
            report_progress("ranking the nodes by their error", len(alone), wanted)
            share = heapq.heappop(pending)[-1]
            if len(share.nodes) == 1:
                alone.append(share)
                continue
            for half in (share.nodes[: len(share.nodes) // 2], share.nodes[len(share.nodes) // 2 :]):
                runs, part = runs + 1, Share(self._effect(half), half)
                heapq.heappush(pending, (-part.error, runs, part))
        return sorted([*alone, *(share for _, _, share in pending)], key=lambda share: -share.error)

    def wrong_in_context(self, error: float, acceptable: float) -> list[ir.Node]:
        """Find the node that a device gets wrong only when it compiles that together with the nodes before it.

        Returns that node and its neighbours, or nothing if the nodes' own errors explain the device's `error`.
        In a binary search, the device runs the first nodes of the model, and the reference runs the rest.
        """
        explained = self._effect(self._nodes)
        if explained >= error / 2 or error <= acceptable:
            return []
        threshold = min(max(3 * explained, acceptable), error / 2)

        def is_wrong(last: int) -> bool:
            report_progress("finding the first value that goes wrong")
            return self._error_up_to(last + 1) > threshold

        return with_those_before(self._nodes[bisect.bisect_left(range(len(self._nodes) - 1), True, key=is_wrong)])

    def _error(self, case: Case, actual: Values) -> float:
        """A wrong integer gets a finite error here, so that its causes can be ranked."""
        error = self._judge.error(case, actual)
        return error if math.isfinite(error) else self._judge.distance(case, actual)

    def _error_up_to(self, count: int) -> float:
        later = {value for node in self._nodes[count:] for value in reads(node)}
        live = [v for node in self._nodes[:count] for v in node.outputs if v in later or v.is_graph_output()]
        try:
            seen = self._seen_on_device(live)
        except Failure:
            return 0.0
        return self._error(self._clean, self._reference.values(self._feed, seen) | seen)

    def _seen_on_device(self, values: Collection[ir.Value]) -> Values:
        """What the device computes for these values, in one run. Only float32, integers and booleans are shown."""
        facts = self._reference.view.facts
        shown = [self._values[v.name] for v in values if v.name in self._values and facts[v].dtype in _SHOWN]
        if not shown:
            return {}
        model = Cutter(self._facts, folds_sizes=False).cut(list(self._on_device.graph), shown)
        with self._testbed.load(model) as loaded:
            outputs = loaded.executable(self._feed)
        dtypes = {value.name: facts[value].dtype for value in values}
        return {name: np.asarray(array, dtypes[name].numpy()) for name, array in outputs.items()}  # type: ignore[union-attr]

    @functools.cached_property
    def _local_errors(self) -> dict[str | None, _LocalError]:
        report_progress("finding the error that each node adds")
        seen = self._seen_on_device([value for node in self._nodes for value in node.outputs])
        computed, errors = self._reference.values(self._feed, seen), dict[str | None, _LocalError]()
        for name, got in seen.items():
            if isinstance(want := computed.get(name), np.ndarray) and want.shape == got.shape:
                if (error := self._local_error(want, got)) is not None:
                    errors[name] = error
        return errors

    def _local_error(self, want: np.ndarray, got: np.ndarray) -> _LocalError | None:
        is_replaced = got != want
        if want.dtype == np.float32:
            is_replaced &= np.isfinite(want) & (np.abs(want) > self._largest)
        want, got = want.astype(np.float32), got.astype(np.float32)
        with np.errstate(invalid="ignore"):
            added = np.where(is_replaced, got, np.where(np.isfinite(want), got - want, np.float32(0)))
        if is_replaced.any():
            return _LocalError(np.asarray(~is_replaced), added)
        return _LocalError(_NO_ERROR.kept, added) if added.any() else None

    @functools.cached_property
    def _erring(self) -> list[ir.Node]:
        return [node for node in self._nodes if any(value.name in self._local_errors for value in node.outputs)]

    @functools.cached_property
    def _clean(self) -> Case:
        with self._reference.load() as run:
            return self._case._replace(expected=run(self._feed))

    @functools.cached_property
    def _run_with_errors(self) -> Executable:
        """The model with two further inputs for each value that errs, through which its error comes in."""
        editor = Editor(model := copy_model(self._reference.model))
        for node, following in itertools.zip_longest(editor.nodes, editor.nodes[1:]):
            for value in [value for value in node.outputs if value.name in self._local_errors]:
                uses = value.uses()
                kept, added = (
                    ir.val(f"{value.name} ({part})", dtype)
                    for part, dtype in zip(_LocalError._fields, (ir.DataType.BOOL, ir.DataType.FLOAT))
                )
                editor.graph.inputs.extend([kept, added])
                real = editor.insert(following, "Cast", value, to=ir.DataType.FLOAT)
                wrong = editor.insert(following, "Add", editor.insert(following, "Where", kept, real, 0.0), added)
                wrong = editor.insert(following, "Cast", wrong, to=editor.facts.dtype(value))
                for user, position in uses:
                    editor.set_input(user, position, wrong)
                if value.is_graph_output():
                    editor.set_output(value, wrong)
        return self.enter_context(self._reference.original.rewritten(model).load())

    def _effect(self, nodes: Sequence[ir.Node]) -> float:
        chosen = {value.name for node in nodes for value in node.outputs}
        errors = {
            f"{name} ({part})": array
            for name, error in self._local_errors.items()
            for part, array in (error if name in chosen else _NO_ERROR)._asdict().items()
        }
        try:
            return self._error(self._clean, self._run_with_errors(self._feed | errors))
        except Failure:
            return math.inf  # the error changed a size or an index


def with_those_before(node: ir.Node) -> list[ir.Node]:
    """The node, and those up to a few steps before it, nearest first. A compiler may combine it with any of them."""
    found, front = [node], [node]
    for _ in range(_NEARBY):
        front = [maker for each in front for maker in each.predecessors() if not is_standard(maker, "Constant")]
        found += front
    return list(dict.fromkeys(found))
