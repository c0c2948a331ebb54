"""Edits that make inputs constants."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from passwright.base.errors import InputError
from passwright.onnx.editing.interface import named
from passwright.onnx.graph import weights
from passwright.onnx.graph.operators import ARRAY_DTYPES
from passwright.onnx.rewriting.driver import apply_rules
from passwright.onnx.rules.constant_folding import FoldConstants
from passwright.onnx.rules.control import take_constant_branch
from passwright.passes.base import Pass
from passwright.verification.edits import Comparison, Edit, EditTrial


@dataclass(frozen=True)
class FreezeInputs(Pass):
    """Make each input that has a default a constant, which passes can then fold. Those in `but` stay inputs."""

    changes_interface = True
    but: tuple[str, ...] = ()

    def run(self, model: ir.Model) -> bool:
        required = [value for value in model.graph.inputs if not value.is_initializer() or value.name in self.but]
        changed = len(required) < len(model.graph.inputs)
        if changed:
            model.graph.inputs[:] = required
            model.ir_version = max(model.ir_version, 4)
        return changed


@dataclass(frozen=True)
class SetInputs(Edit):
    """Make these inputs constants, and keep only the branches that they choose. One number fills a whole input."""

    values: dict[str, Any] = field(default_factory=dict)

    def run(self, model: ir.Model) -> bool:
        graph = model.graph
        if model.ir_version < 4:  # where every weight had to be an input too
            FreezeInputs().run(model)
            model.ir_version = 4
        for value in named(self.values, graph.inputs, "input"):
            array = self._array_for(value)
            graph.inputs.remove(value)
            value.const_value, value.shape = weights.from_array(array), ir.Shape(array.shape)
            if not value.is_initializer():
                graph.initializers.add(value)
        # A branch that is not taken may be invalid at the shapes that are fixed next.
        apply_rules(model, [FoldConstants(), take_constant_branch])
        return bool(self.values)

    def comparisons(self, trial: EditTrial) -> Iterator[Comparison]:
        fed = named(self.values, trial.before.model.graph.inputs, "input")
        constants = {str(value.name): self._array_for(value) for value in fed}
        for feed, actual in trial.samples_after():
            yield Comparison(trial.run_before(feed | constants), actual)

    def _array_for(self, value: ir.Value) -> np.ndarray:
        given = np.asarray(self.values[str(value.name)])
        if not isinstance(value.type, ir.TensorType) or value.dtype not in ARRAY_DTYPES:
            raise InputError(f"'{value.name}' is of type {value.type}, which can't be set")
        if (array := _converted(given, value.dtype.numpy())) is None:
            raise InputError(f"'{value.name}' is {value.dtype.numpy()}, which can't hold {given.tolist()}")
        return array if value.shape is None else _in_shape(array, value.shape, str(value.name))


def _converted(given: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray | None:
    """Convert the numbers, or return None if one is lost. A float may be rounded, but not to 0 or to infinity."""
    if given.dtype.kind == "c" or (given.dtype.kind == "O" and None in given.flat):
        return None
    try:
        with np.errstate(all="ignore"):
            array = given.astype(dtype)
    except (OverflowError, TypeError, ValueError):
        return None
    if dtype.kind != "f":
        return array if np.array_equal(array, given) else None
    exact = given.astype(np.float64)
    is_kept = np.array_equal(np.isfinite(array), np.isfinite(exact)) and np.array_equal(array == 0, exact == 0)
    return array if is_kept else None


def _in_shape(array: np.ndarray, shape: ir.Shape, name: str) -> np.ndarray:
    """The numbers in an input's shape. One dynamic dimension takes the size that their count gives."""
    dims = [dim if isinstance(dim, int) else -1 for dim in shape]
    if array.ndim == len(dims) and all(wanted in (-1, size) for wanted, size in zip(dims, array.shape)):
        return array
    if array.size == 1:
        return np.full([abs(dim) for dim in dims], array.flat[0], array.dtype)
    fixed = math.prod(map(abs, dims))
    if array.size == fixed or (dims.count(-1) == 1 and fixed and array.size % fixed == 0):
        return array.reshape(dims if dims.count(-1) == 1 else [abs(dim) for dim in dims])
    raise InputError(f"{array.size} numbers don't fit '{name}', whose shape is {shape}")
