"""What a model carries from one call to the next, and how each call's feed is made from that."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from passwright.verification.executable import Values


class Port(NamedTuple):
    """An input that a sequence fills by itself."""

    name: str
    dtype: np.dtype[Any]
    dims: tuple[int | None, ...]
    """None for a dynamic one."""


class Carried(NamedTuple):
    """An output that is fed back as an input."""

    input: Port
    output: str
    axis: int | None = None
    """For a cache, the axis along which it gains an entry for each token."""
    is_kept: bool = False
    """Whether the first call computes it for all others, as with the keys of an encoder's output."""

    @property
    def is_static(self) -> bool:
        """Whether it is a cache of fixed size. Its entries are at the end, and only the new ones come out."""
        return self.axis is not None and self.input.dims[self.axis] is not None

    def empty(self, batch: int) -> np.ndarray:
        dims = [batch if dim is None else dim for dim in self.input.dims]
        if self.axis is not None:
            dims[self.axis] = 0
        return np.zeros(dims, self.input.dtype)

    def fed(self, held: np.ndarray) -> np.ndarray:
        """The array for the model, from the one that a sequence holds."""
        if self.axis is None or (room := self.input.dims[self.axis]) is None:
            return held
        unused = [(room - size if axis == self.axis else 0, 0) for axis, size in enumerate(held.shape)]
        return np.pad(held, unused)

    def held_after(self, held: np.ndarray, made: np.ndarray, count: int | None) -> np.ndarray:
        """What to hold once the model has `made` its output. Only the first `count` tokens were no padding."""
        if self.axis is None or not self.is_static:
            return made
        return np.concatenate([held, made[(*[slice(None)] * self.axis, slice(count))]], self.axis)


@dataclass(frozen=True)
class Decoder:
    """The roles of the other inputs of a model with a cache. Each has the batch first, and then the tokens."""

    tokens: tuple[Port, ...]
    """Those that the user gives for each token. The first holds the tokens themselves, or their embeddings."""
    mask: Port | None = None
    """1 for each of the past and the new tokens that is no padding."""
    positions: tuple[Port, ...] = ()
    switch: Port | None = None
    """The condition of an If that chooses between a graph for the first call, and one for the others."""
    switch_for_cache: bool = True
    vocabulary: int | None = None
    per_token: frozenset[str] = frozenset()
    """The outputs, beside the caches, that have a row for each token."""

    @property
    def width(self) -> int | None:
        """How many tokens a call takes, if that is fixed."""
        return self.tokens[0].dims[1]

    @property
    def capacity(self) -> int | None:
        """How many tokens a sequence may have in all, if the cache is static."""
        return None if self.mask is None else self.mask.dims[1]

    @property
    def own_ports(self) -> list[Port]:
        """Those that `bookkeeping` fills."""
        return [port for port in (self.mask, *self.positions, self.switch) if port is not None]

    def bookkeeping(self, is_open: np.ndarray, count: int) -> Values:
        """The mask, the positions and the switch, for the last `count` of the tokens that `is_open` describes."""
        total, feed = is_open.shape[1], {}
        if self.mask is not None:
            unused = (self.capacity or total) - total
            feed[self.mask.name] = np.pad(is_open, [(0, 0), (unused, 0)]).astype(self.mask.dtype)
        for port in self.positions:
            feed[port.name] = positions_for(port, is_open, count)
        if self.switch is not None:
            shape = [dim or 1 for dim in self.switch.dims]
            feed[self.switch.name] = np.full(shape, (total > count) == self.switch_for_cache, self.switch.dtype)
        return feed


def positions_for(port: Port, is_open: np.ndarray, count: int) -> np.ndarray:
    """Compute a position input. Where each row has its own, padding takes none; one number is the first new."""
    total = is_open.shape[1]
    if len(port.dims) == 2:
        found = np.maximum(is_open.cumsum(1) - 1, 0)[: port.dims[0], total - count :]
    elif port.dims in ((), (1,)):
        found = np.full([1] * len(port.dims), total - count)
    else:
        found = np.arange(total - count, total)
    return np.asarray(found, port.dtype)


@dataclass(frozen=True)
class Past:
    """All that a sequence holds between two calls. A call makes a new one, so a failed call changes nothing."""

    values: Values = field(default_factory=dict)
    """By input name. A cache has only the entries that are in use."""
    is_open: np.ndarray | None = None
    """For a decoder, whether each token so far is no padding."""
    calls: int = 0

    @property
    def length(self) -> int:
        return 0 if self.is_open is None else self.is_open.shape[1]


@dataclass(frozen=True)
class State:
    """What a model carries between calls. A step's `new` inputs are those that no output gives.

    A mask among them covers only the new tokens.
    """

    carried: tuple[Carried, ...]
    decoder: Decoder | None = None
    pair: str | None = None
    """Equal for a model with a static cache and the prefill graph that was made with it."""

    @property
    def outputs(self) -> frozenset[str]:
        return frozenset(each.output for each in self.carried)

    @property
    def caches(self) -> frozenset[str]:
        """The inputs that only the model itself can fill."""
        return frozenset(each.input.name for each in self.carried if each.axis is not None or each.is_kept)

    def feed(self, past: Past, new: Values) -> Values:
        """Make the inputs of the next call. Too few tokens for a static model are filled up at the end.

        The mask leaves those open: no earlier token sees them, and a model may take all padding to be on the left.
        """
        feed = dict(new)
        if (decoder := self.decoder) is not None:
            is_open = self._with_new(past, new)
            count = is_open.shape[1] - past.length
            spare = max((decoder.width or count) - count, 0)
            if spare:
                for name in (port.name for port in decoder.tokens):
                    feed[name] = np.concatenate([new[name], new[name][:, -1:].repeat(spare, 1)], 1)
            feed |= decoder.bookkeeping(np.pad(is_open, [(0, 0), (0, spare)], constant_values=True), count + spare)
        return feed | {each.input.name: each.fed(self._held(each, past, new)) for each in self.carried}

    def start(self, new: Values) -> Values:
        """What a sequence holds before its first call, which has these new inputs."""
        return {each.input.name: self._held(each, Past(), new) for each in self.carried}

    def after(self, past: Past, new: Values, outputs: Values) -> Past:
        is_open = None if self.decoder is None else self._with_new(past, new)
        count = None if is_open is None else is_open.shape[1] - past.length
        values = dict(past.values)
        for each in self.carried:
            held = self._held(each, past, new)
            is_settled = each.is_kept and (each.input.name in past.values or each.output not in outputs)
            values[each.input.name] = held if is_settled else each.held_after(held, outputs[each.output], count)
        return Past(values, is_open, past.calls + 1)

    def _held(self, carried: Carried, past: Past, new: Values) -> np.ndarray:
        """Find the current value of a carried input: from the past, as the first call gave it, or else empty."""
        if (held := past.values.get(carried.input.name, new.get(carried.input.name))) is not None:
            return np.asarray(held)
        given = [new[self.decoder.tokens[0].name]] if self.decoder else new.values()
        shape = max(map(np.shape, given), key=len, default=())
        return carried.empty(shape[0] if len(shape) > 1 else 1)

    def _with_new(self, past: Past, new: Values) -> np.ndarray:
        assert self.decoder is not None
        is_open = np.ones(new[self.decoder.tokens[0].name].shape[:2], bool)
        if self.decoder.mask is not None and self.decoder.mask.name in new:
            is_open = new[self.decoder.mask.name] != 0
        return is_open if past.is_open is None else np.concatenate([past.is_open, is_open], 1)
