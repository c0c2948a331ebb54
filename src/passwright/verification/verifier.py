"""Judging models against one original: equal, different or inconclusive."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from passwright.base.display import Displayable
from passwright.base.errors import InputError, first_line
from passwright.base.wording import counted
from passwright.verification.feeds import given_feeds
from passwright.verification.generated_inputs import CannotGenerate, Generator
from passwright.verification.harness import Harness, Values
from passwright.verification.tolerance import (
    DEFAULT_RTOL,
    Difference,
    Tolerance,
    all_empty,
    all_nan,
    differences,
    largest_error,
    nudged,
)

_NUDGES = (8, 64)
"""In units in the last place: about what a short and a long sum lose when they are reordered."""
_LARGEST_SETTING = 8
"""A constant this small may be a setting, such as a Resize's scales, which decides a shape."""
_SLACK = 8
"""How many times further than the nudged original a model may land, and still owe it to rounding."""


@dataclass(frozen=True)
class Verification(Displayable):
    """The verdict on two models. It is true only if they were shown to be equal."""

    outcome: Literal["equal", "different", "inconclusive"]
    reason: str
    sensitive: bool = False
    """The outputs differ, but so do the original's under rounding, and the models agree value by value."""
    max_error: float | None = None
    """The largest absolute difference in any output."""
    first_value: str | None = None
    """The first value that differs, where the models share its name."""
    first_node: str | None = None
    """The node that makes that value."""
    feed_number: int = field(default=0, repr=False, compare=False)
    """Which set of inputs shows the difference."""

    def __bool__(self) -> bool:
        return self.outcome == "equal"

    def __str__(self) -> str:
        where = f"; they first part at '{self.first_value}', made by '{self.first_node}'" if self.first_value else ""
        return f"{self.outcome}: {self.reason}{where}"


