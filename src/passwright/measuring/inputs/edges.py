"""Edge cases within the ranges of the inputs, derived from one sample."""

import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from passwright.base.interval import Interval
from passwright.measuring.inputs.ranges import UNIT
from passwright.verification.executable import Values
from passwright.verification.harness import InputSpec
from passwright.verification.inputs.stated_ranges import InputRanges
from passwright.verification.tolerance import is_float

_QUIETER = 32
"""30 dB, which is about a whisper beside speech."""
_RANDOM_CORNERS = 3
"""Each is a run of the model, and more seldom find a larger value."""
_FILLS = {"a fill of -10,000": -1e4, "the lowest float": float(np.finfo(np.float32).min), "-inf": -np.inf}


class InputRole(enum.Enum):
    """What an input is to the model, which decides how it is varied."""

    SIGNAL = enum.auto()
    COUNT = enum.auto()
    INDEX = enum.auto()
    MASK = enum.auto()
    ADDITIVE_MASK = enum.auto()
    FLAG = enum.auto()


_Change = Callable[[np.ndarray, Interval], np.ndarray]


class Edge(NamedTuple):
    description: str
    changes: Mapping[InputRole, _Change]
    is_faint: bool = False
    """Whether its outputs may be much smaller than a sample's."""
    is_held_out: bool = False
    is_ordinary: bool = False
    """Whether users do bring such inputs."""


def edge_feeds(
    feed: Values, specs: Sequence[InputSpec], ranges: InputRanges, *, has_corners: bool
) -> Iterator[tuple[Edge, Values]]:
    """Yield each edge that changes the feed, with the changed feed.

    The corners of the ranges are unlike any data, and make the values inside a model the largest.
    """
    roles, rng = roles_in(feed, specs, ranges), np.random.default_rng(0)
    for edge in (*_edges(rng), *(_corners(rng) if has_corners else ())):
        changed = {
            name: within(edge.changes[role](feed[name].astype(np.float64), ranges.get(name, UNIT)), feed[name].dtype)
            for name, role in roles.items()
            if role in edge.changes
        }
        if not all(np.array_equal(array, feed[name]) for name, array in changed.items()):
            only_changes_caches = all(spec.is_cache for spec in specs if spec.name in changed)
            yield edge._replace(is_ordinary=edge.is_ordinary and not only_changes_caches), feed | changed


def roles_in(feed: Values, specs: Sequence[InputSpec], ranges: InputRanges) -> dict[str, InputRole]:
    """The role of each input that can be varied."""
    return {spec.name: role for spec in specs if np.size(feed.get(spec.name, ())) and (role := _role(spec, ranges))}


