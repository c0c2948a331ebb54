"""Comparing a decoder that has a static cache with the original, at an empty, a partly full and a full cache."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from passwright.verification.executable import Values
from passwright.verification.sequences.scripts import Runnable, Script, pasts_at
from passwright.verification.sequences.state import Past, State

WithState = tuple[State, Runnable]
"""A model, with what it carries."""

_PADDING = 2


def stops_for(state: State) -> list[int]:
    """List the numbers of tokens at which a static cache is empty, nearly so, half full, and full."""
    assert state.decoder is not None and state.decoder.capacity and state.decoder.width
    room = state.decoder.capacity - state.decoder.width
    return sorted({0, min(1, room), room // 2, room})


def stepwise_comparisons(
    script: Script, original: WithState, static: WithState, takes_padding: bool
) -> Iterator[tuple[Values, Values]]:
    """Pairs of the expected and the actual outputs. If the original `takes_padding`, one sequence starts with some."""
    stops = stops_for(static[0])
    for past in pasts_at(stops, script, *original):
        yield _compared(past, script, original, static)
        if takes_padding and past.length == stops[-1] > _PADDING:
            assert past.is_open is not None
            is_open = past.is_open.copy()
            is_open[-1, :_PADDING] = False
            yield _compared(dataclasses.replace(past, is_open=is_open), script, original, static)


def _compared(past: Past, script: Script, original: WithState, static: WithState) -> tuple[Values, Values]:
    (state, run), (static_state, run_static) = original, static
    decoder, static_decoder = state.decoder, static_state.decoder
    assert decoder is not None and static_decoder is not None and static_decoder.width and static_decoder.capacity
    width = static_decoder.width
    feed = static_state.feed(past, script.step(past.length, width))
    unused = static_decoder.capacity - width - past.length
    for each in static_state.carried:
        if each.axis is not None:  # what an unused entry holds must not matter
            np.moveaxis(feed[each.input.name], each.axis, 0)[:unused] = 1
    if all(len(port.dims) < 2 for port in decoder.positions):  # then the original counts its padding too
        (port,) = static_decoder.positions
        feed[port.name] = 0 * feed[port.name] + np.arange(past.length, past.length + width, dtype=port.dtype)
    actual = run_static(feed)

    # Token by token, which shows that no token sees a later one.
    steps = []
    for number in range(past.length, past.length + width):
        steps.append(outputs := run(state.feed(past, new := script.step(number))))
        past = state.after(past, new, outputs)
    expected = {name: steps[-1][name] for name in actual}
    expected |= {name: np.concatenate([each[name] for each in steps], 1) for name in static_decoder.per_token}
    for each in (each for each in state.carried if each.output in actual):
        held = past.values[each.input.name]
        expected[each.output] = held if each.axis is None else np.take(held, range(-width, 0), each.axis)
    return expected, actual
