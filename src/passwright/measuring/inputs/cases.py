"""The cases on which an inexact model is made and judged: the samples, and edge cases within the inputs' ranges."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from passwright.base.child_process import Failure
from passwright.base.errors import InputError
from passwright.base.interval import Interval
from passwright.base.progress import report_progress, with_progress
from passwright.base.spool import Spool
from passwright.base.wording import counted, listed
from passwright.measuring import policy
from passwright.measuring.inputs.batches import has_dynamic_batch, is_batch, parts_of, row_count
from passwright.measuring.inputs.case import Case, feed_digest, step_description
from passwright.measuring.inputs.edges import Edge, edge_feeds, mapped_onto, within
from passwright.measuring.inputs.ranges import input_ranges, typical_value
from passwright.measuring.inputs.runs import Run, output_roles, run_from, runs_along, sampled_steps
from passwright.measuring.inputs.streams import LongRun, Stream
from passwright.measuring.inputs.variations import QUIETER, Variations
from passwright.verification.executable import Executable, Values
from passwright.verification.harness import Harness, InputSpec
from passwright.verification.inputs.samples import Sample, Samples
from passwright.verification.inputs.stated_ranges import InputRanges
from passwright.verification.observers import Ranges, Statistics, Watch, merged, watched_names
from passwright.verification.sequences.scripts import OWN_STEPS, Script, scripts_from
from passwright.verification.sequences.state import Past, State
from passwright.verification.tolerance import is_float
from passwright.verification.verdict import Shortfall

_AMPLE = 32
"""Batches are split until there are so many samples, so that some can be held out."""
_LESSONS = 64
"""With a few dozen rows from each, a wide layer then sees about as many rows as it has inputs."""
_MANY_NUMBERS = 2**15
"""An input of this size, such as a picture, gives most layers enough rows by itself."""


class Sequences(NamedTuple):
    """How the later steps of a model with state are derived."""

    state: State
    scripts: Sequence[Script]
    """If there are none, so many as are `wanted` are made from the samples."""
    wanted: int
    is_demanded: bool
    """Whether the user has said that the model runs step by step."""
    max_error: float
    """The L2 error that the budget allows."""
    follow_steps: Collection[str] = ()
    """The inputs whose ranges are those of all steps."""


def script_count(*, is_fixed_point: bool) -> int:
    """How many sequences to make. A format that is calibrated on them needs one to be held out."""
    return policy.HELD_OUT_ONE_IN if is_fixed_point else 1


class Cases:
    """First the samples, then their variations, then the edge cases. They are read one at a time."""

    def __init__(
        self,
        original: Harness,
        samples: Samples,
        ranges: InputRanges,
        edge_slack: float,
        *,
        has_corners: bool = False,
        is_calibrated: bool = False,
        sequences: Sequences | None = None,
    ) -> None:
        """The user's samples are clipped to the `ranges`, and generated ones are mapped onto them.

        With `has_corners`, the corners of the ranges are among the edge cases. With `is_calibrated`, more
        inputs are derived for calibration to see.
        """
        self.ranges, self.origin, self._are_typical = dict(ranges), samples.origin, samples.are_typical
        self.state = None if sequences is None else sequences.state
        self.output_roles = {} if self.state is None else output_roles(self.state)
        self.runs: list[Run] = []
        self.held_out: list[int] = []
        """The numbers of the samples that calibration does not see."""
        self.are_unseen = False
        """Whether the model was made without any of the samples, so that all of them can vouch for it."""
        self.notes: list[str] = []
        self.variations: dict[str, None] = {}
        """In words, the ways in which the samples were varied."""
        self.holds_whole_ranges = edge_slack == 1
        self.held: dict[str, float] = {}
        """For each state that would grow without bound, the magnitude at which it can be held."""
        self.shortfall: Shortfall | None = None
        self._stream: Stream | None = None
        self._original, self._cases, self._for_ranking = original, Spool[Case](), [0]
        with original.load() as run:
            self.is_batched = self.state is None and is_batch(samples[0], run)
            """Whether each row along the first axis is a sample."""
            long_run = None
            if sequences is not None and sequences.state.decoder is None and not sequences.state.caches:
                sequences, long_run = self._follow_for_long(sequences, samples, run)
            self.independent_count = self._add_samples(samples, run)
            """How many samples there are, beside the later steps that were derived from them."""
            if sequences is not None:
                self._add_later_steps(sequences, long_run, run)
            self.sample_count = len(self._cases)
            self._varying = Variations(self._free_inputs(), self.ranges)
            self._add_variations(run, is_calibrated=is_calibrated)
            self._lessons = Spool[Values]()
            if is_calibrated and self.held_out and sum(map(np.size, self[0].feed.values())) < _MANY_NUMBERS:
                self._add_lessons(run)
            for edge, feed in self._edge_feeds(has_corners):
                report_progress(f"running the original on {edge.description}")
                if (expected := self._outputs(run, feed)) is not None:
                    slack = 1 if edge.is_ordinary else edge_slack
                    self._cases.append(
                        Case(feed, expected, edge.description, "edge", edge.is_faint, edge.is_held_out, slack)
                    )
                    self.variations |= {"silent or blank": None} if edge.is_ordinary else {}

    def __len__(self) -> int:
        return len(self._cases)

    def __getitem__(self, number: int) -> Case:
        return self._cases[number]

    def __iter__(self) -> Iterator[Case]:
        return iter(self._cases)

    @property
    def is_stream(self) -> bool:
        """Whether its outputs are the frames of one signal."""
        return self._stream is not None

    @property
    def promised_ranges(self) -> InputRanges:
        """Those that a user's inputs must keep to. A state that is held may be fed any value."""
        return {name: each for name, each in self.ranges.items() if name not in self.held}

    def statistics(self, model: Harness, watch: Watch, *, is_rough: bool = False) -> Statistics:
        """Gather the watched statistics on each case that is not held out or, with `is_rough`, on the first alone.

        The `Ranges` of the inputs are the stated ones.
        """
        statistics = Statistics()
        if watch:
            total = 1 if is_rough else len(self) - sum(case.is_held_out for case in self) + len(self._lessons)
            with model.load(watched_names(watch)) as executable:
                for feed, seeing in with_progress(
                    "observing each value", itertools.islice(self._seen(watch), total), total
                ):
                    statistics = merged(statistics, executable.observe(feed, seeing)[1])
        return merged(statistics, {Ranges(): dict(self.ranges)})

    def _seen(self, watch: Watch) -> Iterator[tuple[Values, Watch]]:
        """Yield each feed that calibration sees, with the observers that are meant for its kind."""
        for case in self:
            if not case.is_held_out:
                yield case.feed, {each: watch[each] for each in watch if each.sees_edge_cases or case.is_sample}
        for feed in self._lessons:
            yield feed, {each: watch[each] for each in watch if each.sees_variations}

    def for_ranking(self) -> list[Case]:
        """The cases to compare choices on. None is held out, so those that are stay fit to vouch for the result."""
        return [self[number] for number in self._for_ranking]

    def _add_samples(self, samples: Samples, run: Executable) -> int:
        """Add the samples, within the ranges. Returns their number, in which each row of a batch counts."""
        parts = (
            -(-_AMPLE // len(samples.ordinary)) if self.is_batched and has_dynamic_batch(self._original.inputs) else 1
        )
        count, clipped, refused = 0, list[str](), list[str]()
        for number, sample in _distinct(samples):
            feeds = list(parts_of(sample, parts)) if parts > 1 else [sample.feed]
            for part, given in enumerate(feeds, 1):
                name = f"sample {number}" if len(feeds) == 1 else f"part {part} of sample {number}"
                feed = self._in_range(given)
                if self._are_typical and any(feed[key] is not given[key] for key in given.keys() - self.held.keys()):
                    clipped.append(name)
                expected = sample.expected if feed is sample.feed else self._outputs(run, feed)
                if expected is None:
                    refused.append(name)
                    continue
                is_held_out = (len(self._cases) + 1) % policy.HELD_OUT_ONE_IN == 0
                self._add_sample(Case(feed, expected, name, is_held_out=is_held_out, is_for_ranking=not self._cases))
                count += row_count(Sample(feed, expected)) if self.is_batched else 1
        if not count:
            raise InputError("no sample holds a value within the ranges that the model runs on; pass other --inputs")
        if clipped:
            self.notes.append(f"the stated ranges clip {counted(len(clipped), 'sample')}: {listed(clipped, 3)}")
        if refused:
            self.notes.append(f"left out {listed(refused, 3)}, which the original refuses within the stated ranges")
        return count

    def _free_inputs(self) -> list[InputSpec]:
        """Those that a user chooses, and that no earlier step settles."""
        settled = {each.input.name for each in self.state.carried} if self.state else set()
        if self.state is not None and self.state.decoder is not None:
            settled |= {port.name for port in self.state.decoder.own_ports}
        return [spec for spec in self._original.inputs if spec.name not in settled and not spec.is_cache]

    def _add_variations(self, run: Executable, *, is_calibrated: bool) -> None:
        """Vary the first sample, to rank choices on, and some that are held out. With none of those, make some up."""
        order = dict.fromkeys([0, *self.held_out, *range(self.sample_count)])
        bases = [self[number] for number in itertools.islice(order, 1 + policy.VARIED_SAMPLES)]
        for number in range(0 if self.held_out else policy.MADE_UP):
            feed = self._varying.made_up(self[number % self.sample_count].feed)
            if (expected := self._outputs(run, feed)) is not None:
                is_held_out = number < policy.MADE_UP / 2
                bases.append(Case(feed, expected, "a made-up input", "made up", is_held_out=is_held_out))
                self._cases.append(bases[-1])
        settled = self._settled(lambda step: {name: attempts[0] for name, attempts in self._varying.of(step)})
        for place, base in enumerate(bases[: 1 + policy.VARIED_SAMPLES]):
            for name, attempts in self._varying.of(base.feed):
                report_progress(f"running the original on {base.description}, {name}")
                if (taken := self._first_taken([each | settled.get(name, {}) for each in attempts], run)) is None:
                    continue
                self.variations[name] = None
                if not place:
                    self._for_ranking.append(len(self._cases))
                # A sample that grids were made on errs less, which would lower the mean and feign a spread.
                is_favoured = is_calibrated and self.held_out and not base.is_held_out
                group = "" if is_favoured else name
                case = Case(*taken, f"{base.description}, {name}", "variation", is_held_out=place > 0, variation=group)
                case = case._replace(gain=policy.QUIETER if name in QUIETER else 1)
                self._cases.append(case._replace(kind="made up") if base.kind == "made up" else case)

    def _add_lessons(self, run: Executable) -> None:
        """Derive inputs for calibration alone. Weights that are rounded to suit a few samples suit others far less."""
        seen = [number for number in range(1, self.sample_count) if number not in self.held_out]
        for count, number in zip(range(_LESSONS), itertools.cycle(seen)):
            report_progress("deriving more inputs to calibrate on", count, _LESSONS)
            feed = self._varying.made_up(self[number].feed) if count % 2 else self[number].feed
            ways = [attempts for _, attempts in self._varying.of(feed)] or [[feed]]
            if (taken := self._first_taken(ways[count // 2 % len(ways)], run)) is not None:
                self._lessons.append(taken.feed)

    def _first_taken(self, feeds: Sequence[Values], run: Executable) -> Sample | None:
        results = ((feed, self._outputs(run, feed)) for feed in feeds)
        return next((Sample(feed, expected) for feed, expected in results if expected is not None), None)

    def _add_sample(self, case: Case) -> None:
        if case.is_held_out:
            self.held_out.append(len(self._cases))
        self._cases.append(case)

    def _follow_for_long(
        self, sequences: Sequences, samples: Samples, run: Executable
    ) -> tuple[Sequences, LongRun | None]:
        """Find out whether a stream's state settles. If so, or if it can be held, it is an inner value."""
        state, view = sequences.state, self._original.view
        feeds = [self._in_range(sample.feed) for sample in itertools.islice(samples.ordinary, OWN_STEPS)]
        scripts = scripts_from(feeds, state, run, sequences.wanted, OWN_STEPS)
        self._stream = Stream(state, scripts[0], run)
        affordable = int(policy.LONG_RUN_WORK / (sum(map(view.work, range(len(view.ops)))) + 1))
        steps = policy.LONG_RUN if affordable >= policy.LONG_RUN else policy.SHORTEST_LONG_RUN
        try:
            found = self._stream.long_run(
                steps, sequences.follow_steps, [Past(state.start(feeds[-1]))], sequences.max_error
            )
        except Failure:
            return sequences._replace(scripts=scripts), None
        floats = {each.input.name for each in state.carried if is_float(each.input.dtype)}
        inner = floats.intersection(sequences.follow_steps).difference(found.unbounded)
        self.held = found.held
        self.ranges = {name: each for name, each in self.ranges.items() if name not in inner}
        for name, bound in found.held.items():
            self.ranges[name] = Interval(-bound, bound)
            self.notes.append(f"the state '{name}' would grow without bound, and is held within ±{bound:g}")
        for name in found.unbounded[:1]:
            text = f"the state '{name}' still grows after {steps:,} steps, and the model holds only within its range"
            next_step = (
                f"start a new sequence before it gets there, or say how far it must go, with --range {name}=LOW,HIGH"
            )
            self.shortfall = Shortfall("short_lived", text, next_step)
        return sequences._replace(scripts=scripts, follow_steps=set(sequences.follow_steps) - inner), found

    def _settled(self, vary: Callable[[Values], Mapping[str, Values]]) -> dict[str, Values]:
        """For a stream, the inner state after some steps that are all varied in one way, by that way's name."""
        states = {} if self._stream is None else self._stream.states_after(vary)
        return {
            way: self._in_range(
                {name: each for name, each in state.items() if name not in self.promised_ranges}, clips=True
            )
            for way, state in states.items()
        }

    def _add_later_steps(self, sequences: Sequences, long_run: LongRun | None, run: Executable) -> None:
        """Add steps of each sequence as samples. The runs follow the last, which is held out if there are enough."""
        state, first = sequences.state, [case.feed for case in itertools.islice(self, OWN_STEPS)]
        steps = Spool[Case]()
        try:
            scripts = sequences.scripts or scripts_from(first, state, run, sequences.wanted, OWN_STEPS)
            for count, script in enumerate(scripts, 1):
                for number, step in sampled_steps(script, state, run):
                    step = self._held_in(step, run)
                    is_held_out = count % policy.HELD_OUT_ONE_IN == 0
                    steps.append(Case(*step, step_description(number), "step", is_held_out=is_held_out))
            self.runs = list(runs_along(scripts[-1], state, run))
            if (
                long_run is not None
                and not long_run.unbounded
                and self.promised_ranges.keys().isdisjoint(long_run.last.values)
            ):
                span = range(long_run.steps, long_run.steps + OWN_STEPS // 2)
                self.runs.append(run_from(long_run.last, span, scripts[-1], state, run))
                feed = state.feed(long_run.last, scripts[-1].step(span[0]))
                steps.append(Case(*self._held_in(Sample(feed, run(feed)), run), step_description(span[0]), "step"))
        except Failure as failure:
            if sequences.is_demanded:
                raise InputError(f"the original fails when its outputs are fed back: {failure.detail}") from failure
            return  # a table of positions may be shorter than a run
        for case in steps:
            self._add_sample(case)
        specs = [spec for spec in self._original.inputs if spec.name in sequences.follow_steps]
        self.ranges |= input_ranges(specs, (Sample(case.feed, case.expected) for case in self), {})

    def _held_in(self, step: Sample, run: Executable) -> Sample:
        """The step from a state that is clipped to the bounds at which it is held."""
        clipped = {name: np.clip(step.feed[name], -bound, bound) for name, bound in self.held.items()}
        return Sample(step.feed | clipped, run(step.feed | clipped)) if clipped else step

    def _edge_feeds(self, has_corners: bool) -> Iterator[tuple[Edge, Values]]:
        first = Sample(self[0].feed, self[0].expected)
        specs = [spec for spec in self._original.inputs if spec.name not in self.held]
        feed = dict(first.feed)
        for spec in (spec for spec in specs if spec.name in self.ranges and spec.name in feed):
            if (typical := typical_value(spec, first)) is not None and typical.shape == feed[spec.name].shape:
                feed[spec.name] = typical

        def at_edges(each: Values, varied: Sequence[InputSpec]) -> Iterator[tuple[Edge, Values]]:
            return edge_feeds(self._in_range(each, clips=True), varied, self.ranges, has_corners=has_corners)

        settled = self._settled(
            lambda step: {edge.description: new for edge, new in at_edges(step, self._free_inputs())}
        )
        for edge, changed in at_edges(feed, specs):
            yield edge, changed | settled.get(edge.description, {})

    def _in_range(self, feed: Values, *, clips: bool = False) -> Values:
        """Bring a feed into the ranges. It is returned itself if it needs no change."""
        changed = {}
        for name, allowed in self.ranges.items():
            if (array := feed.get(name)) is None or not array.size:
                continue
            if not (self._are_typical or clips) and is_float(array.dtype) and allowed.low > -np.inf:
                changed[name] = within(mapped_onto(array.astype(np.float64), allowed), array.dtype)
            elif not allowed.covers(Ranges().measure(array)):
                changed[name] = within(np.clip(array.astype(np.float64), *allowed), array.dtype)
        return feed | changed if changed else feed

    @staticmethod
    def _outputs(run: Executable, feed: Values) -> Values | None:
        """Run the original. None if it refuses the feed, which is then no concern of the inexact model's either."""
        try:
            return run(feed)
        except (Failure, IndexError, RuntimeError):
            return None


def _distinct(samples: Samples) -> Iterator[tuple[int, Sample]]:
    """Number the samples, and leave out empty ones and repeated ones, which might be held out and seen at once."""
    seen = set[bytes]()
    for number, sample in enumerate(samples.ordinary, 1):
        digest = feed_digest(sample.feed)
        if digest not in seen and (any(map(np.size, sample.feed.values())) or not sample.feed):
            seen.add(digest)
            yield number, sample