def within(values: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    """The numbers as the nearest ones of the dtype."""
    if dtype.kind in "iu":  # a float64 near int64's ends would round past them
        values = np.clip(np.rint(values), max(np.iinfo(dtype).min, -(2**62)), min(np.iinfo(dtype).max, 2**62))
    with np.errstate(over="ignore"):
        return np.array(values, dtype, order="C")


def mapped_onto(values: np.ndarray, target: Interval) -> np.ndarray:
    """The values shifted and stretched to fill the interval. If they are all alike, they become its outer end."""
    low, high = values.min(), values.max()
    if low == high:
        return np.full_like(values, max(target, key=abs))
    return np.asarray(np.clip(target.low + (values - low) / (high - low) * (target.high - target.low), *target))


def _role(spec: InputSpec, ranges: InputRanges) -> InputRole | None:
    """None for an input that stays as it is."""
    is_single = spec.dims is not None and set(spec.dims) <= {1}
    if spec.dtype == np.bool_:
        return InputRole.FLAG if is_single else InputRole.MASK
    if spec.dtype is None or spec.name not in ranges or spec.sets_sizes:
        return None
    if ranges[spec.name].low == -np.inf:
        return InputRole.ADDITIVE_MASK
    if spec.bound is not None:
        return InputRole.INDEX
    if is_float(spec.dtype):
        return InputRole.MASK if spec.is_mask and ranges[spec.name] == UNIT else InputRole.SIGNAL
    if ranges[spec.name] == UNIT:
        return InputRole.FLAG if is_single else InputRole.MASK
    return InputRole.SIGNAL if spec.dtype.itemsize == 1 else InputRole.COUNT


def _edges(rng: np.random.Generator) -> Iterator[Edge]:
    def anywhere(values: np.ndarray, allowed: Interval) -> np.ndarray:
        drawn = np.asarray(rng.uniform(*allowed, values.shape))
        drawn.flat[-1] = allowed.high
        return drawn

    def any_row(values: np.ndarray, allowed: Interval) -> np.ndarray:
        return anywhere(values, Interval(max(allowed.low, min(allowed.high, 0)), allowed.high))

    def from_the_end(values: np.ndarray, allowed: Interval) -> np.ndarray:
        return np.asarray(np.maximum(values - allowed.high - 1, allowed.low))

    def silent(values: np.ndarray, allowed: Interval) -> np.ndarray:
        return np.zeros_like(values) if allowed.low <= 0 <= allowed.high else values

    def quiet(values: np.ndarray, allowed: Interval) -> np.ndarray:
        return values / _QUIETER if allowed.low <= 0 <= allowed.high else values

    yield Edge(
        "values across each whole range",
        {
            InputRole.SIGNAL: _stretched,
            InputRole.COUNT: anywhere,
            InputRole.INDEX: any_row,
            InputRole.FLAG: lambda flag, _: 1 - flag,
        },
    )
    yield Edge(
        "the top of each range",
        {
            InputRole.SIGNAL: lambda values, allowed: mapped_onto(values, Interval(allowed.middle, allowed.high)),
            InputRole.COUNT: lambda values, allowed: np.maximum(values + allowed.high - values.max(), allowed.low),
            InputRole.MASK: lambda mask, _: _padded(mask),
            InputRole.ADDITIVE_MASK: lambda mask, _: np.where(_padded(mask), mask, -1e9),
        },
    )
    yield Edge(
        "the bottom of each range",
        {
            InputRole.SIGNAL: lambda values, allowed: mapped_onto(values, Interval(allowed.low, allowed.middle)),
            InputRole.COUNT: lambda values, allowed: np.minimum(values + allowed.low - values.min(), allowed.high),
            InputRole.INDEX: from_the_end,
        },
    )
    # What is left of a value in silence is an epsilon or its reciprocal, and no scale should follow that.
    yield Edge("silence", {InputRole.SIGNAL: silent}, is_faint=True, is_held_out=True, is_ordinary=True)
    yield Edge("a very quiet input", {InputRole.SIGNAL: quiet}, is_faint=True)
    yield Edge("a mask that closes the first tokens", {InputRole.MASK: lambda mask, _: np.flip(_padded(mask))})
    yield Edge("a row that is all padding", {InputRole.MASK: lambda mask, _: _with_closed_row(mask)})
    for name, fill in _FILLS.items():
        yield Edge(f"a row that is closed by {name}", {InputRole.ADDITIVE_MASK: _closing_with(fill)})


def _corners(rng: np.random.Generator) -> Iterator[Edge]:
    yield Edge("inputs that are all at the top", {InputRole.SIGNAL: lambda values, allowed: 0 * values + allowed.high})
    yield Edge(
        "inputs that are all at the bottom", {InputRole.SIGNAL: lambda values, allowed: 0 * values + allowed.low}
    )
    for _ in range(_RANDOM_CORNERS):
        yield Edge(
            "inputs at either end", {InputRole.SIGNAL: lambda values, allowed: rng.choice(allowed, values.shape)}
        )


def _stretched(values: np.ndarray, allowed: Interval) -> np.ndarray:
    """Stretched until they touch an end of the range. Zero stays zero, if the range holds it."""
    if not allowed.low <= 0 <= allowed.high or not values.any():
        return mapped_onto(values, allowed)
    gains = [end / extreme for end, extreme in zip(allowed, (values.min(), values.max())) if end * extreme > 0]
    return np.asarray(np.clip(values * min(gains, default=1), *allowed))


def _padded(like: np.ndarray) -> np.ndarray:
    """A mask in which the second half of each row is closed."""
    mask: np.ndarray = np.ones(like.shape or (1,))
    mask[..., (mask.shape[-1] + 1) // 2 :] = 0
    return mask.reshape(like.shape)


def _with_closed_row(like: np.ndarray) -> np.ndarray:
    rows = _padded(like).reshape(-1, like.shape[-1] if like.ndim else 1)
    rows[-1] = 0
    return rows.reshape(like.shape)


def _closing_with(fill: float) -> _Change:
    return lambda mask, _: np.where(_with_closed_row(mask), mask, fill)
