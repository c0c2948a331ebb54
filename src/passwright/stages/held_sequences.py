"""A sequence whose state is held by stages in other processes, and made again if one of them loses it."""

import contextlib
import dataclasses
import itertools
import weakref
from collections.abc import Callable, Collection

from passwright.base.errors import PasswrightError
from passwright.base.spool import Spool
from passwright.running.streaming import Pending
from passwright.verification.executable import Values
from passwright.verification.sequences.state import Past, State

_MOST_REPLAYS = 8
_numbers = itertools.count()


class LostState(PasswrightError):
    """A stage has not made exactly the steps before this one."""

    def __str__(self) -> str:
        return "the stages keep losing the state of the sequence"


class HeldSequence:
    """Makes one step of a sequence. The first sends the stages their empty state, and later ones only what is new."""

    def __init__(
        self,
        state: State,
        held: Collection[str],
        checked: Callable[[Values, Collection[str]], Values],
        call: Callable[[Values, int, int], Pending],
        forget: Callable[[int], None],
    ) -> None:
        """The stages have the inputs that are `held`. `call` takes a feed, and the numbers of a sequence and a step."""
        self._state, self._held, self._checked, self._call = state, held, checked, call
        self._others = dataclasses.replace(state, carried=tuple(c for c in state.carried if c.input.name not in held))
        self._number, self._history = next(_numbers), Spool[Values]()
        weakref.finalize(self, forget, self._number)

    def __call__(self, past: Past, new: Values) -> tuple[Values, Past]:
        if past.calls < len(self._history):  # the steps of a call that failed later don't count
            self._history = Spool(itertools.islice(self._history, past.calls))
        feed = self._checked(self._others.feed(past, new), self._held)
        if not past.calls:
            feed |= {name: each for name, each in self._state.start(new).items() if name in self._held}
        for _ in range(_MOST_REPLAYS):
            try:
                outputs = self._call(feed, self._number, past.calls)()
            except LostState:
                self._replay()
            else:
                self._history.append(feed)
                return outputs, self._others.after(past, new, outputs)
        raise LostState

    def _replay(self) -> None:
        """Make all earlier steps again. If a stage loses its state meanwhile, the next step shows that."""
        with contextlib.suppress(LostState):
            for number, feed in enumerate(self._history):
                self._call(feed, self._number, number)()
