"""Long sequences from short samples: a prompt is continued by the model itself, and a signal is repeated."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from passwright.base.child_process import Failure
from passwright.base.progress import report_progress, with_progress
from passwright.verification.executable import Values
from passwright.verification.sequences.state import Decoder, Past, State

OWN_STEPS = 64
"""So many steps are derived one by one. A longer text then starts over."""
_LONGEST_STRIDE = 128

Runnable = Callable[[Values], Values]


@dataclass(frozen=True)
class Script:
    """The inputs of each step of one sequence, which do not depend on the model that is fed them."""

    steps: Sequence[Values]
    """For a decoder, one token each. They are repeated without end."""
    fixed: Values
    """The inputs that are the same in each step, and those that start the state."""

    def step(self, number: int, count: int = 1) -> Values:
        """The new inputs of a call that starts at this step, and takes `count` tokens."""
        steps = [self.steps[at % len(self.steps)] for at in range(number, number + count)]
        if count == 1:
            return self.fixed | steps[0]
        return self.fixed | {name: np.concatenate([each[name] for each in steps], 1) for name in steps[0]}


def scripts_from(samples: Sequence[Values], state: State, run: Runnable, count: int, length: int) -> list[Script]:
    """Make sequences of samples: a decoder's are prompts, and any other model's are steps of one signal."""
    if state.decoder is not None:
        prompts = itertools.islice(itertools.cycle(samples), count)
        return [_continued(prompt, state, run, min(length, OWN_STEPS), seed) for seed, prompt in enumerate(prompts)]
    carried = {each.input.name for each in state.carried}
    alike = [each for each in samples if list(map(np.shape, each.values())) == list(map(np.shape, samples[0].values()))]
    steps = [{name: array for name, array in each.items() if name not in carried} for each in alike]
    return [Script(steps, {name: array for name, array in samples[0].items() if name in carried})]


def pasts_at(stops: Iterable[int], script: Script, state: State, run: Runnable) -> Iterator[Past]:
    """What the sequence holds after each of these numbers of steps, which rise."""
    past, done = Past(), 0
    stride = 1 if state.decoder is None else state.decoder.width or _LONGEST_STRIDE
    for stop in stops:
        while done < stop:
            report_progress("running the original step by step", done, stop)
            new = script.step(done, count := min(stride, stop - done))
            try:
                past, done = state.after(past, new, run(state.feed(past, new))), done + count
            except Failure:
                if count == 1:
                    raise
                stride = 1  # traced with one token, whatever its inputs declare
        yield past


def _continued(sample: Values, state: State, run: Runnable, length: int, seed: int) -> Script:
    """The sample's tokens, and then those that the model itself would draw. The sample's cache plays no part."""
    decoder = state.decoder
    assert decoder is not None
    prompt = _without_padding(sample, decoder)
    own = {port.name for port in (*decoder.tokens, *decoder.own_ports)}
    grown = {each.input.name for each in state.carried if each.axis is not None}
    fixed = {name: array for name, array in sample.items() if name not in own | grown}
    rng, past, steps, outputs = np.random.default_rng(seed), Past(), list[Values](), Values()
    for number in with_progress("continuing the prompt", range(length), length):
        step = prompt[number % len(prompt)]
        if number >= len(prompt) and decoder.vocabulary:
            tokens = decoder.tokens[0]
            step = step | {tokens.name: _drawn(outputs, decoder, len(step[tokens.name]), rng).astype(tokens.dtype)}
        outputs = run(state.feed(past, fixed | step))
        past = state.after(past, fixed | step, outputs)
        steps.append(step)
    kept = {each.input.name: past.values[each.input.name] for each in state.carried if each.is_kept}
    return Script(steps, fixed | kept)


def _without_padding(sample: Values, decoder: Decoder) -> list[Values]:
    """One step for each token that is open in all rows, or else for the last."""
    count = sample[decoder.tokens[0].name].shape[1]
    mask = sample.get(decoder.mask.name) if decoder.mask else None
    columns = np.arange(count) if mask is None else np.flatnonzero(mask[:, -count:].all(0))
    return [{port.name: sample[port.name][:, [at]] for port in decoder.tokens} for at in columns.tolist() or [-1]]


def _drawn(outputs: Values, decoder: Decoder, batch: int, rng: np.random.Generator) -> np.ndarray:
    """The next token of each row: by the model's logits, or else any. Always taking the best would soon loop."""
    assert decoder.vocabulary is not None
    logits = next((each for each in outputs.values() if np.shape(each)[-1:] == (decoder.vocabulary,)), None)
    scores = np.zeros((batch, 1)) if logits is None else logits.reshape(batch, -1, decoder.vocabulary)[:, 0]
    return np.asarray((scores + rng.gumbel(size=(batch, decoder.vocabulary))).argmax(-1, keepdims=True))
