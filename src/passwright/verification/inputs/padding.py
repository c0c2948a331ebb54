"""Bringing inputs to a fixed length, where a mask tells the model which positions to ignore."""

import dataclasses
from collections.abc import Sequence

import msgspec
import numpy as np

from passwright.verification.executable import Executable, Values
from passwright.verification.harness import InputSpec
from passwright.verification.tolerance import Tolerance, differences

_ADDED = 3
"""So many positions are added to see whether padding matters. An odd number shows a fault with a period."""


class Padding(msgspec.Struct, frozen=True):
    """Each input that is padded has the batch first, and then the positions."""

    mask: str
    fills: dict[str, int]
    """By the name of each input that is padded, the number that it is padded with."""
    outputs: dict[str, list[int]] = {}
    """The axes of each output that have a row for each position."""

    def length(self, feed: Values) -> int:
        return int(np.shape(feed[self.mask])[1])

    def fitted(self, feed: Values, length: int) -> Values:
        """Pad a feed on the right, or cut it. What is cut keeps its last token, which may mark the end of a text."""
        own = self.length(feed)
        if own > length:
            ends = [np.flatnonzero(row).max(initial=0) for row in feed[self.mask]]
            places = np.array([[*range(length - 1), max(end, length - 1)] for end in ends])
            return feed | {name: feed[name][np.arange(len(places))[:, None], places] for name in self.fills}

        def padded(array: np.ndarray, fill: int) -> np.ndarray:
            return np.pad(array, [(0, 0), (0, length - own), *[(0, 0)] * (array.ndim - 2)], constant_values=fill)

        return feed | {name: padded(feed[name], fill) for name, fill in self.fills.items()}

    def cropped(self, outputs: Values, length: int) -> Values:
        """The outputs without the rows of the padding."""
        outputs = dict(outputs)
        for name in self.outputs.keys() & outputs.keys():
            for axis in self.outputs[name]:
                outputs[name] = outputs[name].take(range(length), axis)
        return outputs

    def of_any_length(self, specs: Sequence[InputSpec]) -> list[InputSpec]:
        """The inputs as they may be before they are padded."""
        return [
            dataclasses.replace(spec, dims=(spec.dims[0], "length", *spec.dims[2:]))
            if spec.dims and spec.name in self.fills
            else spec
            for spec in specs
        ]


def harmless_padding(
    mask: str, specs: Sequence[InputSpec], feeds: Sequence[Values], run: Executable, tolerance: Tolerance
) -> Padding | str:
    """Find a way to pad the inputs of the `specs` that leaves the results as they are. Else say what changes."""
    # A model that looks for its padding token compares the tokens with it.
    tokens = [
        (spec.name, int(each)) for spec in specs if spec.bound for each in spec.landmarks if 0 < each < spec.bound
    ]
    zeros, expected, problem = {spec.name: 0 for spec in specs}, list(map(run, feeds)), ""
    for fills in (zeros, *(zeros | {name: token} for name, token in tokens)):
        padding = Padding(mask, fills)
        results = [run(padding.fitted(feed, padding.length(feed) + _ADDED)) for feed in feeds]
        grown = {name: _axes_grown(want, results[0][name]) for name, want in expected[0].items()}
        padding = Padding(mask, fills, {name: axes for name, axes in grown.items() if axes})
        cropped = (padding.cropped(got, padding.length(feed)) for feed, got in zip(feeds, results))
        found = [each for want, got in zip(expected, cropped) for each in differences(want, got, tolerance)]
        if not found:
            return padding
        problem = problem or f"the output {found[0]}"
    return problem


def _axes_grown(before: object, after: object) -> list[int]:
    if not isinstance(before, np.ndarray) or not isinstance(after, np.ndarray):
        return []
    return [axis for axis, (old, new) in enumerate(zip(before.shape, after.shape)) if new == old + _ADDED]
