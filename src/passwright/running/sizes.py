"""Choosing among the graphs that were built for several sizes, and padding a feed to the one that is chosen."""

from collections.abc import Sequence

from passwright.base.errors import InputError
from passwright.running.engine import Engine
from passwright.verification.executable import Values
from passwright.verification.inputs.feeds import conformed
from passwright.verification.inputs.padding import Padding


class BySize:
    """Runs each feed on the first graph that it fits, so the smallest comes first."""

    def __init__(self, graphs: Sequence[tuple[Engine, Padding | None]]) -> None:
        self._graphs = graphs
        self.latest = graphs[-1][0]
        """The one that the last feed went to."""

    def __call__(self, given: object) -> Values:
        engine, feed, padding, length = self.chosen(given)
        outputs = engine(feed)
        return outputs if padding is None else padding.cropped(outputs, length)

    def chosen(self, given: object) -> tuple[Engine, Values, Padding | None, int]:
        """The graph for a feed, the feed as that takes it and, if it was padded, how and from which length."""
        for engine, padding in self._graphs:
            try:
                feed, length = _fitted(given, engine, padding)
            except InputError:
                if engine is self._graphs[-1][0]:
                    raise
                continue
            break
        self.latest = engine
        return engine, feed, padding, length


def _fitted(given: object, engine: Engine, padding: Padding | None) -> tuple[Values, int]:
    specs = engine.harness.inputs
    room = next((spec.dims[1] for spec in specs if padding and spec.name == padding.mask and spec.dims), None)
    if padding is None or not isinstance(room, int):
        return conformed(given, specs), 0
    feed = conformed(given, padding.of_any_length(specs))
    if (length := padding.length(feed)) > room:
        raise InputError(
            f"the input has a length of {length}, and the model takes {room}; build it with a larger --dim"
        )
    if name := next((name for name in padding.fills if feed[name].shape[1] != length), None):
        raise InputError(f"'{name}' has a length of {feed[name].shape[1]}, and '{padding.mask}' one of {length}")
    return padding.fitted(feed, room), length
