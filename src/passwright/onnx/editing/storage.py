"""Edits of how a model is stored and loaded, which leave its graph as it is."""

from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

import onnx
from passwright.base.errors import InputError
from passwright.onnx.editing.constant_inputs import FreezeInputs
from passwright.onnx.graph.walk import all_graphs, defined, label
from passwright.onnx.io.child_session import CUSTOM_OP_LIBRARIES, check_library
from passwright.onnx.io.writer import EXTERNAL_DATA
from passwright.passes.base import Pass

_DTYPES_SINCE = {"FLOAT8E8M0": 12, "FLOAT8": 9, "INT4": 10, "FLOAT4": 11, "INT2": 13}
"""A part of a dtype's name, and the IR version that brought it."""


@dataclass(frozen=True)
class SetIrVersion(Pass):
    """Set the IR version, which older runtimes check before anything else."""

    changes_interface = True
    version: int

    def run(self, model: ir.Model) -> bool:
        if self.version == model.ir_version:
            return False
        if self.version > onnx.IR_VERSION:
            raise InputError(f"the newest IR version is {onnx.IR_VERSION}, not {self.version}")
        least, cause = least_ir_version(model)
        if self.version < min(least, model.ir_version):
            raise InputError(f"{cause} needs IR version {least}, not {self.version}")
        if model.ir_version < 4:  # where every weight was an input too, without being one that can be fed
            FreezeInputs().run(model)
        model.ir_version = self.version
        return True


@dataclass(frozen=True)
class StoreWeights(Pass):
    """Have the weights written to a file beside the model, or into the model's own."""

    changes_interface = True
    external: bool

    def run(self, model: ir.Model) -> bool:
        model.meta[EXTERNAL_DATA] = self.external
        return False


@dataclass(frozen=True)
class UseCustomOps(Pass):
    """Have the reference runtime load these libraries of custom ops. They are code, and it runs."""

    changes_interface = True
    libraries: tuple[str, ...] = ()

    def run(self, model: ir.Model) -> bool:
        model.meta[CUSTOM_OP_LIBRARIES] = tuple(check_library(Path(each)) for each in self.libraries)
        return False


def least_ir_version(model: ir.Model) -> tuple[int, str]:
    """The oldest IR version that can hold the model, and what needs it."""
    opset = model.opset_imports.get("", 1)
    needs = [(onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)]), f"opset {opset}")]
    needs += [(4, "a weight that is no input")]
    needs += [(10 if each.overload else 8, f"the function '{each.name}'") for each in model.functions.values()]
    for value in (value for graph in all_graphs(model) for value in defined(graph) if value.dtype is not None):
        if since := next((v for part, v in _DTYPES_SINCE.items() if value.dtype and part in value.dtype.name), None):
            maker = value.producer()
            needs.append((since, f"the {value.dtype} of '{label(maker) if maker else value.name}'"))
    return max(needs, key=lambda need: need[0])
