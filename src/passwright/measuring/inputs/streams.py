"""What a stream's state does beyond the samples: over a long run, and on other signals.

A state may settle, or grow for ever. One that grows can often be held at a bound, as the cell of an LSTM is only
read through a Tanh.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from passwright.base.child_process import Failure
from passwright.base.progress import with_progress
from passwright.measuring import policy
from passwright.verification.executable import Executable, Values
from passwright.verification.sequences.scripts import OWN_STEPS, Script
from passwright.verification.sequences.state import Past, State
from passwright.verification.tolerance import is_float

_GROWTH = 1.5
"""Steady growth doubles a number in twice the time, and a number that has settled gains nothing."""
_BEYOND = 1.2
"""A grid has at least this much headroom."""
_LEAST_BOUND = 16
"""Well beyond where the curves that read a state go flat."""
_SETTLING_STEPS = 24
"""Enough to fill the history of a filter with another signal."""


class LongRun(NamedTuple):
    steps: int
    last: Past
    held: dict[str, float]
    """For each state that grows and can be held, the magnitude at which it is."""
    unbounded: list[str]
    """The states that grow and can't be."""


class Stream:
    """The original, run along one script."""

    def __init__(self, state: State, script: Script, run: Executable) -> None:
        self._state, self._script, self._run = state, script, run

    def long_run(self, steps: int, names: Collection[str], starts: Iterable[Past], max_error: float) -> LongRun:
        """Find which of the named states grow. Holding one must be harmless after the run, and from the `starts`."""
        past, peaks, at_checkpoints = Past(), dict[str, np.ndarray](), []
        for number in with_progress("running the original for long", range(steps), steps):
            past = self._after(past, self._script.step(number))[1]
            for name in names:
                sizes = np.nan_to_num(np.abs(past.values[name].astype(np.float64)), nan=math.inf, posinf=math.inf)
                peaks[name] = np.maximum(peaks[name], sizes) if name in peaks else sizes
            if number + 1 in (steps // 4, steps // 2, steps):
                at_checkpoints.append(dict(peaks))
        found, starts = LongRun(steps, past, {}, []), [past, *starts]
        for name in names:
            quarter, half, end = (each[name] for each in at_checkpoints)
            growing = (half > _GROWTH * quarter) & (end > _GROWTH * half)
            if not (growing | np.isinf(end)).any():
                continue
            # One that settles late on this signal may go further on another, so it is held too if that is harmless.
            bound = self._harmless_bound(name, found.held, starts, max_error * policy.COST_OF_HOLDING)
            if bound is not None:
                found.held[name] = bound
            elif np.isinf(end).any() or self._outgrows(name, growing, float(end.max(initial=0)), past):
                found.unbounded.append(name)
        return found

    def states_after(self, vary: Callable[[Values], Mapping[str, Values]]) -> dict[str, Values]:
        """For each way in which a step is varied, by its name, the state after some steps that are all varied so."""
        pasts: dict[str, Past] = {}
        for number in range(_SETTLING_STEPS):
            for name, new in vary(self._script.step(number)).items():
                with contextlib.suppress(Failure):
                    pasts[name] = self._after(pasts.get(name, Past()), new)[1]
        return {name: past.values for name, past in pasts.items()}

    def _outgrows(self, name: str, growing: np.ndarray, peak: float, last: Past) -> bool:
        """Whether these elements go on growing once they are the state's largest. A slow average does not."""
        reached = last.values[name]
        if not growing.any() or not is_float(reached.dtype):
            return bool(growing.any())
        start = np.asarray(np.where(growing, np.copysign(_BEYOND * peak, reached), reached), reached.dtype)
        past = Past(last.values | {name: start})
        for number in range(OWN_STEPS):
            past = self._after(past, self._script.step(number))[1]
        return bool((np.abs(past.values[name]) > np.abs(start))[growing].any())

    def _harmless_bound(
        self, name: str, held: Mapping[str, float], starts: list[Past], max_error: float
    ) -> float | None:
        """Twice the least power of two at which the state can be clipped. It must be well below what was reached."""
        reached = starts[0].values[name]
        if not is_float(reached.dtype) or not np.isfinite(reached).all():
            return None
        free, bound = [self._outputs(start, {}) for start in starts], _LEAST_BOUND
        while 2 * bound < np.abs(reached).max():
            clipped = (self._outputs(start, {**held, name: bound}) for start in starts)
            if all(_agree(want, got, max_error) for want, got in zip(free, clipped)):
                return 2.0 * bound
            bound *= 2
        return None

    def _outputs(self, past: Past, bounds: Mapping[str, float]) -> list[np.ndarray]:
        """Each output but the state over some steps, before each of which states are clipped to their bounds."""
        steps = []
        for number in range(OWN_STEPS):
            clipped = {name: np.clip(past.values[name], -bound, bound) for name, bound in bounds.items()}
            outputs, past = self._after(Past(past.values | clipped), self._script.step(number))
            steps.append(
                [each for name, each in outputs.items() if name not in self._state.outputs] or outputs.values()
            )
        return [np.concatenate([np.ravel(each) for each in output]).astype(np.float64) for output in zip(*steps)]

    def _after(self, past: Past, new: Values) -> tuple[Values, Past]:
        outputs = self._run(self._state.feed(past, new))
        return outputs, self._state.after(past, new, outputs)


def _agree(want: list[np.ndarray], got: list[np.ndarray], max_error: float) -> bool:
    return all(a.shape == b.shape and np.linalg.norm(b - a) <= max_error * np.linalg.norm(a) for a, b in zip(want, got))
