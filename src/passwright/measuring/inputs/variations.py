"""Ordinary inputs that the samples may lack: quieter, louder or shifted signals, rare words, any padding and length."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from passwright.measuring import policy
from passwright.measuring.inputs.edges import InputRole, roles_in, within
from passwright.verification.executable import Values
from passwright.verification.harness import InputSpec
from passwright.verification.inputs.stated_ranges import InputRanges

_FOR_SOUND = ("quieter", "louder", "shifted up", "shifted down")
_FOR_PICTURES = ("with less contrast", "with more contrast", "brighter", "dimmer")
QUIETER = (_FOR_SOUND[0], _FOR_PICTURES[0])
_FEWEST_WORDS = 16
"""A smaller table holds kinds, such as a token's segment, and no words."""
_LONGEST = 512
"""Attention takes the square of a length in time, so an axis grows no further than this."""
_CHANNELS = (1, 3, 4)
"""Those of a picture."""


class Variations:
    """Varies feeds of one model. The inputs of the `specs` are changed, and the others stay as they are."""

    def __init__(self, specs: Sequence[InputSpec], ranges: InputRanges) -> None:
        self._specs, self._ranges, self._rng = specs, ranges, np.random.default_rng(0)

    def of(self, feed: Values) -> Iterator[tuple[str, list[Values]]]:
        """Yield each way to vary the feed, in words, with feeds to try in turn until the model takes one."""
        roles = roles_in(feed, self._specs, self._ranges)
        for name, changes in (
            *self._of_signals(feed, roles),
            *self._of_text(feed, roles),
            *self._of_lengths(feed, roles),
        ):
            changed = [each for each in changes if not all(np.array_equal(each[key], feed[key]) for key in each)]
            if changed:
                yield name, [feed | each for each in changed]

    def made_up(self, feed: Values) -> Values:
        """Make another input of the feed's numbers, in other places, and with half of its words replaced."""
        changed = {}
        for name, role in roles_in(feed, self._specs, self._ranges).items():
            array = feed[name]
            axes = [axis for axis, size in enumerate(array.shape) if size > max(_CHANNELS)]
            if role is InputRole.SIGNAL and axes:
                moved = np.roll(array, [self._rng.integers(array.shape[axis]) for axis in axes], axes)
                changed[name] = np.flip(moved, tuple(axis for axis in axes if self._rng.random() < 0.5)).copy()
            elif role is InputRole.INDEX and self._ranges[name].high >= _FEWEST_WORDS:
                changed[name] = np.where(self._rng.random(array.shape) < 0.5, array, self._with_rare_words(feed, name))
        return feed | changed

    def _of_signals(self, feed: Values, roles: Mapping[str, InputRole]) -> Iterator[tuple[str, list[Values]]]:
        signals = {name: feed[name].astype(np.float64) for name, role in roles.items() if role is InputRole.SIGNAL}

        def changed(change: Callable[[np.ndarray, float], np.ndarray]) -> list[Values]:
            """The change is also given the signal's level: 0, unless its range lies around another."""
            varied = {}
            for name, x in signals.items():
                low, high = self._ranges[name]
                varied[name] = within(
                    np.clip(change(x, 0 if low <= 0 <= high else x.mean()), low, high), feed[name].dtype
                )
            return [varied]

        def darker(x: np.ndarray, _: float) -> np.ndarray:
            return np.asarray(x.min() + policy.QUIETER * (x - x.min())) if _is_picture(x) else x

        quieter, louder, up, down = _FOR_PICTURES if all(map(_is_picture, signals.values())) else _FOR_SOUND
        yield quieter, changed(lambda x, level: level + policy.QUIETER * (x - level))
        yield "darker", changed(darker)
        yield louder, changed(lambda x, level: level + policy.LOUDER * (x - level))
        yield up, changed(lambda x, _: x + policy.SHIFT * x.std())
        yield down, changed(lambda x, _: x - policy.SHIFT * x.std())

    def _of_text(self, feed: Values, roles: Mapping[str, InputRole]) -> Iterator[tuple[str, list[Values]]]:
        words = [name for name, role in roles.items() if role is InputRole.INDEX]
        words = [name for name in words if self._ranges[name].high >= _FEWEST_WORDS]
        yield "with rare words", [{name: self._with_rare_words(feed, name) for name in words}]
        if (mask := self._padding_mask(feed)) is None:
            return
        length = feed[mask].shape[1]
        yield "with no padding", [self._padded(feed, mask, length, length)]
        yield "mostly padding", [self._padded(feed, mask, min(3, length - 1), length)]
        used = int(np.count_nonzero(feed[mask][0]))
        padded = self._padded(feed, mask, count := used if used < length else (length + 1) // 2, length)
        yield "padded on the left", [{name: np.roll(array, length - count, 1) for name, array in padded.items()}]

    def _of_lengths(self, feed: Values, roles: Mapping[str, InputRole]) -> Iterator[tuple[str, list[Values]]]:
        fed = [spec for spec in self._specs if spec.dims and np.size(feed.get(spec.name, ()))]
        batches = {spec.dims[0] for spec in fed if spec.dims and len(spec.dims) > 1}
        sizes = {
            dim: size
            for spec in fed
            for dim, size in zip(spec.dims or (), feed[spec.name].shape)
            if isinstance(dim, str) and dim not in batches
        }
        if not sizes:
            return
        base = feed
        if (mask := self._padding_mask(feed)) is not None:
            base = feed | self._padded(feed, mask, feed[mask].shape[1], feed[mask].shape[1])

        def resized(factor: float) -> Values:
            changed = {}
            for spec in fed:
                array = base[spec.name]
                for axis, dim in enumerate(spec.dims or ()):
                    if isinstance(dim, str) and dim in sizes:
                        size = min(max(round(sizes[dim] * factor ** (1 / len(sizes))), 1), max(sizes[dim], _LONGEST))
                        array = array.take(np.arange(size), axis, mode="wrap")
                changed[spec.name] = array
            return changed

        # A table of positions may end before the longest.
        yield "longer", [resized(factor) for factor in (policy.LONGER, 4, 2)]
        yield "shorter", [resized(1 / 4), resized(1 / 2)]

    def _padding_mask(self, feed: Values) -> str | None:
        roles = roles_in(feed, self._specs, self._ranges)
        masks = (name for name, role in roles.items() if role is InputRole.MASK and feed[name].ndim == 2)
        return next((name for name in masks if feed[name].shape[1] > 1 and feed[name].any(1).all()), None)

    def _padded(self, feed: Values, mask: str, count: int, length: int) -> Values:
        """Give each row `count` tokens and then padding. Its last token, which may end a text, stays the last."""
        places = []
        for row in feed[mask]:
            used, padding = np.flatnonzero(row), np.flatnonzero(row == 0)
            inner = np.resize(used[1:-1] if len(used) > 2 else used, max(count - 2, 0))
            tokens = np.concatenate([used[:1], inner, used[-1:]])[:count]
            places.append(np.concatenate([tokens, np.resize(padding if len(padding) else used, length - count)]))
        rows = np.arange(len(places))[:, None]
        along = [spec.name for spec in self._specs if np.shape(feed.get(spec.name, ()))[:2] == feed[mask].shape]
        is_open = np.broadcast_to(np.arange(length) < count, feed[mask].shape)
        return {name: feed[name][rows, places] for name in along} | {mask: is_open.astype(feed[mask].dtype)}

    def _with_rare_words(self, feed: Values, name: str) -> np.ndarray:
        """Draw the words evenly from the whole table. The padding stays, and so do the marks at a text's two ends."""
        words, mask = feed[name], self._padding_mask(feed)
        is_open = feed[mask] != 0 if mask and feed[mask].shape == words.shape else np.ones(words.shape, bool)
        if words.ndim and words.shape[-1] > 3:
            place = np.cumsum(is_open, -1)
            is_open = is_open & (place > 1) & (place < place[..., -1:])
        drawn = self._rng.integers(max(int(self._ranges[name].low), 0), int(self._ranges[name].high) + 1, words.shape)
        return np.asarray(np.where(is_open, drawn, words), words.dtype)


def _is_picture(x: np.ndarray) -> bool:
    return x.ndim == 4 and (x.shape[1] in _CHANNELS or x.shape[3] in _CHANNELS)
