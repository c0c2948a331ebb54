"""Results in the order of their feeds, with a bounded number under way."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from passwright.base.errors import InputError
from passwright.verification.executable import Values

Pending = Callable[[], Values]
"""Waits for one result, or raises that feed's error."""


class Stream(Iterator[Values]):
    """Iterates over results. `next` raises for a feed that fails, and can then be called for those after it."""

    def __init__(self, feeds: Iterable[object], submit: Callable[[object], Pending], in_flight: int) -> None:
        self._feeds, self._submit, self._in_flight = enumerate(feeds), submit, in_flight
        self._pending: deque[tuple[int, Pending | InputError]] = deque()

    def __next__(self) -> Values:
        for number, feed in itertools.islice(self._feeds, self._in_flight - len(self._pending)):
            try:
                self._pending.append((number, self._submit(feed)))
            except InputError as error:  # it must wait for its turn
                self._pending.append((number, error))
        if not self._pending:
            raise StopIteration
        number, pending = self._pending.popleft()
        try:
            if isinstance(pending, InputError):
                raise pending
            return pending()
        except InputError as error:
            raise InputError(f"feed {number}: {error}") from error
