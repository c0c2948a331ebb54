"""Judging models against one original: equal, different or inconclusive."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from passwright.base.child_process import Failure
from passwright.base.errors import InputError, first_line
from passwright.base.progress import report_progress, with_progress
from passwright.base.spool import Spool
from passwright.base.wording import counted, listed
from passwright.passes.dialect import Dialect
from passwright.verification.baseline import Baseline
from passwright.verification.executable import Values
from passwright.verification.harness import Harness
from passwright.verification.inputs.feeds import GENERATED, Feeds
from passwright.verification.tolerance import (
    DEFAULT_RTOL,
    Difference,
    Tolerance,
    differences,
    largest_error,
    nudged,
)
from passwright.verification.verdict import Verification

_NUDGES = (8, 64)
"""In units in the last place: about what a short and a long sum lose when they are reordered."""
_COMPARED_IN_FULL = 2
_FILL = 0x5A
_LARGEST_SETTING = 8
"""A constant this small may be a setting, such as a Resize's scales, which decides a shape."""
_SLACK = 8
"""How many times further than the nudged original a model may land, and still owe it to rounding."""


def tolerance_for(harness: Harness, given: Tolerance | None) -> Tolerance:
    """Unless the user has set it, that of the narrowest float that the model computes in."""
    given = given or Tolerance()
    if given.rtol is None and (narrowest := harness.narrowest_float()):
        return Tolerance(DEFAULT_RTOL[narrowest], given.atol)
    return given


