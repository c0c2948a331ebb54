"""Comparing a decoder that has a static cache with the original, at every length of the cache or at many."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from passwright.verification.executable import Values
from passwright.verification.sequences.scripts import Runnable, Script, pasts_at
from passwright.verification.sequences.state import Decoder, Past, State

WithState = tuple[State, Runnable]
"""A model, with what it carries."""

_PADDING = 2
_MOST_TOKENS = 128
"""About so many tokens are compared. Each takes a run of the original."""
_FEWEST_LENGTHS = 4
"""However many tokens a call takes, this leaves room for two lengths that are drawn."""


def stops_for(state: State) -> list[int]:
    """List the numbers of tokens at which a static cache is empty, nearly so, half full, and full."""
    assert state.decoder is not None and state.decoder.capacity and state.decoder.width
    room = state.decoder.capacity - state.decoder.width
    return sorted({0, min(1, room), room // 2, room})


def _compared_lengths(state: State) -> list[int]:
    """List every length of a short cache. Of a long one, list a run at each end and others that are drawn.

    Evenly spaced lengths could all miss a fault that has a period.
    """
    assert state.decoder is not None and state.decoder.width
    stops, count = stops_for(state), max(_MOST_TOKENS // state.decoder.width, _FEWEST_LENGTHS)
    lengths, run = list(range(stops[-1] + 1)), count // 4
    if len(lengths) <= count:
        return lengths
    drawn = np.random.default_rng(0).choice(lengths[run:-run], count - 2 * run, replace=False)
    return sorted({*stops, *lengths[:run], *drawn.tolist(), *lengths[-run:]})


def stepwise_comparisons(
    script: Script, original: WithState, static: WithState, *, takes_padding: bool, counts_padding: bool
) -> Iterator[tuple[Values, Values]]:
    """Yield pairs of the expected and the actual outputs.

    With `takes_padding`, one sequence starts with some. With `counts_padding`, the original counts that among its
    tokens, so both models are given positions that count it too.
    """
    stops = _compared_lengths(static[0])
    for past in pasts_at(stops, script, *original):
        yield _compared(past, script, original, static, counts_padding)
        if takes_padding and past.length == stops[-1] > _PADDING:
            assert past.is_open is not None
            is_open = past.is_open.copy()
            is_open[-1, :_PADDING] = False
            yield _compared(dataclasses.replace(past, is_open=is_open), script, original, static, counts_padding)


def _positions_from(start: int, feed: Values, decoder: Decoder) -> Values:
    """Number the new tokens from `start` on, in the inputs that have positions for each row."""
    held = {port.name: feed[port.name] for port in decoder.positions if len(port.dims) == 2}
    return {name: np.indices(each.shape, each.dtype)[1] + start for name, each in held.items()}


def _compared(
    past: Past, script: Script, original: WithState, static: WithState, counts_padding: bool
) -> tuple[Values, Values]:
    (state, run), (static_state, run_static) = original, static
    decoder, static_decoder = state.decoder, static_state.decoder
    assert decoder is not None and static_decoder is not None and static_decoder.width and static_decoder.capacity
    width = static_decoder.width
    feed = static_state.feed(past, script.step(past.length, width))
    unused = static_decoder.capacity - width - past.length
    for each in static_state.carried:
        if each.axis is not None:  # what an unused entry holds must not matter
            np.moveaxis(feed[each.input.name], each.axis, 0)[:unused] = 1
    if counts_padding:
        feed |= _positions_from(past.length, feed, static_decoder)
    actual = run_static(feed)

    # Token by token, which shows that no token sees a later one.
    steps = []
    for number in range(past.length, past.length + width):
        feed = state.feed(past, new := script.step(number))
        if counts_padding:
            feed |= _positions_from(number, feed, decoder)
        steps.append(outputs := run(feed))
        past = state.after(past, new, outputs)
    expected = {name: steps[-1][name] for name in actual}
    expected |= {name: np.concatenate([each[name] for each in steps], 1) for name in static_decoder.per_token}
    for each in (each for each in state.carried if each.output in actual):
        held = past.values[each.input.name]
        expected[each.output] = held if each.axis is None else np.take(held, range(-width, 0), each.axis)
    return expected, actual
