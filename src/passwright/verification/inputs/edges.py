"""Variations of a feed that aim at what random inputs miss: thresholds, closed masks, and dimensions of one name."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from passwright.verification.executable import Values
from passwright.verification.harness import InputSpec, Place
from passwright.verification.inputs.generated import is_mask
from passwright.verification.tolerance import is_float

_MOST_PLACES = 4


def at_landmarks(feed: Values, specs: Sequence[InputSpec]) -> Iterator[Values]:
    """Feeds with floats on each landmark and well to either side of it. A small input needs several."""
    aims = {}
    for spec in specs:
        if spec.landmarks and spec.dtype is not None and is_float(spec.dtype) and np.size(feed.get(spec.name, ())):
            around = [each + side * (abs(each) / 2 or 0.5) for side in (1, -1, 0) for each in spec.landmarks[:8]]
            with np.errstate(all="ignore"):
                aims[spec.name] = (aimed := np.array(around).astype(spec.dtype))[np.isfinite(aimed)]
    for round_ in range(min(8, max((-(-len(aim) // feed[name].size) for name, aim in aims.items()), default=0))):
        changed = {name: feed[name].copy() for name in aims}
        for name, array in changed.items():
            part = aims[name][round_ * array.size :][: array.size]
            array.flat[np.linspace(0, array.size - 1, len(part)).astype(int)] = part
        yield feed | changed


def with_closed_masks(feed: Values, specs: Sequence[InputSpec]) -> Iterator[Values]:
    """A feed in which each mask is padded on the left, and closes its last row."""
    names = [spec.name for spec in specs if is_mask(spec)]
    masks = {name: feed[name].copy() for name in names if np.size(feed.get(name, ())) > 1}
    for mask in masks.values():
        rows = mask.reshape(-1, mask.shape[-1])
        rows[:], rows[:, : rows.shape[1] // 2], rows[-1] = 1, 0, 0
    if masks:
        yield feed | masks


def scaled(feed: Values, specs: Sequence[InputSpec], factor: float) -> Iterator[Values]:
    """A feed with all floats multiplied, which carries through most layers to the thresholds behind them."""
    return _with_floats(feed, specs, lambda array: array * np.float32(factor))


def beyond(feed: Values, specs: Sequence[InputSpec], least: float) -> Iterator[Values]:
    """Yield feeds in which no float is smaller than `least`: with their own signs, all positive, and all negative."""

    def magnitudes(array: np.ndarray) -> Any:
        return (np.abs(array) + 1) * np.float32(least)

    yield from _with_floats(feed, specs, lambda array: np.where(array < 0, -1, 1) * magnitudes(array))
    yield from _with_floats(feed, specs, magnitudes)
    yield from _with_floats(feed, specs, lambda array: -magnitudes(array))


def _with_floats(feed: Values, specs: Sequence[InputSpec], change: Callable[[np.ndarray], Any]) -> Iterator[Values]:
    """Yield the feed with all floats but masks changed, if it has any and they stay finite."""
    floats = (spec for spec in specs if spec.dtype and is_float(spec.dtype))
    names = [spec.name for spec in floats if spec.name in feed and not is_mask(spec)]
    with np.errstate(all="ignore"):
        changed = {name: np.asarray(change(feed[name])).astype(feed[name].dtype) for name in names}
    if changed and all(np.isfinite(array).all() for array in changed.values()):
        yield feed | changed


def shared_dimensions(specs: Sequence[InputSpec]) -> dict[str, list[Place]]:
    """For each name that several dimensions of the inputs have, the inputs and axes."""
    places: dict[str, list[Place]] = {}
    for spec in specs:
        for axis, dim in enumerate(spec.dims or ()):
            if isinstance(dim, str) and spec.default is None:
                places.setdefault(dim, []).append((spec.name, axis))
    return {dim: found for dim, found in places.items() if len(found) > 1}


def unequal_dimensions(feed: Values, specs: Sequence[InputSpec]) -> set[str]:
    """The names whose dimensions differ in this feed."""
    shared = shared_dimensions(specs).items()
    return {dim for dim, places in shared if len({np.shape(feed[name])[axis] for name, axis in places}) > 1}


def with_some_resized(feed: Values, places: Sequence[Place], tied: Iterable[Collection[Place]]) -> Iterator[Values]:
    """Feeds in which dimensions of one name differ: one of them is resized, or all those that the graph has `tied`.

    One longer may be refused where twice as long is not, and a size of 1 may broadcast.
    """
    groups = [[place] for place in dict.fromkeys([*places[: _MOST_PLACES - 1], places[-1]])]
    groups += [group for each in tied if 1 < len(group := [at for at in places if at in each]) < len(places)]
    size = np.shape(feed[places[0][0]])[places[0][1]]
    if not size:
        return
    lengths = [length for length in dict.fromkeys([size + 1, 2 * size, 1]) if length != size]
    for length in lengths:
        for group in groups:
            resized = dict(feed)
            for name, axis in group:
                resized[name] = np.take(resized[name], np.arange(length) % size, axis)
            yield resized
