"""Runs of a model with state, along which the error of an inexact one can build up."""

import enum
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from passwright.base.spool import Spool
from passwright.verification.executable import Executable
from passwright.verification.inputs.samples import Sample
from passwright.verification.sequences.scripts import OWN_STEPS, Script, pasts_at
from passwright.verification.sequences.state import Past, State

_SAMPLED_STEPS = 8
"""So many steps, spread over a sequence, show how a state grows."""
_LATE_STEPS = 16
"""Making all steps of a long cache would take too long, and its last ones err the most."""


class OutputRole(enum.Enum):
    """What an output is to a model with state, which decides how it is judged."""

    STATE = enum.auto()
    CACHE_ENTRIES = enum.auto()
    """The new part of a state, which joins a cache of fixed size."""
    PER_TOKEN = enum.auto()


def output_roles(state: State) -> dict[str, OutputRole]:
    roles = dict.fromkeys(state.decoder.per_token if state.decoder else (), OutputRole.PER_TOKEN)
    for each in state.carried:
        roles[each.output] = OutputRole.CACHE_ENTRIES if each.is_static else OutputRole.STATE
    return roles


class Run(NamedTuple):
    """Steps in a row. A model is fed their new inputs, and its own outputs of the step before."""

    start: Past
    first: int
    """The number of its first step, or token."""
    steps: Spool[Sample]
    """The original's outputs leave out the state, unless there are no others."""


def runs_along(script: Script, state: State, original: Executable) -> Iterator[Run]:
    """Yield a run from the start. If that does not fill a static cache, a second one ends where the cache is full."""
    _, starts = _steps_of(state)
    spans = [starts[:OWN_STEPS], starts[OWN_STEPS:][-_LATE_STEPS:]]
    spans = [span for span in spans if span]
    for span, start in zip(spans, pasts_at([span[0] for span in spans], script, state, original)):
        yield run_from(start, span, script, state, original)


def run_from(start: Past, span: range, script: Script, state: State, original: Executable) -> Run:
    past, steps = start, Spool[Sample]()
    for number in span:
        outputs = original(state.feed(past, new := script.step(number, span.step)))
        past = state.after(past, new, outputs)
        steps.append(
            Sample(new, {name: each for name, each in outputs.items() if name not in state.outputs} or outputs)
        )
    return Run(start, span[0], steps)


def sampled_steps(script: Script, state: State, original: Executable) -> Iterator[tuple[int, Sample]]:
    """Yield some steps from the first to the last, by their numbers, each with the original's own state."""
    width, starts = _steps_of(state)
    chosen = sorted({starts[round(at)] for at in np.linspace(0, len(starts) - 1, _SAMPLED_STEPS)})
    for number, past in zip(chosen, pasts_at(chosen, script, state, original)):
        feed = state.feed(past, script.step(number, width))
        yield number, Sample(feed, original(feed))


def _steps_of(state: State) -> tuple[int, range]:
    """How many tokens a call takes, and at which ones the calls start."""
    if state.decoder is None:
        return 1, range(OWN_STEPS)
    width = state.decoder.width or 1
    return width, range(0, (state.decoder.capacity or OWN_STEPS) - width + 1, width)
