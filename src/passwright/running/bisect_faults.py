"""Trying a partition against the reference, and narrowing a failure down to the nodes that cause it."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from passwright.backends import trials
from passwright.backends.base import Backend
from passwright.backends.handover import Handover
from passwright.backends.piece import on_disk
from passwright.base.child_process import Failure
from passwright.base.errors import InputError
from passwright.onnx.frontend.harness import OnnxHarness
from passwright.verification.executable import Values
from passwright.verification.harness import Members
from passwright.verification.inputs.feeds import Feeds
from passwright.verification.tolerance import Difference, Tolerance
from passwright.verification.verifier import Verifier

Groups = Sequence[Members]
"""Groups of nodes that can't be parted, in an order in which they can run."""


class FailingNodes(NamedTuple):
    culprits: Members
    window: Members
    """A small run of nodes that shows the failure. It ends with the culprits."""
    failure: Failure


class _Mismatch(Failure):
    def __init__(self, found: Sequence[Sequence[Difference]]) -> None:
        super().__init__("miscomputed", str(next(itertools.chain(*found))))
        self.found = found


class FaultFinder:
    """Walks a model in running order. Each group is given the reference's values, so no error builds up."""

    def __init__(self, handover: Handover, feeds: Sequence[Values], threads: int | None) -> None:
        self._handover, self._threads = handover, threads
        self._known = [dict(feed) for feed in feeds]
        self.unchecked: list[int] = []
        """Nodes that only a backend can run."""

    def advance(self, members: Members) -> list[Values] | None:
        """Run a group on the reference, and keep its outputs for those that follow."""
        harness = self._handover.harness
        if not (names := harness.edges(members)[1]):
            return [{} for _ in self._known]
        if (run := harness.load_group(members)) is None:
            return None
        try:
            with harness.isolation():
                expected = [dict(zip(names, run(feed))) for feed in self.feeds(members)]
        except Exception as error:
            raise self._handover.harness.refusal(error) from error.__cause__
        for known, outputs in zip(self._known, expected):
            known.update(outputs)
        return expected

    def feeds(self, members: Members) -> list[Values]:
        inputs = self._handover.harness.edges(members)[0]
        return [{name: known[name] for name in inputs} for known in self._known]

    def find(self, units: Groups, runtime: Backend, tolerance: Tolerance) -> list[FailingNodes]:
        """The culprits in a partition; none if it can be trusted."""

        attempts = itertools.count()

        def narrow(units: Groups, failure: Failure) -> list[FailingNodes]:
            members = _flat(units)
            if next(attempts) * 2 > self._handover.most_trials:
                is_rounding = self._is_rounding(members, failure, tolerance)
                return [] if is_rounding else [FailingNodes(members, members, failure)]
            found: list[FailingNodes] = []
            for half in _halves(units):
                # A cut can bring a failure of its own, as when a rank is no longer known. That is of another kind.
                if (inner := attempt(half)) is not None and inner.kind == failure.kind:
                    found += narrow(half, inner)
            if found or self._is_rounding(members, failure, tolerance):
                return found
            return [smallest(units, failure)]

        def smallest(units: Groups, failure: Failure) -> FailingNodes:
            """Bisect for the shortest run of groups that fails, where neither half fails alone."""
            failures = {(0, len(units)): failure}

            def fails(start: int, end: int) -> bool:
                self.advance(_flat(units[:start]))
                if (inner := attempt(units[start:end])) is not None and inner.kind == failure.kind:
                    failures[start, end] = inner
                return (start, end) in failures

            end = bisect.bisect(range(len(units)), False, lo=1, key=lambda end: fails(0, end))
            start = bisect.bisect(range(end), False, lo=1, key=lambda start: not fails(start, end)) - 1
            return FailingNodes(units[end - 1], _flat(units[start:end]), failures[start, end])

        def attempt(units: Groups) -> Failure | None:
            try:
                self._try(units, runtime, tolerance)
            except Failure as failure:
                return failure
            return None

        failure = attempt(units)
        return [] if failure is None else narrow(units, failure)

    def _try(self, units: Groups, runtime: Backend, tolerance: Tolerance) -> None:
        members, handover = _flat(units), self._handover
        expected = self.advance(members)
        if expected is None and len(units) > 1:
            for half in _halves(units):  # check all that can be, and learn the values in between
                self._try(half, runtime, tolerance)
            expected = [{name: known[name] for name in handover.harness.edges(members)[1]} for known in self._known]
        if expected is None:
            self._take_on_trust(members, runtime)
        elif expected[0]:
            found = handover.compare(members, runtime, self.feeds(members), expected, tolerance, self._threads)
            if any(found):
                raise _Mismatch(found)

    def _take_on_trust(self, members: Members, runtime: Backend) -> None:
        feeds, op = self.feeds(members), self._handover.view.ops[members[0]]
        with on_disk(self._handover.piece(members, feeds[0]), self._threads) as piece:
            paths = [piece.path.with_name(f"{number}.npz") for number in range(len(feeds))]
            try:
                runtime.call_in_child(trials.record, piece, feeds, paths)
            except Failure as failure:
                is_fallback = runtime.name == "onnxruntime"
                who = "onnxruntime can't" if is_fallback else f"neither {runtime.name} nor the fallback can"
                raise InputError(f"{who} run the {op.type} node '{op.name}': {failure.detail}") from None
            for known, path in zip(self._known, paths):
                known.update(np.load(path))
        self.unchecked += members

    def _is_rounding(self, members: Members, failure: Failure, tolerance: Tolerance) -> bool:
        """Whether the reference itself moves about as far when its inputs and weights are rounded otherwise."""
        if not isinstance(failure, _Mismatch) or tolerance != Tolerance():
            return False
        feeds = self.feeds(members)
        try:
            piece = self._handover.piece(members, feeds[0])
        except Failure:  # a backend that takes PyTorch's own nodes may have ones that ONNX can't say
            return False
        verifier = Verifier(OnnxHarness(piece), Feeds(list(map(self._handover.arrays, feeds)), "derived"))
        return len(verifier.samples.ordinary) == len(feeds) and all(
            verifier.within_noise(found, number) for number, found in enumerate(failure.found) if found
        )


def _halves(units: Groups) -> list[Groups]:
    return [units[: len(units) // 2], units[len(units) // 2 :]] if len(units) > 1 else []


def _flat(units: Groups) -> list[int]:
    return sorted(itertools.chain(*units))
