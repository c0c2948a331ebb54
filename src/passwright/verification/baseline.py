"""The original model's side of verification: the inputs that it takes, and what it makes of them."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from passwright.base.child_process import Failure, Timeout
from passwright.base.errors import InputError, first_line
from passwright.base.progress import report_progress
from passwright.base.wording import listed
from passwright.verification import edge_inputs
from passwright.verification.feeds import given_feeds
from passwright.verification.generated_inputs import CannotGenerate, Generator
from passwright.verification.harness import Harness, Threshold, Values
from passwright.verification.tolerance import all_empty, all_nan, is_float

_SCALES = (64, -4096, 1e-4)
_VANISHING = 1e-3
_MOST_CRASHES = 3
_MOST_EMPTIED = 4
_MOST_NAMES = 8
_GUESSES_AT_AN_EDGE = 1


class Baseline:
    """Runs the original once. Its first feeds are ordinary ones, and those after them aim at edges."""

    def __init__(
        self, harness: Harness, inputs: object, shapes: Mapping[str, Sequence[int]], *, thorough: bool = False
    ) -> None:
        """A `thorough` baseline also tries zeros and large values, which is for a graph of a few nodes."""
        self._harness, self._specs = harness, harness.inputs
        self.feeds: list[Values] = []
        self.expected: list[Values] = []
        self.ordinary = 0
        """How many of the feeds are ordinary."""
        self.loads = False
        self.doubt: str | None = None
        """Why agreeing on these feeds would prove nothing."""
        self.untested: list[str] = []
        self.unequal_dimensions: set[str] = set()
        """The names that inputs share for dimensions which the model takes at different sizes."""
        self._ranges: dict[str, tuple[float, float]] = {}
        self._refusals: list[Exception] = []
        self._can_generate, self._discarded = True, False
        self._draws_shifted = False
        """Whether a run that was discarded used up random draws before one that was kept."""
        given = None if inputs is None else given_feeds(inputs, harness)
        generator, self._thresholds = Generator(self._specs, shapes, harness.sizes), harness.thresholds()
        with contextlib.ExitStack() as stack:
            try:
                self._run = stack.enter_context(harness.load({each.value for each in self._thresholds}))
            except InputError:
                raise
            except Exception as error:
                self.doubt = f"the reference runtime can't load the original: {first_line(error)}"
                return
            self.loads = True
            self._take_ordinary(given, generator)
            self.ordinary = len(self.feeds)
            self.doubt = self.doubt or self._reason_for_doubt(given)
            if self.feeds and given is None:
                self._take_edges(generator, thorough)
            if self.feeds and not harness.dimension_names_hold():
                self._test_dimension_names()
        del self._run
        if self._draws_shifted and harness.keeps_random_state():
            with harness.load() as run:
                self.expected = [run(feed) for feed in self.feeds]
        self.untested += [each.description for each in self._unreached()]

    def drop_empty_inputs(self) -> bool:
        """Leave out the feeds that were emptied on purpose. Returns whether there were any."""
        kept = [at for at, feed in enumerate(self.feeds) if at < self.ordinary or 0 not in map(np.size, feed.values())]
        if len(kept) == len(self.feeds):
            return False
        self.feeds[:], self.expected = [self.feeds[at] for at in kept], [self.expected[at] for at in kept]
        self.untested.append("empty inputs")
        return True

    def _take_ordinary(self, given: list[Values] | None, generator: Generator) -> None:
        for feed in self._harness.examples() if given is None else given:
            self._adopt([feed])
        try:
            for guesses in generator.rounds() if given is None else ():
                self._adopt(guesses)
        except CannotGenerate as error:
            self.doubt, self._can_generate = None if self.feeds else str(error), False
        if self.feeds and given is None and self._can_generate:
            self._take_second_sizes(generator)
            self._adopt(generator.overriding(self.feeds[0]))
            for feed in generator.flipping(self.feeds[0]):
                self._adopt([feed])

    def _take_second_sizes(self, generator: Generator) -> None:
        """The rounds may all end at a dimension's least size: for a dynamic one in torch, that is 2."""
        first = generator.dimensions(self.feeds[0])

        def at_one_size() -> list[str]:
            sizes = [generator.dimensions(feed) for feed in self.feeds]
            return [dim for dim in first if all(each[dim] == first[dim] for each in sizes)]

        if stuck := at_one_size():
            guesses = generator.at_sizes(first | {dim: first[dim] + 1 for dim in stuck})
            larger = (feed for feed in guesses if generator.dimensions(feed) != first)
            with contextlib.suppress(CannotGenerate):  # too large
                self._adopt(itertools.islice(larger, _GUESSES_AT_AN_EDGE))
        if stuck := at_one_size():
            self.untested.append(f"a second size of {listed(stuck, 4)}")

    def _reason_for_doubt(self, given: list[Values] | None) -> str | None:
        if all_empty(self.expected) and not all_empty(self.feeds):
            return "the original's outputs are all empty, which proves nothing; pass other --inputs"
        for name in self.expected[0] if self.expected else ():
            if all(all_nan(outputs[name]) for outputs in self.expected):
                return f"the original's output '{name}' is all NaN, which proves nothing; pass other --inputs"
        if self._refusals and (given is not None or not self.feeds):
            error = max(self._refusals, key=_is_crash)
            verb = (
                "does not finish on"
                if isinstance(error, Timeout)
                else "crashes the runtime on"
                if _is_crash(error)
                else "refuses"
            )
            advice = (
                "; pass --inputs, or a longer --timeout"
                if isinstance(error, Timeout)
                else ""
                if given
                else "; pass --inputs or --shape"
            )
            return f"the original {verb} {'the given' if given else 'generated'} inputs ({first_line(error)}){advice}"
        return None if self.feeds else "there are no inputs to run it on; pass --inputs"

    def _take_edges(self, generator: Generator, thorough: bool) -> None:
        first, specs = self.feeds[0], self._specs
        varied = max(self.feeds[:2], key=lambda feed: sum(map(np.size, feed.values())))
        for feed in (*edge_inputs.at_landmarks(first, specs), *edge_inputs.with_closed_masks(varied, specs)):
            self._adopt([feed])
        for factor in _SCALES if self._unreached() and not self._harness.sizes_follow_values() else ():
            if missing := self._unreached():
                self._adopt(edge_inputs.scaled(first, specs, factor), lambda _: self._unreached() != missing)
        if thorough:
            self._adopt(
                edge_inputs.scaled(varied, specs, 30), lambda outputs: not any(map(_vanishes, outputs.values()))
            )
            self._adopt(edge_inputs.scaled(first, specs, 0), lambda outputs: any(map(_has_nonzero, outputs.values())))
        if self._can_generate and (sizes := generator.dimensions(first)):
            emptied = sorted(sizes, key=lambda dim: dim in generator.batch)[:_MOST_EMPTIED]
            for wanted in (dict.fromkeys(sizes, 1), *(sizes | {dim: 0} for dim in emptied)):
                if wanted != sizes:
                    self._adopt(itertools.islice(generator.at_sizes(wanted), _GUESSES_AT_AN_EDGE))

    def _test_dimension_names(self) -> None:
        feed = max(
            self.feeds[: self.ordinary],
            key=lambda feed: min(min(np.shape(each), default=2) for each in feed.values()) if feed else 0,
        )
        for dim, places in list(edge_inputs.shared_dimensions(self._specs).items())[:_MOST_NAMES]:
            if not any(dim in edge_inputs.unequal_dimensions(each, self._specs) for each in self.feeds):
                self._adopt(edge_inputs.with_one_resized(feed, places))
        self.unequal_dimensions = set().union(
            *(edge_inputs.unequal_dimensions(each, self._specs) for each in self.feeds)
        )

    def _unreached(self) -> list[Threshold]:
        return [
            each
            for each in self._thresholds
            if each.value in self._ranges and not each.is_reached(*self._ranges[each.value])
        ]

    def _adopt(self, guesses: Iterable[Values], is_useful: Callable[[Values], bool] = lambda _: True) -> None:
        """Keep the first feed that the original takes, preferring one that leaves no output all NaN."""
        taken: list[tuple[Values, Values]] = []
        for feed in guesses:
            crashes = list(filter(_is_crash, self._refusals))
            if len(crashes) >= _MOST_CRASHES or any(isinstance(each, Timeout) for each in crashes):
                break
            report_progress(f"running the original on input {len(self.feeds) + 1}")
            ranges: dict[str, tuple[float, float]] = {}
            try:
                taken.append((feed, self._run(feed, ranges)))
            except InputError:
                raise
            except Exception as error:
                self._refusals.append(error)
                self._discarded = True
                continue
            for name, (low, high) in ranges.items():
                least, most = self._ranges.get(name, (low, high))
                self._ranges[name] = min(low, least), max(high, most)
            if not any(map(all_nan, taken[-1][1].values())):
                taken.reverse()
                break
            if len(taken) == 2:
                break
        self._discarded |= len(taken) > 1
        if taken and is_useful(taken[0][1]):
            self.feeds.append(taken[0][0])
            self.expected.append(taken[0][1])
            self._draws_shifted |= self._discarded
        elif taken:
            self._discarded = True


def _is_crash(error: Exception) -> bool:
    return isinstance(error, Failure) and error.kind == "crashed"


def _vanishes(value: Any) -> bool:
    """Far out on the tail of a curve such as Sigmoid, the reference itself has no right digit."""
    return _has_nonzero(value) and bool((np.abs(value) < _VANISHING).all())


def _has_nonzero(value: object) -> bool:
    return isinstance(value, np.ndarray) and is_float(value.dtype) and bool(value.any())
