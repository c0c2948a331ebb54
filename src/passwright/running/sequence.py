"""One sequence of calls to a model with state."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from passwright.base.errors import InputError
from passwright.base.wording import listed, suggestion
from passwright.verification.executable import Values
from passwright.verification.inputs.sample_files import read_sample
from passwright.verification.sequences.state import Decoder, Past, State


class Stepper(NamedTuple):
    """A loaded model, and what it carries."""

    state: State
    step: Callable[[Past, Values], tuple[Values, Past]]
    """From the past and the new inputs, to the outputs and the next past."""
    inputs: Collection[str]
    """The names of all the model's inputs."""


def stepper_for(state: State, run: Callable[[Values], Values], inputs: Collection[str]) -> Stepper:
    def step(past: Past, new: Values) -> tuple[Values, Past]:
        outputs = run(state.feed(past, new))
        return outputs, state.after(past, new, outputs)

    return Stepper(state, step, inputs)


class Sequence:
    """Keeps the state of one sequence between calls. `Runner.sequence` makes one, and threads may not share it.

    Call it with the inputs that no output gives, and it returns the outputs that are not fed back. A decoder takes any
    number of new tokens, and gets its mask and positions by itself. A mask that you give covers only the new tokens.
    An input that is left out keeps its last value. If a call fails, the sequence is as it was before.
    """

    def __init__(self, model: Stepper, prefill: Stepper | None = None) -> None:
        self._model, self._prefill, self._past = model, prefill, Past()
        self._lasting: Values = {}

    @property
    def length(self) -> int:
        """How many tokens a decoder has been given, or else how many calls there were."""
        return self._past.calls if self._model.state.decoder is None else self._past.length

    @property
    def capacity(self) -> int | None:
        """How many tokens it can take in all, if the cache is static."""
        return self._model.state.decoder.capacity if self._model.state.decoder else None

    def __call__(self, inputs: object) -> dict[str, Any]:
        """From a mapping by name or an `.npz` file, or from a decoder's tokens alone, to arrays by output name."""
        state, given = self._model.state, self._named(inputs)
        if state.decoder is None:
            outputs, past = self._model.step(self._past, self._lasting | given)
        else:
            outputs, past = self._decode(state.decoder, given)
        carried = {each.input.name for each in state.carried}
        self._lasting |= {name: each for name, each in given.items() if name not in carried | self._per_token_inputs()}
        self._past = past
        return {name: each for name, each in outputs.items() if name not in state.outputs} or outputs

    def _per_token_inputs(self) -> set[str]:
        decoder = self._model.state.decoder
        return set() if decoder is None else {port.name for port in (*decoder.tokens, decoder.mask) if port}

    def _named(self, inputs: Any) -> Values:
        state, decoder = self._model.state, self._model.state.decoder
        if isinstance(inputs, str | os.PathLike):
            inputs = read_sample(inputs, []).contents([])
        if not isinstance(inputs, Mapping):
            if decoder is None:
                raise InputError("give a sequence its inputs by name")
            inputs = {decoder.tokens[0].name: np.atleast_2d(inputs)}
        own = {each.input.name for each in state.carried if each.axis is not None or self._past.calls}
        own |= {port.name for port in (*decoder.positions, decoder.switch) if port} if decoder else set()
        if clashes := sorted(own.intersection(inputs)):
            raise InputError(f"the sequence keeps '{clashes[0]}' by itself; leave it out")
        self._refuse_misnamed(inputs, own)
        return {name: np.array(np.asarray(each)) for name, each in inputs.items()}  # the caller may fill them again

    def _refuse_misnamed(self, given: Collection[str], own: Collection[str]) -> None:
        """Refuse a name that may be meant for an input, which would silently be filled in or keep its last value.

        Other extras, such as a tokenizer adds, are harmless.
        """
        known = dict.fromkeys([*self._model.inputs, *(self._prefill.inputs if self._prefill else ())])
        absent = [name for name in known if name not in given]
        left_out = [name for name in absent if name not in own]
        for name in given:
            if name in known:
                continue
            if hint := suggestion(name, absent):
                raise InputError(f"'{name}' is no input of the model{hint}")
            if left_out:
                names = listed([f"'{each}'" for each in left_out], 4)
                raise InputError(f"'{name}' is no input of the model; leave it out, or give it as {names}")

    def _decode(self, decoder: Decoder, given: Values) -> tuple[Values, Past]:
        past, results, rows = self._past, list[Values](), self._per_token_inputs().intersection(given)
        for model, start, end in self._chunks(decoder, self._count(decoder, given)):
            new = self._lasting | given | {name: given[name][:, start:end] for name in rows}
            if model is self._model and decoder.switch is None:
                _require_kept(model.state, past.values | new)
            outputs, past = model.step(past, new)
            assert model.state.decoder is not None
            per_token = model.state.decoder.per_token.intersection(outputs)
            results.append(outputs | {name: outputs[name][:, : end - start] for name in per_token})
        joined = {name: np.concatenate([each[name] for each in results], 1) for name in per_token}
        return results[-1] | joined, past

    def _count(self, decoder: Decoder, given: Values) -> int:
        """How many tokens are new. Refuse any that the sequence can't take."""
        name, rank = decoder.tokens[0].name, len(decoder.tokens[0].dims)
        if name not in given or given[name].ndim != rank or not given[name].size:
            raise InputError(f"give '{name}' with {rank} axes: the batch, then at least one new token")
        batch, count = given[name].shape[:2]
        wanted = decoder.tokens[0].dims[0] if self._past.is_open is None else len(self._past.is_open)
        if wanted not in (None, batch):
            raise InputError(f"'{name}' has a batch of {batch}, and the sequence one of {wanted}")
        for other in self._per_token_inputs():
            is_optional = decoder.mask is not None and other == decoder.mask.name and other not in given
            if not is_optional and np.shape(given.get(other, ()))[:2] != (batch, count):
                raise InputError(f"'{other}' must cover the same {batch} by {count} new tokens as '{name}'")
        if decoder.capacity is not None and self.length + count > decoder.capacity:
            raise InputError(
                f"the cache holds {decoder.capacity} tokens, and {self.length} and {count} more are too many; "
                "start a new sequence, or make the model again with a larger --static-cache"
            )
        return int(count)

    def _chunks(self, decoder: Decoder, count: int) -> Iterator[tuple[Stepper, int, int]]:
        """The calls for so many tokens: to the prefill graph while its chunk fits into the cache, then one by one."""
        start = 0
        while start < count:
            model = self._prefill if self._prefers_prefill(self.length + start, count - start) else self._model
            assert model is not None and model.state.decoder is not None
            end = min(start + (model.state.decoder.width or count), count)
            yield model, start, end
            start = end

    def _prefers_prefill(self, done: int, left: int) -> bool:
        if self._prefill is None or (decoder := self._prefill.state.decoder) is None:
            return False
        assert decoder.width and decoder.capacity
        # Padding would end up in a recurrent state, or in an output that is for the last token alone.
        state = self._prefill.state
        takes_padding = decoder.per_token and len(state.caches) == len(state.carried)
        kept = any(each.is_kept for each in self._model.state.carried)
        if done + decoder.width > decoder.capacity:
            return False
        return left >= decoder.width or bool(takes_padding and (left > 1 or (kept and not done)))


def _require_kept(state: State, known: Values) -> None:
    if missing := [each.input.name for each in state.carried if each.is_kept and each.input.name not in known]:
        raise InputError(
            f"'{missing[0]}' is computed by the prefill graph, which is not there or can't take this prompt; "
            "give it with the first call, or make the model with --prefill"
        )
