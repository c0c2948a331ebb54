"""Other forms for the nodes that a device gets wrong, fails on, or leaves to the CPU although it takes them alone."""

import bisect
import contextlib
import functools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from passwright.base.child_process import Failure
from passwright.base.errors import InputError
from passwright.base.progress import OutOfTime, report_progress
from passwright.fitting.fitter import Candidate, Fitter
from passwright.fitting.moves.base import Goal, Move, Moves
from passwright.measuring.attribution import Share, with_those_before
from passwright.onnx.analysis.boundary import Cutter
from passwright.onnx.analysis.inference import facts_about
from passwright.onnx.analysis.view import OnnxView
from passwright.onnx.graph.fingerprint import attribute_key
from passwright.onnx.graph.operators import selected_inputs
from passwright.onnx.graph.walk import label, op_name
from passwright.onnx.lowering.forms import forms_offered
from passwright.onnx.precision.choices import Form
from passwright.onnx.precision.integers.observers import Spread

_GAIN = 0.85
"""Another form is worth its further nodes only if it leaves less than this share of the error."""
_MOST_FORMS = 12
"""Each is a compilation and a measurement of the whole model."""
_MOST_KEPT_OFF = 8
"""So many nodes that fail in every form may go to the CPU. Finding each takes a bisection."""
_WORTH_A_FORM = 0.4
"""Errors add up as squares, so mending an op type with less than this share of the worst one's gains little."""
_AIM_BELOW = 0.95
"""The share of the budget that a form on only some of the nodes is meant to leave."""
_SMALL_ON_A_GRID = 1 / 4
_MOST_FROM_COARSE_OPS = 0.5
"""A coarse kernel errs by a few percent, which a deep model may amplify. A larger error has another cause."""


class _Mending(NamedTuple):
    """A form that lowered the error."""

    form: Form
    nodes: Sequence[str]
    """The names of those that it rewrote, in the graph's order."""
    error_before: float


