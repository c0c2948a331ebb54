"""What verifying and running need from an IR: its reference runtime, for a whole model or for a group of nodes."""

from __future__ import annotations

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from passwright.base.errors import InputError, first_line
from passwright.base.interval import Interval
from passwright.planning.view import GraphView
from passwright.verification.executable import Executable, Values

if TYPE_CHECKING:
    import numpy as np

    from passwright.verification.sequences.state import State

Members = Sequence[int]
"""A group of nodes, by their numbers in the view, in an order in which they can run."""

Place = tuple[str, int]
"""An axis of an input."""

Compiled = Callable[[Values], Sequence[Any]]
"""From the inputs of a group by name to its outputs in order. It must not write to the inputs."""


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
    landmarks: tuple[float, ...] = ()
    """The values at which it meets a bound or a comparison, such as the padding token, which a draw would miss."""
    limits: Interval | None = None
    """All the values that the graph can tell apart: the indices of its table, or the range of its quantiser."""
    is_additive_mask: bool = False
    """Whether it is added to the scores of a Softmax."""
    sets_sizes: bool = False
    """Whether its values decide how large some tensor is, or how long a loop runs."""
    is_cache: bool = False
    """Whether a decoder appends to it and gives it back. Its numbers are then the model's own, and no user's."""

    @property
    def is_static(self) -> bool:
        return self.dims is not None and all(isinstance(dim, int) for dim in self.dims)


class Threshold(NamedTuple):
    """A number at which a node changes what it does."""

    value: str
    """The name of the value that is held against it."""
    number: float
    description: str
    exact: bool = False
    """Whether only that very number matters, and not the side of it."""

    def is_reached(self, low: float, high: float) -> bool:
        return low <= self.number <= high and (self.exact or low < high)


