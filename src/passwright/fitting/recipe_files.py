"""Recipes as files: what a search chose, from which the same model is built again with no search."""

import hashlib
import json
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import msgspec
import onnx_ir as ir

from passwright.backends.device import Device
from passwright.base.errors import InputError
from passwright.base.file_formats import FileFormat, checked
from passwright.base.files import StrPath
from passwright.base.wording import counted, listed, suggestion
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
    chips: list[str] | None = None
    inputs: list[str] | None = None
    """Each with its shape. Version 1 lacks these two."""

    def __str__(self) -> str:
        devices = [f"{name}:{chip}" if chip else name for name, chip in zip_longest(self.backends, self.chips or ())]
        return f"'{self.name}' ({counted(self.nodes, 'node')}) on {' and '.join(devices) or 'no backend'}"


def subject_of(model: ir.Model, name: str, devices: Sequence[Device]) -> Subject:
    ops = OnnxView(model).ops
    structure = [(op.name, op.type, [each and (each.dtype, each.shape) for each in op.inputs]) for op in ops]
    digest = hashlib.sha256(json.dumps(structure).encode()).hexdigest()[:32]
    chips = [each.chip.name if each.has_runtime else "" for each in devices]
    inputs = [f"{value.name}{value.shape or ''}" for value in model.graph.inputs if not value.is_initializer()]
    return Subject(name, len(ops), digest, [each.name for each in devices], chips, inputs)


class StoredRecipe(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    subject: Subject
    precision: str
    max_error: float | None
    """None for a budget in another metric."""
    fusions: list[str] | None
    """The kinds of the backend's own fusions that were kept, if it was asked for those."""
    approximate: bool
    choices: Choices
    metric: str | None = None
    """As `--metric` takes it. Version 1 lacks this and the next."""
    settings: dict[str, Any] | None = None
    """The edits, the ranges and the state that the user stated."""

    def check_is_for(self, subject: Subject, path: StrPath) -> None:
        own = self.subject
        if own.backends != subject.backends:
            what = "backend"
        elif own.chips is not None and own.chips != subject.chips:
            what = "chip"
        elif own.inputs is not None and own.inputs != subject.inputs:
            what = f"interface: it takes {listed(subject.inputs or [], 4)}, and not {listed(own.inputs, 4)}"
        elif own.digest != subject.digest:
            what = "graph" if self.settings is not None else "graph, or other edits or shapes"
        else:
            return
        raise InputError(f"{path} is a recipe for {own}, and {subject} has another {what}")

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
