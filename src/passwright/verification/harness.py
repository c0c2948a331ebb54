"""What verification needs from an IR and its reference runtime."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

Values = dict[str, Any]
"""NumPy arrays by name. A value may also be a list of arrays, or None."""


@dataclass(frozen=True)
class InputSpec:
    """One input of a model, with what the graph reveals about the values that it takes."""

    name: str
    dtype: np.dtype[Any] | None
    """None for an input that is no tensor, which can't be generated."""
    dims: tuple[int | str, ...] | None
    """Dynamic dimensions that are equal have the same name. None if the rank is unknown."""
    bound: int | None = None
    """The size of the smallest table that it indexes."""
    is_mask: bool = False
    default: Callable[[], np.ndarray] | None = None
    """Reads the value that it has when it is not fed."""
    landmarks: tuple[int, ...] = ()
    """The numbers that it is compared to, such as the padding token, which a random draw would miss."""


class Link(NamedTuple):
    """A top-level node, with the names of the computed values that it reads and makes."""

    name: str
    op: str
    source: str | None
    reads: Sequence[str]
    makes: Sequence[str]


class Harness(ABC):
    """Runs an original model and its rewritten forms alike: random ops draw the same on each."""

    suffix: str
    """Of the files that models are saved in."""

    def __init__(self, original: Any) -> None:
        self.original = original

    @abstractmethod
    def inputs(self) -> list[InputSpec]:
        """Those of the original."""

    def feeds(self, given: object) -> list[Values] | None:
        """The user's inputs as feeds, where they come in a form that only this IR knows. Else None."""
        return None

    def examples(self) -> list[Values]:
        """Inputs that are stored with the original."""
        return []

    def sizes(self, wanted: dict[str, int]) -> dict[str, int]:
        """The nearest sizes of the dynamic dimensions that the original declares it takes."""
        return wanted

    def narrowest_float(self) -> str | None:
        """The dtype whose default tolerance holds for every output, if that is not each output's own."""
        return None

    @abstractmethod
    def interface_change(self, model: Any) -> str | None:
        """How the model's inputs or outputs differ from the original's, if they do."""

    @abstractmethod
    def load(self, model: Any) -> Callable[[Values], Values]:
        """Make the model callable, from a feed to its outputs. Raise if it is not valid.

        An `InputError` means that the fault is not the model's, as with a full disk.
        Equal sequences of calls see equal random draws. No call changes the feed or the model.
        """

    @abstractmethod
    def values(self, model: Any, feed: Values, forced: Values | None = None) -> Values:
        """Every top-level value that the model computes, by name and in order.

        Nodes read a value that `forced` holds from there, so that a difference does not spread beyond it.
        """

    @abstractmethod
    def nudged(self, model: Any, nudge: Callable[[np.ndarray], np.ndarray]) -> Any:
        """A copy with `nudge` applied to each floating-point weight."""

    @abstractmethod
    def links(self, model: Any) -> list[Link]: ...

    @abstractmethod
    def cut(self, model: Any, nodes: Collection[str], values: Values) -> tuple[Any, Values]:
        """A model of just these nodes and their weights, and its feed, taken from `values`."""