class OtherForms(Moves):
    """Tries each lowering of the op types that are suspected, and keeps one that helps."""

    def __init__(self, fitter: Fitter, goal: Goal) -> None:
        super().__init__(fitter, goal)
        self._lowerings = forms_offered(fitter.runner.lowerings)
        self._tried: set[Form] = set()
        self._left = _MOST_FORMS
        self._failed: set[str | None] = set()
        """The first outputs of the nodes that the device was found to fail on."""
        self._latest: _Mending | None = None

    def after(self, current: Candidate) -> Iterator[Move]:
        if not (self.testbed.is_real and current.recipe.traits.lowers) or current.picked:
            return
        if current.measured.failure is not None:
            yield from self._against_failure(current)
            return
        if not self._left:
            return
        yield from self._against_refusals(current)
        if current.recipe.is_fixed_point and current.measured.estimate > _GAIN * current.error:
            # The grids explain the error. Another form would only have more of them, unless it frees one that is fixed.
            suspects: Iterable[Sequence[ir.Node]] = self._on_fixed_grids(current)
        else:
            suspects = (_of_type(op_type, current) for op_type in self._suspected_op_types(current))
        if not self.goal.is_proven_by(current):
            yield from self._against_error(current, suspects)
        elif self.fitter.minimizes == "time":
            yield from self._on_fewer_nodes(current)

    def _against_failure(self, current: Candidate) -> Iterator[Move]:
        """A model may have several nodes that fail, so getting past one of them is progress."""
        if self.testbed.toolchain is None or (culprit := self._first_to_fail(current)) is None:
            return

        def is_progress(other: Candidate) -> bool:
            if other.measured.failure is None:
                return True
            following = self._first_to_fail(other)
            is_new = following is not None and following.outputs[0].name not in self._failed
            return is_new and following is not None and following.name in present

        present = {node.name for node in current.prepared.model.graph}
        self._failed.add(culprit.outputs[0].name)
        for node in with_those_before(culprit):
            alike = [each for each in _of_type(op_name(node), current) if attribute_key(each) == attribute_key(node)]
            for nodes in (alike, _of_type(op_name(node), current)):
                for other in self._reformed(current, nodes):
                    yield Move(other, is_progress)
        kept = current.recipe.choices.in_float32
        if culprit.name not in kept and len(kept) < _MOST_KEPT_OFF:
            report_progress(f"trying '{label(culprit)}' on the CPU")
            yield Move(self.fitter.converted(current, in_float32=kept | {str(culprit.name)}), lambda _: True)

    def _against_refusals(self, current: Candidate) -> Iterator[Move]:
        def is_progress(other: Candidate) -> bool:
            is_as_right = other.error <= max(self.goal.max_error, current.error / _GAIN)
            return is_as_right and other.footprint[:2] < current.footprint[:2]

        if not (left := current.footprint.on_cpu - current.recipe.off_device):
            return
        view = OnnxView(current.prepared.model)
        device = self.testbed.devices[0].for_model(view)
        # Those that it refuses alone were lowered already, if they could be.
        refused = [op for op in view.ops if op.name in left and device.check(op)]
        for op_type in dict.fromkeys(op.type for op in refused):
            for other in self._reformed(current, [op.node for op in refused if op.type == op_type]):
                yield Move(other, is_progress)

    def _against_error(self, current: Candidate, suspects: Iterable[Sequence[ir.Node]]) -> Iterator[Move]:
        """For each group of suspects, take the first form that proves the budget, or else the one that ranks best.

        There is no way back from a form, as the nodes that its rivals would rewrite are gone.
        """
        for nodes in suspects:
            helping = []
            with self._untried_if_cut_short():
                others: Iterable[Candidate] = self._reformed(current, nodes)
                if self.fitter.minimizes == "time":
                    others = sorted(map(self.fitter.timed, others), key=lambda other: other.seconds)
                for other in map(self.fitter.measured, others):
                    if other.error < _GAIN * current.error and other.footprint.is_no_worse_than(current.footprint):
                        helping.append(other)
                        if self.goal.is_proven_by(other):
                            break
                        yield Move(other, lambda _: False)  # the climb keeps it, in case the time runs out
            if helping:
                best = min(helping, key=self.goal.rank)
                self._latest = _Mending(best.recipe.choices.forms[-1], [str(n.name) for n in nodes], current.error)
                yield Move(best, lambda _: True)

    @contextlib.contextmanager
    def _untried_if_cut_short(self) -> Iterator[None]:
        """A search that runs out of time may be given more."""
        before = set(self._tried), self._left
        try:
            yield
        except OutOfTime:
            self._tried, self._left = before
            raise

    def _on_fewer_nodes(self, current: Candidate) -> Iterator[Move]:
        """Try the latest form on only as many of its nodes as the budget needs, if their errors add up as squares.

        Those are the first ones, whose errors the rest of the model amplifies.
        """
        latest, self._latest = self._latest, None
        if latest is None or not current.error < latest.error_before < math.inf:
            return
        excess = latest.error_before**2 - (_AIM_BELOW * self.goal.aim_for(current)) ** 2
        count = max(math.ceil(len(latest.nodes) * excess / (latest.error_before**2 - current.error**2)), 1)
        if count > len(latest.nodes) / 2:  # the saving would not be worth a measurement
            return
        report_progress(f"trying '{latest.form.lowering}' on only {count} of the nodes")
        fewer = Form(latest.form.op, latest.form.lowering, frozenset(latest.nodes[:count]))
        forms = tuple(fewer if each == latest.form else each for each in current.recipe.choices.forms)
        yield Move(
            self.fitter.applied(current.recipe.choices.but(forms=forms)),
            lambda other: self.goal.rank(other) < self.goal.rank(current),
        )

    def _suspected_op_types(self, current: Candidate) -> Iterator[str]:
        if current.measured.estimate <= _GAIN * current.error < _GAIN * _MOST_FROM_COARSE_OPS:
            yield from (op_type for device in self.testbed.devices for op_type in device.chip.coarse_ops)
        # Finding the others takes an emulator many runs, which a mere margin is not worth.
        if not (self.goal.is_met_by(current) and self.testbed.source == "emulator"):
            yield from self._erring_op_types(current)

    def _on_fixed_grids(self, current: Candidate) -> Iterator[list[ir.Node]]:
        """By op type, the nodes whose results are far smaller than the grid that their kernel gives them."""
        seen = current.recipe.scaled_statistics.get(Spread(), {})
        for scheme in filter(None, (device.chip.integers for device in self.testbed.devices)):
            for op_type, (_, top) in scheme.fixed_ranges.items():
                extents = {node: seen.get(str(node.outputs[0].name)) for node in _of_type(op_type, current)}
                yield [node for node, each in extents.items() if each and each.extent.peak < _SMALL_ON_A_GRID * top]

    def _reformed(self, current: Candidate, nodes: Sequence[ir.Node]) -> Iterator[Candidate]:
        """The candidate with these nodes, which are of one op type, in each form that was not yet tried."""
        before = functools.cache(lambda: _ops(self.fitter.rewritten(current.recipe)))
        if not nodes:
            return
        for rule in self._lowerings:
            form = Form(op_name(nodes[0]), rule.name, frozenset(str(node.name) for node in nodes))
            forms = current.recipe.choices.forms
            is_used = any((f.op, f.lowering) == (form.op, form.lowering) and f.nodes >= form.nodes for f in forms)
            if form.op not in rule.roots or form in self._tried or is_used or not self._left:
                continue
            self._tried.add(form)
            report_progress(f"trying '{rule.name}' on {form.op}")
            other = self.fitter.rewritten(current.recipe.choosing(forms=(*forms, form), in_float32=frozenset()))
            if _ops(other) != before():
                self._left -= 1
                try:
                    scaled = self.fitter.scaled(other)
                except InputError as error:  # the model itself was observed, so the form is to blame
                    self.notes.append(f"'{rule.name}' was of no use for {form.op}, as {error}")
                    continue
                yield self.fitter.converted(scaled)

    def _erring_op_types(self, current: Candidate) -> list[str]:
        with self.fitter.attribution(current) as attribution:
            if nodes := attribution.wrong_in_context(current.error, self.goal.aim_for(current)):
                self.causes = [Share(current.error, nodes[:1]).named()]
            else:
                shares = attribution.by_op_type()
                least = _WORTH_A_FORM * min([current.error, *(share.error for share in shares[:1])])
                for node in (share.nodes[0] for share in shares if share.error >= least):
                    # An op that only moves elements has nothing to round, so it was compiled wrongly.
                    nodes += with_those_before(node) if selected_inputs(node) else [node]
        return list(dict.fromkeys(map(op_name, nodes)))

    def _first_to_fail(self, current: Candidate) -> ir.Node | None:
        """Find the first node that makes the device fail, by bisecting over prefixes of the model.

        If the compiler's message names one, that is taken.
        """
        view, converted = OnnxView(current.prepared.model), current.result.model
        nodes: list[ir.Node] = [op.node for op in view.ops]
        values = {value.name: value for node in converted.graph for value in node.outputs}
        if named := [
            node
            for node in nodes
            if re.search(f"'{re.escape(str(node.name))}(_token_\\d+)?'", str(current.measured.failure))
        ]:
            return named[0]
        cutter, feed = Cutter(facts_about(converted), folds_sizes=False), self.testbed.cases[0].feed

        def fails(last: int) -> bool:
            report_progress(f"finding the node that {self.testbed.name} fails on")
            live = [values[v.name] for v in Cutter(view.facts).outputs(nodes[: last + 1]) if v.name in values]
            try:
                with self.testbed.load(cutter.cut(list(converted.graph), live)) as (run, _):
                    run(feed)
            except Failure:
                return bool(live)
            return False

        first = bisect.bisect_left(range(len(nodes)), True, key=fails)
        return nodes[first] if first < len(nodes) else None


def _of_type(op_type: str, candidate: Candidate) -> list[ir.Node]:
    return [node for node in candidate.prepared.model.graph if op_name(node) == op_type]


def _ops(candidate: Candidate) -> list[tuple[str, str]]:
    return [(op_name(node), str(node.outputs[0].shape)) for node in candidate.prepared.model.graph]