class Verifier:
    """Runs the original once, then judges any number of candidates against it."""

    def __init__(
        self,
        harness: Harness,
        feeds: Feeds = GENERATED,
        shapes: Mapping[str, Sequence[int]] | None = None,
        tolerance: Tolerance | None = None,
        timeout: float | None = None,
        *,
        thorough: bool = False,
        vary: Callable[[Values], Values] | None = None,
    ) -> None:
        if timeout is not None and not timeout > 0:
            raise InputError(f"the timeout must be a positive number of seconds, not {timeout}")
        harness.timeout = timeout
        self.harness, self.tolerance = harness, tolerance_for(harness, tolerance)
        self.baseline = Baseline(harness, feeds, shapes or {}, thorough=thorough, vary=vary)
        self.samples = self.baseline.samples
        self._accepted = Spool[Values]()
        """The outputs of the last model that was not found to differ."""
        self._unrepeatable: dict[int, Difference] | None = None
        self._noise: dict[int, list[dict[str, float]]] = {}
        self._kept_values: tuple[int, Values] | None = None

    def copy_of_original(self, dialect: Dialect) -> Any:
        """A copy for passes to change, marked with what running the original showed about its dimensions."""
        return dialect.with_unequal_dimensions(dialect.clone(self.harness.model), self.baseline.unequal_dimensions)

    def judge(self, model: Any, files: Sequence[Path] = ()) -> Verification:
        """Compare a model with the original. With `files`, those are what is run."""
        candidate, baseline = self.harness.rewritten(model, files), self.baseline
        if isinstance(outputs := self._outputs(candidate), Verification):
            return outputs
        error_seen, amplified, explained = 0.0, None, list[float]()
        for number, ((_, expected), actual) in enumerate(zip(self.samples, outputs)):
            found = list(differences(expected, actual, self.tolerance))
            if found and not self._is_rounding(found, number, candidate, explained):
                if number not in self._self_differences():
                    size = max(error_seen, largest_error(expected, actual))
                    return Verification(
                        "different",
                        f"the output {found[0]}{self._on(number)}",
                        largest_difference=size,
                        feed_number=number,
                    )
                if not self.samples.is_edge(number):
                    return Verification(
                        "inconclusive",
                        f"the original disagrees with itself: the output {self._self_differences()[number]}",
                    )
                continue
            error_seen = max(error_seen, largest_error(expected, actual))
            amplified = amplified or next(iter(found), None)
        self._accepted = outputs
        if baseline.doubt:
            return Verification("inconclusive", baseline.doubt)
        reason = f"on {counted(len(self.samples), 'set')} of inputs, with a largest error of {error_seen:.2g}"
        if amplified:
            reason = (
                f"on {counted(len(self.samples), 'set')} of inputs, up to rounding, which this model amplifies: "
                f"'{amplified.name}' moves by up to {error_seen:.2g}"
            )
        return Verification("equal", reason, amplified is not None, error_seen, untested=tuple(baseline.untested))

    def at_edges_of(self, model: Any) -> tuple[Self, Verification] | None:
        """A model may have thresholds that the original lacks. If the two differ there, give that verdict."""
        other = type(self.harness)(model)
        known = {(each.value, each.number) for each in self.harness.thresholds()}
        if all((each.value, each.number) in known for each in other.thresholds()):
            return None
        if not (feeds := [feed for feed, _ in Baseline(other, GENERATED, {}, thorough=True).samples.edges]):
            return None
        verifier = type(self)(self.harness, Feeds(feeds, "derived"), None, self.tolerance, self.harness.timeout)
        return (verifier, verdict) if (verdict := verifier.judge(model)).outcome == "different" else None

    def check_copy(self, model: Any, files: Sequence[Path] = ()) -> Verification | None:
        """What is wrong with a fused or written form of the model that was last judged, if anything."""
        if isinstance(outputs := self._outputs(self.harness.rewritten(model, files)), Verification):
            return outputs if outputs.outcome == "different" else None
        for number, (accepted, actual) in enumerate(zip(self._accepted, outputs)):
            found = list(differences(accepted, actual, self.tolerance))
            if found and number not in self._self_differences() and not self.within_noise(found, number):
                return Verification("different", f"the output {found[0]}{self._on(number)}", feed_number=number)
        return None

    def located(self, verdict: Verification, model: Any) -> Verification:
        """The verdict with the first value that differs, if one can be found."""
        if verdict.outcome != "different" or not self.samples:
            return verdict
        candidate = self.harness.rewritten(model)
        # A difference too small to see where it starts, like a lost epsilon, shows only once it has spread.
        found = self._first_difference(candidate, verdict.feed_number, forced=True)
        found = found or self._first_difference(candidate, verdict.feed_number, forced=False)
        if not isinstance(found, Difference):
            return verdict
        node = None if (maker := candidate.maker(found.name)) is None else candidate.view.ops[maker].name
        return dataclasses.replace(verdict, first_value=found.name, first_node=node)

    def within_noise(self, found: Sequence[Difference], number: int) -> bool:
        """Whether the original itself moves about as far when its weights and inputs are rounded otherwise."""
        moved: dict[str, float] = {}
        for steps in _NUDGES:
            if steps not in self._noise:
                self._noise[steps] = self._measure_noise(steps)
            moved = {d.name: max(moved.get(d.name, 0), self._noise[steps][number].get(d.name, 0)) for d in found}
            if all(each.size <= _SLACK * moved[each.name] for each in found):
                return True
        return False

    def _outputs(self, candidate: Harness) -> Spool[Values] | Verification:
        """What the candidate makes of each feed, or the verdict if it does not get that far."""
        if change := candidate.interface_change():
            return Verification("different", change)
        if not self.baseline.loads:
            return Verification("inconclusive", str(self.baseline.doubt))
        outputs = Spool[Values]()
        problem = "is invalid"
        try:
            with candidate.load() as run:
                problem = "fails to run"
                for feed in with_progress("running the result", self.samples.feeds(), len(self.samples)):
                    outputs.append(run(feed))
        except InputError:
            raise
        except Exception as error:
            reason = f"the model {problem}{self._on(len(outputs))}: {first_line(error)}"
            return Verification("different", reason, feed_number=len(outputs))
        return outputs

    def _on(self, number: int) -> str:
        """Says which feed, where that is no ordinary one."""
        if not self.samples.is_edge(number):
            return ""
        shapes = [f"{name}{list(np.shape(value))}" for name, value in self.samples[number].feed.items()]
        return f" on inputs that aim at an edge ({listed(shapes, 3)})"

    def _self_differences(self) -> dict[int, Difference]:
        """The feeds on which the original gives other results when it runs again."""
        if self._unrepeatable is None:
            self._unrepeatable = {}
            with self.harness.load(fill=_FILL) as run:
                for number, (feed, expected) in enumerate(self.samples):
                    try:
                        found = next(differences(expected, run(feed), self.tolerance), None)
                    except Failure as failure:
                        found = Difference("", f"is missing: {failure.detail}", math.inf)
                    self._unrepeatable |= {number: found} if found else {}
        return self._unrepeatable

    def _measure_noise(self, steps: int) -> list[dict[str, float]]:
        nudge = functools.partial(nudged, steps=steps, rng=np.random.default_rng(steps))

        def nudge_weight(array: np.ndarray) -> np.ndarray:
            return array if array.size <= _LARGEST_SETTING else nudge(array)

        report_progress("measuring how far rounding moves the original")
        noise = []
        try:
            with self.harness.rewritten(self.harness.nudged(nudge_weight)).load() as run:
                for feed, expected in self.samples:
                    actual = run({name: nudge(array) for name, array in feed.items()})
                    noise.append({each.name: each.size for each in differences(expected, actual, Tolerance(0, 0))})
        except Exception:
            return [{}] * len(self.samples)  # a nudge that breaks the model excuses nothing
        return noise

    def _is_rounding(self, found: list[Difference], number: int, candidate: Harness, explained: list[float]) -> bool:
        """The differences must be within the noise, and each value must agree if computed from the original's own.

        That is slow, so an ordinary sample is spared it if it differs about as little as several `explained` ones.
        """
        if not self.within_noise(found, number):
            return False
        size = max(each.size for each in found)
        if len(explained) >= _COMPARED_IN_FULL and size <= 2 * max(explained) and not self.samples.is_edge(number):
            return True
        if self._first_difference(candidate, number, forced=True) is not None:
            return False
        explained.append(size)
        return True

    def _first_difference(self, candidate: Harness, number: int, *, forced: bool) -> Difference | Exception | None:
        report_progress("comparing the models value by value")
        try:
            if self._kept_values is None or self._kept_values[0] != number:
                self._kept_values = number, self.harness.values(self.samples[number].feed)
            expected = self._kept_values[1]
            actual = candidate.values(self.samples[number].feed, expected if forced else None)
        except Exception as error:
            return error
        return next(differences(expected, actual, self.tolerance), None)
