"""Recipes as files: what a search chose, from which the same model is built again with no search."""

import hashlib
import json
from collections.abc import Sequence

import msgspec
import onnx_ir as ir

from passwright.base.errors import InputError
from passwright.base.file_formats import FileFormat, checked
from passwright.base.files import StrPath
from passwright.base.wording import counted, suggestion
from passwright.fitting.fitter import Candidate, Fitter
from passwright.onnx.analysis.view import OnnxView
from passwright.onnx.precision.choices import Choices
from passwright.onnx.precision.integers.formats import integers_among

RECIPE = FileFormat("passwright-recipe", 2, "recipe")


class Subject(msgspec.Struct, frozen=True):
    """What a recipe is for. The weights don't count, so it also serves the same graph once that is trained further."""

    name: str
    nodes: int
    digest: str
    backends: list[str]

    def __str__(self) -> str:
        return f"'{self.name}' ({counted(self.nodes, 'node')}) on {' and '.join(self.backends) or 'no backend'}"


def subject_of(model: ir.Model, name: str, backends: Sequence[str]) -> Subject:
    ops = OnnxView(model).ops
    structure = [(op.name, op.type, [each and (each.dtype, each.shape) for each in op.inputs]) for op in ops]
    return Subject(name, len(ops), hashlib.sha256(json.dumps(structure).encode()).hexdigest()[:32], list(backends))


class StoredRecipe(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    subject: Subject
    precision: str
    max_error: float | None
    """None for a budget in another metric, which must be given again."""
    fusions: list[str] | None
    """The kinds of the backend's own fusions that were kept, if it was asked for those."""
    approximate: bool
    choices: Choices
    ranges: dict[str, tuple[float, float]] = {}
    """Those that the user stated. Version 1 lacks this and the next."""
    state: dict[str, str] = {}

    def check_is_for(self, subject: Subject, path: StrPath) -> None:
        if (self.subject.digest, self.subject.backends) != (subject.digest, subject.backends):
            what = "graph, or other edits or shapes" if self.subject.backends == subject.backends else "backend"
            raise InputError(f"{path} is a recipe for {self.subject}, and {subject} has another {what}")

    def write(self, path: StrPath) -> None:
        RECIPE.write(path, msgspec.to_builtins(self, order="deterministic"))


def read_recipe(path: StrPath) -> StoredRecipe:
    with RECIPE.reading(path) as document:
        return checked({key: each for key, each in document.items() if key not in ("format", "version")}, StoredRecipe)


def rebuilt(choices: Choices, fitter: Fitter) -> Candidate:
    """Apply the choices of a file, which its user may have edited. A name that means nothing here is refused."""
    candidate = fitter.applied(choices)
    nodes = [str(node.name) for node in candidate.prepared.model.graph]
    if name := min(choices.in_float32.difference(nodes), default=None):
        raise InputError(f"the recipe keeps '{name}' in float32, but no node has that name{suggestion(name, nodes)}")
    integers = integers_among(candidate.recipe.calibrated)
    layers, rungs = (integers.layers, integers.named_rungs()) if integers else ({}, {})
    for name, format_name in choices.layers.items():
        if name not in layers or ((rung := rungs[format_name]) is not None and not rung.fits(layers[name])):
            raise InputError(f"the recipe gives '{name}' a format, but no layer of that name can have it")
    return candidate
