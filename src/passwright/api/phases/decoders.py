"""The phases for a model with state."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from passwright.api.build import Build
from passwright.api.options import PREFILL, Options
from passwright.api.phases.editing import edited
from passwright.base.child_process import Failure
from passwright.base.errors import InputError
from passwright.base.progress import in_phase
from passwright.measuring.inputs.cases import script_count
from passwright.verification.executable import Values
from passwright.verification.harness import Harness, InputSpec
from passwright.verification.inputs.feeds import GENERATED, Feeds, Origin, conformed
from passwright.verification.sequences.comparing import stops_for
from passwright.verification.sequences.scripts import pasts_at, scripts_from
from passwright.verification.sequences.state import Decoder, Past, State
from passwright.verification.tolerance import is_float

_MOST_PROMPTS = 16
"""Each is continued to the end of the cache."""


@in_phase("making the cache static")
def make_cache_static(build: Build, options: Options) -> Build:
    """Make the edit, and replace the samples, which are prompts for the original, by steps of the new model."""
    if options.static_cache is None:
        return build
    if build.frontend.name != "onnx":
        raise InputError("a static cache is for ONNX models only; export the decoder with its cache first")
    from passwright.onnx.decoders.static_cache import StaticCache, decoder_roles

    original = build.frontend.harness(build.model, build.file)
    pairs = options.state or {}

    def state_given(sample: Values | None) -> State:
        return decoder_roles(build.frontend.clone(build.model), sample, pairs).state

    prompts = _prompts(build.feeds, original, state_given)
    state = state_given(prompts[0])
    if not (scripts := build.precedent.scripts if build.precedent else ()):
        is_fixed_point = any(each.is_fixed_point for each in build.formats_offered)
        count = max(len(prompts), script_count(is_fixed_point=is_fixed_point))
        try:
            with original.load() as run:
                scripts = scripts_from(prompts, state, run, count, options.static_cache)
        except Failure as failure:
            raise InputError(f"the original can't make {options.static_cache} steps: {failure.detail}") from failure
    prefill, is_prefill = build.graph.prefill_tokens, build.graph.name == PREFILL
    pair = f"{options.static_cache} {prefill} {original.digest()}" if prefill else None
    width = prefill if prefill and is_prefill else 1
    edit = StaticCache(options.static_cache, width, prompts[0], scripts[0], pairs, is_prefill, pair)
    origin: Origin = "made up" if build.feeds.origin == "generated" else "derived"
    build = edited(dataclasses.replace(build, feeds=Feeds(prompts[:1], origin)), edit, options)
    if origin == "made up" and any(is_float(array.dtype) for array in scripts[0].step(0).values()):
        return dataclasses.replace(build, feeds=GENERATED)  # made-up numbers say nothing about the range of an input

    static = build.frontend.harness(build.model)
    layout = static.state({})
    assert layout is not None
    with original.load() as run:
        pasts = list(pasts_at(stops_for(layout), scripts[0], state, run))
    # Edge cases are derived from the first sample, so that is one with a cache.
    steps = [layout.feed(past, scripts[0].step(past.length, edit.width)) for past in pasts[::-1][:3]]
    return dataclasses.replace(build, feeds=Feeds(steps, origin), scripts=scripts)


def remember_state(build: Build, options: Options) -> Build:
    """Write a stream's state into the metadata, as lowering or quantising may have hidden it."""
    if build.frontend.name != "onnx" or not (build.fit or build.target.backends or options.state):
        return build
    from passwright.onnx.decoders.metadata import write_state

    if build.fit is not None:
        state = build.fit.testbed.cases.state
    else:
        state = None if build.verifier is None else build.verifier.harness.state(options.state or {})
    if state is not None and state.decoder is None and not build.is_written:
        write_state(build.model, state)
    return build


def _prompts(given: Feeds, original: Harness, state_given: Callable[[Values | None], State]) -> list[Values]:
    """Make whole feeds of the prompts. Like a tokenizer's output, one may lack what a sequence fills by itself."""
    if given.origin != "generated":
        with contextlib.suppress(InputError):
            return list(itertools.islice(given.for_model(original), _MOST_PROMPTS))
    state = state_given(None)
    assert state.decoder is not None
    filled = {port.name for port in state.decoder.own_ports} | {each.input.name for each in state.carried}
    if given.origin == "generated":
        return [
            state.feed(Past(), _made_up([spec for spec in original.inputs if spec.name not in filled], state.decoder))
        ]
    specs = [
        dataclasses.replace(spec, default=lambda: np.empty(0)) if spec.name in filled else spec
        for spec in original.inputs
    ]
    prompts = (conformed(each, specs) for each in itertools.islice(given.items, _MOST_PROMPTS))
    return [state.feed(Past(), each) | each for each in prompts]


def _made_up(specs: Sequence[InputSpec], decoder: Decoder) -> Values:
    """A few tokens, in a batch of one unless the model has another."""
    rng, tokens, prompt = np.random.default_rng(0), {port.name for port in decoder.tokens}, {}
    for spec in (spec for spec in specs if spec.default is None):
        guesses = (decoder.tokens[0].dims[0] or 1, 4)[: 1 + (spec.name in tokens)]
        dims = [guesses[at] if isinstance(d, str) and at < len(guesses) else d for at, d in enumerate(spec.dims or ())]
        if spec.dtype is None or spec.dims is None or not all(isinstance(dim, int) for dim in dims):
            raise InputError(
                f"nothing tells the shape of '{spec.name}'; pass a prompt with --inputs, or fix it with --dim"
            )
        if is_float(spec.dtype):
            prompt[spec.name] = rng.standard_normal(dims).astype(spec.dtype)  # type: ignore[arg-type]
        else:
            prompt[spec.name] = rng.integers(0 if spec.bound else 1, spec.bound or 2, dims).astype(spec.dtype)  # type: ignore[arg-type]
    return prompt
