"""What the pass manager needs from an IR, and how a model finds its dialect."""

from __future__ import annotations

import copy
import importlib
import os
import pickle
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from passwright.errors import InputError

if TYPE_CHECKING:
    from passwright.passes.base import Rule
    from passwright.passes.context import Context


class Fingerprint(NamedTuple):
    """Equal for equal models, within one process."""

    structure: Hashable
    """What the model computes: ops, edges, attributes and weights."""
    details: Hashable = None
    """The rest: names, annotations and metadata."""


class Dialect:
    """An IR, as the manager sees it. This base serves any Python object."""

    name = "object"

    def open(self, source: Any, *, private: bool) -> Any:
        """The model that passes work on. If `private`, no change to it reaches the caller's object."""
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

    def refresh(self, model: Any) -> Any:
        """Bring what derives from the graph back in step after a pass, and return the model."""
        return model

    def rewrite(self, model: Any, rules: Sequence[Rule], context: Context) -> bool:
        """Apply the rules in place until none fires, each rewrite through `context.rewrite`."""
        raise InputError(f"rules need an ONNX or PyTorch model, not a {type(model).__name__}")

    def builtins(self) -> Iterable[tuple[str, object]]:
        """The passes, rules and pipeline factories that pipeline text may name."""
        return ()


_MODULES = {"onnx": "passwright.onnx.dialect", "fx": "passwright.fx.dialect"}
_TYPES = {
    ("onnx", "ModelProto"): "onnx",
    ("onnx_ir", "Model"): "onnx",
    ("torch", "GraphModule"): "fx",
    ("torch", "ExportedProgram"): "fx",
}


def dialect_named(name: str) -> Dialect:
    if name not in _MODULES:
        raise InputError(f"unknown IR '{name}'; choose 'onnx' or 'fx'")
    try:
        dialect: Dialect = importlib.import_module(_MODULES[name]).DIALECT
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise InputError("PyTorch programs need the 'torch' extra: install passwright[torch]") from error
    return dialect


def dialect_of(source: object) -> Dialect:
    """The dialect of a model or a path. Types are told by name, so that no IR is imported to rule it out."""
    if isinstance(source, str | os.PathLike):
        return dialect_named("fx" if Path(source).suffix.lower() == ".pt2" else "onnx")
    for kind in type(source).__mro__:
        package = kind.__module__.partition(".")[0].removesuffix("_ml_pb2")
        if name := _TYPES.get((package, kind.__name__)):
            return dialect_named(name)
    return Dialect()
