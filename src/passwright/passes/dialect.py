"""What the pass manager needs from an IR, and how a model finds its dialect."""

import copy
import os
import pickle
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

from passwright.base.errors import InputError
from passwright.base.files import DraftFile, StrPath


class Fingerprint(NamedTuple):
    """A cheap summary of a model. It is equal for equal models, within one process."""

    structure: Hashable
    """What the model computes: ops, edges, attributes and weights."""
    details: Hashable = None
    """The rest: names, annotations and metadata."""


class Dialect:
    """An IR, as the manager sees it. This base serves any Python object."""

    name = "object"

    def open(self, source: Any, *, private: bool, trust: bool = False) -> Any:
        """The model that passes work on. If `private`, no change to it reaches the caller's object.

        A file that would run code of its own is refused, unless there is `trust`.
        """
        return self.clone(source) if private else source

    def close(self, model: Any, source: Any, *, in_place: bool = False) -> Any:
        """The model as the kind of object that `source` was."""
        return model

    def clone(self, model: Any) -> Any:
        """A copy that no later change to `model` reaches, weights included."""
        return copy.deepcopy(model)

    def fingerprint(self, model: Any) -> Fingerprint:
        return Fingerprint(pickle.dumps(model))

    def check(self, model: Any) -> None:
        """Raise if the model is not valid."""

    def lines(self, model: Any) -> list[str]:
        """The model as text, a node a line."""
        return str(model).splitlines()

    def count(self, model: Any) -> Counter[str]:
        """How many nodes there are of each op, nested graphs included and constants left out."""
        return Counter()

    def is_model(self, candidate: object) -> bool:
        """Whether something that a pass returned can be the next model."""
        return True

    def call(self, function: Callable[[Any], Any], model: Any) -> Any:
        """Call a plain function, or another library's pass, on the object that it expects."""
        return function(model)

    def around_passes(self, model: Any, run: Callable[[Any], Any]) -> Any:
        """Return `run(model)`, the result of a whole pipeline. Override it to keep what passes don't know of."""
        return run(model)

    def refresh(self, model: Any) -> Any:
        """Bring what derives from the graph back in step after a pass, and return the model."""
        return model

    def with_unequal_dimensions(self, model: Any, names: Collection[str]) -> Any:
        """Mark a private copy, so that passes don't take the dimensions that share one of these names for equal."""
        return model

    def draft(self, model: Any, path: StrPath) -> AbstractContextManager[DraftFile]:
        """Write the model under a scratch name, from which it can be checked and then published as `path`."""
        raise NotImplementedError

    def save(self, model: Any, path: StrPath) -> None:
        """Write the model. An existing file is replaced only once the new one is complete."""
        with self.draft(model, path) as draft:
            draft.publish()

    def builtins(self) -> Iterable[tuple[str, object]]:
        """The passes, rules and pipeline factories that pipeline text may name."""
        return ()

    def lowerings(self) -> Iterable[tuple[str, object]]:
        """Further names, which are loaded only if a name is not among `builtins`."""
        return ()


class Registration(NamedTuple):
    """How the models of one IR are recognised, without importing it."""

    load: Callable[[], Dialect]
    suffix: str
    """Of its files. The IR with an empty one takes all other files."""
    types: Collection[tuple[str, str]]
    """The package and the name of each class of model."""


DIALECTS: dict[str, Registration] = {}
"""By name. It is filled when passwright is imported."""


def dialect_named(name: str) -> Dialect:
    if name not in DIALECTS:
        raise InputError(f"unknown IR '{name}'; choose {' or '.join(map(repr, DIALECTS))}")
    return DIALECTS[name].load()


def dialect_of(source: object) -> Dialect:
    """The dialect of a model or a path."""
    if isinstance(source, str | os.PathLike):
        by_suffix = {each.suffix: each for each in DIALECTS.values()}
        return by_suffix.get(Path(source).suffix.lower(), by_suffix[""]).load()
    types = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(source).__mro__}
    return next((each.load() for each in DIALECTS.values() if not types.isdisjoint(each.types)), Dialect())
