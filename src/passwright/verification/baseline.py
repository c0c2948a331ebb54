"""The original model's side of verification: the inputs that it takes, and what it makes of them."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from passwright.base.child_process import Failure, Timeout
from passwright.base.errors import InputError, first_line
from passwright.base.progress import report_progress
from passwright.base.spool import Spool
from passwright.base.wording import listed
from passwright.verification.executable import Values
from passwright.verification.harness import Harness, Threshold
from passwright.verification.inputs import edges
from passwright.verification.inputs.feeds import Feeds
from passwright.verification.inputs.generated import CannotGenerate, Generator
from passwright.verification.inputs.samples import Sample, Samples
from passwright.verification.observers import Ranges, Statistics, Watch, merged, watched_names
from passwright.verification.tolerance import all_empty, all_nan, is_float

_SCALES = (64, -4096, 1e-4)
_VANISHING = 1e-3
_MOST_CRASHES = 3
_MOST_EMPTIED = 4
_MOST_NAMES = 8
_WORTH_SOLVING = 12
"""Up to this many inputs are tried on the model more quickly than its sizes are solved for."""
_GUESSES_AT_AN_EDGE = 1


class Baseline:
    """Runs the original on the given or generated inputs and on edge cases, and keeps the results as `samples`."""

    def __init__(
        self,
        harness: Harness,
        feeds: Feeds,
        shapes: Mapping[str, Sequence[int]],
        *,
        thorough: bool = False,
        vary: Callable[[Values], Values] | None = None,
    ) -> None:
        """A `thorough` baseline also tries zeros and large values, which is for a graph of a few nodes.

        `vary` makes a further edge case of each ordinary feed.
        """
        self._harness, self._specs = harness, harness.inputs
        self.samples = Samples(feeds.origin)
        self.loads = False
        self.doubt: str | None = None
        """Why agreeing on these samples would prove nothing."""
        self.untested: list[str] = []
        self.unequal_dimensions: set[str] = set()
        """The names that inputs share for dimensions which the model takes at different sizes."""
        self._refusals: list[Exception] = []
        self._can_generate, self._discarded = True, False
        self._draws_shifted = False
        """Whether a run that was discarded used up random draws before one that was kept."""
        generator, self._thresholds = Generator(self._specs, shapes, harness.sizes), harness.thresholds()
        self._watch: Watch = {Ranges(): {each.value for each in self._thresholds}}
        self._statistics: Statistics = {Ranges(): {}}
        with contextlib.ExitStack() as stack:
            try:
                self._original = stack.enter_context(harness.load(watched_names(self._watch)))
            except InputError:
                raise
            except Exception as error:
                for _ in feeds.for_model(harness):
                    pass  # bad inputs are refused all the same
                self.doubt = f"the reference runtime can't load the original: {first_line(error)}"
                return
            self.loads, self._kept = True, self.samples.ordinary
            if not self.samples.are_typical:
                self._take_generated(generator)
            for feed in feeds.for_model(harness):
                self._adopt([feed])
            self.doubt, self._kept = self.doubt or self._reason_for_doubt(), self.samples.edges
            if self.samples and not self.samples.are_typical:
                self._take_edges(generator, thorough)
            if vary is not None:
                for feed, _ in self.samples.ordinary:
                    self._adopt([vary(feed)])
            if self.samples and not harness.dimension_names_hold():
                self._test_dimension_names()
        del self._original
        if self._draws_shifted and harness.keeps_random_state():
            self._run_again()
        unentered = harness.unentered_bodies(self.samples.feeds()) if self.samples else []
        self.untested += dict.fromkeys([*unentered, *(each.description for each in self._unreached())])

    def drop_empty_inputs(self) -> bool:
        """Leave out the feeds that were emptied on purpose. Returns whether there were any."""
        if dropped := self.samples.drop_edges(lambda sample: sample.has_empty_input):
            self.untested.append("empty inputs")
        return dropped

    def _run_again(self) -> None:
        """Run only the feeds that were kept, so that they get the random draws that a rewritten model's will."""
        samples = self.samples
        with self._harness.load() as original:
            samples.ordinary = Spool(Sample(feed, original(feed)) for feed, _ in samples.ordinary)
            samples.edges = Spool(Sample(feed, original(feed)) for feed, _ in samples.edges)

    def _take_generated(self, generator: Generator) -> None:
        for feed in self._harness.examples():
            self._adopt([feed])
        try:
            for guesses in generator.rounds():
                self._adopt(guesses)
        except CannotGenerate as error:
            self.doubt, self._can_generate = None if self.samples else str(error), False
        if self.samples and self._can_generate:
            self._take_second_sizes(generator)
            self._adopt(generator.overriding(self.samples[0].feed))
            for feed in generator.flipping(self.samples[0].feed):
                self._adopt([feed])

    def _take_second_sizes(self, generator: Generator) -> None:
        """The rounds may all end at a dimension's least size: for a dynamic one in torch, that is 2."""
        first = generator.dimensions(self.samples[0].feed)

        def at_one_size() -> list[str]:
            sizes = [generator.dimensions(feed) for feed in self.samples.feeds()]
            return [dim for dim in first if all(each[dim] == first[dim] for each in sizes)]

        if stuck := at_one_size():
            guesses = generator.at_sizes(first | {dim: first[dim] + 1 for dim in stuck})
            larger = (feed for feed in guesses if generator.dimensions(feed) != first)
            with contextlib.suppress(CannotGenerate):  # too large
                self._adopt(itertools.islice(larger, _GUESSES_AT_AN_EDGE))
        if stuck := at_one_size():
            self.untested.append(f"a second size of {listed(stuck, 4)}")

    def _reason_for_doubt(self) -> str | None:
        samples = self.samples
        if all_empty(expected for _, expected in samples) and not all_empty(samples.feeds()):
            return "the original's outputs are all empty, which proves nothing; pass other --inputs"
        if self._refusals and (samples.are_typical or not samples):
            return _refusal_in_words(max(self._refusals, key=_is_crash), samples.origin == "given")
        if not samples:
            return "there are no inputs to run it on; pass --inputs"
        for name in samples[0].expected:
            if all(all_nan(expected[name]) for _, expected in samples):
                return f"the original's output '{name}' is all NaN, which proves nothing; pass other --inputs"
        return None

    def _take_edges(self, generator: Generator, thorough: bool) -> None:
        first, specs = self.samples[0].feed, self._specs
        varied = max(itertools.islice(self.samples.feeds(), 2), key=lambda feed: sum(map(np.size, feed.values())))
        for feed in (*edges.at_landmarks(first, specs), *edges.with_closed_masks(varied, specs)):
            self._adopt([feed])
        for factor in _SCALES:
            if (missing := self._unreached()) and not self._harness.sizes_follow_values():
                self._adopt(edges.scaled(first, specs, factor), lambda _: self._unreached() != missing)
        if thorough:
            self._adopt(edges.scaled(varied, specs, 30), lambda outputs: not any(map(_vanishes, outputs.values())))
            self._adopt(edges.scaled(first, specs, 0), lambda outputs: any(map(_has_nonzero, outputs.values())))
        if self._can_generate and (sizes := generator.dimensions(first)):
            if set(sizes.values()) != {1}:
                self._adopt(itertools.islice(generator.at_sizes(dict.fromkeys(sizes, 1)), _GUESSES_AT_AN_EDGE))
            for feed in itertools.islice(generator.emptied(sizes), _MOST_EMPTIED):
                self._adopt([feed])

    def _test_dimension_names(self) -> None:
        def shortest_axis(feed: Values) -> int:
            return min((min(np.shape(each), default=2) for each in feed.values()), default=0)

        def note_unequal(feed: Values) -> None:
            self.unequal_dimensions |= edges.unequal_dimensions(feed, self._specs)

        for feed in self.samples.feeds():
            note_unequal(feed)
        start = max((feed for feed, _ in self.samples.ordinary), key=shortest_axis)
        shared = edges.shared_dimensions(self._specs)
        open_names = [dim for dim in shared if dim not in self.unequal_dimensions][:_MOST_NAMES]
        tied = self._harness.tied_dimensions(shared) if any(len(shared[dim]) > 3 for dim in open_names) else []
        probes = {dim: list(edges.with_some_resized(start, shared[dim], tied)) for dim in open_names}
        if sum(map(len, probes.values())) > _WORTH_SOLVING:
            possible = self._harness.unless_refused([feed for each in probes.values() for feed in each], shared)
            probes = {dim: [feed for feed in each if any(feed is p for p in possible)] for dim, each in probes.items()}
        for feeds in probes.values():
            if taken := self._adopt(feeds):
                note_unequal(taken.feed)

    def _unreached(self) -> list[Threshold]:
        ranges = self._statistics.get(Ranges(), {})
        return [each for each in self._thresholds if each.value in ranges and not each.is_reached(*ranges[each.value])]

    def _adopt(self, guesses: Iterable[Values], is_useful: Callable[[Values], bool] = lambda _: True) -> Sample | None:
        """Keep the first feed that the original takes, preferring one that leaves no output all NaN."""
        taken: list[Sample] = []
        for feed in guesses:
            crashes = list(filter(_is_crash, self._refusals))
            if len(crashes) >= _MOST_CRASHES or any(isinstance(each, Timeout) for each in crashes):
                break
            report_progress(f"running the original on input {len(self.samples) + 1}")
            try:
                outputs, statistics = self._original.observe(feed, self._watch)
            except InputError:
                raise
            except Exception as error:
                self._refusals.append(error)
                self._discarded = True
                continue
            self._statistics = merged(self._statistics, statistics)
            taken.append(Sample(feed, outputs))
            if not any(map(all_nan, outputs.values())):
                taken.reverse()
                break
            if len(taken) == 2:
                break
        self._discarded |= len(taken) > 1
        if not taken or not is_useful(taken[0].expected):
            self._discarded |= bool(taken)
            return None
        self._kept.append(taken[0])
        self._draws_shifted |= self._discarded
        return taken[0]


def _refusal_in_words(error: Exception, are_given: bool) -> str:
    inputs = f"{'the given' if are_given else 'generated'} inputs ({first_line(error)})"
    if isinstance(error, Timeout):
        return f"the original does not finish on {inputs}; pass --inputs, or a longer --timeout"
    verb = "crashes the runtime on" if _is_crash(error) else "refuses"
    return f"the original {verb} {inputs}{'' if are_given else '; pass --inputs or --shape'}"


def _is_crash(error: Exception) -> bool:
    return isinstance(error, Failure) and error.kind == "crashed"


def _vanishes(value: Any) -> bool:
    """Far out on the tail of a curve such as Sigmoid, the reference itself has no right digit."""
    return _has_nonzero(value) and bool((np.abs(value) < _VANISHING).all())


def _has_nonzero(value: object) -> bool:
    return isinstance(value, np.ndarray) and is_float(value.dtype) and bool(value.any())