class Verifier:
    """Runs the original once, then judges any number of candidates against it."""

    def __init__(
        self,
        harness: Harness,
        inputs: object = None,
        shapes: Mapping[str, Sequence[int]] | None = None,
        tolerance: Tolerance | None = None,
    ) -> None:
        self.harness, self.tolerance = harness, tolerance or Tolerance()
        if self.tolerance.rtol is None and (narrowest := harness.narrowest_float()):
            self.tolerance = Tolerance(DEFAULT_RTOL[narrowest], self.tolerance.atol)
        self.feeds: list[Values] = []
        self.runs = 0
        """How many models were loaded and run."""
        self._expected: list[Values] = []
        self._doubt: str | None = None
        self._caveat = ""
        self._loads = False
        self._noise: dict[int, list[dict[str, float]]] = {}
        self._kept_values: tuple[int, Values] | None = None
        given = None if inputs is None else given_feeds(inputs, harness)
        self._prepare(given, Generator(harness.inputs, shapes or {}, harness.sizes))

    def judge(self, model: Any) -> Verification:
        if change := self.harness.rewritten(model).interface_change():
            return Verification("different", change)
        if not self._loads:
            return Verification("inconclusive", str(self._doubt))
        try:
            run = self._load(model)
        except InputError:
            raise
        except Exception as error:
            return Verification("different", f"the model is invalid: {first_line(error)}")
        error_seen, amplified = 0.0, None
        for number, (feed, expected) in enumerate(zip(self.feeds, self._expected)):
            try:
                actual = run(feed)
            except Exception as error:
                return Verification("different", f"the model fails to run: {first_line(error)}", feed_number=number)
            error_seen = max(error_seen, largest_error(expected, actual))
            if found := list(differences(expected, actual, self.tolerance)):
                if not self.within_noise(found, number) or self._first_local_difference(model, number):
                    return Verification("different", f"the output {found[0]}", max_error=error_seen, feed_number=number)
                amplified = found[0]
        if self._doubt:
            return Verification("inconclusive", self._doubt)
        reason = f"on {counted(len(self.feeds), 'set')} of inputs, with a largest error of {error_seen:.2g}"
        if amplified:
            reason = (
                f"the model is sensitive to rounding: the output {amplified}, but a nudge of rounding size "
                "moves the original about as far, and the two agree value by value"
            )
        return Verification("equal", reason + self._caveat, amplified is not None, error_seen)

    def located(self, verdict: Verification, model: Any) -> Verification:
        """The verdict with the first value that differs, if one can be found."""
        if verdict.outcome != "different" or not self.feeds:
            return verdict
        # A difference too small to see where it starts, like a lost epsilon, shows only once it has spread.
        found = self._first_local_difference(model, verdict.feed_number)
        found = found or self._first_difference(model, verdict.feed_number, forced=False)
        if not isinstance(found, Difference):
            return verdict
        other = self.harness.rewritten(model)
        node = None if (maker := other.maker(found.name)) is None else other.view.ops[maker].name
        return dataclasses.replace(verdict, first_value=found.name, first_node=node)

    def measure(self, model: Any) -> float | None:
        """The largest absolute error in any output, for a model that is not meant to be exact."""
        if not self.feeds:
            return None
        run = self._load(model)
        return max(largest_error(expected, run(feed)) for feed, expected in zip(self.feeds, self._expected))

    def _load(self, model: Any) -> Callable[[Values], Values]:
        self.runs += 1
        return (self.harness if model is self.harness.model else self.harness.rewritten(model)).load()

    def _prepare(self, given: list[Values] | None, generator: Generator) -> None:
        try:
            run = self._load(self.harness.model)
        except InputError:
            raise
        except Exception as error:
            self._doubt = f"the reference runtime can't load the original: {first_line(error)}"
            return
        self._loads = True
        self._refusals: list[Exception] = []
        self._attempts = 0
        if given is None:
            self._generate(run, generator)
        else:
            for feed in given:
                self._adopt(run, [feed])
        if self._attempts > len(self.feeds) > 0:  # the discarded runs used up random draws
            self._expected = list(map(self._load(self.harness.model), self.feeds))
        if self._refusals and (given is not None or not self.feeds):
            advice = "" if given else "; pass --inputs or --shape"
            whose = "the given" if given else "all generated"
            self._doubt = f"the original refuses {whose} inputs ({first_line(self._refusals[0])}){advice}"
        for name in self._expected[0] if self._expected else ():
            if all(all_nan(outputs[name]) for outputs in self._expected):
                self._doubt = f"the original's output '{name}' is all NaN, which proves nothing; pass other --inputs"
        if all_empty(self._expected) and not all_empty(self.feeds):
            self._doubt = "the original's outputs are all empty, which proves nothing; pass other --inputs"
        if not self.feeds and not self._doubt:
            self._doubt = "there are no inputs to run it on; pass --inputs"

    def _generate(self, run: Callable[[Values], Values], generator: Generator) -> None:
        for example in self.harness.examples():
            self._adopt(run, [example])
        try:
            for guesses in generator.rounds():
                self._adopt(run, guesses)
        except CannotGenerate as error:
            self._doubt = None if self.feeds else str(error)
            return
        if self.feeds:
            sizes = [generator.dimensions(feed) for feed in self.feeds]
            if stuck := [dim for dim in sizes[0] if len({each[dim] for each in sizes}) == 1]:
                self._caveat = f" (the model took only one size of {', '.join(stuck)})"
            self._adopt(run, generator.overriding(self.feeds[0]))
            for feed in generator.flipping(self.feeds[0]):
                self._adopt(run, [feed])

    def _adopt(self, run: Callable[[Values], Values], guesses: Iterable[Values]) -> None:
        """Keep the first feed that the original takes, preferring one that leaves no output all NaN."""
        taken: list[tuple[Values, Values]] = []
        for feed in guesses:
            self._attempts += 1
            try:
                taken.append((feed, run(feed)))
            except Exception as error:
                self._refusals.append(error)
                continue
            if not any(map(all_nan, taken[-1][1].values())):
                taken.reverse()
                break
            if len(taken) == 2:
                break
        for feed, outputs in taken[:1]:
            self.feeds.append(feed)
            self._expected.append(outputs)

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

    def _measure_noise(self, steps: int) -> list[dict[str, float]]:
        nudge = functools.partial(nudged, steps=steps, rng=np.random.default_rng(steps))

        def nudge_weight(array: np.ndarray) -> np.ndarray:
            return array if array.size <= _LARGEST_SETTING else nudge(array)

        try:
            run = self._load(self.harness.nudged(nudge_weight))
            results = [run({name: nudge(array) for name, array in feed.items()}) for feed in self.feeds]
        except Exception:
            return [{} for _ in self.feeds]  # a nudge that breaks the model excuses nothing
        pairs = zip(self._expected, results)
        return [{each.name: each.size for each in differences(want, got, Tolerance(0, 0))} for want, got in pairs]

    def _first_local_difference(self, model: Any, number: int) -> Difference | Exception | None:
        """Compare each value when it is computed from the original's own, so that no rounding builds up."""
        return self._first_difference(model, number, forced=True)

    def _first_difference(self, model: Any, number: int, *, forced: bool) -> Difference | Exception | None:
        try:
            if self._kept_values is None or self._kept_values[0] != number:
                self.runs += 1
                self._kept_values = number, self.harness.values(self.feeds[number])
            self.runs += 1
            expected = self._kept_values[1]
            actual = self.harness.rewritten(model).values(self.feeds[number], expected if forced else None)
        except Exception as error:
            return error
        return next(differences(expected, actual, self.tolerance), None)
