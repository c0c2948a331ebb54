"""Recipes as files: what a search chose, from which the same model is built again with no search."""

import dataclasses
import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from passwright.base.errors import InputError
from passwright.base.file_formats import FileFormat
from passwright.base.files import StrPath
from passwright.base.wording import counted, suggestion
from passwright.fitting.fitter import Candidate, Fitter
from passwright.onnx.analysis.view import OnnxView
from passwright.onnx.precision.choosing import integers_among
from passwright.onnx.precision.integers.formats import Integers
from passwright.onnx.recipe import Form, Recipe, Widths

RECIPE = FileFormat("passwright-recipe", 1, "recipe")
_FLOATS = "float32"


class Subject(NamedTuple):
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


class StoredRecipe(NamedTuple):
    subject: Subject
    precision: str
    max_error: float | None
    """None for a budget in another metric, which must be given again."""
    fusions: list[str] | None
    """The kinds of the backend's own fusions that were kept, if it was asked for those."""
    approximate: bool
    choices: Mapping[str, Any]

    def check_is_for(self, subject: Subject, path: StrPath) -> None:
        if self.subject[1:] != subject[1:]:
            what = "graph, or other edits or shapes" if self.subject.backends == subject.backends else "backend"
            raise InputError(f"{path} is a recipe for {self.subject}, and {subject} has another {what}")

    def applied(self, fitter: Fitter, start: Recipe) -> Candidate:
        """The model that it makes, not yet measured."""
        chosen = self.choices
        if chosen["start"] == "floats":
            return fitter.in_floats()
        if chosen["start"] == "as given":
            return fitter.applied(Recipe(is_as_given=True, is_placed_by_runtime=True))
        known = _formats_by_name(fitter)
        for name in set(chosen["layers"].values()) - known.keys():
            raise InputError(f"the recipe names the format '{name}', which is not on offer{suggestion(name, known)}")
        recipe = dataclasses.replace(
            start,
            repairs=chosen["repairs"],
            left_out=frozenset(chosen["left_out"]),
            forms=[Form(each["op"], each["lowering"], frozenset(each["nodes"])) for each in chosen["forms"]],
            widths=Widths({layer: known[name] for layer, name in chosen["layers"].items()}, chosen["activation_bits"]),
        )
        prepared = fitter.scaled(fitter.rewritten(recipe))
        present = {} if prepared.recipe.calibration is None else prepared.recipe.calibration.layers
        for layer, each in recipe.widths.layers.items():
            if layer not in present or not (each is None or each.fits(present[layer])):
                raise InputError(f"the recipe gives '{layer}' a format, but no layer of that name can have it")
        return fitter.converted(prepared, chosen["in_float32"])

    def write(self, path: StrPath) -> None:
        RECIPE.write(path, self._asdict() | {"subject": self.subject._asdict()})


def choices_of(recipe: Recipe, in_float32: Collection[str]) -> dict[str, Any]:
    return {
        "start": "as given" if recipe.is_as_given else "optimised" if recipe != Recipe() else "floats",
        "repairs": recipe.repairs,
        "left_out": sorted(recipe.left_out),
        "forms": [
            {"op": each.op_type, "lowering": each.lowering, "nodes": sorted(each.nodes)} for each in recipe.forms
        ],
        "in_float32": sorted(in_float32),
        "activation_bits": recipe.widths.activation_bits,
        "layers": {name: each.name if each else _FLOATS for name, each in recipe.widths.layers.items()},
    }


NO_CHOICES = choices_of(Recipe(), ())


def read_recipe(path: StrPath) -> StoredRecipe:
    with RECIPE.reading(path) as document:
        stored = StoredRecipe(Subject(**document["subject"]), *(document[key] for key in StoredRecipe._fields[1:]))
        kinds = {"start": str, "repairs": bool, "left_out": list, "forms": list, "in_float32": list, "layers": dict}
        for key, kind in kinds.items():
            if not isinstance(stored.choices[key], kind):
                raise TypeError(f"'{key}' must be a {kind.__name__}")
        if stored.choices["activation_bits"] not in (None, 8, 16):
            raise ValueError("'activation_bits' must be 8, 16 or null")
        for form in stored.choices["forms"]:
            Form(form["op"], form["lowering"], frozenset(form["nodes"]))
        return stored


def _formats_by_name(fitter: Fitter) -> dict[str, Integers | None]:
    if (general := integers_among(fitter.formats)) is None:
        return {}
    offered: Sequence[object] = dataclasses.replace(general, weight_bits=4, adapts=True).ladder()
    if general.activation_bits is None:
        offered = fitter.target.backends[0].runtime.native_formats()
    return {_FLOATS: None} | {each.name: each for each in offered if isinstance(each, Integers)}