class Harness(ABC):
    """Runs one model on the reference runtime: onnxruntime with its optimisations off, or eager PyTorch.

    The whole model takes and gives NumPy arrays. Between groups of its nodes, values are of the IR's own types.
    """

    suffix: str
    """Of the files that models are saved in."""

    timeout: float | None = None
    """The seconds that one run may take. None leaves that to the harness."""

    def __init__(self, model: Any, original: Self | None = None, files: Sequence[Path] = ()) -> None:
        """A rewritten model is fed like its `original`, and its random ops draw the same numbers.

        `files` hold the model as it was written, whole or in stages. They are then what is loaded.
        """
        self.model, self.original = model, original or self
        self.files = [file.absolute() for file in files]  # the child process may be in another folder

    def rewritten(self, model: Any, files: Sequence[Path] = ()) -> Self:
        return type(self)(model, self, files)

    @functools.cached_property
    def view(self) -> GraphView:
        raise NotImplementedError

    @functools.cached_property
    def inputs(self) -> list[InputSpec]:
        raise NotImplementedError

    @abstractmethod
    def feed(self, given: Any) -> Values:
        """One set of the user's inputs, checked, as arrays in a dict of their own."""

    def examples(self) -> list[Values]:
        """Inputs that are stored with the model."""
        return []

    def sizes(self, wanted: dict[str, int], fixed: Collection[str]) -> Iterable[dict[str, int]]:
        """Sizes of the dynamic dimensions, near those wanted, that the model may take. The likeliest comes first."""
        return [wanted]

    def unless_refused(self, feeds: Sequence[Values], unequal: Collection[str]) -> Sequence[Values]:
        """The feeds, less those whose sizes the graph shows to be wrong. The dimensions named `unequal` may differ."""
        return feeds

    def tied_dimensions(self, unequal: Collection[str]) -> Sequence[Collection[Place]]:
        """The groups of dynamic dimensions that the graph relates, if those named `unequal` may differ."""
        return []

    def thresholds(self) -> list[Threshold]:
        """Those that computed values are held against."""
        return []

    def unentered_bodies(self, feeds: Iterable[Values]) -> list[str]:
        """Describe the branches and the bodies of loops, at any depth, that none of these feeds enters."""
        return []

    def sizes_follow_values(self) -> bool:
        """Whether some size depends on the values of the inputs, so that large ones might exhaust memory."""
        return False

    def dimension_names_hold(self) -> bool:
        """Whether the inputs' dimensions of one name are sure to be equal, as where the runtime refuses others."""
        return True

    def keeps_random_state(self) -> bool:
        """Whether what a call draws depends on the calls before it."""
        return False

    def stated_ranges(self) -> dict[str, Interval]:
        """The ranges of inputs that an inexact model says it was made for."""
        return {}

    def state(self, pairs: Mapping[str, str], sample: Values | None = None) -> State | None:
        """What the model carries from one call to the next, with the `{output: input}` pairs that the user names."""
        if pairs:
            raise InputError("outputs are fed back in ONNX models only")
        return None

    def quantised_outputs(self) -> dict[str, float]:
        """The zero point of each output whose integers stand for real numbers."""
        return {}

    def narrowest_float(self) -> str | None:
        """The dtype whose default tolerance holds for every output, if that is not each output's own."""
        return None

    @abstractmethod
    def interface_change(self) -> str | None:
        """How the inputs or outputs differ from the original's, if they do."""

    @abstractmethod
    def load(self, watched: Collection[str] = (), fill: int = 0) -> contextlib.AbstractContextManager[Executable]:
        """Load the model for a block, such that the inner values named in `watched` can be observed.

        Raise if the model is not valid. An `InputError` means that the fault is not the model's, and a `Failure`
        that the runtime crashed or hung.
        Equal sequences of calls see equal random draws. Memory that nothing has set holds the byte `fill`, if not 0.
        """

    @abstractmethod
    def values(self, feed: Values, forced: Values | None = None) -> Values:
        """Every top-level value that the model computes, by name and in order.

        Nodes read a value that `forced` holds from there, so that a difference does not spread beyond it.
        """

    @abstractmethod
    def maker(self, value: str) -> int | None:
        """The number of the node that computes the value of this name."""

    @abstractmethod
    def nudged(self, nudge: Callable[[np.ndarray], np.ndarray]) -> Any:
        """A copy of the model with `nudge` applied to each floating-point weight."""

    @abstractmethod
    def cut(self, members: Members, values: Values) -> tuple[Any, Values]:
        """A model of just these nodes and their weights, and its feed, taken from `values`."""

    @abstractmethod
    def in_groups(self, overridden: Collection[str]) -> Self:
        """A harness for running the model a group at a time. Defaults that are not `overridden` become constants."""

    @abstractmethod
    def digest(self) -> str:
        """Equal for equal models with equal weights, across processes."""

    @abstractmethod
    def edges(self, members: Members) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The names of the inputs and of the outputs of a group. Weights are not inputs."""

    @abstractmethod
    def load_group(self, members: Members) -> Compiled | None:
        """Make a group callable. None if the reference lacks one of its ops."""

    def isolation(self) -> contextlib.AbstractContextManager[None]:
        """A block in which running a group leaves no trace in the caller's random state."""
        return contextlib.nullcontext()

    def arguments(self, feed: Values) -> Values:
        """The values from which the first group starts."""
        return feed

    @abstractmethod
    def result_names(self) -> Sequence[str]:
        """The values that `results` needs."""

    @abstractmethod
    def results(self, values: Values) -> Values:
        """What the caller gets once every group has run."""

    def ties(self) -> list[list[str]]:
        """Names of nodes between which there can be no cut."""
        return []

    def fallback_only(self) -> dict[int, str]:
        """The nodes that no other runtime may have, with the reasons."""
        return {}

    def has_effects(self, members: Members) -> bool:
        """Whether the group must run even if nothing takes its outputs."""
        return False

    def refusal(self, error: Exception) -> Exception:
        """What to raise when the reference itself fails on the user's inputs."""
        who = "onnxruntime can't run the model" if self.view.ir == "onnx" else "PyTorch can't run the program"
        return error if isinstance(error, InputError) else InputError(f"{who} on these inputs: {first_line(error)}")
