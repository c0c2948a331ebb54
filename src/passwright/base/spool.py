"""A list that takes no more memory when it is long than when it is short."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import IO, Generic, TypeVar

from passwright.base.files import writing_to

_T = TypeVar("_T")
_IN_MEMORY = 8


class Spool(Generic[_T]):
    """Holds its first items in memory, and the rest in a temporary file that has no name."""

    def __init__(self, items: Iterable[_T] = ()) -> None:
        self._held: list[_T] = []
        self._offsets: list[int] = []
        self._file: IO[bytes] | None = None
        for item in items:
            self.append(item)

    def append(self, item: _T) -> None:
        if len(self._held) < _IN_MEMORY:
            self._held.append(item)
            return
        with writing_to(f"a temporary file in {tempfile.gettempdir()}"):
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._offsets.append(self._file.seek(0, os.SEEK_END))
            pickle.dump(item, self._file, protocol=5)

    def __len__(self) -> int:
        return len(self._held) + len(self._offsets)

    def __getitem__(self, number: int) -> _T:
        if self._file is None or number < len(self._held):
            return self._held[number]
        self._file.seek(self._offsets[number - len(self._held)])
        item: _T = pickle.load(self._file)
        return item

    def __iter__(self) -> Iterator[_T]:
        return map(self.__getitem__, range(len(self)))
